"""Real Ray clusters on loopback, and ways to watch the processes that a test starts."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_HOST = """
import json, os, pathlib, signal, sys
from kernelyard.orchestrator.build.executors.private import start_cluster

folder, nodes, variables = sys.argv[1:]
os.environ.update(json.loads(variables))
print(json.dumps(start_cluster(pathlib.Path(folder), [1] * int(nodes))), flush=True)
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
"""


@contextmanager
def loopback_cluster(nodes: int, variables: Mapping[str, str] | None = None) -> Iterator[dict[str, str]]:
    """Starts one-CPU nodes, which alone see `variables`, and yields the environment variables needed to join."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-P", "-c", _HOST, folder, str(nodes), json.dumps(dict(variables or {}))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as host,
    ):
        try:
            assert host.stdout
            yield json.loads(host.stdout.readline())
        finally:
            os.killpg(host.pid, signal.SIGKILL)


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
