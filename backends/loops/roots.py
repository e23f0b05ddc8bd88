"""What a node's nests must write: each output, or for a concatenation or padding each region of it."""

from collections.abc import Iterator, Mapping

from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import Shape, Size, dense_strides, product
from kernelyard.lazy import NamedTuple


class Root(NamedTuple):
    """`tensor` goes to a region of `buffer`. A constant fills a region of any shape."""

    tensor: Tensor
    buffer: Tensor
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def size(self) -> Size:
        return product(self.shape)


def behind_reshapes(tensor: Tensor, producers: Mapping[Tensor, Op]) -> Tensor:
    """The tensor whose memory a chain of reshapes only renames."""
    while (op := producers.get(tensor)) and op.name == "Reshape":
        tensor = op.inputs[0]
    return tensor


def roots(tensor: Tensor, buffer: Tensor, producers: Mapping[Tensor, Op]) -> list[Root]:
    """The regions, none of them empty, that together write `tensor` to `buffer`."""
    whole = behind_reshapes(tensor, producers)
    found, stack = [], [Root(whole, buffer, whole.shape, dense_strides(whole.shape))]
    opened = set()
    while stack:
        root = stack.pop()
        op = producers.get(root.tensor)
        # A join that is used twice is not opened twice: repeating that would double the regions each time.
        if op and op.kind is Kind.JOIN and op not in opened:
            opened.add(op)
            stack += reversed(list(_concatenated(root, op) if op.name == "Concat" else _padded(root, op)))
        elif op and op.name == "Transpose" and _ends_product(op.inputs[0], producers):
            # A product is computed in its own order, so it is the store that transposes.
            x, order = op.inputs[0], op.attributes["perm"]
            strides = tuple(root.strides[order.index(axis)] for axis in range(len(order)))
            stack.append(Root(x, root.buffer, x.shape, strides, root.offset))
        elif root.size != 0:
            found.append(root)
    return found


def _ends_product(tensor: Tensor, producers: Mapping[Tensor, Op]) -> bool:
    """Whether a tensor follows element for element from a product, and has its columns."""
    seen, stack = {tensor}, [tensor]
    while stack:
        op = producers.get(stack.pop())
        if op and op.kind is Kind.PRODUCT:
            return op.output.shape[-1:] == tensor.shape[-1:]
        if op and (op.kind is Kind.ELEMENTWISE or op.name == "Reshape"):
            stack += [x for x in op.inputs if x.size == tensor.size and x not in seen]
            seen.update(op.inputs)
    return False


def _concatenated(root: Root, op: Op) -> Iterator[Root]:
    axis, offset = op.attributes["axis"], root.offset
    for part in op.inputs:
        yield Root(part, root.buffer, part.shape, root.strides, offset)
        offset = offset + part.shape[axis] * root.strides[axis]


def _padded(root: Root, op: Op) -> Iterator[Root]:
    """For each axis, the borders that earlier axes have not covered; then the inside."""
    (x, fill), offset = op.inputs, root.offset
    for axis, stride in enumerate(root.strides):
        head, tail = op.attributes["head"][axis], op.attributes["tail"][axis]
        inside, outside = x.shape[:axis], root.shape[axis + 1 :]
        yield Root(fill, root.buffer, (*inside, head, *outside), root.strides, offset)
        offset = offset + head * stride
        yield Root(fill, root.buffer, (*inside, tail, *outside), root.strides, offset + x.shape[axis] * stride)
    yield Root(x, root.buffer, x.shape, root.strides, offset)
