"""Links a plan for the runtime that a bundle of layout 1 carries, which reads one block of untagged words."""

from typing import Any

from kernelyard.backends.c.libraries import PRODUCTS
from kernelyard.backends.c.load import Kept, NativeLinker, Stage, array_records, python_header
from kernelyard.backends.c.words import Words
from kernelyard.backends.ir.sizes import resolve
from kernelyard.backends.plan.frame import Frame
from kernelyard.backends.plan.instructions import Copy

_WIDTHS = (5, 3, 1, 1, 3, 3)


class Layout1Linker(NativeLinker):
    """Such a plan checks no flag."""

    def encode(self, frame: Frame, kept: Kept) -> tuple[Any, ...]:
        launches, copies = [it for it in self.staged(frame.plan) if not isinstance(it, Copy)], frame.plan.only(Copy)
        counts = [len(it) for it in (frame.inputs, frame.results, frame.constants, frame.offsets, launches, copies)]
        words = Words(sum(count * width for count, width in zip(counts, _WIDTHS, strict=True)))
        words.records += array_records(frame, words, kept)
        words.records += [*(constant.ctypes.data for constant in frame.constants), *frame.offsets]
        for it in launches:
            if isinstance(it, Stage):
                words.records += [0, len(it.threads), words.offset(it.threads + it.starts)]
            else:
                lists = words.offset(it.slots), words.offset(it.numbers_at(frame.dimensions))
                words.records += [self.addresses[it.kernel], *lists]
        for to, source, size in copies:
            words.records += [to, source, resolve(size, frame.dimensions)]
        header = [*python_header(kept), self.addresses.get(PRODUCTS.name, 0), self.threads, frame.arena, *counts]
        return words.after(header), kept, frame.constants
