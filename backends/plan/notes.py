"""What a plan keeps of each launch for the profiler. It is one compressed string, which nothing else decodes."""

import binascii
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Node, Op
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import Dynamic, Size, Symbol, derive, product
from kernelyard.backends.loops.kernel import NO_BUFFER, Binding, Kernel
from kernelyard.lazy import NamedTuple

_COUNTED_BY_INPUT = (Kind.REDUCTION, Kind.SCAN, Kind.SCATTER, Kind.SORT)
_IN_BYTES = {"BlockMatMul": "uint8"}
"""The products that round their floats first."""
_COPIES = ("Cast", "BitCast", "SegmentPut")


class Note(NamedTuple):
    """A sum of dynamic sizes may be too long to be a size, so the amounts are lists of terms."""

    ops: Sequence[str]
    nodes: Sequence[str]
    inputs: Sequence[tuple[str, Sequence[Size]]]
    """Each one's dtype and shape."""
    outputs: Sequence[tuple[str, Sequence[Size]]]
    arithmetic: str
    """The dtype that its products multiply; float32 if it has none."""
    flops: Sequence[Size]
    buffers: Sequence[Sequence[Size]]
    """For each of the launch's slots: its bytes and then, if it may be used only in part, those of each access."""


def note_for(node: Node, kernel: Kernel, binding: Binding) -> Note:
    """An op that a pass made has no origin, and goes by its primitive's name. Views and slices come last."""
    working = {op.origin or op for op in node.ops if op.kind is not Kind.VIEW and op.name != "Window"}
    stated = {op.origin or op: op for op in sorted(node.ops, key=lambda op: (op.origin or op) not in working)}
    made = {op.output for op in node.ops}
    read = dict.fromkeys(x for op in node.ops for x in op.inputs if x not in made and not x.is_scalar)
    return Note(
        [it.name for it in stated],
        list(dict.fromkeys((op.origin and op.origin.node) or op.output.name for op in stated.values())),
        [(x.dtype, x.shape) for x in read],
        [(y.dtype, y.shape) for y in node.outputs],
        next((_IN_BYTES.get(it.op, it.dtype) for nest in kernel.nests if (it := nest.product)), "float32"),
        _flops(node.ops, kernel, binding),
        _buffers(kernel, binding),
    )


def _flops(ops: Iterable[Op], kernel: Kernel, binding: Binding) -> list[Size]:
    """Two for each step of a product, and one for each element that any other arithmetic takes."""
    counts: Counter[Size] = Counter()
    for op in ops:
        if (kind := op.kind) is Kind.ELEMENTWISE or kind in _COUNTED_BY_INPUT:
            counts[(op.output if kind is Kind.ELEMENTWISE else op.inputs[0]).size] += op.name not in _COPIES
    for nest, bound in zip(kernel.nests, binding.nests, strict=True):
        if it := bound.geometry:
            counts[product((it.batch, it.rows, it.columns, it.depth))] += 2
        elif (shape := bound.attention) and nest.product and nest.product.attending:
            depth = 5 * shape.features if shape.upstream else shape.features + shape.value_features
            for pairs in _twice_the_pairs(shape.queries, shape.keys, nest.product.attending.causal):
                counts[product((shape.batch, shape.heads, pairs, depth))] += 1
    return [size * count for size, count in counts.items() if count]


def _twice_the_pairs(queries: Size, keys: Size, causal: bool) -> list[Size]:
    """Of a query and a key that it may see."""
    if not causal:
        return [2 * queries * keys]
    side = queries if queries == keys else derive("min", queries, keys)
    return [side * side, side, *([] if side == queries else [2 * derive("sub", queries, side) * keys])]


def _buffers(kernel: Kernel, binding: Binding) -> list[list[Size]]:
    """A lookup or a slice reads little of a large array."""
    parts: defaultdict[int, list[Size]] = defaultdict(list)
    for nest, bound in zip(kernel.nests, binding.nests, strict=True):
        gathered = {value.source for value in nest.values if value.op == "gather"}
        for number, (buffer, _, steps) in enumerate(nest.accesses):
            if buffer != NO_BUFFER:
                moving = [
                    size for size, step in zip(bound.sizes, steps, strict=True) if step != "0" or number in gathered
                ]
                parts[buffer].append(product(moving))
    for nest, bound in zip(kernel.nests, binding.nests, strict=True):
        operands, taken = nest.product.buffers if nest.product else (), list[Size]()
        if it := bound.attention:  # its keys and values may be the start of a long cache
            keys = it.batch * it.key_heads * it.keys
            taken = [it.batch * it.heads * it.queries * it.features, keys * it.features, keys * it.value_features]
        for buffer, size in zip_longest(operands, taken):
            parts[buffer].append(binding.buffers[buffer].size if size is None else size)
    return [
        [size * ITEMSIZE[x.dtype] for size in (x.size, *(() if x.size in parts[number] else parts[number]))]
        for number, x in enumerate(binding.buffers)
    ]


def pack(notes: Sequence[Note]) -> str:
    """Base64 of zlib of JSON: the notes, and then the dynamic sizes that they refer to by number."""
    numbers: dict[Dynamic, int] = {}

    def numbered(size: Dynamic) -> dict[str, int]:
        if size not in numbers:
            for argument in (it for factor in size.symbols for it in factor.arguments if isinstance(it, Dynamic)):
                numbered(argument)
            numbers[size] = len(numbers)
        return {"size": numbers[size]}

    encode = json.JSONEncoder(separators=(",", ":"), default=numbered, check_circular=False).encode
    first = encode(notes)
    sizes = [[size.coefficient, [[it.spelling, it.function, it.arguments] for it in size.symbols]] for size in numbers]
    text = "\n".join([first, *map(encode, sizes)])
    # The smaller window and tables are quicker to set up, which counts for a build of many small inputs.
    packer = zlib.compressobj(1, wbits=14, memLevel=4)
    return binascii.b2a_base64(packer.compress(text.encode()) + packer.flush(), newline=False).decode()


def unpack(packed: str) -> list[Note]:
    """Raises `zlib.error`, or one of `stored.MALFORMED`."""
    first, *lines = zlib.decompress(binascii.a2b_base64(packed)).splitlines()
    sizes: list[Dynamic] = []

    def decode(line: bytes) -> Any:
        return json.loads(line, object_hook=lambda it: sizes[it["size"]])

    for coefficient, factors in map(decode, lines):
        sizes.append(Dynamic(coefficient, tuple(Symbol(name, how, tuple(given)) for name, how, given in factors)))
    return [Note(*it) for it in decode(first)]
