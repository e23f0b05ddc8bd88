"""Sizes, branches and loops that data decides, written with the op library and run from C."""

from pathlib import Path

import numpy as np
import pytest

from kernelyard.backends.api import Rejected
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.ir import demands
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import FUNCTIONS, derive, symbol
from kernelyard.backends.plan.assemble import assemble
from kernelyard.backends.plan.frame import frame_for
from kernelyard.orchestrator.build import prepare
from kernelyard.orchestrator.build.builder import build_inputs
from kernelyard.orchestrator.build.outcome_cache import open_cache, units_of
from kernelyard.orchestrator.build.prepared import Settings
from kernelyard.orchestrator.build.resplit import resplit
from kernelyard.orchestrator.config.options import load_options
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.frontends.inputs import Input
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.control import Body, branch, loop, read_sizes, require, scan, true_places
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.runtime.program import Lowered, Module, Program
from kernelyard.orchestrator.runtime.verify import disagreement, verify

N = symbol("n")
WEIGHTS = np.random.default_rng(0).standard_normal((8, 8), "f") / 3
GRAPHS = {}


def graph(*inputs):
    def register(write):
        call = Call([], {}, "y")
        g, tensors = Writer(call), [Tensor(f"x{n}", *it) for n, it in enumerate(inputs)]
        outputs = write(g, *(Value(g, x) for x in tensors))
        GRAPHS[write.__name__] = Body(call.ops, outputs).graph(tensors)

    return register


@graph(("float32", (N,)))
def positives(g, x):
    places = true_places(g, x > 0)
    return [places, g.Gather(x, places) * 2, g.ReduceSum(g.Gather(x, places), axis=0)]


@graph(("float32", (N, 2, 8)), ("float32", (2, 8)))
def recurrence(g, xs, h):
    weights = g.transpose(g.constant(WEIGHTS), [1, 0])

    def step(state, rows):
        new = g.Tanh(state[0] @ weights + rows[0])
        return [new], [new]

    return [y for reverse in (False, True) for part in scan(g, step, [h], [xs], reverse) for y in part]


@graph(("int64", ()))
def collatz(g, x):
    def step(trip, state):
        _, n, seen = state
        n = g.Select(g.FloorMod(n, 2) == 0, g.FloorDiv(n, 2), n * 3 + 1)
        return [n != 1, n, g.Concat(seen, g.reshape(n, [1]), axis=0)], [n]

    (_, _, seen), [stack] = loop(g, step, [x, g.reshape(x, [1])], None, x != 1)
    return [seen, stack]


@graph(("float32", (N,)), ("float32", (3,)), ("int64", ()))
def swaps(g, a, b, trips):
    return loop(g, lambda _, state: (state[::-1], []), [a, b], read_sizes(g, trips, signed=True)[0])[0]


@graph(("float32", (N,)), ("int64", ()))
def triangle(g, x, trips):
    """A loop in a branch in a loop, with a temporary that must outlive them."""
    doubled = g.CumSum(x, axis=0)

    def outer(trip, state):
        def inner():
            return loop(g, lambda _, it: ([g.CumSum(it[0], axis=0) * 0.25 + doubled], []), state, trip)[0]

        return branch(g, derive("mod", trip, 2), inner, lambda: [state[0] - 1]), []

    return loop(g, outer, [x], read_sizes(g, trips)[0])[0]


@graph(("float32", (N,)), ("bool", ()))
def either(g, x, truth):
    def pairs():
        require(g, 2 + N * -1, "it needs a pair")
        return [g.reshape(g.reshape(x, [derive("div", N, 2), 2]) * 3, [N])]

    return branch(g, read_sizes(g, truth)[0], pairs, lambda: [g.Concat(x, x, axis=0)])


@graph(("int64", (2,)))
def arithmetic(g, x):
    a, b = read_sizes(g, x, signed=True)
    return [g.Concat(*(g.count(1, derive(name, a, b)) for name in FUNCTIONS), axis=0)]


@graph(("float32", (6,)), ("int64", (3,)))
def misfits(g, x, sizes):
    offset, length, rows = read_sizes(g, sizes, signed=True)
    return [g.window(x, [length], [1], offset) + g.cast(g.count(rows), "float32")]


@graph(("int64", (N,)))
def ragged(g, lengths):
    def step(state, rows):
        return state, [g.count(read_sizes(g, rows[0])[0])]

    return scan(g, step, [], [lengths])[1]


@pytest.fixture(scope="module")
def programs(warm_cache):
    return built(cache_dir=warm_cache)


def built(**options):
    sources = [Source(Path(name), graph) for name, graph in GRAPHS.items()]
    return dict(zip(GRAPHS, build_inputs(sources, load_options(executor="local", **options)).programs, strict=True))


def checked(program, *arguments):
    """The results, which the evaluator must give too."""
    arrays = [np.asarray(it) for it in arguments]
    assert disagreement(program, arrays) is None
    return program(*arrays)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f")


@pytest.mark.parametrize("length", [0, 1, 50, 100_000])
def test_an_output_has_the_size_that_data_gives_it(programs, length):
    for x in (normal(length), -abs(normal(length)), abs(normal(length))):
        places, doubled, total = programs["positives"](x)
        np.testing.assert_array_equal(places, np.flatnonzero(x > 0), strict=True)
        np.testing.assert_array_equal(doubled, x[x > 0] * 2, strict=True)
        np.testing.assert_allclose(total, x[x > 0].sum(), rtol=1e-4)


