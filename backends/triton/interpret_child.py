"""The process that runs Triton's interpreter: a line of JSON in for each list of calls, and a line out.

Its memory is a file that the parent maps too, so an address arrives as an offset.
"""

import json
import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterOptions, TensorHandle, interpreter_builder

from kernelyard.backends.triton.children import import_entry

_KINDS = {"fp": "float", "i": "int", "u": "uint", "bf": "bfloat"}


def _argument(spelling: str, word: int, base: int) -> Any:
    """Left to itself, the interpreter would choose an integer's type by its value, not by the signature."""
    kind = spelling.lstrip("*").rstrip("0123456789")
    name = spelling.lstrip("*").replace(kind, _KINDS[kind])
    if spelling.startswith("*"):
        dtype, data = tl.pointer_type(getattr(tl, name)), np.array([(base + word) % 2**64], np.uint64)
    else:
        dtype, data = getattr(tl, name), np.array([word], np.uint64).view(name)[:1]
    return tl.tensor(TensorHandle(data, dtype), dtype)


def _run(calls: list[Any], base: int, entries: dict[str, Any], folder: str) -> None:
    for name, source, types, programs, words in calls:
        if source not in entries:
            entries[source] = import_entry(name, source, Path(folder, f"kernel{len(entries)}.py"))
        entries[source][(programs,)](*(_argument(its, word, base) for its, word in zip(types, words, strict=True)))


def _adjust_interpreter() -> None:
    # Outside Triton's debug mode these checks report nothing, yet take most of the time.
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)
    binary_op = interpreter_builder.binary_op

    def typed_binary_op(left: Any, right: Any, op: Any) -> Any:
        """The interpreter gives a comparison its operands' type, so that one of scalars cannot then join a mask."""
        result = binary_op(left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    interpreter_builder.binary_op = typed_binary_op
    dot = interpreter_builder.create_dot
    interpreter_builder.create_dot = lambda a, b, *rest: dot(_widened(a), _widened(b), *rest)
    narrow = interpreter_builder.create_fp_trunc
    interpreter_builder.create_fp_trunc = lambda x, to: _rounded(x) if to.scalar == tl.bfloat16 else narrow(x, to)


def _rounded(tile: Any) -> Any:
    """To bfloat16, as a GPU does. The interpreter would cut the low bits off."""
    return TensorHandle(tile.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _widened(tile: Any) -> Any:
    """The interpreter holds a bfloat16's bits, and would multiply them as an integer."""
    if tile.dtype.scalar != tl.bfloat16:
        return tile
    return TensorHandle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _end_with(parent: int, folder: str) -> None:
    """A long call would otherwise run on after its caller was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    np.seterr(all="ignore")
    _adjust_interpreter()
    entries: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="kernelyard-") as folder:
        threading.Thread(target=_end_with, args=(os.getppid(), folder), daemon=True).start()
        for line in sys.stdin:
            memory = np.frombuffer(mmap.mmap(int(sys.argv[1]), 0), np.uint8)
            try:
                _run(json.loads(line), memory.ctypes.data, entries, folder)
            except Exception as error:
                replies.write(json.dumps(repr(error)) + "\n")
            else:
                replies.write("null\n")


if __name__ == "__main__":
    main()
