"""Every case agrees with the evaluator, on each instruction set and compiler, and stays inside its arrays."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from cases import CASES
from graphs import assert_right

import kernelyard
from kernelyard.backends.c import load
from kernelyard.backends.c.isa import choose
from kernelyard.backends.c.libraries import RECIPES
from kernelyard.backends.c.prebuilt import LibrarySource
from kernelyard.backends.c.toolchain import NATIVE
from kernelyard.backends.ir.dimensions import dimension_names
from kernelyard.orchestrator.runtime.program import Program
from kernelyard.orchestrator.runtime.verify import disagreement, random_arguments


@pytest.fixture(scope="module")
def programs(build_graphs, cpu_target):
    return build_graphs(CASES, target=cpu_target, threads=3)


@pytest.fixture(scope="module")
def clang_programs(build_graphs):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "clang")
        return build_graphs(CASES)


@pytest.mark.parametrize("name", CASES)
def test_case(programs, name):
    assert_right(programs[name])


@pytest.mark.parametrize("name", CASES)
def test_case_with_clang(clang_programs, name):
    assert_right(clang_programs[name])


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_accepts_every_library(cpu_target):
    for library in RECIPES:
        source = LibrarySource.of(library, choose(cpu_target.removeprefix("cpu:")))
        command = ["clang", "-fsyntax-only", f"-I{NATIVE}", *source.flags, "-xc", "-"]
        done = subprocess.run(command, input=source.text, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [name for name in CASES if "dynamic" in name and "conv" not in name])
def test_each_dynamic_size_may_be_zero_or_one(programs, name):
    graph = programs[name].lowered.graph
    names = dimension_names(graph)
    for chosen in names:
        for size in (0, 1):
            dimensions = dict.fromkeys(names, 1 if name == "broadcast_dynamic" else 5) | {chosen: size}
            assert disagreement(programs[name], random_arguments(graph, dimensions, signed=True)) is None, dimensions


def _fenced(shape, dtype, at_end):
    """An array that touches a page which can be neither read nor written."""
    count, page = int(np.prod(shape)), mmap.PAGESIZE
    size = count * np.dtype(dtype).itemsize
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (room - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def _run_fenced(program, at_end):
    graph = program.lowered.graph
    arguments = random_arguments(graph, dict.fromkeys(dimension_names(graph), 7), signed=True)
    fenced = [_fenced(argument.shape, argument.dtype, at_end) for argument in arguments]
    for copy, argument in zip(fenced, arguments, strict=True):
        copy[...] = argument
    with pytest.MonkeyPatch.context() as patch:
        # The linker takes the outputs' allocator from here.
        patch.setattr(load.np, "empty", lambda shape, dtype: _fenced(shape, dtype, at_end))
        results = Program(program.path, program.plan, program.module)(*fenced)
    assert all(result.base is not None for result in results)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("at_end", [True, False], ids=["after", "before"])
def test_nothing_outside_an_array_is_touched(programs, at_end, tmp_path):
    progress = tmp_path / "case"
    if not (child := os.fork()):
        try:
            signal.alarm(120)
            for name, program in programs.items():
                progress.write_text(name)
                _run_fenced(program, at_end)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, progress.read_text()


def test_specialised_kernels_are_right_and_have_names_of_their_own(build_graphs):
    chosen = {name: case for name, case in CASES.items() if not name.startswith(("elementwise", "cast", "reduce_int"))}
    programs = build_graphs(dict(list(chosen.items())[::4]), generator="specialised")
    for program in programs.values():
        assert_right(program)
    assert all(step.kernel.variant for program in programs.values() for step in program.lowered.steps)


def test_a_specialised_kernel_holds_no_scalar_weight(warm_cache):
    for weight in 1.25, 2.75:
        g = kernelyard.Graph()
        g.output(g.input("x", [37]) * weight)
        result = kernelyard.build(g, cache_dir=warm_cache, executor="local", generator="specialised")
        assert (result.programs[0](np.ones(37, "float32"))[0] == weight).all()
    assert result.summary.compiled == 0
