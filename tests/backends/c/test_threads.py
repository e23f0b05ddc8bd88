"""Programs are right beside other threads, forks and libraries, and leave the floating-point mode alone."""

import os
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import sketch, write


def _centred(g):
    """Several launches, with temporaries, a product and a reduction. Whole numbers keep it exact."""
    x = g.input("n", 64)
    y = g.MatMul(g.Neg(x), g.input(64, 64))
    return g.Sub(y, g.ReduceMax(y, axis=0, keep_dims=True))


@pytest.fixture(scope="module")
def program(build_graphs):
    return build_graphs({"centred": _centred}, threads=4)["centred"]


def _is_right(program, seed):
    random = np.random.default_rng(seed)
    x, weights = (random.integers(-9, 9, (rows, 64)) for rows in (1 + seed % 7 * 150, 64))
    y = -x @ weights
    return np.array_equal(program(x.astype("float32"), weights.astype("float32"))[0], y - y.max(0))


def test_many_threads_call_one_program_with_different_sizes(program):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda seed: _is_right(program, seed), range(200)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_in_the_middle_of_a_call_can_call_again(program):
    stop, arguments = threading.Event(), (np.ones((5000, 64), "float32"), np.ones((64, 64), "float32"))

    def keep_busy():
        while not stop.is_set():
            program(*arguments)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    signal.alarm(60)
                    os._exit(0 if _is_right(program, 6) else 1)
                finally:
                    os._exit(2)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    finally:
        stop.set()
        busy.join()
    assert _is_right(program, 6)


def test_calls_alternate_with_torch(program):
    torch = pytest.importorskip("torch")
    x, weights = torch.randint(-9, 9, (900, 64)).float(), torch.randint(-9, 9, (64, 64)).float()
    for _ in range(10):
        y = -x @ weights
        assert np.array_equal(program(x.numpy(), weights)[0], (y - y.amax(0)).numpy())


_MODE_SCRIPT = """
import ctypes, sys
import numpy as np
import kernelyard

libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
FLUSH, FLAGS = 0x8040, 0x3F

def mode(new=None):
    libm.fegetenv(state)
    if new is not None:
        state[7] = new
        libm.fesetenv(state)
    return state[7] & ~FLAGS

usual, x = mode(), np.full(2**22, 1e-40, "float32")
[program] = kernelyard.build(sys.argv[1], cache_dir=sys.argv[2], threads=4).programs
assert mode() == usual
"""


def _run_script(body, folder, cache):
    if platform.machine() != "x86_64":
        pytest.skip("this reads x86's control register")
    [path] = write(folder, {"double": sketch(lambda g: g.Add(x := g.input("n"), x))})
    done = subprocess.run([sys.executable, "-c", _MODE_SCRIPT + body, path, cache], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_loading_and_running_leave_the_floating_point_mode(tmp_path, warm_cache):
    _run_script("assert (program(x)[0] == 2 * x).all() and x.all() and mode() == usual", tmp_path, warm_cache)


def test_workers_do_not_keep_the_mode_of_the_call_that_started_them(tmp_path, warm_cache):
    body = "mode(usual | FLUSH); program(x); mode(usual)\nassert all(program(x)[0].all() for _ in range(30))"
    _run_script(body, tmp_path, warm_cache)
