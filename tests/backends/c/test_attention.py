"""Attention's own kernel, in random forms and sizes, against the primitive's meaning."""

import random

import numpy as np
import pytest

import kernelyard
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.meanings import attention, attention_grad

PLAIN = {"scale": None, "softcap": 0.0, "fill": None, "causal": False, "zeroed": "hidden", "logsumexp": False}
LEAST = float(np.finfo("f").min)
# The operands' dtype, the mask's, the order of the operands' axes in memory, and the attributes.
FORMS = [
    ("float32", None, (0, 2, 1, 3), {"causal": True, "logsumexp": True}),
    ("float32", "bool", (0, 1, 2, 3), {"zeroed": "none", "scale": -0.7}),
    ("float32", "float32", (0, 1, 3, 2), {"zeroed": "nan"}),
    ("float32", "float32", (0, 1, 2, 3), {"causal": True, "softcap": 2.0, "logsumexp": True}),
    ("float16", "bool", (3, 1, 0, 2), {"fill": LEAST, "zeroed": "none"}),
    ("bfloat16", "bfloat16", (0, 2, 1, 3), {}),
    ("float32", "float32", (0, 1, 2, 3), {"fill": -1.0}),
    ("float32", "int32", (0, 1, 2, 3), {}),
]
SHAPES = ("b", "h", "l", "d"), ("b", "g", "s", "d"), ("b", "g", "s", "e")


def graph(dtype, mask_dtype, order, attributes):
    g = kernelyard.Graph()
    stored = [g.input(name, [shape[it] for it in order], dtype) for name, shape in zip("qkv", SHAPES, strict=True)]
    columns = 1 if mask_dtype == "int32" else "ms"
    mask = g.input("mask", ["mb", "mh", "ml", columns], mask_dtype) if mask_dtype else np.ones((1, 1, 1, 1), bool)
    operands = [g.Transpose(x, perm=np.argsort(order).tolist()) for x in stored]
    g.output(g.Transpose(g.math.Attention(*operands, mask, **PLAIN | attributes), perm=[0, 2, 1, 3]))
    return g


def random_mask(choose, rng, dtype, scores):
    """Runs of hidden keys are long enough for whole tiles to be skipped, and some rows see nothing."""
    shape = [choose([1, size, size]) for size in scores]
    if dtype == "int32":
        return np.sort(rng.integers(-2, scores[3] + 9, (*shape[:3], 1), dtype), 2)
    ends = rng.integers(0, shape[3] + 1, (2, *shape[:2], choose([1, shape[2]]), 1)) * [
        [[[[choose([0, 1])]]]],
        [[[[1]]]],
    ]
    seen = (np.arange(shape[3]) >= ends.min(0)) & (np.arange(shape[3]) < ends.max(0))
    seen = seen & (rng.random(shape) < choose([0.8, 1, 1]))
    if dtype == "bool":
        return seen
    return np.where(seen, rng.standard_normal(shape) * choose([0, 1]), choose([-np.inf, -3e38])).astype(
        numpy_dtype(dtype)
    )


def random_operands(seed, dtype, mask_dtype, shapes=SHAPES):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    sizes = {"b": choose([1, 2]), "g": choose([1, 1, 3]), "l": choose([1, 1, 2, 5, 12, 33, 70, 150])}
    sizes |= {
        "h": sizes["g"] * choose([1, 2, 3]),
        "s": choose([1, 7, 64, 65, 150, 300, 1100 if sizes["l"] < 40 else 3]),
    }
    sizes |= {"d": choose([1, 5, 16, 40, 128]), "e": choose([1, 7, 16, 32, 48, 83, 128])}
    operands = [rng.standard_normal([sizes[it] for it in shape]).astype(numpy_dtype(dtype)) for shape in shapes]
    if seed % 3 == 0:
        x = choose(operands)
        x[tuple(rng.integers(x.shape))] = choose([np.nan, np.inf, -np.inf])
    scores = [sizes[it] for it in "bhls"]
    return [*operands, random_mask(choose, rng, mask_dtype, scores) if mask_dtype else np.ones((1, 1, 1, 1), bool)]


def expected_of(operands, attributes):
    with np.errstate(all="ignore"):
        wide = (x if x.dtype in (bool, "int32") else x.astype("d") for x in operands)
        return attention(*wide, **PLAIN | attributes).transpose(0, 2, 1, 3)


def called(program, operands, mask_dtype, order):
    stored = [np.ascontiguousarray(x.transpose(order)) for x in operands[:3]]
    return program(*stored, *operands[3:] * bool(mask_dtype))[0]


