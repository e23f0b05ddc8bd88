"""Runs a program on random arguments, and compares it with the reference evaluator."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.ir.control import all_ops
from kernelyard.backends.ir.dimensions import bind_dimensions, dimension_names, shape_at
from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.backends.ir.evaluate import TooMuchWorkError, evaluate
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.ops import ATTENTIONS, PLACES, Kind
from kernelyard.backends.ir.sizes import is_late, resolve
from kernelyard.backends.loops.factors import factors
from kernelyard.backends.plan.instructions import CheckFlag
from kernelyard.orchestrator.runtime.program import Program

_TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-4, "complex64": 1e-4, "float64": 1e-11}
_TRIAL_SIZES = (1, 7, 96)
_DISCONTINUOUS = {"BlockMatMul", "FloorDiv", "Mod", "FloorMod", "Floor", "Round"}
# The share of elements that may fall on the other side of a comparison, for a last bit's difference.
_FLIPS = 1e-4


class Verdict(NamedTuple):
    """`fault` says where a program is wrong; `skipped` why it was not run."""

    path: str
    fault: str | None = None
    skipped: str | None = None


def verify(program: Program, max_elements: int) -> Verdict:
    """Try each set of sizes with positive arguments, and with signed ones."""
    graph, path = program.lowered.graph, str(program.path)
    tensors = [*graph.inputs, *(op.output for op in all_ops(graph) if not is_late(op.output.shape))]
    cases = list(_cases(graph))
    small = [case for case in cases if all(math.prod(shape_at(x, case)) <= max_elements for x in tensors)]
    if not small:
        return Verdict(
            path, skipped=f"a tensor has more than {max_elements:,} elements" if cases else "no trial size fits"
        )
    compared = False
    for arguments in (random_arguments(graph, case, signed) for case in small for signed in (False, True)):
        try:
            fault, compared = disagreement(program, arguments, max_elements), True
        except TooMuchWorkError:
            continue
        except InputError as error:
            fault = _unless_refused(program, arguments, error)
        if fault:
            return Verdict(path, fault)
    return Verdict(
        path, skipped=None if compared else "its sizes or loops depend on data, and random data does not fit"
    )


def _unless_refused(program: Program, arguments: Sequence[Array], error: InputError) -> str | None:
    """Where data decides a size, random data may be an error. It must then be one for the program too."""
    try:
        program(*arguments)
    except UsageError:
        return None
    return f"it ran, where it should have failed: {error}"


def _cases(graph: Graph) -> Iterator[dict[str, int]]:
    """Every dynamic dimension at each trial size, then each one alone at 1, where the graph accepts that."""
    names = dimension_names(graph)
    cases = [dict.fromkeys(names, size) for size in (_TRIAL_SIZES if names else (1,))]
    cases += [dict.fromkeys(names, _TRIAL_SIZES[1]) | {name: 1} for name in names if len(names) > 1]
    for case in cases:
        try:
            dimensions = bind_dimensions(graph, [shape_at(tensor, case) for tensor in graph.inputs])
        except InputError:
            continue
        if all(resolve(excess, dimensions) <= 0 for excess, _ in graph.guards.limits):
            yield dimensions


def random_arguments(graph: Graph, dimensions: dict[str, int], signed: bool) -> list[Array]:
    """Floats near 1 in size, and small integers.

    A product's weights are scaled so that its results are near 1 too. Otherwise sizes grow with each layer, until a
    softmax turns their last bits into a visible difference.
    """
    random, depths = np.random.default_rng(0), _depths(graph, dimensions)
    arguments = []
    for tensor in graph.inputs:
        shape, kind = shape_at(tensor, dimensions), np.dtype(tensor.dtype).kind
        values: Any = random.integers(-8 * (signed and kind == "i"), 2 if kind == "b" else 9, shape)
        if tensor.dtype in _TOLERANCES:
            values = random.uniform(0.2, 1.2, shape) * (random.choice([-1, 1], shape) if signed else 1)
            values = values / depths.get(tensor, 1) ** (0.5 if signed else 1)
            values = values + 1j * random.standard_normal(shape) if kind == "c" else values
        arguments.append(np.array(values, tensor.dtype))
    return arguments


def _depths(graph: Graph, dimensions: dict[str, int]) -> dict[Tensor, int]:
    """For a product's right operand, and what that is a view or cast of: how many terms each result sums."""
    depths: dict[Tensor, int] = {}
    for op in reversed(list(all_ops(graph))):
        # An attention scales its own sums.
        if op.kind is Kind.PRODUCT and op.name not in ATTENTIONS | PLACES and not is_late(op.inputs[1].shape):
            depths[op.inputs[1]] = max(resolve(factors(op, {})[1].depth, dimensions), 1)
        elif op.output in depths and (op.kind is Kind.VIEW or op.name == "Cast"):
            depths[op.inputs[0]] = depths[op.output]
    return depths


