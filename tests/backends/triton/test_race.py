"""The parts of benchmarks/gpu.py that need no GPU."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from graphs import build_all

from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.orchestrator.frontends.graph import read as graph_json
from kernelyard.orchestrator.runtime.verify import random_arguments

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def race():
    folder = Path(__file__).parents[3] / "benchmarks"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return runpy.run_path(str(folder / "gpu.py"))


def test_its_own_graphs_can_be_raced(race, tmp_path):
    """It races a graph as it was lowered, when an attention has become the primitive."""
    pytest.importorskip("triton")
    programs = build_all(tmp_path, race["own_graphs"](), target="cuda:interpreter", executor="local")
    assert [name for name, it in programs.items() if not race["can_race"](it.lowered.graph)] == []


@pytest.mark.parametrize("name", ["adam", "swap", "softmax_rows", "table", "transpose_heads", "matmul_11", "any"])
def test_inductor_is_given_the_same_work(race, name):
    graph = graph_json.read(CASES[name])
    arguments = random_arguments(graph, {}, signed=False)
    expected, tensors = evaluate(graph, arguments), [torch.from_numpy(argument.copy()) for argument in arguments]
    outputs = race["in_torch"](graph, tensors)(*tensors)
    actual = dict(zip([x for x in graph.outputs if x in expected], outputs, strict=True))
    actual |= {new: tensors[graph.inputs.index(old)] for old, new in graph.updates.items()}
    for tensor, wanted in expected.items():
        np.testing.assert_allclose(actual[tensor], wanted, rtol=1e-4, atol=1e-6)


def test_a_launch_that_fails_is_a_wrong_result(race, tmp_path, cuda):
    pytest.importorskip("triton")
    program = build_all(tmp_path, {"scalar": CASES["scalar"]}, target="cuda:90", executor="local")["scalar"]
    cuda.failing["cuLaunchKernel"] = 701
    verdict = race["checked"](program, 100)
    assert verdict.path.endswith("scalar.json")
    assert "cuLaunchKernel failed" in verdict.fault
