"""A plan's frame: the memory that its slots take, for one set of sizes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dimensions import bind_dimensions, check_op
from kernelyard.backends.ir.dtypes import ITEMSIZE, numpy_dtype
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.sizes import Dynamic, Resolved, Shape, is_late
from kernelyard.backends.plan.arena import pack
from kernelyard.backends.plan.instructions import CheckShapes, CheckSize, Copy, Launch, Plan
from kernelyard.backends.plan.lifetimes import last_uses, slots_of
from kernelyard.lazy import NamedTuple


class ArrayType(NamedTuple):
    """An array's dtype and shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class LateType(NamedTuple):
    """A result whose shape is known only once the call has run."""

    dtype: str
    shape: Shape


class Frame(NamedTuple):
    """The instructions stay in the plan, and take their dynamic sizes from `dimensions`."""

    plan: Plan
    dimensions: Mapping[str, int]
    inputs: tuple[ArrayType, ...]
    results: tuple[ArrayType | LateType | Array, ...]
    """What each call allocates or, for a placeholder, the array that it returns."""
    constants: tuple[Array, ...]
    offsets: tuple[int, ...]
    """Of the temporaries, in an arena of `arena` bytes."""
    arena: int
    late: frozenset[int] = frozenset()
    """The slots whose memory is found as the call runs."""


def varies(value: object) -> bool:
    """Whether nested tuples hold a dynamic size."""
    if isinstance(value, tuple):
        for item in value:
            if type(item) is not int and varies(item):
                return True
    return isinstance(value, Dynamic)


def checked_dimensions(plan: Plan, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The dynamic dimensions for arguments of these shapes. `InputError` if they fail one of the plan's checks."""
    # An input that became a weight still has its say in the dimensions.
    fixed = {x: x.value.shape for x in plan.constants if x.value is not None and x.value.ndim and varies(x.shape)}
    dimensions = bind_dimensions(Graph((*fixed, *plan.inputs), (), (), {}), [*fixed.values(), *shapes])
    # These come first, since they speak in the model's own terms.
    sizes = Resolved(dimensions)
    for size, message in plan.only(CheckSize):
        if sizes[size] > 0:
            raise InputError(message)
    for check in plan.only(CheckShapes) if dimensions else ():
        check_op(check.op, sizes)
    return dimensions


def frame_for(plan: Plan, shapes: Sequence[tuple[int, ...]]) -> Frame:
    """The frame for arguments of these shapes. `InputError` if the plan does not hold for them."""
    dimensions = checked_dimensions(plan, shapes)
    resolved = Resolved(dimensions)

    def array_type(tensor: Tensor) -> ArrayType:
        numpy_dtype(tensor.dtype)  # so that a backend can name it to NumPy
        return ArrayType(tensor.dtype, resolved.each(tensor.shape))

    def result(place: int, tensor: Tensor) -> ArrayType | LateType | Array:
        if is_late(tensor.shape):
            numpy_dtype(tensor.dtype)
            return LateType(tensor.dtype, tensor.shape)
        if place not in plan.placeholders:
            return array_type(tensor)
        return np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), resolved.each(tensor.shape))

    def dense(constant: Tensor) -> Array:
        assert constant.value is not None
        value = constant.value
        if constant.shape and not value.ndim:
            return np.full(resolved.each(constant.shape), value)
        return value if value.flags.c_contiguous else value.copy("C")

    results = tuple(result(*it) for it in enumerate(plan.results))
    inputs, constants = tuple(map(array_type, plan.inputs)), tuple(map(dense, plan.constants))
    if not plan.has_control:
        return Frame(plan, dimensions, inputs, results, constants, *_packed(plan, resolved))
    late = {slot for slot, size in enumerate(plan.temporaries, plan.first_temporary) if is_late(size)}
    late |= {slot for slot, it in enumerate(results, len(inputs)) if isinstance(it, LateType)}
    return Frame(plan, dimensions, inputs, results, constants, *packed_with_control(plan, dimensions), frozenset(late))


def _packed(plan: Plan, resolved: Resolved) -> tuple[tuple[int, ...], int]:
    launches = plan.only(Launch)
    sizes = dict(enumerate(resolved.each(plan.temporaries), plan.first_temporary))
    last_use = {slot: number for number, launch in enumerate(launches) for slot in launch.slots}
    last_use |= {copy.source: len(launches) for copy in plan.only(Copy)}
    offsets, arena = pack([(launch.slots, launch.device) for launch in launches], sizes, last_use)
    return tuple(offsets[slot] for slot in sizes), arena


def packed_with_control(plan: Plan, dimensions: Mapping[str, int]) -> tuple[tuple[int, ...], int]:
    """The temporaries' offsets, and the arena's size, for launches that run one at a time."""
    temporaries = dict(enumerate(plan.temporaries, plan.first_temporary))
    resolved = Resolved(dimensions)
    sizes = {slot: resolved[size] for slot, size in temporaries.items() if not is_late(size)}
    last_use, used = last_uses(plan.instructions), [dict.fromkeys(slots_of(it)) for it in plan.instructions]
    for slot, place in last_use.items():
        used[place][slot] = None
    offsets, arena = pack([(list(slots), None) for slots in used], sizes, last_use)
    return tuple(offsets.get(slot, 0) for slot in temporaries), arena
