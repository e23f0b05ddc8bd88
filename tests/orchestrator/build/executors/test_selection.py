import subprocess
import sys
from typing import Literal

import pytest

from kernelyard.backends.errors import SetupError
from kernelyard.orchestrator.build.executors import choose, open_executor


@pytest.mark.parametrize(
    ("kind", "address", "work_seconds", "jobs", "expected"),
    [
        ("auto", None, 10, 2, "local"),
        ("auto", "", 10, 2, "local"),
        ("auto", "127.0.0.1:6379", 0, 2, "ray"),
        ("auto", None, 600, 2, "ray"),
        ("auto", None, 600, 64, "local"),
        ("local", "127.0.0.1:6379", 600, 2, "local"),
        ("ray", None, 0, 2, "ray"),
    ],
)
def test_choice(
    kind: Literal["auto", "local", "ray"], address: str | None, work_seconds: float, jobs: int, expected: str
) -> None:
    assert choose(kind, address=address, work_seconds=work_seconds, jobs=jobs) == expected


def test_a_local_build_never_imports_ray() -> None:
    script = """
import sys
from kernelyard.orchestrator.build.executors import choose, open_executor
executor = open_executor(choose("auto", address=None, work_seconds=1, jobs=2), address=None, jobs=2)
assert [done.result for done in executor.run([int])] == [0]
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ray_client_is_refused_by_name() -> None:
    with pytest.raises(SetupError, match="Ray Client"):
        open_executor("ray", address="ray://127.0.0.1:10001", jobs=1)
