"""What only an NVIDIA GPU can check."""

import numpy as np
import pytest
from cases import CASES
from graphs import assert_right, build_all, sketch

from kernelyard.backends.errors import SetupError
from kernelyard.backends.triton.driver import present_capability

pytest.importorskip("triton")

DOCUMENTS = CASES | {
    "sum": sketch(lambda g: g.ReduceSum(g.Add(g.input("n"), 1.0))),
    "bytes": sketch(lambda g: g.Add(g.input("n", dtype="uint8"), 1)),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    try:
        present_capability()
    except SetupError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")
    return build_all(tmp_path_factory.mktemp("hardware"), DOCUMENTS, target="cuda", executor="local")


def test_every_case_agrees_with_the_evaluator(programs):
    for program in programs.values():
        assert_right(program)


def test_a_sum_is_the_same_every_time(programs):
    x = np.random.default_rng(0).standard_normal(2**22, "float32")
    assert len({programs["sum"](x)[0].tobytes() for _ in range(20)}) == 1


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


def test_more_elements_than_32_bits_count(programs, torch):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB on the GPU")
    (result,) = programs["bytes"](torch.full((2**32 + 5,), 6, dtype=torch.uint8, device="cuda"))
    assert [it.item() for it in result.aminmax()] == [7, 7]


def test_graphs_follow_their_arguments(programs, torch):
    pairs = [[torch.full((37,), float(it), device="cuda") for it in (n, -n)] for n in range(9)]
    for pair in pairs:
        programs["swap"](*pair)
    assert [[it[-1].item() for it in pair] for pair in pairs] == [[-n, n] for n in range(9)]


def test_pytorch_tensors_on_a_side_stream_and_in_a_graph(programs, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(2**20, device="cuda")
        assert programs["sum"](x)[0].item() == 2**21
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (total,) = programs["sum"](x)
    x.zero_()
    graph.replay()
    assert total.item() == 2**20
