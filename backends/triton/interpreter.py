"""Runs plans in Triton's interpreter: the same source, grids and arguments as on a GPU, at NumPy's pace."""

import atexit
import contextlib
import json
import mmap
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import KernelyardError
from kernelyard.backends.base.memfd import memory_file
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.plan.frame import ArrayType
from kernelyard.backends.triton import children
from kernelyard.backends.triton.binary import Binary
from kernelyard.backends.triton.calls import Calls, accepts_host_arrays, padded
from kernelyard.backends.triton.flags import checked

# Memory starts out as NaN and -1, so that a kernel that reads what it has not written gives a wrong result.
_UNWRITTEN = 0xFF


class Interpreter:
    """A child process, and the memory that it shares with this one."""

    def __init__(self) -> None:
        self._file = memory_file()
        command = [*children.command("interpret_child", TRITON_INTERPRET="1"), str(self._file)]
        # In a group of its own it misses Ctrl-C, which this process handles; it ends when its input does.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[self._file], process_group=0, text=True
        )

    def memory(self, size: int) -> Array:
        """The shared bytes, at a new size."""
        os.ftruncate(self._file, size + 1)
        return np.frombuffer(mmap.mmap(self._file, 0), np.uint8)

    def run(self, calls: Sequence[tuple[Binary, int, Sequence[int]]]) -> None:
        """Run each binary with so many programs, on arguments whose addresses are offsets in the memory."""
        assert self._child.stdin
        assert self._child.stdout
        described = [(it.name, it.source, list(it.signature.values()), count, words) for it, count, words in calls]
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(described), file=self._child.stdin, flush=True)
        reply = self._child.stdout.readline()
        if fault := json.loads(reply) if reply else f"it ended with status {self._child.wait()}":
            raise KernelyardError(f"Triton's interpreter failed: {fault}")

    def close(self, patience: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired, OSError):
            self._child.communicate(timeout=patience)
        self._child.kill()
        self._child.wait()
        os.close(self._file)


_idle: dict[int, list[Interpreter]] = {}
"""By process: a fork must not talk to its parent's."""
_lending = threading.Lock()
os.register_at_fork(before=_lending.acquire, after_in_parent=_lending.release, after_in_child=_lending.release)


@atexit.register
def _close_idle() -> None:
    for interpreter in _idle.pop(os.getpid(), []):
        interpreter.close(patience=2)


@contextlib.contextmanager
def borrowed() -> Iterator[Interpreter]:
    """An interpreter that no other thread is using. Starting one takes a second, so it is kept for the next call."""
    with _lending:
        idle = _idle.setdefault(os.getpid(), [])
        waiting = idle.pop() if idle else None
    interpreter = waiting or Interpreter()
    try:
        yield interpreter
    except BaseException:
        interpreter.close()
        raise
    idle.append(interpreter)


def _run_all(interpreter: Interpreter, calls: Calls, addresses: Sequence[int]) -> None:
    interpreter.run([(call.binary, call.programs, call.words(addresses)) for call in calls.launches])


def interpret(
    calls: Calls, arguments: tuple[Any, ...], run: Callable[[Interpreter, Calls, Sequence[int]], None] = _run_all
) -> tuple[Array, ...] | None:
    """Run a plan, as an `Executable` does."""
    frame = calls.frame
    if len(arguments) != len(frame.inputs) or not accepts_host_arrays(frame, dict(enumerate(arguments))):
        return None
    outputs: list[Any] = [np.empty(it.shape, it.dtype) if isinstance(it, ArrayType) else it for it in frame.results]
    sizes = [it.nbytes if isinstance(it, ArrayType) else 0 for it in (*frame.inputs, *frame.results)]
    sizes += [constant.nbytes for constant in frame.constants]
    *starts, end = accumulate(map(padded, sizes), initial=0)
    addresses = calls.addresses(starts, end)
    with borrowed() as interpreter:
        memory = interpreter.memory(end + calls.workspace)
        memory[:] = _UNWRITTEN

        def view(slot: int, like: Array) -> Array:
            return memory[starts[slot] :][: like.nbytes].view(like.dtype).reshape(like.shape)

        for slot, array in (*enumerate(arguments), *enumerate(frame.constants, len(arguments) + len(outputs))):
            view(slot, array)[...] = array
        run(interpreter, calls, addresses)
        for to, source, size in calls.copies:
            memory[addresses[to] :][:size] = memory[addresses[source] :][:size]
        for slot, array in enumerate((*arguments, *outputs)):
            if sizes[slot] and (slot in frame.plan.assigned or slot >= len(arguments)):
                array[...] = view(slot, array)
    return checked(tuple(outputs), calls.checks) if calls.checks else tuple(outputs)
