"""Writes a nest with a product: `tl.dot` over the depth, then the nest's values on the finished tile."""

from kernelyard.backends.loops.kernel import Nest, Product
from kernelyard.backends.triton.body import Body, digits
from kernelyard.backends.triton.spellings import decoded
from kernelyard.backends.triton.tiling import Tiling

# Programs that run together take this many tiles down a column before the next, and share operands in the cache.
_BAND = 8

# A convolution's left operand is never built: each element is read from the image, or is padding.
_WINDOW_ORIGIN = (
    "y0 = row // result_width % result_height * stride_y - top",
    "x0 = row % result_width * stride_x - margin",
    "group = left + left_offset + matrix * left_batch",
    "image = group + row // result_width // result_height * height * width * channels",
)
_WINDOW_READ = (
    "y = y0 + across // left_batch // window_width * dilation_y",
    "x = x0 + across // left_batch % window_width * dilation_x",
    "seen = m0 & (across < depth) & (y >= 0) & (y < height) & (x >= 0) & (x < width)",
    "a = tl.load(image + ((y * width + x) * channels + across % left_batch), mask=seen, other=0)",
)
_TAPS_LAST = (
    "right + right_offset + matrix * right_batch"
    " + (column * right_columns + down % left_batch * right_depth + down // left_batch)"
)


def product_stage(nest: Nest, product: Product, tiling: Tiling) -> list[str]:
    """The statements of one program, which computes a tile of one matrix, or of one group of a convolution."""
    height, width, deep = tiling.blocks
    last, convolves = len(nest.axes) - 1, product.op == "Conv2D"
    body = Body(nest, tiling, (height, width), {axis: int(axis == last) for axis in range(last + 1)})
    body.write(
        "matrix = program // (row_tiles * column_tiles)",
        "tile = program % (row_tiles * column_tiles)",
        f"band = tile // (column_tiles * {_BAND}) * {_BAND}",
        f"band_tiles = tl.minimum(row_tiles - band, {_BAND})",
        "within = tile - band * column_tiles",
        f"row = (band + within % band_tiles) * {height} + {body.lanes(0)}",
        f"column = within // band_tiles * {width} + {body.lanes(1)}",
        "m0 = row < rows",
        "m1 = column < columns",
        *(_WINDOW_ORIGIN if convolves else ()),
        f"product = tl.full([{height}, {width}], 0.0, tl.float32)",
    )
    with body.block(f"for start in range(0, depth, {deep})"):
        body.write(f"across = start + tl.arange(0, {deep})[None, :]", f"down = start + tl.arange(0, {deep})[:, None]")
        left = _element("left", tiling.factors[0].dense, rows="row", depth="across")
        body.write(*(_WINDOW_READ if convolves else [f"a = tl.load({left}, mask=m0 & (across < depth), other=0)"]))
        right = _element("right", tiling.factors[1].dense, depth="down", columns="column")
        if convolves and tiling.factors[1].dense != "depth":
            right = _TAPS_LAST
        body.write(f"b = tl.load({right}, mask=m1 & (down < depth), other=0)")
        precision = ', input_precision="ieee"' if product.dtype == "float32" else ""
        # Where the default precision is TensorFloat-32, that holds a bfloat16 exactly.
        a, b = (decoded(name, "bfloat16") if product.dtype == "bfloat16" else name for name in "ab")
        body.write(f"product = tl.dot({a}, {b}, product{precision})")
    # Matrices follow one another down the rows; a convolution's groups lie side by side.
    line = "row" if convolves else "(matrix * rows + row)"
    for axis, digit in digits(line, {axis: f"n{axis}" for axis in range(last)}).items():
        body.define(f"i{axis}", digit)
    body.define(f"i{last}", "matrix * columns + column" if convolves else "column")
    body.store(nest.stores)
    return body.lines


def _element(side: str, dense: str, **indices: str) -> str:
    terms = [index if size == dense else f"{index} * {side}_{size}" for size, index in indices.items()]
    if dense == "panel":
        first = "column // panel * panel"
        terms = [f"{first} * depth", f"down * tl.minimum(panel, columns - {first})", "column % panel"]
    start = f"{side}_offset + matrix // inner * {side}_outer + matrix % inner * {side}_batch"
    return f"{side} + ({start}) + ({' + '.join(terms)})"
