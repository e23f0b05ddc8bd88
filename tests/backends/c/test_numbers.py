"""Awkward values and sizes give NumPy's results, on each instruction set."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernelyard.backends.ir.dtypes import FLOATS, INTEGERS
from kernelyard.backends.ir.meanings import cast

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "FloorDiv": np.floor_divide,
    "Mod": np.fmod,
    "FloorMod": np.remainder,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "IsInf": np.isinf,
    "IsNan": np.isnan,
}
CLOSE = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Pow": np.power,
    "Rsqrt": np.frompyfunc(lambda x: 1 / np.sqrt(np.float64(x)), 1, 1),
}
FUNCTIONS = EXACT | CLOSE
DIVISIONS = ("Div", "FloorDiv", "Mod", "FloorMod")
REDUCTIONS = {"ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}
ORDERINGS = {name: EXACT[name] for name in ("Less", "GreaterEqual", "Equal", "Maximum")}
ORDERINGS |= {"ShiftLeft": np.left_shift, "ShiftRight": np.right_shift}
INTEGER_CASTS = ("bool", "int8", "uint16", "uint64", "float64")
CAST_TARGETS = sorted(FLOATS | {"bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"})


def _applied(names, dtype):
    def define(g):
        operands = g.input("n", dtype=dtype), g.input("n", dtype=dtype)
        return [getattr(g, name)(*operands[: FUNCTIONS[name].nin]) for name in names]

    return define


def _casts(dtype):
    return lambda g: [g.Cast(x, dtype=target) for x in [g.input("n", dtype=dtype)] for target in CAST_TARGETS]


def _ordered(dtype):
    def define(g):
        a, b = g.input("n", dtype=dtype), g.input("n", dtype=dtype)
        casts = [g.Cast(a, dtype=target) for target in INTEGER_CASTS]
        return [*(getattr(g, name)(a, b) for name in ORDERINGS), g.Abs(a), g.Cast(g.Less(a, b), dtype=dtype), *casts]

    return define


def _reduced(dtype, axis):
    return lambda g: [getattr(g, name)(x, axis=axis) for x in [g.input("n", "m", dtype=dtype)] for name in REDUCTIONS]


def _lookups(dtype):
    def define(g):
        x, indices = g.input(3, 3), g.input("n", dtype=dtype)
        return [g.Gather(x, indices, axis=0), g.Gather(x, indices, axis=1), g.OneHot(indices, 1.0, 0.0, depth=3)]

    return define


GRAPHS = {
    **{("ops", dtype): _applied(FUNCTIONS, dtype) for dtype in sorted(FLOATS)},
    **{("ops", name): _applied([name], "float32") for name in ("Exp", "Log", "Tanh", "Pow")},
    **{("divide", dtype): _applied(DIVISIONS, dtype) for dtype in sorted(INTEGERS)},
    **{("order", dtype): _ordered(dtype) for dtype in sorted(INTEGERS)},
    **{("cast", dtype): _casts(dtype) for dtype in sorted(FLOATS)},
    **{("reduce", dtype, axis): _reduced(dtype, axis) for dtype in sorted(FLOATS) for axis in (0, 1)},
    **{("lookup", dtype): _lookups(dtype) for dtype in ("int8", "int32", "uint32", "int64", "uint64")},
    ("round trip",): lambda g: g.Cast(g.Cast(g.input("n"), dtype="float16"), dtype="float32"),
    ("no fma",): lambda g: g.Sub(g.Mul(x := g.input("n"), x), g.input("n")),
    ("product",): lambda g: g.MatMul(g.input("m", "k"), g.input("k", "n")),
}


@pytest.fixture(scope="module")
def programs(build_graphs, any_cpu):
    target, adopt = any_cpu
    built = build_graphs({"_".join(map(str, key)): define for key, define in GRAPHS.items()}, target=target)
    return dict(zip(GRAPHS, map(adopt, built.values()), strict=True))


def _awkward(dtype):
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, 0.5, 1, 2, 3, 100, limits.max, np.inf]
    return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)


def _plain(x):
    """NumPy's comparisons do not know a bfloat16 NaN."""
    return x.astype("float32") if x.dtype.name == "bfloat16" else x


def _in_body_and_tail(program, *arguments):
    """The results, once it is known that whole vectors and partial ones agree on them."""
    body = [result[: len(arguments[0])] for result in program(*(np.tile(x, 16) for x in arguments))]
    tails = [program(*(x[at : at + 3] for x in arguments)) for at in range(0, len(arguments[0]), 3)]
    for whole, parts in zip(body, zip(*tails, strict=True), strict=True):
        assert_array_equal(_plain(np.concatenate(parts)), _plain(whole))
    return body


