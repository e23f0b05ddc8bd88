"""Writes kernels as C: a function for each pass, and the tables that describe them to the runtime."""

from __future__ import annotations

import re
from collections.abc import Iterable

import xxhash

from kernelyard.backends.api import Split
from kernelyard.backends.c.body import Body, Slot, identity_bits, partial_dtype
from kernelyard.backends.c.isa import Isa
from kernelyard.backends.c.libraries import routine_for, routine_number
from kernelyard.backends.c.narrow import widened
from kernelyard.backends.c.schedule import ACCESSING, schedule
from kernelyard.backends.c.specialise import FixedNumbers, fixed_numbers
from kernelyard.backends.costs import COSTS
from kernelyard.backends.generators import split_at_barriers, split_to_fit
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.loops.kernel import NO_BUFFER, Attending, Encoding, Kernel, Nest, Product, running
from kernelyard.lazy import dataclass

# Past these, compile time grows faster than the kernel, and pointers no longer fit registers or the prefetcher.
MOST_VALUES = 1024
MOST_OPERANDS = 96
MOST_AXES = 32

_WORTH_OPTIMISING = 14
_GEOMETRY_WORDS = {
    "MatMul": 16,
    "Conv2D": 29,
    "FilterGradient": 29,
    "PackedMatMul": 16,
    "IntegerConv": 32,
    "IntegerMatMul": 18,
    "BlockMatMul": 20,
    "TopPlaces": 19,
    "TruePlaces": 19,
    "Suppression": 19,
    "Attention": 30,
    "AttentionGrad": 35,
}
_ZEROED = {"none": "KY_NO_ROWS", "hidden": "KY_HIDDEN_ROWS", "nan": "KY_NAN_ROWS"}
_PACKING_WORDS = 5


@dataclass(frozen=True)
class Source:
    """One kernel's C. Functions are named by their text, so that kernels in one file can share them."""

    name: str
    heading: str
    functions: dict[str, str]
    tables: str
    first_values: dict[str, int]
    """For each function, the kernel-wide number of its nest's first value."""

    def culprit(self, text: str, line: int) -> int | None:
        """The value that is defined on a line of `text`, which is this kernel's file."""
        lines = text.splitlines()[:line]
        defined = re.search(r"\b(?:v|total)(\d+) =", lines[-1]) if lines else None
        function = re.findall(r"^static void (\w+)", "\n".join(lines), re.MULTILINE)
        return self.first_values[function[-1]] + int(defined[1]) if defined and function else None


def source_file(sources: Iterable[Source]) -> str:
    """The text for one compiler run."""
    parts = ['#include "maths.h"\n']
    written: set[str] = set()
    for source in sources:
        parts += [source.heading, *(text for name, text in source.functions.items() if name not in written)]
        parts.append(source.tables)
        written |= source.functions.keys()
    return "\n".join(parts)


def objection(kernel: Kernel) -> Split | None:
    """The pieces that the kernel should be built in, if it cannot be built whole."""
    too_long = None if kernel.basic else split_to_fit(kernel, kernel.value_count / MOST_VALUES)
    if split := split_at_barriers(kernel, "its ops cannot share a loop") or too_long:
        return split
    widths = (max(_operands_at_most(nest) / MOST_OPERANDS, len(nest.axes) / MOST_AXES) for nest in kernel.nests)
    return split_to_fit(kernel, max(widths, default=0))


def _operands_at_most(nest: Nest) -> int:
    """One for each read, store and scan, and in a reducing nest for each slot."""
    count = len(nest.stores) + sum(op in (*ACCESSING, "product") or bool(running(op)) for op, *_ in nest.values)
    if "r" in nest.axes:
        count += sum(len(sweep.accumulated) + len(sweep.saved) + bool(sweep.parked) for sweep in schedule(nest).passes)
    return count


def render(kernel: Kernel, isa: Isa) -> Source:
    """The C for a kernel that meets no objection."""
    functions: dict[str, str] = {}
    first_values: dict[str, int] = {}
    nests, count = [], 0
    for (nest, turned), known in zip(widened(kernel), fixed_numbers(kernel), strict=True):
        nests += _nest(nest, turned, known, isa, functions)
        first_values = dict.fromkeys(functions, count) | first_values
        count += len(nest.values)
    table = [f"const ky_kernel {kernel.name} = {{{len(kernel.nests)}, (const ky_nest[]){{", *nests, "}};\n"]
    if not nests:
        table = [f"const ky_kernel {kernel.name} = {{0}};\n"]
    return Source(kernel.name, f"/* {' '.join(kernel.ops) or 'Copy'} */", functions, "\n".join(table), first_values)


