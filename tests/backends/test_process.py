import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from clusters import alive, hang, hung_pid, wait_until

from kernelyard.backends.base.process import MAX_OUTPUT, Finished, Limits, Scope, Stopped, run

AMPLE = Limits(seconds=120, memory=2**30)


def test_status_and_both_streams_come_back() -> None:
    assert run(["sh", "-c", "echo out; echo err >&2; exit 3"], AMPLE) == Finished(3, "out\nerr\n", False)


def test_a_signal_is_a_negative_status() -> None:
    assert run(["sh", "-c", "kill -s SEGV $$"], AMPLE) == Finished(-signal.SIGSEGV, "", False)


def test_a_missing_command_is_named() -> None:
    finished = run(["no-such-compiler"], AMPLE)
    assert finished.status == 127
    assert "no-such-compiler" in finished.output


def test_words_are_never_shell_code() -> None:
    words = ["$(echo x)", "a b", "; exit 1", "*", "", "'\"`"]
    assert run(["printf", "%s\n", *words], AMPLE).output.splitlines() == words


def test_the_surroundings_are_fixed(tmp_path: Path) -> None:
    finished = run(["sh", "-c", 'cat; echo "$LC_ALL" "$TMPDIR"; pwd'], AMPLE, tmp_path)
    assert finished.output.split() == ["C", str(tmp_path), str(tmp_path)]


def test_output_is_bounded_and_may_be_any_bytes() -> None:
    finished = run(["sh", "-c", r"printf '\377'; head -c 5000000 /dev/zero"], AMPLE)
    assert (finished.status, len(finished.output)) == (0, MAX_OUTPUT)


def test_children_inherit_the_memory_limit() -> None:
    finished = run(["sh", "-c", '"$0" -c "bytearray(2**31)"; exit $?', sys.executable], AMPLE)
    assert finished.status == 1
    assert "MemoryError" in finished.output


def test_the_time_limit_kills_the_children_too(tmp_path: Path) -> None:
    assert run(hang(tmp_path / "pid"), Limits(1, 2**30)) == Finished(-signal.SIGKILL, "", True)
    wait_until(lambda: not alive(hung_pid(tmp_path / "pid")))


@pytest.mark.parametrize("script", ["yes", "exec sleep 300 >&- 2>&-"])
def test_the_time_limit_holds_whatever_becomes_of_the_output(script: str) -> None:
    assert run(["sh", "-c", script], Limits(0.2, 2**30)).timed_out


