"""Attention as one Triton kernel: its values, on the GPU if there is one, and what it compiles to."""

import re

import numpy as np
import pytest
from graphs import assert_right, build_all, sketch

import kernelyard
from kernelyard.backends.api import find_backend
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.ir.dimensions import dimension_names
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.loops.kernel import NO_BUFFER
from kernelyard.backends.triton import toolchain
from kernelyard.backends.triton.driver import present_capability
from kernelyard.backends.triton.parameters import Address, bind, declared
from kernelyard.backends.triton.render import render
from kernelyard.backends.triton.tiling import from_label
from kernelyard.orchestrator.runtime.verify import disagreement

pytest.importorskip("triton")


def attention(sizes, dtype="float32", mask=None, op="math.Attention", **attributes):
    """The sizes are the batch, heads, key heads, queries, keys, features and the values' features."""
    batch, heads, shared, queries, keys, features, width = sizes

    def define(g):
        shapes = [(heads, queries, features), (shared, keys, features), (shared, keys, width)]
        operands = [g.input(batch, *shape, dtype=dtype) for shape in shapes]
        nothing = [] if mask or op == "nn.Attention" else [g.Reshape({"value": True, "dtype": "bool"}, shape=[1] * 4)]
        return getattr(g, op)(*operands, *([g.input(*mask[1:], dtype=mask[0])] if mask else nothing), **attributes)

    return sketch(define)


def behind_views(g):
    """Heads are cut from the last axis, the keys are stored turned, and the result has an epilogue."""
    query, value = (g.Transpose(g.input(2, 40, 2, 16, dtype="float16"), perm=[0, 2, 1, 3]) for _ in range(2))
    key = g.Transpose(g.input(2, 2, 16, 40, dtype="float16"), perm=[0, 1, 3, 2])
    y = getattr(g, "nn.Attention")(query, key, value, causal=True)
    return g.Add(y, g.input(16, dtype="float16"))


