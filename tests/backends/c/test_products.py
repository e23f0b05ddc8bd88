"""Seeded products of every layout, at sizes on both sides of each block's edge. Small integers make them exact."""

import random

import numpy as np
import pytest
from cases import CASES
from numpy.testing import assert_array_equal

import kernelyard
from kernelyard.backends.ir.dimensions import shape_at
from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.backends.loops.lower import lower
from kernelyard.orchestrator.frontends.graph import read as graph_json

DTYPES = ["float32"] * 4 + ["float16", "bfloat16"]


def _matrix_product(choose):
    m, k, n = (
        choose([1, 2, 3, 7, 13, 49, 385, 800]),
        choose([1, 5, 16, 33, 384, 385, 900]),
        choose([1, 17, 48, 65, 300]),
    )
    batch, dtype, ta, tb = choose([(), (), (3,)]), choose(DTYPES), choose([False, True]), choose([False, True])

    def define(g):
        a = g.input(*batch, *((k, m) if ta else (m, k)), dtype=dtype)
        b = g.input(*batch, *((n, k) if tb else (k, n)), dtype=dtype)
        return g.MatMul(a, b, transpose_a=ta, transpose_b=tb, dtype="float32")

    return define


def _thin_product(choose):
    """One operand has few lines, on either side of where each way of multiplying ends."""
    few, many = choose([1, 1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 24, 25]), choose([1, 3, 31, 65, 200, 1100, 8300])
    k = choose([k for k in (1, 7, 8, 63, 200, 401, 4100) if k * many < 10**6])
    (m, n), batch = choose([(few, many), (few, many), (many, few)]), choose([(), (), (2,)])
    dtype, ta, tb, shared = choose(DTYPES[2:]), choose([False, True]), choose([False, True]), choose([False, True])

    def define(g):
        a = g.input(*batch, *((k, m) if ta else (m, k)), dtype=dtype)
        b = g.input(*batch[shared:], *((n, k) if tb else (k, n)), dtype=dtype)
        return g.MatMul(a, b, transpose_a=ta, transpose_b=tb, dtype="float32")

    return define


def _small_batch(choose):
    """Each operand may be shared along either axis of the batch."""
    m, k, n = choose([1, 1, 2, 4, 5, 9]), choose([1, 3, 4, 16, 21]), choose([1, 1, 3, 8, 17, 35])
    outer, inner, ta, tb = choose([2, 300]), choose([2, 7]), choose([False, False, True]), choose([False, True])
    left, right = (choose([(outer, inner), (outer, inner), (outer, 1), (1, inner)]) for _ in "ab")

    def define(g):
        a, b = g.input(*left, *((k, m) if ta else (m, k))), g.input(*right, *((n, k) if tb else (k, n)))
        return g.Add(g.MatMul(a, b, transpose_a=ta, transpose_b=tb), g.input(m, n))

    return define


def _convolution(choose):
    groups, channels, filters = choose([(1, 3, 20), (1, 48, 70), (1, 400, 5), (2, 9, 33), (75, 1, 1), (5, 1, 2)])
    height, width = choose([(1, 1), (3, 3), (1, 5), (7, 7), (9, 8)])
    image, dtype, taps_last = (choose([1, 2]), choose([17, 23]), 18), choose(DTYPES), choose([False, True])
    attributes = {"stride": [choose([1, 2]), choose([1, 3])], "dilation": [choose([1, 2]), choose([1, 1, 2])]}
    attributes |= {"pad_list": [choose([0, 1, 3]) for _ in range(4)], "group": groups, "dtype": "float32"}

    def define(g):
        x = g.input(*image, groups * channels, dtype=dtype)
        if not taps_last:
            return g.Conv2D(x, g.input(groups * filters, height, width, channels, dtype=dtype), **attributes)
        weights = g.input(groups * filters, channels, height, width, dtype=dtype)
        return g.Conv2D(x, g.Transpose(weights, perm=[0, 2, 3, 1]), **attributes)

    return define


