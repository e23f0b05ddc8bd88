"""Constant weights in the layout that a target's kernels read, and a plan's constants as one file."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from kernelyard.backends.ir.dimensions import shape_at
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.loops.kernel import Geometry, Product
from kernelyard.backends.plan.assemble import Step
from kernelyard.backends.plan.instructions import CheckShapes, Instruction, Plan
from kernelyard.lazy import NamedTuple

_LINE, _CHUNK = 64, 2**18


class Packing(NamedTuple):
    """How a product would rather have its constants. Its kernel stays the same, and is told by the `geometry`."""

    geometry: Geometry
    buffers: tuple[int, ...]
    """The kernel's buffers that are replaced: the weights, and then any that go with them."""
    pack: Callable[..., Sequence[Array]]
    """Given their values and then the `arguments`, gives an array for each. A strided view saves a copy."""
    arguments: tuple[Hashable, ...] = ()


Packer: TypeAlias = Callable[[Product, Geometry, Sequence[Tensor]], Packing | None]
"""Is also given the tensors in the kernel's buffers."""


class _Wish(NamedTuple):
    step: int
    nest: int
    packing: Packing
    tensors: tuple[Tensor, ...]

    @property
    def layout(self) -> Hashable:
        return self.packing.pack, self.packing.arguments, *[(_memory(x), x.shape) for x in self.tensors]


def packed(steps: Sequence[Step], packer: Packer) -> list[Step]:
    """The steps with their weights packed, but for those that are read in two ways, and would be held twice."""
    wishes: defaultdict[Hashable, list[_Wish]] = defaultdict(list)
    for wish in _wishes(steps, packer):
        wishes[_memory(wish.tensors[0])].append(wish)
    readers = Counter(_memory(x) for step in steps for x in step.binding.buffers if wishes and _is_array(x))
    result = list(steps)
    for weights, its in wishes.items():
        if len(its) == readers[weights] and len({wish.layout for wish in its}) == 1:
            tensors = _pack(its[0])
            for wish in its:
                result[wish.step] = _granted(result[wish.step], wish, tensors)
    return result


def _wishes(steps: Sequence[Step], packer: Packer) -> Iterator[_Wish]:
    for number, step in enumerate(steps):
        nests, buffers = step.kernel.nests, step.binding.buffers
        for place, (nest, bound) in enumerate(zip(nests, step.binding.nests, strict=True)):
            if not (nest.product and bound.geometry and _is_array(buffers[nest.product.right])):
                continue
            if packing := packer(nest.product, bound.geometry, buffers):
                uses = [access.buffer for it in nests for access in it.accesses]
                uses += [buffer for it in nests if it.product for buffer in it.product.buffers]
                if all(uses.count(it) == 1 and buffers[it].value is not None for it in packing.buffers):
                    yield _Wish(number, place, packing, tuple(buffers[it] for it in packing.buffers))


def _is_array(tensor: Tensor) -> bool:
    return tensor.value is not None and tensor.value.ndim > 0 and tensor.value.size > 0


def _value(constant: Tensor) -> Array:
    return np.asarray(constant.value, numpy_dtype(constant.dtype))


def _memory(constant: Tensor) -> Hashable:
    """The same for constants that only give the same bytes other names or shapes."""
    value = constant.value
    assert value is not None
    dense = value.ndim and value.flags.c_contiguous and value.dtype == numpy_dtype(constant.dtype)
    return (value.ctypes.data, value.nbytes, constant.dtype) if dense else constant


def _distinct(tensors: Iterable[Tensor]) -> dict[Hashable, Array]:
    return {_memory(x): _value(x) for x in tensors if x.value is not None}


def _pack(wish: _Wish) -> list[Tensor]:
    values = (np.require(np.broadcast_to(_value(x), shape_at(x, {})), requirements="C") for x in wish.tensors)
    arrays = wish.packing.pack(*values, *wish.packing.arguments)
    return [Tensor(x.name, it.dtype.name, it.shape, it) for x, it in zip(wish.tensors, arrays, strict=True)]


def _granted(step: Step, wish: _Wish, tensors: Sequence[Tensor]) -> Step:
    new, nests = dict(zip(wish.packing.buffers, tensors, strict=True)), list(step.binding.nests)
    nests[wish.nest] = nests[wish.nest]._replace(geometry=wish.packing.geometry)
    buffers = tuple(new.get(number, x) for number, x in enumerate(step.binding.buffers))
    return replace(step, binding=replace(step.binding, buffers=buffers, nests=tuple(nests)))


def constant_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of a file that holds the constants among these."""
    return sum(map(_padded, _distinct(tensors).values()))


def _padded(value: Array) -> int:
    return value.nbytes + -value.nbytes % _LINE


def constants_file(plan: Plan) -> Iterator[bytes | memoryview]:
    """The plan's constants, each dense and on a line of its own, in pieces that the CPU's cache can hold."""
    for value in _distinct(plan.constants).values():
        rows = value.reshape(-1) if value.flags.c_contiguous else value
        count = max(1, _CHUNK * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), count):
            yield _dense(rows[start : start + count]).reshape(-1).view(np.uint8).data
        yield bytes(_padded(value) - value.nbytes)


def with_constants_in(plan: Plan, file: Array) -> Plan:
    """The plan whose constants are views of its `constants_file`, and which holds no others."""
    values = _distinct(plan.constants)
    offsets = dict(zip(values, accumulate(map(_padded, values.values()), initial=0), strict=False))
    views = (np.ndarray(_value(x).shape, numpy_dtype(x.dtype), file, offsets[_memory(x)]) for x in plan.constants)
    constants = tuple(replace(x, value=it) for x, it in zip(plan.constants, views, strict=True))
    return plan._replace(constants=constants, instructions=tuple(map(_without_values, plan.instructions)))


def _without_values(it: Instruction) -> Instruction:
    if not isinstance(it, CheckShapes):
        return it
    return CheckShapes(
        replace(it.op, inputs=tuple(x if x.value is None else replace(x, value=None) for x in it.op.inputs))
    )


def with_dense_constants(plan: Plan) -> Plan:
    """Otherwise each frame would hold a copy of those that are strided."""
    dense = (x if _value(x).flags.c_contiguous else replace(x, value=_dense(_value(x))) for x in plan.constants)
    return plan._replace(constants=tuple(dense))


def _dense(value: Array) -> Array:
    """NumPy copies a short last axis far sooner as one element."""
    if value.flags.c_contiguous or value.strides[-1] != value.itemsize:
        return np.ascontiguousarray(value)
    return np.ascontiguousarray(value.view(f"V{value.shape[-1] * value.itemsize}")).view(value.dtype)