def _assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    step = np.maximum(abs(rounded) - np.nextafter(abs(rounded), 0), ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    near = np.isfinite(rounded) & (abs(actual - exact) <= ulps * step.astype(np.float64))
    wrong = ~(near | (actual == rounded) | (np.isnan(actual) & np.isnan(exact)))
    assert not wrong.any(), (np.flatnonzero(wrong)[:5], actual[wrong][:5], exact[wrong][:5])


@pytest.mark.parametrize("dtype", sorted(FLOATS))
def test_nan_infinities_and_denormals_pass_through_every_op(programs, dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(_awkward(dtype), _awkward(dtype)))
    for (name, function), actual in zip(
        FUNCTIONS.items(), _in_body_and_tail(programs["ops", dtype], x, y), strict=True
    ):
        exact = function(*(operand.astype(np.float64) for operand in (x, y)[: function.nin])).astype(np.float64)
        if name in EXACT:
            assert_array_equal(_plain(actual), _plain(exact.astype(actual.dtype)), err_msg=name)
        else:
            _assert_within_ulps(actual, exact, 4)
        if name not in ("Maximum", "Minimum"):  # NumPy itself returns either zero from these
            assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]), err_msg=name)


def _whole(x, target):
    limit = 2**63 if target in ("uint32", "int64", "uint64") else 2**31
    if target == "uint64" and x >= limit:
        return int(x) if x < 2**64 else 0
    return int(x) if abs(x) < limit else -limit


@pytest.mark.parametrize("dtype", sorted(FLOATS))
def test_nan_infinities_and_denormals_are_cast_as_by_numpy_on_x86(programs, dtype):
    x = np.append(_awkward(dtype), np.array([2.0**31, -(2.0**31), 3e9, 2.0**63, 1e19]).astype(dtype))
    for target, actual in zip(CAST_TARGETS, _in_body_and_tail(programs["cast", dtype], x), strict=True):
        expected = _plain(x).astype(target)
        if target in INTEGERS:
            expected = np.array([_whole(float(it), target) % 2**64 for it in x], "uint64").astype(target)
            assert_array_equal(cast(x, target), expected, err_msg=target)
        # For what does not fit a uint64, x86's instruction sets differ.
        kept = (x > -1) & (x < 2.0**64) if target == "uint64" else slice(None)
        assert_array_equal(_plain(actual[kept]), _plain(expected[kept]), err_msg=target)


@pytest.mark.parametrize("dtype", sorted(FLOATS))
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinities_reach_a_reduction_from_any_position(programs, dtype, axis):
    for special, rest in itertools.product((np.nan, np.inf, -np.inf, -3), (-1, 1, np.inf)):
        x = np.where(np.eye(37, 38), special, rest).astype(dtype)
        for function, actual in zip(REDUCTIONS.values(), programs["reduce", dtype, axis](x), strict=True):
            assert_array_equal(_plain(actual), function(_plain(x), axis))


@pytest.mark.parametrize("name", ["Exp", "Log", "Tanh"])
def test_functions_are_within_4_ulp_in_every_binade(programs, name):
    x = np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([x, np.linspace(-105, 90, 200_000, dtype="float32"), np.linspace(0.5, 2, 200_000, dtype="f4")])
    _assert_within_ulps(programs["ops", name](x, x)[0], CLOSE[name](x.astype(np.float64)), 4)


def test_pow_is_within_4_ulp_up_to_overflow_and_underflow(programs):
    random, count = np.random.default_rng(0), 200_000
    anywhere = random.integers(1, 0x7F800000, count, np.uint32).view(np.float32)
    x = np.concatenate([anywhere, random.uniform(0.6, 1.5, count), 1 + random.normal(0, 1e-5, count)]).astype("f4")
    y = (random.uniform(-105, 90, x.size) / np.log(x.astype(np.float64))).astype("f4")
    for base, power in ((x, y), (-x, np.round(y))):
        _assert_within_ulps(programs["ops", "Pow"](base, power)[0], base.astype("f8") ** power.astype("f8"), 4)


def test_a_product_and_a_sum_round_separately(programs):
    x = np.full(37, 1 + 2**-12, "float32")
    assert not programs["no fma",](x, x * x)[0].any()


def test_every_float16_converts_exactly(programs):
    x = np.arange(2**16).astype(np.uint16).view(np.float16)
    results = dict(zip(CAST_TARGETS, programs["cast", "float16"](x), strict=True))
    for target in FLOATS:
        assert_array_equal(results[target], x.astype(target))
        assert_array_equal(np.signbit(results[target]), np.signbit(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tie_rounds_to_the_even_float16(programs, dtype):
    steps = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype), np.array(65536, dtype))
    ties = (steps[:-1] + steps[1:]) / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    actual = programs["cast", dtype](x)[CAST_TARGETS.index("float16")]
    assert_array_equal(actual.view(np.uint16), x.astype(np.float16).view(np.uint16))
    if dtype == "float32":
        assert_array_equal(programs["round trip",](x)[0], actual)