GRAPHS = {
    f"{make.__name__}_{seed}": make(random.Random(seed).choice)
    for make, count in ((_matrix_product, 60), (_thin_product, 60), (_small_batch, 30), (_convolution, 60))
    for seed in range(count)
}


def test_products_are_exact(build_graphs, cpu_target):
    for name, program in build_graphs(GRAPHS, target=cpu_target, threads=3).items():
        graph, generator = program.lowered.graph, np.random.default_rng(0)
        arguments = [generator.integers(-4, 5, shape_at(x, {})).astype(x.dtype) for x in graph.inputs]
        assert_array_equal(program(*arguments)[0], *evaluate(graph, arguments).values(), err_msg=name)


@pytest.mark.parametrize("transposed", [False, True])
def test_packed_weights_serve_any_number_of_rows(warm_cache, cpu_target, transposed):
    generator, graphs, matrices = np.random.default_rng(0), [], []
    for depth, columns in [(300, 16), (65, 77), (385, 128), (800, 300)]:
        matrices.append(generator.integers(-4, 5, (depth, columns)).astype("f"))
        graphs.append(g := kernelyard.Graph())
        weights = matrices[-1].T.copy() if transposed else matrices[-1]
        g.output(g.MatMul(g.input("x", ["rows", depth]), weights, transpose_b=transposed))
    built = kernelyard.build(graphs, target=cpu_target, cache_dir=warm_cache, threads=3)
    for program, matrix in zip(built.programs, matrices, strict=True):
        assert_array_equal(program.plan.constants[0].value.ravel()[:32], matrix[:2, :16].ravel())
        for rows in (0, 1, 2, 5, 7, 24, 25, 200):
            x = generator.integers(-4, 5, (rows, len(matrix))).astype("f")
            assert_array_equal(program(x)[0], x @ matrix)


@pytest.mark.parametrize("threads", [1, 3])
def test_weights_that_are_used_again_and_again_give_the_same_sums(build_graphs, threads):
    def define(g):
        return g.MatMul(g.input(2, 400), g.input(1601, 400), transpose_b=True)

    [program] = build_graphs({"cell": define}, threads=threads).values()
    generator = np.random.default_rng(0)
    weights = generator.integers(-4, 5, (1601, 400)).astype("f")
    for x in generator.integers(-4, 5, (3, 2, 400)).astype("f"):
        assert_array_equal(program(x, weights)[0], x @ weights.T)


@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_bfloat16_keep_denormals(build_graphs, cpu_target, transposed):
    def define(g):
        a, b = g.input(40, 40, dtype="bfloat16"), g.input(40, 40, dtype="bfloat16")
        return g.MatMul(a, b, transpose_a=transposed, transpose_b=transposed, dtype="float32")

    [program] = build_graphs({"product": define}, target=cpu_target).values()
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 40, 40))
    exact = a.T @ b.T if transposed else a @ b
    for left, right in [(-133, 100), (100, -133), (-70, -70), (-63, -64), (-56, -56)]:
        operands = (np.ldexp(it, power).astype("bfloat16") for it, power in ((a, left), (b, right)))
        assert_array_equal(program(*operands)[0], np.ldexp(exact, left + right))


def test_the_order_of_a_sum_does_not_depend_on_the_threads(build_graphs, cpu_target):
    graphs = {name: it for name, it in GRAPHS.items() if "product" in name and name.endswith(("1", "2"))}
    alone, together = (build_graphs(graphs, target=cpu_target, threads=threads) for threads in (1, 5))
    for name, program in alone.items():
        arguments = [np.random.default_rng(0).standard_normal(x.shape).astype(x.dtype) for x in program.inputs]
        assert_array_equal(program(*arguments)[0], together[name](*arguments)[0], err_msg=name)


@pytest.mark.parametrize(
    ("name", "nests"),
    [("matmul_attention", 2), ("matmul_windows", 1), ("conv_taps_last", 1)],
)
def test_views_round_a_product_are_not_copied(name, nests):
    [node] = graph_json.read(CASES[name]).nodes
    assert len(lower(node)[0].nests) == nests
