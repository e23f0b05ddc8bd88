"""Finds a graph's dynamic dimensions from the shapes of its arguments."""

from collections.abc import Sequence

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.control import has_control
from kernelyard.backends.ir.graph import Control, Graph, Op, Tensor, check_limits, primitives
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Dynamic, Resolved, is_late, resolve


def shape_at(tensor: Tensor, dimensions: dict[str, int]) -> tuple[int, ...]:
    """A tensor's shape, with dynamic sizes resolved."""
    return tuple([resolve(size, dimensions) for size in tensor.shape])


def dimension_names(graph: Graph) -> list[str]:
    """The names of the inputs' dynamic dimensions."""
    return list(dict.fromkeys(str(size) for x in graph.inputs for size in x.shape if isinstance(size, Dynamic)))


def bind_dimensions(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The dynamic dimensions for arguments of these shapes, once every op is known to accept them."""
    dimensions: dict[str, int] = {}
    for tensor, shape in zip(graph.inputs, shapes, strict=True):
        for size, given in zip(tensor.shape, shape, strict=False):
            if isinstance(size, Dynamic):
                dimensions.setdefault(str(size), given)
        if len(shape) != len(tensor.shape) or shape != shape_at(tensor, dimensions):
            known = [f"{size} = {dimensions[str(size)]}" for size in tensor.shape if str(size) in dimensions]
            where = f" with {', '.join(known)}" if known and len(shape) == len(tensor.shape) else ""
            raise InputError(f"input {tensor.name!r} has shape {list(shape)}, not {list(tensor.shape)}{where}")
    if dimensions:
        sizes = Resolved(dimensions)
        for op in early_ops(graph) if has_control(graph) else primitives(graph.ops):
            check_op(op, sizes)
    return dimensions


def has_late_sizes(op: Op) -> bool:
    return is_late((op.output.shape, *[x.shape for x in op.inputs], *op.attributes.values()))


def early_ops(graph: Graph) -> list[Op]:
    """The primitives that always run, at sizes that the inputs decide. Only these can be checked before a call."""
    return [op for op in primitives(graph.ops) if not isinstance(op, Control) and not has_late_sizes(op)]


def check_op(op: Op, sizes: Resolved) -> None:
    """Refuse sizes that a primitive does not accept."""
    try:
        operands = [sizes.each(tensor.shape) for tensor in op.inputs]
        check_limits(op.output.dtype, PRIMITIVES[op.name].shape(*operands, **op.attributes_at(sizes)))
    except InputError as error:
        raise InputError(f"the arguments do not fit {op.name} {op.output.name!r}: {error}") from None
