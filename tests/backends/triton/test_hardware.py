"""What only an NVIDIA GPU can check."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import CASES
from graphs import assert_right, build_all, sketch, write
from sessions import X, held, scaled, summing

import kernelyard
from kernelyard.backends.base.errors import SetupError, UsageError
from kernelyard.backends.triton.driver import present_capability

pytest.importorskip("triton")

DOCUMENTS = {
    "swap": CASES["swap"],
    "centred": sketch(lambda g: g.Sub(x := g.input(2**16), g.ReduceMax(g.Sub(x, g.ReduceMin(x))))),
    "wide": sketch(lambda g: g.Cast(g.input(37), dtype="int64")),
    "narrow": sketch(lambda g: g.Add(g.input(2, 3, dtype="bfloat16"), {"value": [1, 2, 3], "dtype": "bfloat16"})),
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


def test_numpy_arrays_go_there_and_back(programs):
    for program in programs.values():
        assert_right(program)


def test_a_bundle_runs(programs, tmp_path):
    (path,) = write(tmp_path, {"sum": DOCUMENTS["sum"]})
    kernelyard.build(path, "cuda", executor="local", output=tmp_path / "sum.kyb")
    assert kernelyard.load(tmp_path / "sum.kyb").programs[0](np.ones(50000, "float32"))[0] == 100000


def test_a_session_keeps_its_parameters_on_the_gpu(programs, tmp_path):
    session = kernelyard.Session("cuda", executor="local")
    session.compile("train", summing())
    session.compile("eval", scaled())
    session.init({"w": [1, 2]})
    for _ in range(2):
        session.run("train", X[0])
    session.save(tmp_path / "saved")
    session.init({"w": 0})
    session.restore(tmp_path / "saved")
    assert (held(session), session.run("eval", X)[0].tolist()) == ({"w": [3, 6]}, [[3, 12], [9, 24]])


def test_cupy_arrays_on_a_side_stream(programs):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        results = [programs["centred"](cupy.arange(2**16, dtype="float32") * n)[0] for n in range(5)]
        assert [it[0].item() for it in results] == [-65535 * n for n in range(5)]
    assert type(results[0]) is cupy.ndarray


def test_jax_arrays(programs):
    jax = pytest.importorskip("jax")
    (total,) = programs["sum"](jax.numpy.ones(50000))
    assert (isinstance(total, jax.Array), total.item()) == (True, 100000)
    with pytest.raises(UsageError, match="cannot be changed"):
        programs["swap"](jax.numpy.ones(37), jax.numpy.zeros(37))
    with pytest.warns(UserWarning, match="int64"), pytest.raises(UsageError, match="jax_enable_x64"):
        programs["wide"](jax.numpy.ones(37))
    with jax.enable_x64():
        assert programs["wide"](jax.numpy.ones(37, "float32"))[0].tolist() == [1] * 37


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


def test_threads_on_their_own_streams_share_a_program(programs, torch):
    def serve(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.arange(2**16, dtype=torch.float32, device="cuda")
            return {it.item() for it in [programs["centred"](x * n)[0][0] for _ in range(200)]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(4))) == [{-65535 * n} for n in range(4)]


def test_a_misaligned_tensor_and_a_bfloat16_constant(programs, torch):
    x = torch.ones(7, dtype=torch.bfloat16, device="cuda")[1:].view(2, 3)
    assert programs["narrow"](x)[0].tolist() == [[2, 3, 4]] * 2


def test_the_workspace_comes_from_pytorch(programs, torch):
    x = torch.ones(2**20, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    programs["sum"](x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2


def test_an_onnx_index_out_of_range_is_an_error(programs, torch, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["": 19]> g (int64[n] at) => (float[n] y) <float[3] w = {1, 2, 3}>
    { y = Gather(w, at) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "lookup.onnx")
    [program] = kernelyard.build(tmp_path / "lookup.onnx", "cuda", executor="local").programs
    at = torch.tensor([2, -3], device="cuda")
    assert program(at)[0].tolist() == [3, 1]
    for outside in (at + 1, np.int64([0, 3])):
        with pytest.raises(UsageError, match="out of range"):
            program(outside)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (y,) = program(at)
    graph.replay()
    assert y.tolist() == [3, 1]


def test_the_profiler_times_launches_and_finds_the_peaks(programs, torch):
    profile = kernelyard.profile(programs["sum"], [torch.ones(2**26, device="cuda")])
    assert 0 < sum(it.seconds for it in profile.kernels) <= profile.seconds
    assert profile.kernels[0].peak_share > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 576, 16384), (1000, 4096, 2048), (77, 1001, 131)])
def test_16_bit_products_are_summed_in_float32(programs, torch, tmp_path, dtype, rows, depth, columns):
    def define(g):
        a, b = g.input(rows, depth, dtype=dtype), g.input(columns, depth, dtype=dtype)
        return g.MatMul(a, b, transpose_b=True, dtype="float32")

    program = build_all(tmp_path, {"it": sketch(define)}, target="cuda", executor="local")["it"]
    a, b = (torch.randn(size, depth, device="cuda").to(getattr(torch, dtype)) for size in (rows, columns))
    torch.testing.assert_close(program(a, b)[0].double(), a.double() @ b.double().T, rtol=1e-4, atol=5e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(
    ("queries", "keys", "features", "hiding"),
    [
        (2048, 2048, 64, "causal"),
        (1000, 1000, 128, "causal"),
        (333, 777, 80, "mask"),
        (1, 5000, 128, ""),
        (300, 300, 256, ""),
    ],
)
def test_attention_agrees_with_pytorch(programs, torch, tmp_path, dtype, tolerance, queries, keys, features, hiding):
    """At sizes that are too large for the interpreter, where the loads of several steps are in flight."""
    shapes = [(2, 8, queries, features), *[(2, 2, keys, features)] * 2]
    given = [torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes]
    masks = [torch.rand(2, 1, queries, keys, device="cuda") > 0.3] * (hiding == "mask")

    def define(g):
        inputs = [g.input(*it.shape, dtype=str(it.dtype).removeprefix("torch.")) for it in given + masks]
        return getattr(g, "nn.Attention")(*inputs, causal=hiding == "causal")

    program = build_all(tmp_path, {"it": sketch(define)}, target="cuda", executor="local")["it"]
    assert [step.kernel.ops[0] for step in program.lowered.steps] == ["Attention"]
    wide = [it.double() for it in given]
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *wide, *masks, is_causal=hiding == "causal", enable_gqa=True
    )
    first, second = (program(*given, *masks)[0] for _ in range(2))
    torch.testing.assert_close(first.double(), wanted, rtol=tolerance, atol=tolerance)
    assert torch.equal(first, second)