@pytest.mark.parametrize("length", [0, 1, 9])
def test_a_scan_goes_either_way(programs, length):
    xs, first = normal(length, 2, 8), normal(2, 8)
    results = checked(programs["recurrence"], xs, first)
    for order, (last, stack) in ((range(length), results[:2]), (range(length)[::-1], results[2:])):
        h = first
        for place in order:
            h = np.tanh(h @ WEIGHTS.T + xs[place])
            np.testing.assert_allclose(stack[place], h, atol=1e-5)
        np.testing.assert_allclose(last, h, atol=1e-5)
        assert len(stack) == length


@pytest.mark.parametrize("start", [1, 6, 27])
def test_a_loop_stops_on_data_and_its_state_grows(programs, start):
    wanted = [start]
    while wanted[-1] != 1:
        wanted.append(wanted[-1] * 3 + 1 if wanted[-1] % 2 else wanted[-1] // 2)
    assert [it.tolist() for it in checked(programs["collatz"], start)] == [wanted, wanted[1:]]


@pytest.mark.parametrize("trips", [-2, 0, 1, 4])
def test_a_state_and_its_sizes_change_all_at_once(programs, trips):
    pair = [normal(40_000), normal(3)]
    for have, want in zip(checked(programs["swaps"], *pair, trips), pair[:: -1 if trips == 1 else 1], strict=True):
        np.testing.assert_array_equal(have, want)


def test_loops_and_branches_nest(programs):
    x = y = normal(5)
    for trip in range(6):
        for _ in range(trip if trip % 2 else 0):
            y = y.cumsum() * 0.25 + x.cumsum()
        y = y if trip % 2 else y - 1
    np.testing.assert_allclose(checked(programs["triangle"], x, 6)[0], y, rtol=1e-4)


def test_only_the_branch_that_is_taken_makes_demands(programs):
    either = programs["either"]
    np.testing.assert_array_equal(checked(either, normal(4), True)[0], normal(4) * 3)
    np.testing.assert_array_equal(checked(either, normal(3), False)[0], np.tile(normal(3), 2))
    with pytest.raises(UsageError, match="it needs a pair"):
        either(normal(0), np.array(True))


def test_c_computes_sizes_as_python_does(programs):
    for a in (-7, -6, 0, 1, 6, 7):
        for b in (-3, 0, 1, 3):
            assert programs["arithmetic"](np.array([a, b]))[0].tolist() == [it(a, b) for it in FUNCTIONS.values()]


@pytest.mark.parametrize(
    "sizes", [(-1, 2, 2), (5, 2, 2), (0, 7, 7), (0, -1, 1), (0, 2, 3), (2**62, 1, 1), (0, 1, 2**62), (0, 1, -(2**63))]
)
def test_sizes_that_do_not_fit_are_an_error(programs, sizes):
    with pytest.raises(UsageError, match=r"do not fit|negative size|past the limit"):
        programs["misfits"](normal(6), np.array(sizes))
    np.testing.assert_array_equal(checked(programs["misfits"], normal(6), [4, 2, 1])[0], normal(6)[4:])


def test_the_rows_of_a_stack_must_be_alike(programs):
    assert checked(programs["ragged"], [2, 2, 2])[0].tolist() == [[0, 1]] * 3
    assert checked(programs["ragged"], np.zeros(0, "int64"))[0].shape == (0, 0)
    with pytest.raises(UsageError, match="differ in shape"):
        programs["ragged"](np.array([2, 3]))


@pytest.mark.parametrize("name", GRAPHS)
def test_verify_finds_no_fault(programs, name):
    assert verify(programs[name], 10**6).fault is None


def test_frames_share_the_plans_constants(programs):
    plan = programs["recurrence"].plan
    frames = [frame_for(plan, [(length, 2, 8), (2, 8)]) for length in (2, 3)]
    weights = [[it for it in frame.constants if it.ndim] for frame in frames]
    assert weights[0]
    assert all(map(np.shares_memory, *weights))


def test_every_primitive_can_be_checked_as_a_plan_runs():
    assert {it.shape for it in PRIMITIVES.values()} <= demands.RULES.keys()


def test_bodies_survive_workers_and_failed_kernels(warm_cache):
    """Every kernel of several ops fails once, after the graph has been lowered in sections."""
    name, options = "triangle", load_options(cache_dir=warm_cache, executor="local")
    with open_cache(options) as cache:
        settings = Settings(options, cache.backend, cache.limits)
        stages = prepare.Stages(settings)
        head, sections = stages.divide(stages.read(Input(Source(Path(name), GRAPHS[name]))))
        whole = stages.join(head, [prepare.PrepareJob(settings).section(it.data) for it in sections])
        cut = resplit(whole, {it.kernel.name: Rejected("no") for it in whole.steps if len(it.node.ops) > 1})
        assert len(cut.steps) > len(whole.steps)
        units = units_of(cut.steps, cache.backend)
        artifacts = dict(zip(units, cache.backend.compile(list(units.values()), cache.limits), strict=True))
    lowered = Lowered(cut.source.graph, cut.steps)
    module = Module({}, artifacts, (), cache.backend.load(artifacts, 1))
    assert verify(Program(Path(name), assemble(*lowered, True), module, lambda: lowered), 10**6)[1:] == (None, None)
