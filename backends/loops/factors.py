"""How a product reads its operands: where they lie, behind the views that its strides can express."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product as pairs

from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import PLACES, Kind
from kernelyard.backends.ir.shapes import SCALE_BYTES
from kernelyard.backends.ir.sizes import Shape, Size, dense_strides, derive, product, quotient
from kernelyard.backends.loops import index
from kernelyard.backends.loops.index import Index, NotFusible
from kernelyard.backends.loops.kernel import Geometry
from kernelyard.backends.loops.roots import behind_reshapes
from kernelyard.lazy import NamedTuple

_MOST_VIEWS = 8


class View(NamedTuple):
    """Where in `source` each element of an operand lies."""

    source: Tensor
    at: Index
    offset: Size = 0


class _Matrices(NamedTuple):
    """An operand's strides. Its batch may be `inner` matrices, again and again."""

    view: View
    inner: Size | None
    outer: Size
    strides: tuple[Size, Size, Size]


def factors(op: Op, producers: Mapping[Tensor, Op]) -> tuple[tuple[Tensor, ...], Geometry]:
    """The tensors that must be in memory for a product, and its sizes and strides in them."""
    if op.name in PLACES:
        return _places(op)
    left, right = (list(views_of(operand, producers))[::-1] for operand in op.inputs[:2])
    if op.name in ("IntegerConv", "BlockMatMul"):
        return _product_in_panels(op, left)
    if op.name == "IntegerMatMul":
        plain = Op(op.name, op.inputs[:2], dict.fromkeys(("panel", "transpose_a", "transpose_b"), 0), op.output)
        (sources, geometry), (_, b, zeros) = _matrix_product(plain, left, right), op.inputs
        return (*sources, zeros), geometry._replace(packing=(128 * (b.dtype == "uint8"), int(zeros.size != 2)))
    if op.name == "FilterGradient":
        return _filter_gradient(op, left, right)
    if op.name == "PackedMatMul":
        return _packed_product(op, left, right)
    return _convolution(op, left, right) if op.name == "Conv2D" else _matrix_product(op, left, right)


def views_of(tensor: Tensor, producers: Mapping[Tensor, Op]) -> Iterator[View]:
    """The operand itself, then ever further back."""
    yield (view := View(behind_reshapes(tensor, producers), index.flat(tensor.size)))
    with suppress(NotFusible):
        for _ in range(_MOST_VIEWS):
            op = producers.get(view.source)
            if not op or not (op.kind is Kind.VIEW or op.name == "Window") or 0 in (op.output.size, op.inputs[0].size):
                return
            at = index.remap(view.at, index.viewed(op))
            yield (view := View(behind_reshapes(op.inputs[0], producers), at, op.attributes.get("offset", 0)))
            if op.name == "Window":  # its positions need not follow its operand's axes
                return


def _matrices(operand: Tensor, view: View, transposed: bool) -> _Matrices | None:
    """None unless each matrix has one stride down and another along, of which one is 1."""
    height, width = operand.shape[-2:]
    area = height * width
    along: Size
    if view.at == index.flat(operand.size):
        inner, batch, outer, down, along = None, area, area, width, 1
    else:
        extra = index.cuts(view.at) - {1, width, area, operand.size}
        cut = next(iter(extra), area)
        inner = quotient(cut, area) if extra else None
        if len(extra) > 1 or (extra and inner is None):
            return None
        batch, outer = index.stride_at(view.at, area), index.stride_at(view.at, cut)
        down, along = (index.stride_at(view.at, at) if size != 1 else 1 for at, size in ((width, height), (1, width)))
        if 1 not in (down, along):
            return None
    if len(operand.shape) == 2:
        batch = outer = 0
    return _Matrices(view, inner, outer, (batch, along, down) if transposed else (batch, down, along))


def _matrix_product(op: Op, lefts: list[View], rights: list[View]) -> tuple[tuple[Tensor, Tensor], Geometry]:
    panel = op.attributes["panel"]
    sides = zip(op.inputs, (lefts, rights[-1:] if panel else rights), ("transpose_a", "transpose_b"), strict=True)
    ways = ([it for view in views if (it := _matrices(x, view, op.attributes[flag]))] for x, views, flag in sides)
    a, b = next((a, b) for a, b in pairs(*ways) if a.inner is None or b.inner in (None, a.inner))
    inner = a.inner or b.inner or 1
    left_outer, right_outer = (it.outer if it.inner else it.outer * inner for it in (a, b))
    *batches, rows, columns = op.output.shape
    depth = op.inputs[0].shape[-2 if op.attributes["transpose_a"] else -1]
    placing = (inner, left_outer, right_outer, a.view.offset, b.view.offset)
    geometry = Geometry(product(batches), rows, columns, depth, a.strides, b.strides, panel, placing)
    return (a.view.source, b.view.source), geometry


