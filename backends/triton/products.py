"""Writes a nest with a product: a loop over the depth, then the nest's values on the finished tile."""

from kernelyard.backends.loops.kernel import Encoding, Nest, Product
from kernelyard.backends.triton.body import Body, digits, masked
from kernelyard.backends.triton.tiling import Tiling

# Programs that run together take this many tiles down a column before the next, and share operands in the cache.
_BAND = 8

# A convolution's left operand is never built: each element is read from the image, or is padding.
_WINDOW_ORIGIN = (
    "y0 = row // result_width % result_height * stride_y - top",
    "x0 = row % result_width * stride_x - margin",
    "pixel = ((row // result_width // result_height * height + y0) * width + x0) * channels",
)
_INSIDE = "m0 & (y0 + dy >= 0) & (y0 + dy < height) & (x0 + dx >= 0) & (x0 + dx < width)"


def product_stages(nest: Nest, product: Product, tiling: Tiling) -> list[list[str]]:
    """A product whose depth is cut into chunks takes a second launch, which adds them up in order."""
    if tiling.mode == "grouped":
        return [_grouped(nest, tiling)]
    height, width, _ = tiling.blocks
    body = product_body(nest, tiling, height, width)
    if tiling.chunks == 1:
        _multiply(body, product)
        return [_finished(body, product)]
    body.write(f"chunk = program % {tiling.chunks}", f"program = program // {tiling.chunks}")
    _multiply(body, product)
    body.write(f"tl.store({_partial(tiling)}, product, mask=m0)")
    return [body.lines, _summed(nest, product, tiling)]


def product_body(nest: Nest, tiling: Tiling, height: int, width: int) -> Body:
    """The tile's columns are the nest's last axis, and its rows all the others."""
    last = len(nest.axes) - 1
    return Body(nest, tiling, (height, width), {axis: int(axis == last) for axis in range(last + 1)})


def _multiply(body: Body, product: Product) -> None:
    """Leaves in `product` a tile of one matrix, or of one group of a convolution."""
    tiling, convolves = body.tiling, product.op == "Conv2D"
    height, width, deep = tiling.blocks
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
    starts = f"range(0, depth, {deep})"
    if tiling.chunks > 1:
        body.write(f"share = tl.cdiv(depth, {deep * tiling.chunks}) * {deep}")
        starts = f"range(chunk * share, tl.minimum(chunk * share + share, depth), {deep})"
    with body.block(f"for start in {starts}"):
        body.write(f"across = start + tl.arange(0, {deep})[None, :]", f"down = start + tl.arange(0, {deep})[:, None]")
        left, right = _window(body) if convolves else _matrices(tiling)
        for name, (pointer, inside), place in (("a", left, "across"), ("b", right, "down")):
            conditions = [inside] if tiling.even else [inside, f"({place} < depth)"]
            if name == "b" and product.encoding:
                body.write(*_decoded(product.encoding, masked(conditions)))
            else:
                body.write(f"{name} = tl.load({pointer}{masked(conditions)}, other=0)")
        precision = ', input_precision="ieee"' if product.dtype == "float32" else ""
        body.write(f"product = tl.dot(a, b, product{precision})")


def _matrices(tiling: Tiling) -> list[tuple[str, str]]:
    """Each operand's pointers, and which of them are inside it."""
    return [
        (_element("left", tiling.factors[0].dense, rows="row", depth="across"), "m0"),
        (_element("right", tiling.factors[1].dense, depth="down", columns="column"), "m1"),
    ]


def _decoded(code: Encoding, mask: str) -> list[str]:
    """Leaves in `b` a tile of quantised weights as floats, with 0 outside them."""
    per_byte, half = 8 // code.bits, 2 ** (code.bits - 1)

    def field(pointer: str, place: str) -> str:
        byte = f"tl.load({pointer} + {place} // {per_byte}{mask}, other=0).to(tl.int32)"
        unsigned = f"({byte} >> {place} % {per_byte} * {code.bits} & {2 * half - 1})"
        return f"(({unsigned} ^ {half}) - {half})" if code.dtype == "int8" else unsigned

    level = {
        "levels": "tl.load(zeros + code)",
        "float": f"(code.to(tl.float32) - tl.load(zeros + zero_at{mask}, other=0))",
        "packed": f"(code - {field('zeros', 'zero_at')}).to(tl.float32)",
    }[code.zero_form]
    return [
        "code_at = right_offset + down * right_depth + column * right_columns",
        "zero_at = down // block * zero_block + column * zero_column",
        f"code = {field('right', 'code_at')}",
        f"b = {level} * tl.load(scales + (down // block * scale_block + column * scale_column){mask}, other=0)",
    ]