def _nest(nest: Nest, turned: int, known: FixedNumbers | None, isa: Isa, functions: dict[str, str]) -> list[str]:
    plan = schedule(nest, staged=bool(turned))
    slots: dict[Slot, int] = {}
    passes, cost = [], 0
    for sweep in plan.passes:
        body = Body(nest, plan, sweep, isa, slots)
        text = "".join(f"    {line}\n" for line in body.lines(known))
        name = f"pass_{xxhash.xxh3_64_hexdigest(text.encode())}"
        costs = [COSTS.get(nest.values[number].op, 1) for number in sweep.values]
        mark = "KY_OPTIMISED\n" if max(costs, default=0) >= _WORTH_OPTIMISING and not (sweep.kept or known) else ""
        functions[name] = f"{mark}static void {name}(const ky_tile *tile) {{\n{text}}}\n"
        operands = ", ".join("{{{}, {}, {}, {}}}".format(*operand) for operand in body.operands)
        passes.append(f"        {{{name}, {sweep.kept:d}, {len(body.operands)}, (const ky_operand[]){{{operands}}}}},")
        if not sweep.kept:
            cost += sum(costs) * 16 // isa.lanes
            cost += sum(operand.size for operand in body.operands) // 2
    cost += sum(COSTS["sort"] for value in nest.values if value.op == "sort")
    rank, scalars = len(nest.axes), sum(value.op == "scalar" for value in nest.values)
    words = rank + len(nest.accesses) * (rank + 1) + scalars + (_GEOMETRY_WORDS[nest.product.op] if nest.product else 0)
    words += _PACKING_WORDS if nest.product and nest.product.encoding else 0
    reduced = sum(1 << axis for axis, letter in enumerate(nest.axes) if letter != "k")
    lines = [
        f"    {{.rank = {rank}, .row_axis = {plan.row_axis}, .reduced = {reduced}, .accesses = {len(nest.accesses)}, "
        f".scalars = {scalars}, .words = {words}, .cost = {cost},",
        f"     .pass_count = {len(passes)}, .passes = (const ky_pass[]){{",
        *passes,
        "     },",
    ]
    if routine := routine_for(nest):
        lines.append(f"     .routine = {routine_number(routine.name):#x}, /* {routine.name} */")
    if "s" in nest.axes:
        lines.append("     .sequential = 1,")
    if turned:
        lines.append(f"     .turned = {turned},")
    if slots:
        rows = ", ".join(_slot(nest, slot) for slot in slots)
        lines.append(f"     .slot_count = {len(slots)}, .slots = (const ky_slot[]){{{rows}}},")
    if nest.product and nest.product.attending:
        lines.append(f"     .product = (const ky_product *)&{_attention(nest.product, nest.product.attending)},")
    elif product := nest.product:
        fields = f"{product.op == 'Conv2D':d}, KY_{product.dtype.upper()}, {product.left}, {product.right}"
        if product.zero != NO_BUFFER:
            fields = f"{product.op == 'IntegerConv':d}, 0, {product.left}, {product.right}, .zeros = {product.zero}"
        if code := product.encoding:
            fields += f", {_decoder(code, functions)}, {code.bits}, {code.scales}, {code.zeros}"
        lines.append(f"     .product = &(const ky_product){{{fields}}},")
    return [*lines, "    },"]


def _attention(product: Product, how: Attending) -> str:
    factors = f"{{.dtype = KY_{product.dtype.upper()}, .left = {product.left}, .right = {product.right}}}"
    mask = f"{how.mask}, KY_{how.mask_dtype.upper()}{'_MASK' * (how.mask_dtype in ('bool', 'int32'))}"
    rows = ", ".join([f"{how.causal:d}", _ZEROED[how.zeroed], f"{how.logsumexp:d}", *map(str, how.backward)])
    return f"(const ky_attention){{{factors}, {how.values}, {mask}, {rows}}}"


def _decoder(code: Encoding, functions: dict[str, str]) -> str:
    """The name of the function that decodes this format."""
    name = f"decode_{code.dtype}_{code.bits}_{code.zero_form}_{code.transposed:d}"
    form = f"{code.bits}, {code.dtype == 'int8':d}, {code.transposed:d}, KY_{code.zero_form.upper()}"
    functions[name] = (
        '#include "codes.h"\nKY_OPTIMISED\n'
        f"static void {name}(const ky_codes *codes, const ky_span *span, float *to, int64_t pitch, const float *row) "
        f"{{\n    ky_decode(codes, span, to, pitch, row, (ky_format){{{form}}});\n}}\n"
    )
    return name


def _slot(nest: Nest, slot: Slot) -> str:
    value = nest.values[slot.value]
    dtype = partial_dtype(value) if slot.partial else value.dtype
    return f"{{{ITEMSIZE[dtype]}, {identity_bits(value, dtype) if slot.partial else 0:#x}}}"
