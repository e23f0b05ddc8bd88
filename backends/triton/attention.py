"""Writes a nest with an attention: a tile of queries meets the keys a tile at a time, with a running softmax.

The heads that share their keys are the rows of one matrix, so a program reads those keys once for all of them.
"""

from kernelyard.backends.loops.kernel import NO_BUFFER, Attending, Nest
from kernelyard.backends.triton.body import Body, masked
from kernelyard.backends.triton.products import product_body, stored
from kernelyard.backends.triton.spellings import decoded
from kernelyard.backends.triton.tiling import Tiling

_HIDDEN = 'float("-inf")'


def attention_stages(nest: Nest, how: Attending, tiling: Tiling) -> list[list[str]]:
    """If programs share the keys in chunks, a second launch merges their parts in order."""
    height, width, *_ = tiling.blocks
    body = product_body(nest, tiling, height, width)
    if tiling.chunks == 1:
        _attend(body, how)
        return [_finished(body, how)]
    body.write(f"chunk = program % {tiling.chunks}", f"program = program // {tiling.chunks}")
    _attend(body, how)
    body.write(
        "part = chunk * all_rows + row",
        f"tl.store(partials + (part * {width} + column), product, mask=m0)",
        "tl.store(sums + part * 2, most, mask=m0)",
        "tl.store(sums + part * 2 + 1, total, mask=m0)",
    )
    return [body.lines, _merged(nest, how, tiling)]


def _in_bits(how: Attending) -> bool:
    """Whether scores are kept times log2(e), which saves a step for each. A mask's may be too large for that."""
    return how.mask == NO_BUFFER and not how.capped


def _power(exponent: str, how: Attending) -> str:
    return f"tl.exp2({exponent})" if _in_bits(how) else f"tl.exp2(({exponent}) * ky.LOG2_E)"


def _along(body: Body, operand: int, side: str, **indices: str) -> str:
    """The terms of an offset along these of an operand's axes."""
    dense = body.tiling.factors[operand].dense
    return " + ".join(index if axis == dense else f"{index} * {side}_{axis}" for axis, index in indices.items())


def _start(body: Body) -> None:
    """A row has `total` for the sum of its powers, which like `product` are relative to the `most` of its scores."""
    height, width = body.shape
    body.write(
        f"column = {body.lanes(1)}",
        f"most = tl.full([{height}, 1], {_HIDDEN}, tl.float32)",
        f"total = tl.full([{height}, 1], 0.0, tl.float32)",
        f"product = tl.full([{height}, {width}], 0.0, tl.float32)",
    )


def _attend(body: Body, how: Attending) -> None:
    tiling = body.tiling
    height, _, step, features = tiling.blocks
    body.write(
        "matrix = program // row_tiles",
        # The last queries have the most keys to see, so they start first.
        f"top = (row_tiles - 1 - program % row_tiles) * {height}",
        f"line = top + {body.lanes(0)}",
        "m0 = line < rows",
        "row = matrix * rows + line",
        "item, key_head = matrix // groups, matrix % groups",
        "head, place = key_head * (rows // queries) + line // queries, line % queries",
        f"across, down = tl.arange(0, {features})[None, :], tl.arange(0, {features})[:, None]",
        "asked = query + (query_offset + item * query_batch) + "
        f"({_along(body, 0, 'query', heads='head', places='place', features='across')})",
        f"q = tl.load(asked{masked(['m0', *['(across < features)'] * (not tiling.even)])}, other=0)",
        "known = key + (key_offset + item * key_batch + key_head * key_heads)",
        "held = value + (value_offset + item * value_batch + key_head * value_heads)",
        f"factor = scale{' * ky.LOG2_E' * _in_bits(how)}",
    )
    if how.mask != NO_BUFFER:
        rows = f" + ({_along(body, 3, 'masks', heads='head', places='place')})" * (not _is_one_row(tiling))
        body.write(f"hiding = masks + (masks_offset + item * masks_batch){rows}")
        if how.mask_dtype == "int32":
            body.write("counted = tl.load(hiding, mask=m0, other=0)")
    _start(body)
    begin, clear, end = "0", f"keys // {step} * {step}", "keys"
    if how.causal:
        body.write(
            f"bottom = tl.minimum(top + {height}, rows) - 1",
            "one_head = top // queries == bottom // queries",
            "all_see = tl.minimum(tl.where(one_head, top % queries + 1, 1), keys)",
            "any_sees = tl.minimum(tl.where(one_head, bottom % queries + 1, queries), keys)",
        )
        clear, end = f"all_see // {step} * {step}", "any_sees"
    if tiling.chunks > 1:
        body.write(f"share = tl.cdiv({end}, {step * tiling.chunks}) * {step}", "begin = chunk * share")
        begin, clear = "begin", f"tl.minimum(tl.maximum({clear}, begin), begin + share)"
        end = f"tl.minimum({end}, begin + share)"
    # Tiles that lie wholly inside need no test of where a key is. In float32 that is too little to pay for the code.
    if _dtype(body) != "float32":
        with body.block(f"for start in range({begin}, {clear}, {step})"):
            _step(body, how, at_edge=False)
        begin = clear
    with body.block(f"for start in range({begin}, {end}, {step})"):
        _step(body, how, at_edge=True)


