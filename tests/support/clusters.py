"""Real Ray clusters on loopback, and ways to watch the processes that a test starts."""

import time
from collections.abc import Callable
from pathlib import Path


def wait_until(condition: Callable[[], object]) -> None:
    """Returns once the condition holds; fails if it never does."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def alive(pid: int) -> bool:
    """Whether a process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def hang(pid_file: Path) -> list[str]:
    """A command that hangs on a child of its own, whose pid it writes to a file."""
    return ["sh", "-c", 'sleep 300 & echo $! > "$0.new"; mv "$0.new" "$0"; wait', str(pid_file)]


def hung_pid(pid_file: Path) -> int:
    """The child of a `hang` command, once that has started."""
    wait_until(pid_file.exists)
    return int(pid_file.read_text())
