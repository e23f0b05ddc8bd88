"""Exports a plan, at fixed sizes, as a shared library that needs no Python. native/library.c runs it.

The library holds only the plan and its constants. Its code stays in the objects that were compiled and cached.
"""

from collections.abc import Mapping
from itertools import accumulate

import xxhash

from kernelyard.backends.api import Artifact
from kernelyard.backends.c.elf import Address, padded, shared_library
from kernelyard.backends.c.libraries import RUNTIME, is_routine
from kernelyard.backends.c.load import PlanEncoder
from kernelyard.backends.plan.frame import ArrayType, Frame
from kernelyard.backends.plan.instructions import Launch

_CONVENTIONS = {"mindspore": "ky_mindspore"}
"""The runtime's function for each way of being called."""

_READ_ONLY, _ASSIGNED, _OUTPUT = range(3)


def export(
    frame: Frame, artifacts: Mapping[str, Artifact], symbol: str, convention: str
) -> tuple[bytes, dict[str, bytes]]:
    """An `Exporter`. The files beside a library are named by their contents, so that many libraries share them."""
    plan = frame.plan
    units = [RUNTIME.name, *sorted(filter(is_routine, artifacts)), *(it.kernel for it in plan.only(Launch))]
    codes = dict.fromkeys(artifacts[name].code for name in units)
    files = {f"kernelyard_{xxhash.xxh3_128_hexdigest(code)}.so": code for code in codes}

    arrays = [(_ASSIGNED if slot in plan.assigned else _READ_ONLY, it.nbytes) for slot, it in enumerate(frame.inputs)]
    arrays += [(_OUTPUT, it.nbytes if isinstance(it, ArrayType) else 0) for it in frame.results[: len(plan.outputs)]]
    record = [number for pair in arrays for number in pair]

    # The data: a `ky_export`, the plan, the symbol's name and the constants. Addresses do not change the plan's length.
    encoder = PlanEncoder({name: Address(symbol=artifacts[name].symbol) for name in units}, threads=0)
    length = 2 + len(record) + len(encoder.words(frame, [0] * len(frame.constants)))
    gap = [0] * (-length % 8)
    blocks = [padded(it) for it in (symbol.encode() + b"\0", *(constant.tobytes() for constant in frame.constants))]
    name, *constants = map(Address, accumulate(map(len, blocks[:-1]), initial=8 * (length + len(gap))))
    words = [Address(8 * (2 + len(record))), name, *record, *encoder.words(frame, constants), *gap]
    return shared_library(symbol, _CONVENTIONS[convention], words, b"".join(blocks), list(files)), files