def _dtype(body: Body) -> str:
    assert body.nest.product
    return body.nest.product.dtype


def _is_one_row(tiling: Tiling) -> bool:
    return tiling.factors[3].dense == "row"


def _step(body: Body, how: Attending, at_edge: bool) -> None:
    tiling, dtype = body.tiling, _dtype(body)
    precision = ', input_precision="ieee"' if dtype == "float32" else ""

    def load(pointer: str, *conditions: str) -> str:
        kept = [it for it in conditions if it]
        return f"tl.load({pointer}{masked(kept)}{', other=0' * bool(kept)})"

    seen, taken = ("(seen < keys)", "(taken < keys)") if at_edge else ("", "")
    deep, wide = ("", "") if tiling.even else ("(down < features)", "(column < value_width)")
    body.write(
        f"seen = start + tl.arange(0, {tiling.blocks[2]})[None, :]",
        f"taken = start + tl.arange(0, {tiling.blocks[2]})[:, None]",
        "k = " + load(f"known + ({_along(body, 1, 'key', places='seen', features='down')})", seen, deep),
        f"scores = tl.dot(q, k{precision}) * factor",
    )
    if how.capped:
        body.write("scores = ky.tanh(tl.div_rn(scores, softcap)) * softcap")
    if how.mask != NO_BUFFER and how.mask_dtype == "int32":
        body.write("scores = tl.where(seen < counted, scores, fill)")
    elif how.mask != NO_BUFFER:
        one_row = _is_one_row(tiling)
        pointer = f"hiding + {'seen' if one_row else _along(body, 3, 'masks', features='seen')}"
        given = decoded(load(pointer, seen, "" if one_row else "m0"), how.mask_dtype)
        choice = "given, scores, fill" if how.mask_dtype == "bool" else "given <= fill, given, scores + given"
        body.write(f"given = {given}", f"scores = tl.where({choice})")
    if at_edge:
        body.write(f"scores = tl.where({seen}{' & (seen <= place)' * how.causal}, scores, {_HIDDEN})")
    _rescale(body, how, "tl.max(scores, 1, keep_dims=True)")
    body.write(
        f"powers = {_power('scores - base', how)}",
        "total = total * shrink + tl.sum(powers, 1, keep_dims=True)",
        "v = " + load(f"held + ({_along(body, 2, 'value', places='taken', features='column')})", taken, wide),
        f"product = tl.dot(powers.to(tl.{dtype}), v, product * shrink{precision})",
    )


def _rescale(body: Body, how: Attending, new: str) -> None:
    """Leaves the `base` of the powers from here on, and the factor by which the earlier ones `shrink`."""
    body.write(
        f"higher = tl.maximum(most, {new})",
        f"base = tl.where(higher == {_HIDDEN}, 0.0, higher)",
        f"shrink = {_power('most - base', how)}",
        "most = higher",
    )


def _merged(nest: Nest, how: Attending, tiling: Tiling) -> list[str]:
    body = product_body(nest, tiling, height := tiling.summed_rows, width := tiling.blocks[1])
    body.write(f"row = program * {height} + {body.lanes(0)}", "m0 = row < all_rows")
    _start(body)
    with body.block(f"for chunk in range({tiling.chunks})"):
        body.write("part = chunk * all_rows + row", "its_most = tl.load(sums + part * 2, mask=m0, other=0)")
        _rescale(body, how, "its_most")
        body.write(
            f"weight = {_power('its_most - base', how)}",
            "total = total * shrink + tl.load(sums + part * 2 + 1, mask=m0, other=0) * weight",
            f"product = product * shrink + tl.load(partials + (part * {width} + column), mask=m0, other=0) * weight",
        )
    return _finished(body, how)


def _finished(body: Body, how: Attending) -> list[str]:
    """A row that saw nothing has a total of 0. The log-sum-exp is one more column, in a tile of its own."""
    nest, hidden = body.nest, how.zeroed == "hidden"
    undefined = "1.0" if hidden else 'tl.where(keys > 0, float("nan"), 1.0)'
    body.write(
        f"total = tl.where(total == 0.0, {undefined}, total)",
        "product = product * tl.div_rn(1.0, total)",
        *["product = tl.where(total == total, product, 0.0)"] * (how.zeroed == "nan"),
        f"m1 = column < {'value_width' if how.logsumexp else f'n{len(nest.axes) - 1}'}",
    )
    lines = stored(body, "row", "column")
    if not how.logsumexp:
        return lines
    last = product_body(nest, body.tiling, body.shape[0], 1)
    most = f"tl.where(most == {_HIDDEN}, 0.0, most)" if hidden else "most"
    last.write(
        f"product = {most}{' * ky.LN2' * _in_bits(how)} + tl.log(total)",
        f"column = value_width + {last.lanes(1)}",
        "m1 = column == value_width",
    )
    return lines + stored(last, "row", "column")