def test_random_forms_and_sizes(warm_cache, any_cpu):
    target, adopt = any_cpu
    result = kernelyard.build([graph(*form) for form in FORMS], target=target, cache_dir=warm_cache, strict=True)
    assert result.summary.nodes == len(FORMS)
    for number, (program, (dtype, mask_dtype, order, attributes)) in enumerate(
        zip(result.programs, FORMS, strict=True)
    ):
        call = adopt(program)
        for seed in range(100 * number, 100 * number + (30 if call is program else 6)):
            operands = random_operands(seed, dtype, mask_dtype)
            found, expected = called(call, operands, mask_dtype, order), expected_of(operands, attributes)
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=3e-5, err_msg=f"seed {seed}")


def test_gradients_in_random_forms_and_sizes(warm_cache, any_cpu):
    (target, adopt), graphs = any_cpu, []
    forms = [("float32", "float32", True), ("float16", "bool", False)]
    shapes = SHAPES[0], SHAPES[1], SHAPES[1], SHAPES[0]
    for dtype, mask_dtype, causal in forms:
        g = kernelyard.Graph()
        q, k, v, dy = (g.input(name, shape, dtype) for name, shape in zip("qkvy", shapes, strict=True))
        mask, of_rows = g.input("mask", ["mb", "mh", "ml", "ms"], mask_dtype), (g.input(it, [*"bhl"]) for it in "ea")
        g.output(g.math.AttentionGrad(q, k, v, mask, dy, *of_rows, causal=causal))
        graphs.append(g)
    programs = kernelyard.build(graphs, target=target, cache_dir=warm_cache, strict=True).programs
    for program, (dtype, mask_dtype, causal) in zip(programs, forms, strict=True):
        call = adopt(program)
        for seed in range(18 if call is program else 4):
            q, k, v, dy, mask = random_operands(seed, dtype, mask_dtype, shapes)
            y = expected_of([q, k, v, mask], {"causal": causal, "logsumexp": True}).transpose(0, 2, 1, 3)
            with np.errstate(all="ignore"):
                of_rows = y[..., -1].astype("f", "C"), (y[..., :-1] * dy).sum(3).astype("f", "C")
                wide = (x if x.dtype == bool else x.astype("d") for x in (q, k, v, mask, dy, *of_rows))
                expected = attention_grad(*wide, scale=None, causal=causal)
            largest = abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(
                call(q, k, v, dy, mask, *of_rows)[0], expected, rtol=1e-4, atol=1e-5 * largest, err_msg=f"seed {seed}"
            )


@pytest.fixture(scope="module")
def added(warm_cache):
    """With a float mask and no cap."""
    program = kernelyard.build(graph(*FORMS[2]), cache_dir=warm_cache).programs[0]
    return lambda *operands: called(program, operands, *FORMS[2][1:3])


@pytest.mark.parametrize("queries", [1, 40])
def test_a_large_score_outweighs_a_finite_mask(added, queries):
    q, k, v = np.ones((1, 1, queries, 4), "f"), np.zeros((1, 1, 200, 4), "f"), np.zeros((1, 1, 200, 1), "f")
    k[0, 0, 199], v[0, 0, 199] = 6000, 1
    mask = np.where(np.arange(200) < 64, 0, -10000).astype("f").reshape(1, 1, 1, 200)
    assert (added(q, k, v, mask) == 1).all()


@pytest.mark.parametrize("empty", "blsde")
def test_sizes_of_zero(added, empty):
    sizes = dict(zip("bhglsde", (2, 4, 2, 3, 5, 6, 7), strict=True)) | {empty: 0}
    operands = [*(np.ones([sizes[it] for it in shape], "f") for shape in SHAPES), np.zeros((1, 1, 1, 1), "f")]
    np.testing.assert_allclose(added(*operands), expected_of(operands, FORMS[2][3]), rtol=1e-6)


def test_heads_that_do_not_divide_are_refused(added):
    with pytest.raises(UsageError, match="do not fit each other"):
        added(*(np.ones((1, heads, 2, 4), "f") for heads in (3, 2, 2)), np.zeros((1, 1, 1, 1), "f"))


def test_the_result_does_not_depend_on_the_threads(warm_cache):
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(shape, "f") for shape in ((1, 4, 1, 64), *[(1, 2, 3000, 64)] * 2, (1, 1, 1, 3000))]
    programs = (kernelyard.build(graph(*FORMS[2]), cache_dir=warm_cache, threads=it).programs[0] for it in (1, 3))
    np.testing.assert_array_equal(*(called(it, operands, *FORMS[2][1:3]) for it in programs))
