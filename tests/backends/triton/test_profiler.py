"""The profiler on GPU targets: against the stand-in for libcuda, and in the interpreter."""

from pathlib import Path

import numpy as np
import pytest

import kernelyard

pytest.importorskip("triton")

X = np.ones((8, 8), "f")


def transposed_in_place(g):
    return g.Assign(x := g.input(8, 8), g.Transpose(x, perm=[1, 0]))


def test_events_time_each_launch_and_copy(cuda, build_graphs):
    graphs = {"copied": transposed_in_place, "staged": lambda g: g.ReduceSum(g.input(20000))}
    programs = build_graphs(graphs, target="cuda:90")
    profile = kernelyard.profile(programs["copied"], [X], repeat=2)
    assert [it.seconds for it in profile.kernels] == pytest.approx([1e-3] * len(profile.kernels))
    assert profile.kernels[-1].name == "copy"
    assert "cuGraphAddEventRecordNode" in cuda.log
    assert profile.peak_bytes == 2**23 * 1000
    profile = kernelyard.profile(programs["staged"], [np.ones(20000, "f")], repeat=1)
    assert [(it.seconds, it.calls) for it in profile.kernels] == [(pytest.approx(2e-3), 1)]
    assert profile.peak_flops == {"float32": pytest.approx(67e12, rel=0.01)}  # an H100's


def test_the_interpreter_has_times_and_no_peaks(build_graphs):
    program = build_graphs({"sum": lambda g: g.Add(g.input(8, 8), 1.0)}, target="cuda:interpreter")["sum"]
    [it] = kernelyard.profile(program, [X], repeat=1).kernels
    assert (it.seconds > 0, it.flops, it.bytes, it.peak_share) == (True, 64, 512, None)


def test_a_bundle_without_notes_has_names_and_times():
    program = kernelyard.load(Path(__file__).parents[2] / "release/0.1.0/interpreter.kyb").programs[0]
    inputs = [np.ones([size if isinstance(size, int) else 2 for size in x.shape], x.dtype) for x in program.inputs]
    kernels = kernelyard.profile(program, inputs, repeat=1).kernels
    assert kernels
    assert all(it.seconds > 0 and it.name.startswith("_".join(it.ops)) and not it.bytes for it in kernels)
