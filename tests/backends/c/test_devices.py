"""Compiled programs give the same results split and whole, whatever the threads do."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import assert_right, sketch, write
from networks import arguments_for, mobilenet, random_chain, resnet18, stated

import kernelyard


@pytest.fixture(scope="module")
def build(warm_cache):
    return lambda graphs, **options: kernelyard.build(
        graphs, cache_dir=warm_cache, executor="local", strict=True, **options
    )


@pytest.fixture(scope="module")
def cases(build):
    """Each graph, its arguments, and its result when whole."""
    graphs = [resnet18(size=96, width=4), mobilenet(2), *map(random_chain, range(8))]
    arguments = [arguments_for(stated(graph)) for graph in graphs]
    return graphs, arguments, [program(*its)[0] for program, its in zip(build(graphs).programs, arguments, strict=True)]


@pytest.mark.parametrize(("devices", "threads"), [(2, 4), (3, 2), ("3,1", 5)])
def test_split_and_whole_agree(build, cases, devices, threads):
    graphs, arguments, expected = cases
    result = build(graphs, devices=devices, threads=threads)
    assert result.summary.chains[:14] == [1, 2, 2, 2, 1, 2, 2, 1, 2, 2, 1, 2, 1, 6]
    for program, its, whole in zip(result.programs, arguments, expected, strict=True):
        np.testing.assert_allclose(program(*its)[0], whole, rtol=1e-4, atol=1e-5 * abs(whole).max(), strict=True)


def test_given_nodes_are_split_and_assign_after_every_part_has_read(build, tmp_path):
    def update(g):
        x, weights = g.input(1, 40, 16, 8), g.input(8, 3, 3, 8)
        y = g.Conv2D(g.Tanh(g.Conv2D(x, weights, pad_list=[1] * 4)), weights, pad_list=[1] * 4)
        return g.Assign(x, g.Add(y, x))

    result = build(write(tmp_path, {"update": sketch(update)}), devices=3, threads=3)
    assert result.summary.chains == [2]
    assert_right(result.programs[0])


@pytest.fixture(scope="module")
def on_threads(build):
    """Parts that are large enough for each device to use its threads."""
    graph = mobilenet(size=128)
    arguments = arguments_for(stated(graph))
    [expected] = build([graph], devices="2,1", threads=1).programs[0](*arguments)

    def checker(threads):
        [program] = build([graph], devices="2,1", threads=threads).programs
        return lambda *_: np.array_equal(program(*arguments)[0], expected)

    return checker


@pytest.mark.parametrize("threads", [2, 7])
def test_results_depend_on_neither_the_threads_nor_the_other_callers(on_threads, threads):
    is_right = on_threads(threads)
    assert all(map(is_right, range(5)))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(24)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_devices_work_can_call_again(on_threads):
    is_right, stop = on_threads(6), threading.Event()

    def keep_busy():
        while not stop.is_set():
            is_right()

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(3):
            if not (child := os.fork()):
                try:
                    signal.alarm(60)
                    os._exit(0 if is_right() else 1)
                finally:
                    os._exit(2)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    finally:
        stop.set()
        busy.join()
