"""Ahead-of-time builds with the real Triton, and no GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from graphs import build_all, graph_of, sketch, write

import kernelyard
from kernelyard.backends.api import Artifact, Exhausted, Interrupted, Rejected, Split, find_backend
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.triton import children, targets, toolchain
from kernelyard.backends.triton.binary import Binary
from kernelyard.backends.triton.render import render
from kernelyard.backends.triton.tiling import from_label, to_label

triton = pytest.importorskip("triton")

LIMITS = Limits(120, 8 * 2**30)
HOPPER = find_backend("cuda:90")
LARGE = 2**22


def kernel_of(define):
    kernel, binding = lower(graph_of(define).nodes[0])
    return replace(kernel, variant=HOPPER.variant(kernel, binding))


def half(g, *shape):
    return g.input(*shape, dtype="float16")


def unary(op):
    return kernel_of(lambda g: getattr(g, op)(g.input(LARGE)))


KERNELS = {
    "elementwise": kernel_of(lambda g: g.Tanh(g.Add(g.input(LARGE), g.input(LARGE)))),
    "halves": kernel_of(lambda g: g.Mul(half(g, LARGE), 2.0)),
    "bias": kernel_of(lambda g: g.Add(g.input("n", 768), g.input(768))),
    "transpose": kernel_of(lambda g: g.Transpose(g.input(2048, 2048), perm=[1, 0])),
    "rows": kernel_of(lambda g: g.ReduceSum(g.input(4096, 1024), axis=1)),
    "columns": kernel_of(lambda g: g.ReduceSum(g.input(4096, 1024), axis=0)),
    "lookup": kernel_of(lambda g: g.Gather(g.input(30000, 768), g.input(4096, dtype="int32"), axis=0)),
    "odd": kernel_of(lambda g: g.Neg(g.input(LARGE + 1))),
    "scalars": kernel_of(lambda g: [g.Add(g.input(5, dtype=it), 3) for it in ("int8", "uint16", "int64", "float64")]),
    "product": kernel_of(lambda g: g.Maximum(g.MatMul(half(g, 2048, 512), half(g, 512, 2048)), 0.0)),
    "convolution": kernel_of(lambda g: g.Conv2D(half(g, 8, 28, 28, 64), half(g, 64, 3, 3, 64))),
    "bfloat16": kernel_of(lambda g: g.MatMul(*(g.input(2048, 2048, dtype="bfloat16") for _ in "ab"))),
    "single": kernel_of(lambda g: g.MatMul(g.input(32, 32), g.input(32, 32))),
}


def compiled(kernels, target):
    requests = [toolchain.Request([render(kernel, from_label(kernel.variant))]) for kernel in kernels]
    return toolchain.compile_all(requests, find_backend(target).target, LIMITS)


@pytest.fixture(scope="module")
def built():
    return dict(zip(KERNELS, compiled(KERNELS.values(), "cuda:90"), strict=True))


@pytest.mark.parametrize("name", ["elementwise", "halves", "bias", "transpose", "rows", "lookup"])
def test_large_aligned_kernels_load_128_bits_at_a_time(built, name):
    loads = re.findall(r"ld\.global\S*", built[name].assembly)
    narrow = [load for load in loads if not load.endswith((".v4.b32", ".v2.b64"))]
    assert len(narrow) < len(loads)
    # A bias or an index is read once for a whole tile, by all its threads.
    assert len(narrow) <= {"bias": 1, "lookup": 2}.get(name, 0)


def test_an_odd_size_promises_no_alignment(built):
    assert set(re.findall(r"ld\.global\S*", built["odd"].assembly)) == {"ld.global.b32"}


@pytest.mark.parametrize(
    ("target", "in_float16", "in_bfloat16"),
    [
        ("cuda:80", r"mma\.sync\S*\.f32\.f16\.f16\.f32", r"mma\.sync\S*\.f32\.bf16\.bf16\.f32"),
        ("cuda:100", r"tcgen05\.mma\S*kind::f16", r"tcgen05\.mma\S*kind::f16"),
        ("hip:gfx942", r"v_mfma_f32\S*_f16", r"v_mfma_f32\S*_bf16"),
    ],
)
def test_16_bit_products_use_tensor_cores_on_other_gpus(target, in_float16, in_bfloat16):
    product, other, columns = compiled([KERNELS[name] for name in ("product", "bfloat16", "columns")], target)
    assert re.search(in_float16, product.assembly)
    assert re.search(in_bfloat16, other.assembly)
    assert columns.binary.image
    if target == "cuda:100":
        assembler = subprocess.check_output([triton.knobs.nvidia.ptxas_blackwell.path, "--version"], text=True)
        assert f"release {columns.binary.cuda_release}." in assembler


def test_16_bit_products_use_tensor_cores_and_sum_in_float32(built):
    for name, kind in (("product", "f16"), ("convolution", "f16"), ("bfloat16", "bf16")):
        assert set(re.findall(r"wgmma\.mma_async\S*k16\.(\S+)", built[name].assembly)) == {f"f32.{kind}.{kind}"}
        assert "cp.async" in built[name].assembly


def test_nothing_trades_accuracy_or_order_for_speed(built):
    for name in ("elementwise", "columns", "single", "bfloat16"):
        assert not re.search(r"\.ftz|tf32|div\.full|div\.approx|\batom\.|\bred\.", built[name].assembly)


def test_the_signature_is_the_ptx_parameter_list(built):
    for it in built.values():
        head = it.assembly.partition(f".entry {it.binary.name}(")[2]
        widths = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", head.partition(")")[0])]
        wanted = [64 if kind[0] == "*" else int(kind.lstrip("fpiu")) for kind in it.binary.signature.values()]
        assert widths == wanted + [64] * it.binary.hidden
        assert int(re.search(r"\.(?:req|max)ntid (\d+)", head)[1]) == it.binary.threads


def test_hopper_binaries_load_on_drivers_for_cuda_12(built):
    assert {it.binary.cuda_release for it in built.values()} <= {0, 12}
    assert all(re.search(r"\.version [78]\.", it.assembly) for it in built.values())


def test_a_binary_is_reproducible(built):
    assert compiled([KERNELS["rows"]], "cuda:90")[0].binary == built["rows"].binary


def test_every_kind_of_code_compiles(tmp_path):
    names = ["elementwise_float32", "elementwise_float64", "elementwise_int8", "elementwise_complex64", "cast_float64"]
    names += ["movement_bool", "reduce_bool_0", "reduce_int8_1", "softmax_long_rows", "softmax_dynamic", "scan_1"]
    names += ["segment_put_in_place"]
    names += ["segment_sum", "one_hot_first", "matmul_panel_12", "conv_dynamic", "rows_and_columns"]
    build_all(tmp_path, {name: CASES[name] for name in names}, target="cuda:90", executor="local")


def test_a_warm_build_imports_no_triton_and_another_architecture_misses(tmp_path):
    (path,) = write(tmp_path, {"graph": CASES["broadcast"]})
    for target in ("cuda:90", "cuda:80"):
        assert kernelyard.build(path, target, tmp_path / "cache", "local").summary.compiled == 1
    script = (
        "import sys, kernelyard; summary = kernelyard.build(sys.argv[1], 'cuda:90', sys.argv[2]).summary;"
        "print(summary.hits, summary.compiled, *{'triton', 'torch', 'ray', 'cuda.bindings'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path, tmp_path / "cache"], text=True) == "1 0\n"
    assert triton.__version__ in dict(HOPPER.fingerprint())["compiler"]


def test_amd_builds_and_says_that_it_does_not_launch(tmp_path):
    program = build_all(tmp_path, {"scalar": CASES["scalar"]}, target="hip:gfx942", executor="local")["scalar"]
    with pytest.raises(SetupError, match="does not yet launch them on AMD"):
        program(np.float32(1))


def test_a_barrier_asks_for_a_split():
    kernel = kernel_of(lambda g: g.Gather(g.Exp(g.input(6, 3)), g.input(4, dtype="int32"), axis=0))
    assert HOPPER.compile([kernel], LIMITS) == [
        Split("its ops need a barrier across the grid", ((kernel.barriers()[0],),))
    ]
    assert HOPPER.source(kernel) == ""


def test_too_many_arguments_ask_for_a_split():
    kernel = kernel_of(lambda g: [g.Neg(g.input(3)) for _ in range(200)])
    (outcome,) = HOPPER.compile([kernel], LIMITS)
    assert outcome.message == "it is too large"
    assert outcome.pieces


def test_too_much_shared_memory_leads_to_a_smaller_tile_and_then_a_split(monkeypatch):
    kernel = kernel_of(lambda g: g.MatMul(half(g, 64, 256), half(g, 256, 64)))
    monkeypatch.setitem(targets._SHARED["cuda"], "90", 24)
    binary = Binary.from_bytes(HOPPER.compile([kernel], LIMITS)[0].code)
    assert binary.shared <= 24 * 1024
    assert from_label(binary.variant)[0].blocks < from_label(kernel.variant)[0].blocks
    monkeypatch.setitem(targets._SHARED["cuda"], "90", 1)
    (outcome,) = HOPPER.compile([kernel], LIMITS)
    assert isinstance(outcome, Split)
    assert "shared memory" in outcome.message


@pytest.mark.parametrize(("target", "rows"), [("cuda:90", 4), ("hip:gfx942", 8)])
def test_a_real_spill_leads_to_a_smaller_tile(target, rows):
    def centred(g):
        x = g.input(1024, 8192, dtype="float64")
        return g.Sub(x, g.ReduceSum(x, axis=1, keep_dims=True))

    kernel = kernel_of(centred)
    oversized = [from_label(kernel.variant)[0]._replace(blocks=(rows, 8192))]
    binary = Binary.from_bytes(
        find_backend(target).compile([replace(kernel, variant=to_label(oversized))], LIMITS)[0].code
    )
    assert from_label(binary.variant)[0].mode == "loop"


@pytest.fixture
def wrap_ptxas(tmp_path, monkeypatch):
    """Runs some shell before the real assembler, which has the PTX file among its arguments."""

    def wrap(script):
        folder = Path(triton.__file__).parent / "backends/nvidia/bin"
        wrapper = tmp_path / "ptxas"
        wrapper.write_text(
            "#!/bin/sh\nfor word; do case $word in *.ptx) ptx=$word;; esac; done\n"
            f'has() {{ [ "$ptx" ] && grep -q "entry $1" "$ptx"; }}\n{script}\nexec {max(folder.glob("ptxas*"))} "$@"\n'
        )
        wrapper.chmod(0o755)
        for name in children.ASSEMBLERS:
            monkeypatch.setenv(name, str(wrapper))

    return wrap


def test_a_crash_a_hang_or_a_refusal_costs_that_kernel_only(wrap_ptxas):
    before = HOPPER.fingerprint()
    wrap_ptxas("has Abs && kill -SEGV $PPID; has Floor && sleep 600; has Sqrt && { echo no thanks >&2; exit 1; }")
    assert HOPPER.fingerprint() != before
    outcomes = HOPPER.compile([unary(op) for op in ("Neg", "Abs", "Floor", "Sqrt", "Log")], Limits(6, LIMITS.memory))
    assert [type(outcome) for outcome in outcomes] == [Artifact, Interrupted, Exhausted, Rejected, Artifact]
    assert "no thanks" in outcomes[3].message


def test_a_broken_assembler_is_not_blamed_on_a_kernel(wrap_ptxas):
    wrap_ptxas('[ "$ptx" ] && exit 1')
    with pytest.raises(SetupError, match="even a trivial kernel fails"):
        HOPPER.compile([unary("Neg")], LIMITS)


def test_text_from_an_input_stays_out_of_the_source(tmp_path):
    document = sketch(lambda g: g.Neg(g.input(3)))
    document["nodes"][0]["name"] = document["inputs"][0]["name"] = document["nodes"][0]["ops"][0]["inputs"][0] = (
        "canary"
    )
    program = build_all(tmp_path, {"canary": document}, target="cuda:interpreter")["canary"]
    assert "canary" not in HOPPER.source(program.lowered.steps[0].kernel)
