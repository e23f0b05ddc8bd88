"""Runs a command under limits, so that neither it nor its children outlive their caller."""

import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MAX_OUTPUT = 2**20

# Leads a process group, and kills it at a line of input or at the end of input, which is how it sees its
# caller die. A subshell does the reading, because an exiting Ray worker kills its direct children first.
_GUARD = "(read line || kill -s KILL 0); kill -s KILL 0"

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
        self._groups: set[int] = set()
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
            for group in self._groups:
                os.killpg(group, signal.SIGKILL)

    @contextmanager
    def holding(self, group: int) -> Iterator[None]:
        """Counts a process group as this scope's for the length of the block."""
        with self._lock:
            if self._closed:
                raise Stopped
            self._groups.add(group)
        try:
            yield
        finally:
            with self._lock:
                self._groups.remove(group)
                if self._closed:
                    raise Stopped


_scope: ContextVar[Scope] = ContextVar("scope")


def run(command: Sequence[str], limits: Limits, cwd: Path | None = None) -> Finished:
    """Runs a command to its end or its limits. As in a shell, status 127 or 126 means it could not be started."""
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": str(cwd.absolute())} if cwd else {})
    with (
        _guarded_group() as group,
        subprocess.Popen(
            ["/bin/sh", "-c", _LIMITED, "sh", str(limits.memory // 1024), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=environment,
            process_group=group,
        ) as child,
    ):
        try:
            with _scope.get(Scope()).holding(group):
                output, timed_out = _watch(child, limits.seconds)
        finally:
            # Whatever killed the command may have killed the guard too.
            if child.returncode is None or child.returncode < 0:
                os.killpg(group, signal.SIGKILL)
                child.kill()
    return Finished(child.returncode, output.decode(errors="replace"), timed_out)


@contextmanager
def _guarded_group() -> Iterator[int]:
    """A new process group, killed when the block ends or this process dies."""
    quiet = subprocess.DEVNULL
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    )
    try:
        yield guard.pid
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