EDGES = (1, 1, 1, 6, 40, 4, 3)
DOCUMENTS = {
    "odd": attention((2, 2, 2, 37, 45, 5, 7), scale=0.3),
    "one": attention((1, 1, 1, 1, 1, 1, 1)),
    "causal": attention((1, 1, 1, 200, 200, 16, 16), "float16", causal=True, logsumexp=True),
    "causal_grouped": attention((2, 4, 2, 70, 150, 16, 32), "bfloat16", causal=True, op="nn.Attention"),
    "causal_few_keys": attention((1, 2, 1, 100, 30, 8, 8), causal=True),
    "padded": attention((2, 2, 1, 20, 100, 24, 24), "float16", ("bool", 2, 1, 1, 100), fill=-100.0),
    "biased": attention((2, 4, 2, 9, 70, 16, 16), "bfloat16", ("bfloat16", 1, 4, 9, 70), softcap=2.0, logsumexp=True),
    "replaced": attention((1, 2, 1, 9, 40, 8, 8), mask=("float32", 1, 1, 9, 40), fill=-0.5),
    "counted": attention((2, 2, 1, 9, 40, 8, 8), "float16", ("int32", 2, 1, 9, 1), op="nn.Attention"),
    "rows_hidden": attention((1, 2, 2, 9, 40, 8, 8), mask=("bool", 1, 2, 9, 1), zeroed="hidden"),
    "decoding": attention((1, 4, 1, 1, 1100, 16, 16), "float16", ("float32", 1, 1, 1, 1100), logsumexp=True),
    "long_keys": attention((1, 1, 1, 3, 1030, 8, 8)),
    "dynamic": attention(("b", 4, 2, "n", "m", 16, 16), "float16", ("bool", "b", 1, "n", "m"), op="nn.Attention"),
    "dynamic_causal": attention((1, 2, 1, "n", "m", 8, 8), "bfloat16", causal=True),
    "views": sketch(behind_views),
}
EXTREMES = {
    f"{zeroed}_{keys}": attention(
        (*EDGES[:4], keys, *EDGES[5:]), mask=("float32", 1, 1, 6, keys), zeroed=zeroed, logsumexp=True
    )
    for zeroed in ("none", "hidden", "nan")
    for keys in ("m", 1024)
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    try:
        target = f"cuda:{present_capability()}"
    except SetupError:
        target = "cuda:interpreter"
    return build_all(tmp_path_factory.mktemp("attention"), DOCUMENTS | EXTREMES, target=target, executor="local")


def attending(program):
    [step] = [step for step in program.lowered.steps if "Attention" in step.kernel.ops]
    return step


def arguments(program, **dimensions):
    random = np.random.default_rng(0)
    drawn = (random.standard_normal([dimensions.get(size, size) for size in x.shape]) for x in program.inputs)
    pairs = zip(program.inputs, drawn, strict=True)
    return [it > -0.5 if x.dtype == "bool" else it.astype(numpy_dtype(x.dtype)) for x, it in pairs]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_values(programs, name):
    assert len(programs[name].lowered.steps) == 1
    [nest] = attending(programs[name]).kernel.nests
    assert (nest.product.attending.mask != NO_BUFFER) == (len(programs[name].inputs) == 4 and name != "views")
    assert_right(programs[name])


@pytest.mark.parametrize(("queries", "keys"), [(1, 130), (150, 65), (129, 129), (0, 5), (3, 0)])
def test_one_kernel_serves_any_lengths(programs, queries, keys):
    for program in (programs["dynamic"], programs["dynamic_causal"]):
        assert disagreement(program, arguments(program, b=1, n=queries, m=keys)) is None


@pytest.mark.parametrize("name", EXTREMES)
def test_rows_that_are_hidden_huge_or_not_numbers(programs, name):
    *operands, mask = arguments(programs[name], m=EDGES[4])
    rows = mask[0, 0]
    rows[0], rows[1, :-1], rows[2], rows[3, 2], rows[4, -3] = -np.inf, -np.inf, -3e38, np.nan, np.inf
    assert disagreement(programs[name], [*operands, mask]) is None


def test_tiles_above_the_diagonal_are_never_read(programs):
    """A value that is read spoils the result even with no weight."""
    query, key, value = arguments(programs["causal"])
    value[:, :, 128:] = np.nan
    assert np.isfinite(programs["causal"](query, key, value)[0][:, :, :128]).all()


def test_few_queries_share_out_their_keys(programs):
    chunks = {name: from_label(attending(it).kernel.variant)[0].chunks for name, it in programs.items()}
    assert (chunks["decoding"], chunks["long_keys"], chunks["none_1024"], chunks["causal"]) == (4, 4, 4, 1)


def test_every_promise_to_the_compiler_holds(programs):
    for program in programs.values():
        step, dimensions = attending(program), dict.fromkeys(dimension_names(program.lowered.graph), 7)
        [nest], [tiling], [bound] = step.kernel.nests, from_label(step.kernel.variant), step.binding.nests
        values = bind(nest, tiling, bound, dimensions, 0).values
        for name, (_, divisor) in declared(nest, tiling).items():
            value = values.get(name, 0)
            assert (value.offset if isinstance(value, Address) else value) % divisor == 0, name


def test_the_profiler_counts_the_pairs_that_are_seen(programs):
    program = programs["causal_few_keys"]
    [it] = kernelyard.profile(program, arguments(program), repeat=1).kernels
    assert it.flops == 2 * 2 * np.tri(100, 30).sum() * (8 + 8)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("cuda:90", r"wgmma\.mma_async\S*\.f32\.bf16\.bf16"), ("hip:gfx942", r"v_mfma_f32\S*bf16")],
)
def test_it_uses_tensor_cores_and_fits_at_the_first_try(tmp_path, target, instruction):
    document = attention((4, 16, 4, 2048, 2048, 64, 64), "bfloat16", causal=True, op="nn.Attention")
    kernel = attending(build_all(tmp_path, {"it": document}, target="cuda:interpreter")["it"]).kernel
    request = toolchain.Request([render(kernel, from_label(kernel.variant))])
    [built] = toolchain.compile_all([request], find_backend(target).target, Limits(120, 8 * 2**30))
    assert re.search(instruction, built.assembly)
    assert "tf32" not in built.assembly