def _packed_product(op: Op, lefts: list[View], rights: list[View]) -> tuple[tuple[Tensor, ...], Geometry]:
    x, codes, scales, zeros = op.inputs
    transposed, per_byte, form = op.attributes["transpose_b"], 8 // op.attributes["bits"], op.attributes["zero_form"]

    def strides(pitch: Size, step: Size) -> tuple[Size, Size]:
        return (step, pitch) if transposed else (pitch, step)

    def spread(shape: Shape, pitch: Size) -> tuple[Size, Size]:
        return strides(0 if shape[0] == 1 else pitch, int(shape[1] != 1))

    a = next(it for view in lefts if (it := _matrices(x, view, False)) and not it.inner)
    ways = (it for view in rights if (it := _matrices(codes, view, False)) and not it.inner)
    b = next(it for it in ways if it.strides[2] == 1 and isinstance(it.strides[1], int) and it.strides[1] > 0)
    zero_shape = {"packed": scales.shape, "float": zeros.shape, "levels": (1, 1)}[form]
    zero_strides = spread(zero_shape, zeros.shape[-1] * (per_byte if form == "packed" else 1))
    rows, columns = op.output.shape
    right, placing = (0, *strides(b.strides[1] * per_byte, 1)), (1, 0, 0, a.view.offset, b.view.offset * per_byte)
    packing = (op.attributes["block_size"], *spread(scales.shape, scales.shape[1]), *zero_strides)
    geometry = Geometry(1, rows, columns, x.shape[1], a.strides, right, 0, placing, (), packing)
    return (a.view.source, b.view.source, scales, zeros), geometry


def _places(op: Op) -> tuple[tuple[Tensor, ...], Geometry]:
    """Its operands are dense. A lone one stands on both sides."""
    x, (*rows, count), how = op.inputs[0], op.output.shape, op.attributes
    classes = x.shape[1] if op.name == "Suppression" else 1
    form = x.shape[-1], classes, int(how.get("descending") or how.get("thresholded", False))
    geometry = Geometry(1, product(rows), count, 0, (0, 0, 0), (0, 0, 0), 0, (1, 0, 0, 0, 0), (), form)
    return (x, *(op.inputs[1:] or op.inputs)), geometry


def _filter_gradient(op: Op, images: list[View], gradients: list[View]) -> tuple[tuple[Tensor, ...], Geometry]:
    """With the geometry of its convolution."""
    (x, dy), how = op.inputs, op.attributes
    a, b = (next(it for it in views if it.at == index.flat(y.size)) for views, y in ((images, x), (gradients, dy)))
    groups, filters, depth = how["groups"], dy.shape[3] // how["groups"], product(op.output.shape[:3])
    window = (*x.shape[1:], *dy.shape[1:3], *how["window"], *how["stride"], *how["dilation"], *how["padding"])
    left, placing = (op.output.shape[0], 0, 1), (1, 0, 0, a.offset, b.offset)
    geometry = Geometry(groups, product(dy.shape[:3]), filters, depth, left, (0, 0, 0), 0, placing, window)
    return (a.source, b.source), geometry


def _convolution(op: Op, images: list[View], filters: list[View]) -> tuple[tuple[Tensor, ...], Geometry]:
    x, weights, *encoding = op.inputs
    groups, pads = op.attributes["groups"], op.attributes["pads"]
    *pixels, count = op.output.shape
    assert isinstance(count, int)
    columns, depth, taps = count // groups, dense_strides(weights.shape)[0], product(weights.shape[1:3])
    dense = index.flat(weights.size)
    taps_last = index.remap(dense, index.strided((count, taps, weights.shape[3]), (depth, 1, taps)))
    a = next(view for view in images if view.at == index.flat(x.size))
    b = next(view for view in filters if view.at == dense or (view.at == taps_last and not encoding))
    window = (*x.shape[1:], *pixels[1:], *weights.shape[1:3], *op.attributes["stride"], *op.attributes["dilation"])
    left, right = (weights.shape[3], 0, 1), (columns * depth, 1 if b.at == dense else taps, depth)
    placing = (1, left[0], right[0], a.offset, b.offset)
    geometry = Geometry(groups, product(pixels), columns, depth, left, right, 0, placing, (*window, pads[0], pads[2]))
    return (a.source, b.source, *encoding), geometry._replace(packing=(depth, 0, 1, 0, 1) if encoding else ())


def _product_in_panels(op: Op, lefts: list[View]) -> tuple[tuple[Tensor, ...], Geometry]:
    (x, panels, *zero), how = op.inputs, op.attributes
    a, groups = next(view for view in lefts if view.at == index.flat(x.size)), how.get("groups", 1)
    *pixels, count = op.output.shape
    channels, panel = x.shape[-1], panels.shape[1]
    window: Shape = ()
    assert isinstance(count, int) and isinstance(channels, int) and isinstance(panel, int)
    if op.name == "IntegerConv":
        window = (*x.shape[1:], *pixels[1:], *how["window"], *how["stride"], *how["dilation"], *how["pads"][::2])
        form = [how["depthwise"], how["centred"], how["mild"]]
    else:
        form = [how["bits"], how["block_size"], list(SCALE_BYTES).index(how["scale_dtype"]), how["has_zeros"]]
    sizes = groups, product(pixels), count // groups, channels // groups * product(how.get("window", ()))
    placing = 1, channels // groups, derive("div", panels.size, groups), a.offset, 0
    geometry = Geometry(*sizes, (0, channels, 1), (0, 0, 0), panel, placing, window, tuple(map(int, form)))
    return (a.source, panels, *zero), geometry