def disagreement(program: Program, arguments: Sequence[Array], most: int | None = None) -> str | None:
    """Where the program's outputs, or its inputs afterwards, differ from the evaluator's."""
    graph = program.lowered.graph
    rounded, exact = (evaluate(graph, arguments, rounding=rounding, most=most) for rounding in (True, False))
    passed = [argument.copy() for argument in arguments]
    results = dict(zip((*graph.outputs, *graph.guards.flags), _unguarded(program)(*passed), strict=True))
    for tensor, before, after in zip(graph.inputs, arguments, passed, strict=True):
        if tensor in graph.updates:
            results[graph.updates[tensor]] = after
        elif before.tobytes() != after.tobytes():
            return f"input {tensor.name!r} was changed"
    ops = list(all_ops(graph))
    tolerance = max((_TOLERANCES.get(x.dtype, 0) for op in ops for x in (*op.inputs, op.output)), default=0)
    computed = {op.output for op in ops if op.output.dtype in FLOATS}
    jumps = any(
        not computed.isdisjoint(op.inputs) and (op.output not in computed or op.name in _DISCONTINUOUS) for op in ops
    )
    for tensor, expected in rounded.items():
        actual = results[tensor]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{tensor.name!r} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        # Unrounded, data may decide on another shape.
        wrong = _wrong(
            actual, expected, exact[tensor] if exact[tensor].shape == expected.shape else expected, tolerance
        )
        if (count := np.count_nonzero(wrong)) > jumps * _FLIPS * wrong.size:
            at = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{tensor.name!r}: {count} of {wrong.size} wrong; at {list(at)} it is {actual[at]}, not {expected[at]}"
            )
    return None


def _unguarded(program: Program) -> Program:
    """Random indices may be out of range, so the flag is compared like any other result."""
    if not program.plan.only(CheckFlag):
        return program
    return Program(program.path, program.plan.returning_flags(), program.module)


def _wrong(actual: Array, rounded: Array, exact: Array, tolerance: float) -> Array:
    """A kernel rounds less often than every op and more than never, so the two results' gap widens the margin."""
    if rounded.dtype.name not in _TOLERANCES:
        return np.asarray(actual != rounded)
    step = float(ml_dtypes.finfo(rounded.dtype).smallest_subnormal)  # type: ignore[no-untyped-call]
    actual, rounded, exact = (np.asarray(x, np.result_type(x, np.float64)) for x in (actual, rounded, exact))
    with np.errstate(all="ignore"):
        sizes = abs(exact[np.isfinite(exact) & (exact != 0)])
        margin = tolerance * (abs(exact) + (np.median(sizes) if sizes.size else 0)) + step
        margin = np.nan_to_num(margin, nan=0, posinf=0) + 4 * np.nan_to_num(abs(rounded - exact), nan=0, posinf=0)
        near = [
            (abs(actual - x) <= margin) | (actual == x) | (np.isnan(actual) & np.isnan(x)) for x in (rounded, exact)
        ]
    return np.asarray(~(near[0] | near[1]))
