"""Runs a command under limits, so that neither it nor its children outlive their caller."""

import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MAX_OUTPUT = 2**20

# Kills processes and their descendants, which may have left the group, as the children of `timeout` do.
_FELL = (
    "tree() { for id; do echo $id; tree $(cat /proc/$id/task/*/children); done; }; "
    "fell() { kill -s KILL $(tree $*); }; "
)

# Leads a process group. It is told the command's id, and then kills the group at a line of input, or all at the end
# of input, which is how it sees its caller die. A subshell does this, because an exiting Ray worker kills its direct
# children first.
_GUARD = _FELL + "(read id && read line || { fell $id; kill -s KILL 0; }); kill -s KILL 0"

# ulimit fails only under a stricter hard limit, which then stands.
_LIMITED = 'ulimit -c 0; ulimit -v "$1" 2>/dev/null; shift; exec "$@"'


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
            _kill(self._commands)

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
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": str(cwd.absolute())} if cwd else {})
    with (
        _guard() as guard,
        subprocess.Popen(
            ["/bin/sh", "-c", _LIMITED, "sh", str(limits.memory // 1024), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=environment,
            process_group=guard.pid,
        ) as child,
    ):
        try:
            _tell(guard, str(child.pid))
            with _scope.get(Scope()).holding(child):
                output, timed_out = _watch(child, limits.seconds)
        finally:
            # Whatever killed the command may have killed the guard too.
            if child.returncode is None or child.returncode < 0:
                _kill([child])
                os.killpg(guard.pid, signal.SIGKILL)
    return Finished(child.returncode, output.decode(errors="replace"), timed_out)


def _kill(commands: Iterable[subprocess.Popen[bytes]]) -> None:
    """Kills those commands that are still running, with their descendants."""
    if running := [command for command in commands if command.returncode is None]:
        words = ["/bin/sh", "-c", _FELL + "fell $*", "sh", *(str(command.pid) for command in running)]
        # Not `subprocess.run`, which would kill the shell at a second Ctrl-C.
        with suppress(OSError):
            subprocess.Popen(words, stderr=subprocess.DEVNULL, process_group=0).wait()
        for command in running:
            command.kill()


def _tell(guard: subprocess.Popen[bytes], line: str) -> None:
    assert guard.stdin
    with suppress(BrokenPipeError):
        os.write(guard.stdin.fileno(), f"{line}\n".encode())


@contextmanager
def _guard() -> Iterator[subprocess.Popen[bytes]]:
    """The leader of a new process group, which is killed when the block ends or this process dies."""
    quiet = subprocess.DEVNULL
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    )
    try:
        yield guard
    finally:
        guard.communicate(b"\n")


def _watch(child: subprocess.Popen[bytes], seconds: float) -> tuple[bytearray, bool]:
    """What a child writes until it exits or its time is up, and whether the time was up."""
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
    notice, sender = socket.socketpair()

    def wait() -> None:
        with sender:
            child.wait()
            # Closing alone would go unseen if a fork of this process held a copy.
            sender.shutdown(socket.SHUT_WR)

    threading.Thread(target=wait, daemon=True).start()
    with notice:
        yield notice.fileno()
