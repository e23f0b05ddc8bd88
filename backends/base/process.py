"""Runs a command under limits, so that neither it nor its children outlive their caller."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kernelyard.lazy import dataclass

# A warm build needs only `Limits`, so what starts a process is imported by the first `run`.
if TYPE_CHECKING:
    import subprocess

T = TypeVar("T")

MAX_OUTPUT = 2**20

# A command's descendants may leave its process group, as under `timeout` and `setsid`, and lose their parents. So they
# are known by a number that they inherit, the mark. It is in their environment, which a wrapper may clear, and is
# their limit on resident memory, which Linux ignores but a scheduler may have fixed. Marks are whole KiB.
_MARK_VARIABLE = "_KERNELYARD_COMMAND"
_LEAST_MARK = 2**60

# Kills the processes with the mark $1, again if any has forked meanwhile. Zombies keep their limits.
_SWEEP = """sweep() {
    while last=$found; found=$(grep -lsF "$1" /proc/[0-9]*/environ /proc/[0-9]*/limits); [ "$found" != "$last" ]; do
        for file in $found; do file=${file%/*}; kill -s KILL "${file#/proc/}"; done
    done
}
found=
"""

# Leads a process group, which it kills at a line of input. At the end of input, which is how it sees its caller die,
# it first sweeps. A subshell does this, because an exiting Ray worker kills its direct children first.
_GUARD = _SWEEP + '(read line || sweep "$1"; kill -s KILL 0); kill -s KILL 0'

# ulimit fails only under a stricter hard limit, which then stands.
_LIMITED = 'ulimit -c 0; { ulimit -v "$1"; ulimit -m "$2"; } 2>/dev/null; shift 2; exec "$@"'

# A fork must not keep our ends of pipes open: `Popen` and the guard each wait for the end of one.
_spawning = threading.RLock()
_guards: set[subprocess.Popen[bytes]] = set()


def _disown_guards() -> None:
    while _guards:
        if pipe := _guards.pop().stdin:
            pipe.close()
    _spawning.release()


os.register_at_fork(before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_disown_guards)


@dataclass(frozen=True)
class Limits:
    """Wall-clock seconds for a command, and bytes of address space for each of its processes."""

    seconds: float
    memory: int


@dataclass(frozen=True)
class Finished:
    """A command's exit status (negative for a signal), and the start of its stdout and stderr."""

    status: int
    output: str
    timed_out: bool


class Stopped(BaseException):
    """Unwinds a task whose scope was closed; like Ctrl-C, it is not a failure to handle."""


class Scope:
    """The commands that one executor's tasks are running, so that they can be killed together."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def call(self, task: Callable[[], T]) -> T:
        """Calls a task, whose commands then belong to this scope."""
        token = _scope.set(self)
        try:
            return task()
        finally:
            _scope.reset(token)

    def close(self) -> None:
        """Kills the running commands; their `run`, and any later one, raises `Stopped`."""
        with self._lock:
            self._closed = True
            for command in self._commands:
                command.kill()

    @contextmanager
    def holding(self, command: subprocess.Popen[bytes]) -> Iterator[None]:
        """Counts a command as this scope's for the length of the block."""
        with self._lock:
            if self._closed:
                raise Stopped
            self._commands.add(command)
        try:
            yield
        finally:
            with self._lock:
                self._commands.remove(command)
                if self._closed:
                    raise Stopped


_scope: ContextVar[Scope] = ContextVar("scope")


def run(command: Sequence[str], limits: Limits, cwd: Path | None = None) -> Finished:
    """Runs a command to its end or its limits. As in a shell, status 127 or 126 means it could not be started."""
    with _spawning:  # a fork in the middle of an import would find that module's lock taken for good
        import select  # noqa: F401
        import signal
        import socket  # noqa: F401
        import subprocess

    mark = _LEAST_MARK + 1024 * (int.from_bytes(os.urandom(7)) >> 6)  # `secrets` is slow to import
    environment = os.environ | {"LC_ALL": "C", _MARK_VARIABLE: str(mark)}
    environment |= {"TMPDIR": str(cwd.absolute())} if cwd else {}
    with (
        _guard(mark) as guard,
        _shell(
            _LIMITED,
            [limits.memory // 1024, mark // 1024, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=environment,
            process_group=guard.pid,
        ) as child,
    ):
        try:
            with _scope.get(Scope()).holding(child):
                output, timed_out = _watch(child, limits.seconds)
        finally:
            # Whatever killed the command may have killed the guard too. One that ends by itself may leave a daemon.
            if child.returncode is None or child.returncode < 0:
                child.kill()
                # Not `subprocess.run`, which would kill the shell at a second Ctrl-C.
                with suppress(OSError):
                    _shell(_SWEEP + '(sweep "$1"); exit', [mark]).wait()
                os.killpg(guard.pid, signal.SIGKILL)
    return Finished(child.returncode, output.decode(errors="replace"), timed_out)


def _shell(script: str, arguments: Iterable[object], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a script: by default in a group of its own, with no input or output."""
    import subprocess

    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | {"process_group": 0} | options
    with _spawning:
        return subprocess.Popen(["/bin/sh", "-c", script, "sh", *map(str, arguments)], **options)


@contextmanager
def _guard(mark: int) -> Iterator[subprocess.Popen[bytes]]:
    """The leader of a new process group, which is killed when the block ends or this process dies."""
    import subprocess

    with _spawning:
        # Unbuffered, since a buffer has a lock that a fork could find taken.
        _guards.add(guard := _shell(_GUARD, [mark], stdin=subprocess.PIPE, bufsize=0))
    try:
        yield guard
    finally:
        guard.communicate(b"\n")
        _guards.discard(guard)


def _watch(child: subprocess.Popen[bytes], seconds: float) -> tuple[bytearray, bool]:
    """What a child writes until it exits or its time is up, and whether the time was up."""
    import select

    assert child.stdout
    deadline = time.monotonic() + seconds
    output = bytearray()
    pipe = child.stdout.fileno()
    with _exit_notice(child) as exited:
        events = select.poll()
        events.register(pipe, select.POLLIN)
        events.register(exited, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            ready = dict(events.poll(min(left * 1000, 2**31 - 1)))
            if pipe in ready:
                chunk = os.read(pipe, MAX_OUTPUT)
                output += chunk[: MAX_OUTPUT - len(output)]
                if not chunk:
                    events.unregister(pipe)
            # One read empties a pipe. Its end is not awaited, since a daemon may have inherited it.
            if exited in ready:
                return output, False
    return output, True


@contextmanager
def _exit_notice(child: subprocess.Popen[bytes]) -> Iterator[int]:
    """A descriptor that becomes ready when a child exits: a pidfd, but for older kernels too."""
    import socket

    notice, sender = socket.socketpair()

    def wait() -> None:
        with sender:
            child.wait()
            # Closing alone would go unseen if a fork of this process held a copy.
            sender.shutdown(socket.SHUT_WR)

    threading.Thread(target=wait, daemon=True).start()
    with notice:
        yield notice.fileno()
