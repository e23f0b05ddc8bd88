"""Builds that run together on one machine, and builds that are stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from clusters import alive, wait_until
from compilers import AWAIT_GO, HAS_EXP, Workshop, chain
from graphs import assert_right

import kernelyard
from kernelyard.cache import claims
from kernelyard.cache.disk import CLAIMS


def test_sixteen_processes_compile_each_kernel_once(shop: Workshop) -> None:
    shop.hook(AWAIT_GO)
    paths = shop.many(range(24))
    ranks = [shop.start("verify", *paths) for _ in range(16)]
    for rank in ranks:
        shop.await_words(rank, "round 1")
    shop.go()
    assert [shop.finish(rank)[0] for rank in ranks] == ["24 built, 24 run, 0 wrong\n"] * 16
    assert list(shop.compiles().values()) == [1] * 24
    assert (shop.folder / "libraries").read_text() == "\n"
    stats = kernelyard.stats()
    assert (stats.misses, stats.hits, stats.entries, stats.damaged) == (24, 15 * 24, 24, 0)
    assert not list((shop.cache / CLAIMS).iterdir())


def test_builds_with_overlapping_kernels_do_not_deadlock(shop: Workshop) -> None:
    shop.hook(AWAIT_GO)
    paths = shop.many(range(12))
    shares = [paths[:6], paths[8:2:-1], paths[6:] + paths[:2], paths[::-1]]
    with ThreadPoolExecutor(len(shares)) as pool:
        builds = [pool.submit(shop.build, share, jobs=2) for share in shares]
        wait_until(shop.runs)
        shop.go()
        assert sum(build.result().compiled for build in builds) == 12
    assert list(shop.compiles().values()) == [1] * 12


def test_builds_that_retry_a_failure_together_mend_it_once(shop: Workshop) -> None:
    shop.hook(f'{HAS_EXP} && grep -q Tanh "$src" && exit 1')
    paths = shop.inputs(chain("Tanh", "Exp"))
    assert shop.build(paths).failed == 1
    shop.hook(AWAIT_GO)
    ranks = [shop.start("build", *paths, "--retry-failures", "--json") for _ in range(2)]
    wait_until(lambda: any("waiting for another build" in shop.said(rank) for rank in ranks))
    shop.go()
    assert sorted(json.loads(shop.finish(rank)[0])["compiled"] for rank in ranks) == [0, 1]


def test_a_build_waits_only_for_the_kernels_that_it_needs(shop: Workshop) -> None:
    shop.hook(f"{HAS_EXP} && {AWAIT_GO}")
    slow = shop.inputs(chain("Exp"))
    shop.build(shop.many([0]))
    holder = shop.start("build", *slow)
    wait_until(lambda: len(shop.runs()) == 2)
    assert shop.build(shop.many([1])).compiled == 1
    shop.go()
    shop.finish(holder)


def test_a_dead_holder_blocks_no_one(shop: Workshop) -> None:
    shop.hook('mkdir "$here/once" 2>/dev/null && sleep 300', on="library")
    paths = shop.many(range(4))
    holder = shop.start("build", *paths, "--jobs", 1)
    wait_until((shop.folder / "once").exists)
    waiter = shop.start("build", *paths, "--json")
    shop.await_words(waiter, "waiting for another build, which is compiling 4 of the misses")
    holder.kill()
    assert json.loads(shop.finish(waiter)[0])["compiled"] == 4
    assert not list((shop.cache / CLAIMS).iterdir())


def test_a_suspended_holder_blocks_no_one_for_long(shop: Workshop, monkeypatch: pytest.MonkeyPatch) -> None:
    shop.build(shop.many([9]))
    shop.hook(f'mkdir "$here/once" 2>/dev/null && {AWAIT_GO}')
    paths = shop.many(range(4))
    holder = shop.start("verify", *paths, "--jobs", 1)
    wait_until((shop.folder / "once").exists)
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(claims, "_SILENCE_SECONDS", 1.5)
    assert shop.build(paths).compiled == 4
    shop.go()
    holder.send_signal(signal.SIGCONT)
    shop.finish(holder)


def test_a_forked_child_does_not_keep_its_dead_parent_s_claims(tmp_path: Path) -> None:
    script = """
import os, sys, pathlib
from kernelyard.cache.claims import Claims
with Claims(pathlib.Path(sys.argv[1])).take({"a"}):
    if os.fork():
        os._exit(0)
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""
    (tmp_path / CLAIMS).mkdir(parents=True)
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        assert it.stdout and it.stdout.readline()
        it.wait()
        with claims.Claims(tmp_path).take({"a"}) as mine:
            assert mine == {"a"}


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_stopped_build_leaves_no_process_and_keeps_what_had_finished(
    shop: Workshop, monkeypatch: pytest.MonkeyPatch, number: int, status: int
) -> None:
    # `timeout` takes the compiler out of the process group that it was started in.
    monkeypatch.setenv("CC", str(shop.wrap('exec timeout 300 "$cc" "$@"')))
    shop.hook('mkdir "$here/once" 2>/dev/null || { sleep 300 & echo $! $$ > "$here/pids"; wait; }')
    paths, pids = shop.many(range(250)), shop.folder / "pids"
    build = shop.start("build", *paths, "--jobs", 1, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: pids.exists() and pids.read_text() and kernelyard.stats().entries)
    os.killpg(build.pid, number)
    shop.finish(build, status)
    wait_until(lambda: not any(alive(int(pid)) for pid in pids.read_text().split()))
    shop.hook("")
    assert shop.build(paths).hits == len(shop.runs()[0])
    assert kernelyard.stats().damaged == 0


def test_old_scratch_folders_of_killed_builds_are_removed(shop: Workshop) -> None:
    scratch, long_ago = shop.folder / "tmp", (time.time() - 10**6,) * 2
    files = {"kernelyard-dead0000": "kernels.c", "kernelyard-busy0000": "kernels.c", "kernelyard-my_notes": "notes"}
    for folder, name in files.items():
        (scratch / folder).mkdir(parents=True)
        (scratch / folder / name).touch()
        os.utime(scratch / folder, None if "busy" in folder else long_ago)
    shop.run("build", *shop.many([0]), env={"TMPDIR": str(scratch)})
    assert sorted(path.name for path in scratch.iterdir()) == ["kernelyard-busy0000", "kernelyard-my_notes"]


def test_programs_are_right_from_many_threads_and_after_a_fork(shop: Workshop) -> None:
    paths = shop.inputs(lambda g: g.ReduceSum(g.Tanh(g.input(300, 1000)), axis=[1]))
    (program,) = kernelyard.build(paths, threads=2).programs
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_right, [program] * 8))
    if (child := os.fork()) == 0:
        try:
            assert_right(program)
            shop.build(shop.many([0]))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_short_soak() -> None:
    script = Path(__file__).parents[3] / "benchmarks/soak.py"
    subprocess.run([sys.executable, script, "--kills", "8", "--damages", "8", "--seed", "1"], check=True)
