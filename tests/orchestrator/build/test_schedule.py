"""How work is cut up and ordered, and who gets it. No cluster is needed."""

from dataclasses import replace
from functools import reduce

from compilers import AWAIT_GO, Workshop, numbered
from graphs import graph_of

from kernelyard.backends.api import find_backend
from kernelyard.backends.base.process import Limits
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.plan import assemble
from kernelyard.orchestrator.build import planner
from kernelyard.orchestrator.build.compile_job import batches, longest_first
from kernelyard.orchestrator.build.resplit import foresee, step_for
from kernelyard.orchestrator.executors.ray_claims import ClaimTable
from kernelyard.orchestrator.executors.ray_executor import TaskQueue


def test_batches_are_sized_by_cost_for_the_workers_and_go_longest_first() -> None:
    backend = find_backend("cpu")
    small, large = (lower(graph_of(numbered(0, length)).nodes[0])[0] for length in (1, 60))
    kernels = [replace(kernel, variant=str(n)) for n in range(200) for kernel in (small, large)]
    units = [*kernels, *backend.libraries(small)]
    groups = longest_first(batches(units, backend, workers=16), backend)
    costs = [sum(map(backend.estimate, group)) for group in groups]
    assert sorted(unit.name for group in groups for unit in group) == sorted(unit.name for unit in units)
    assert len(groups) == 17
    assert all(len({len(kernel.ops) for kernel in group}) == 2 for group in groups if len(group) > 1)
    assert costs == sorted(costs, reverse=True)
    assert costs[1] - costs[-1] <= 2 * backend.estimate(large)


def test_a_few_kernels_are_shared_evenly_and_a_trivial_pair_is_not() -> None:
    backend = find_backend("cpu")
    small, large = (lower(graph_of(it).nodes[0])[0] for it in (lambda g: g.Neg(g.input(37)), numbered(0, 20)))
    kernels = [replace(small, variant=str(n)) for n in range(40)]
    assert len(batches(kernels[:2], backend, workers=2)) == 1
    first, second = (sum(map(backend.estimate, it)) for it in batches([*kernels, large], backend, workers=2))
    assert abs(first - second) <= backend.estimate(small)


def test_a_long_round_ends_in_small_batches() -> None:
    backend, kernel = find_backend("cpu"), lower(graph_of(numbered(0, 60)).nodes[0])[0]
    kernels = [replace(kernel, variant=str(n)) for n in range(1000)]
    sizes = [len(group) for group in longest_first(batches(kernels, backend, workers=4), backend)]
    assert sum(sizes) == len(kernels)
    assert max(sizes[-4:]) < sizes[0] / 3


def test_libraries_start_before_longer_batches() -> None:
    backend, kernel = find_backend("cpu"), lower(graph_of(numbered(0, 60)).nodes[0])[0]
    libraries = backend.libraries(kernel)
    assert longest_first([(kernel,) * 1000, libraries], backend)[0] == libraries


def test_the_pieces_of_a_split_that_the_backend_asks_for_share_the_first_rounds_batches(shop: Workshop, caplog) -> None:
    def wide(g):
        return reduce(g.Add, [g.input(37) for _ in range(150)])

    paths = [*shop.inputs(wide), *shop.many(range(3))]
    with caplog.at_level("INFO", "kernelyard"):
        cold = shop.build(paths, jobs=1)
    assert (cold.splits, cold.iterations, cold.compiled, cold.failed) == (1, 2, cold.unique, 0)
    assert [len(run) for run in shop.runs()] == [cold.unique]
    assert f"0 cached, {cold.unique - 3} to compile" in caplog.messages[-1]
    assert shop.build(paths, direct=False, fail_on_miss=True).hits == cold.unique


def test_a_split_of_a_piece_is_foreseen_too() -> None:
    backend, graph = find_backend("cpu"), graph_of(lambda g: reduce(g.Add, [g.input(37) for _ in range(600)]))
    step = step_for(graph.nodes[0], backend)
    requests, pieces = foresee([step], {step.kernel.name}, backend, Limits(60, 2**32))
    assert len(requests) > 1
    assert all(backend.source(it.kernel) for it in pieces)


def test_a_plan_is_made_while_its_kernels_compile_and_only_once(shop: Workshop, monkeypatch) -> None:
    made, real = [], assemble.assemble

    def make(*arguments):
        shop.go()
        made.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(planner, "assemble", make)
    shop.hook(AWAIT_GO)
    assert (shop.build(shop.many([0]), executor="local", timeout=30).compiled, len(made)) == (1, 1)


def test_no_more_than_a_window_is_under_way() -> None:
    queue = TaskQueue(5)
    assert list(queue.take(3)) == [0, 1, 2]
    assert list(queue.take(3)) == []
    queue.finish(1)
    assert list(queue.take(3)) == [3]


def test_a_task_is_run_a_second_time_when_it_is_late_and_a_cpu_is_idle() -> None:
    queue = TaskQueue(2)
    queue.running = dict.fromkeys(queue.take(2), ("node", 0.0))
    assert list(queue.speculate(cpus=2, now=1000)) == []
    queue.finish(0, finished_at=20)
    assert list(queue.speculate(cpus=3, now=70)) == []
    assert list(queue.speculate(cpus=3, now=90)) == [(~1, "node")]
    queue.running[~1] = "other", 90.0
    assert list(queue.speculate(cpus=3, now=1000)) == []


def test_the_claim_table_grants_a_digest_once_and_serves_only_builds_that_overlap() -> None:
    table = ClaimTable()
    assert table.claim("a", 0, ["x", "y"]) == (["x", "y"], [])
    assert table.claim("b", 0, ["y", "z"]) == (["z"], [])
    table.post("a", ["y"], b"result")
    assert table.claim("b", 0, ["x", "y"]) == ([], [b"result"])
    table.release("a")
    assert table.claim("later", 0, ["x", "y", "z"]) == (["x", "y"], [])