def test_a_child_left_behind_is_killed_and_not_awaited() -> None:
    finished = run(["sh", "-c", "sleep 300 & echo $!"], AMPLE)
    assert not finished.timed_out
    wait_until(lambda: not alive(int(finished.output)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(number: int, tmp_path: Path) -> None:
    script = (
        "import signal, sys; from kernelyard.backends.base.process import Limits, run;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); run(sys.argv[1:], Limits(300, 2**30))"
    )
    with subprocess.Popen([sys.executable, "-c", script, *hang(tmp_path / "pid")]) as caller:
        pid = hung_pid(tmp_path / "pid")
        caller.send_signal(number)
    wait_until(lambda: not alive(pid))


def test_nothing_outlives_the_killing_of_the_caller_s_direct_children() -> None:
    script = 'sleep 300 & echo $!; kill -s KILL "$(cut -d " " -f 5 /proc/$$/stat)" $$'
    finished = run(["sh", "-c", script], AMPLE)
    wait_until(lambda: not alive(int(finished.output)))


ESCAPES = {
    "timeout": 'exec timeout 300 "$@"',
    "setsid": 'setsid "$@" & wait',
    "orphaned": 'setsid -f "$@"; sleep 300',
    "no environment": 'exec env -i PATH="$PATH" timeout 300 "$@"',
    "a limit of its own": 'ulimit -m 1000000; exec timeout 300 "$@"',
}
CALLER = "import sys; from kernelyard.backends.base.process import Limits, run; run(sys.argv[1:], Limits(300, 2**30))"


@pytest.mark.parametrize("wrapper", ESCAPES.values(), ids=ESCAPES)
def test_a_process_that_left_the_group_is_killed_with_its_scope(wrapper: str, tmp_path: Path) -> None:
    scope = Scope()
    with ThreadPoolExecutor() as pool:
        pool.submit(scope.call, partial(run, ["sh", "-c", wrapper, "sh", *hang(tmp_path / "pid")], AMPLE))
        pid = hung_pid(tmp_path / "pid")
        scope.close()
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("wrapper", ESCAPES.values(), ids=ESCAPES)
def test_it_is_killed_when_the_caller_dies_after_its_direct_children(wrapper: str, tmp_path: Path) -> None:
    """That is how a Ray worker ends a cancelled task."""
    command = ["sh", "-c", wrapper, "sh", *hang(tmp_path / "pid")]
    with subprocess.Popen([sys.executable, "-c", CALLER, *command]) as caller:
        pid = hung_pid(tmp_path / "pid")
        caller.send_signal(signal.SIGSTOP)
        for child in Path(f"/proc/{caller.pid}/task/{caller.pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
        caller.kill()
    wait_until(lambda: not alive(pid))


def test_a_daemon_survives_a_command_that_ends_by_itself(tmp_path: Path) -> None:
    script = 'setsid -f "$@" >/dev/null; until [ -e "$4" ]; do sleep 0.02; done'
    assert run(["sh", "-c", script, "sh", *hang(tmp_path / "pid")], AMPLE).status == 0
    pid = hung_pid(tmp_path / "pid")
    assert alive(pid)
    os.kill(pid, signal.SIGKILL)


def test_a_fork_of_the_caller_does_not_hide_its_death(tmp_path: Path) -> None:
    script = f"""
import os, signal, sys
def fork(*_):
    if not os.fork():
        print(flush=True), sys.stdin.read(), os._exit(0)
signal.signal(signal.SIGUSR1, fork)
{CALLER}"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, *hang(tmp_path / "pid")], **pipes) as caller:
        pid = hung_pid(tmp_path / "pid")
        caller.send_signal(signal.SIGUSR1)
        caller.stdout.readline()
        caller.kill()
        wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("module", ["subprocess", "socket"])
def test_a_fork_during_the_first_commands_imports_can_run_its_own(module: str) -> None:
    script = f"""
import os, signal, sys, threading, time
from kernelyard.backends.base.process import Limits, run
importing = threading.Event()
def dawdle(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("/{module}.py"):
        importing.set(), time.sleep(0.2)
sys.addaudithook(dawdle)
threading.Thread(target=run, args=(["true"], Limits(60, 2**30))).start()
assert importing.wait(60)
if not (pid := os.fork()):
    signal.alarm(20)
    os._exit(run(["true"], Limits(60, 2**30)).status)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_scope_kills_only_its_own_commands(tmp_path: Path) -> None:
    ours, theirs = Scope(), Scope()
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(ours.call, partial(run, hang(tmp_path / "ours"), AMPLE))
        pool.submit(theirs.call, partial(run, hang(tmp_path / "theirs"), AMPLE))
        our_pid, their_pid = hung_pid(tmp_path / "ours"), hung_pid(tmp_path / "theirs")
        ours.close()
        wait_until(lambda: not alive(our_pid))
        spared = alive(their_pid)
        theirs.close()
    assert spared
    assert isinstance(stopped.exception(), Stopped)
    with pytest.raises(Stopped):
        ours.call(partial(run, ["true"], AMPLE))


def test_no_descriptor_leaks() -> None:
    descriptors = Path(f"/proc/{os.getpid()}/fd")
    before = len(list(descriptors.iterdir()))
    for _ in range(50):
        assert run(["echo", "x"], AMPLE) == Finished(0, "x\n", False)
    wait_until(lambda: len(list(descriptors.iterdir())) <= before)