def _window(body: Body) -> list[tuple[str, str]]:
    """The same for a convolution. In an even tiling a step stays within one tap, so only scalars are divided."""
    tiling = body.tiling
    across, down = ("start", "start") if tiling.even else ("across", "down")
    body.write(*_tap(across))
    channel = f"{across} % left_batch" + f" + tl.arange(0, {tiling.blocks[2]})[None, :]" * tiling.even
    left = f"left + (left_offset + matrix * left_batch + pixel) + ((dy * width + dx) * channels + {channel})"
    depth = "down"
    if tiling.factors[1].dense != "depth":
        depth = f"(down - {down} // left_batch * left_batch) * right_depth + {down} // left_batch"
    return [
        (left, _INSIDE),
        (f"right + (right_offset + matrix * right_batch + column * right_columns) + ({depth})", "m1"),
    ]


def _tap(place: str) -> list[str]:
    return [
        f"dy = {place} // left_batch // window_width * dilation_y",
        f"dx = {place} // left_batch % window_width * dilation_x",
    ]


def _element(side: str, dense: str, **indices: str) -> str:
    terms = [index if size == dense else f"{index} * {side}_{size}" for size, index in indices.items()]
    if dense == "panel":
        first = "column // panel * panel"
        terms = [f"{first} * depth", f"down * tl.minimum(panel, columns - {first})", "column % panel"]
    start = f"{side}_offset + matrix // inner * {side}_outer + matrix % inner * {side}_batch"
    return f"{side} + ({start}) + ({' + '.join(terms)})"


def _partial(tiling: Tiling) -> str:
    return f"partials + (((chunk * batch + matrix) * rows + row) * column_tiles * {tiling.blocks[1]} + column)"


def _summed(nest: Nest, product: Product, tiling: Tiling) -> list[str]:
    height, width = tiling.summed_rows, tiling.blocks[1]
    body = product_body(nest, tiling, height, width)
    body.write(
        f"matrix = program // column_tiles // tl.cdiv(rows, {height})",
        f"row = program // column_tiles % tl.cdiv(rows, {height}) * {height} + {body.lanes(0)}",
        f"column = program % column_tiles * {width} + {body.lanes(1)}",
        "m0 = row < rows",
        "m1 = column < columns",
        f"product = tl.full([{height}, {width}], 0.0, tl.float32)",
    )
    with body.block(f"for chunk in tl.static_range({tiling.chunks})"):
        body.write(f"product += tl.load({_partial(tiling)}, mask=m0)")
    return _finished(body, product)


def _grouped(nest: Nest, tiling: Tiling) -> list[str]:
    """A convolution whose groups are too narrow for `tl.dot`. A tile spans many groups, and takes a term at a time."""
    height, width, _ = tiling.blocks
    body = product_body(nest, tiling, height, width)
    depthwise = tiling.factors[0].dense == "columns"
    body.write(
        f"row = program // column_tiles * {height} + {body.lanes(0)}",
        f"column = program % column_tiles * {width} + {body.lanes(1)}",
        "m0 = row < rows",
        f"m1 = column < {'channels' if depthwise else 'batch * columns'}",
        *_WINDOW_ORIGIN,
        f"image = left + (left_offset + pixel + {'column' if depthwise else 'column // columns * left_batch'})",
        "weights = right + (right_offset + column * right_columns)",
        f"product = tl.full([{height}, {width}], 0.0, tl.float32)",
    )
    with body.block("for term in range(depth)"):
        channel, weight = "" if depthwise else " + term % left_batch", "term"
        if tiling.factors[1].dense != "depth":
            weight = "(term % left_batch * right_depth + term // left_batch)"
        body.write(
            *_tap("term"),
            f"a = tl.load(image + ((dy * width + dx) * channels{channel}), mask=m1 & {_INSIDE}, other=0)",
            f"b = tl.load(weights + {weight}, mask=m1, other=0)",
            "product = tl.fma(ky.widened(a), ky.widened(b), product)",
        )
    return stored(body, "row", "column")


def _finished(body: Body, product: Product) -> list[str]:
    """Matrices follow one another down the rows; a convolution's groups lie side by side."""
    if product.op == "Conv2D":
        return stored(body, "row", "matrix * columns + column")
    return stored(body, "(matrix * rows + row)", "column")


def stored(body: Body, row: str, column: str) -> list[str]:
    """The body's lines, with the nest's values and stores for the tile `product`."""
    last = len(body.nest.axes) - 1
    for axis, digit in digits(row, {axis: f"n{axis}" for axis in range(last)}).items():
        body.define(f"i{axis}", digit)
    body.define(f"i{last}", column)
    body.store(body.nest.stores)
    return body.lines