def test_every_tie_rounds_to_the_even_bfloat16_and_no_nan_is_lost(programs):
    x = ((np.arange(2**16, dtype=np.uint32) << 16)[:, None] + np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel()
    actual = programs["cast", "float32"](x.view(np.float32))[CAST_TARGETS.index("bfloat16")]
    assert_array_equal(_plain(actual), _plain(x.view(np.float32).astype(ml_dtypes.bfloat16)))


@pytest.mark.parametrize("shape", [(1, 2**22), (2**21, 2)])
@pytest.mark.parametrize(("dtype", "value", "error"), [("float16", 0.01, 1e-3), ("float32", 0.1, 5e-6)])
def test_long_sums_are_accurate(programs, shape, dtype, value, error):
    x, axis = np.full(shape, value, dtype), int(np.argmax(shape))
    assert programs["reduce", dtype, axis](x)[0] == pytest.approx(float(x[0, 0]) * max(shape), rel=error)


def test_a_long_product_is_accurate(programs):
    [total] = programs["product",](np.full((1, 2**20), 0.1, "float32"), np.ones((2**20, 1), "float32"))
    assert total.item() == pytest.approx(0.1 * 2**20, rel=1e-4)


def test_sums_have_the_same_bits_for_any_number_of_threads(build_graphs):
    graphs = {"rows": _reduced("float32", 1), "columns": _reduced("float32", 0), "product": GRAPHS["product",]}
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, "float32") for shape in ((1, 400_001), (400_001, 2), (700, 700))]
    results = set()
    for threads in (1, 2, 3, 7):
        built = build_graphs(graphs, threads=threads)
        sums = [built[name](x)[0] for name in ("rows", "columns") for x in arrays]
        results.add(b"".join(x.tobytes() for x in (*sums, *built["product"](arrays[2][:100], arrays[2]))))
    assert len(results) == 1


def _divided(a, b):
    if b == 0:
        return 0, 0, 0, 0
    toward_zero = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return toward_zero, a // b, a - toward_zero * b, a % b


@pytest.mark.parametrize("dtype", sorted(INTEGERS))
def test_integer_division_rounds_as_its_op_says_and_never_traps(programs, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [value for value in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, high - 1, high) if value >= low]
    pairs = list(itertools.product(values, values))
    results = _in_body_and_tail(programs["divide", dtype], *np.array(pairs, dtype).T)
    expected = [[(value - low) % (high - low + 1) + low for value in _divided(a, b)] for a, b in pairs]
    assert np.transpose(results).tolist() == expected


@pytest.mark.parametrize("dtype", sorted(INTEGERS))
def test_integers_of_every_width_compare_shift_and_convert(programs, dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = (low, -(1 << bits // 2), -1, 0, 1, bits - 1, bits, 1 << bits // 2 - 1, 1 << bits // 2, high // 2 + 1, high)
    a, b = np.array(list(itertools.product([it for it in values if it >= low], repeat=2)), dtype).T
    expected = [*(it(a, b) for it in ORDERINGS.values()), abs(a), (a < b).astype(dtype), *map(a.astype, INTEGER_CASTS)]
    for result, wanted in zip(_in_body_and_tail(programs["order", dtype], a, b), expected, strict=True):
        assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_an_index_out_of_range_gives_zero(programs, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    indices = [index for index in (low, -4, -3, -1, 0, 2, 3, 100, 2**32, 2**62, high) if low <= index <= high]
    x = np.arange(1, 10, dtype="float32").reshape(3, 3)
    rows, columns, hot = programs["lookup", dtype](x, np.array(indices, dtype))
    assert rows.tolist() == [x[index].tolist() if -3 <= index < 3 else [0] * 3 for index in indices]
    assert columns.T.tolist() == [x[:, index].tolist() if -3 <= index < 3 else [0] * 3 for index in indices]
    assert hot.tolist() == [[index == place for place in range(3)] for index in indices]


def test_more_than_2_to_the_31_elements(build_graphs):
    shape = (2**15 + 1, 2**16 + 3)
    count = math.prod(shape)
    programs = build_graphs(
        {
            "all": lambda g: g.ReduceSum(g.input(*shape, dtype="int8")),
            "columns": lambda g: g.ReduceMax(g.input(*shape, dtype="int8"), axis=0),
            "gather": lambda g: g.Gather(g.input(count, dtype="int8"), g.input(2, dtype="int64")),
            "negate": lambda g: g.Neg(g.input(count, dtype="int8")),
        }
    )
    x = np.zeros(count, "int8")  # pages that are never written take no memory
    x[[5, 2**31, count - 1]] = 1, 2, 4
    assert programs["all"](x.reshape(shape))[0] == 7
    [columns] = programs["columns"](x.reshape(shape))
    assert (columns[[5, 2**31 % shape[1], -1]].tolist(), columns.sum()) == ([1, 2, 4], 7)
    assert programs["gather"](x, np.array([2**31, -1]))[0].tolist() == [2, 4]
    assert programs["negate"](x)[0][[5, 2**31 - 1, 2**31, count - 1]].tolist() == [-1, 0, -2, -4]
