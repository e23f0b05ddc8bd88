"""Products in integers, in odd shapes and with extreme codes, against the graphs as they are stated."""

import platform
import random
import re

import emulator
import numpy as np
import pytest
from libraries import Library

import kernelyard
from kernelyard.backends.base.errors import InputError
from kernelyard.backends.c.family import CPU
from kernelyard.backends.c.isa import choose
from kernelyard.backends.costs import GPU
from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.orchestrator.frontends.files import read_sources
from kernelyard.orchestrator.passes.integers import multiply_integers


def stated(g):
    return next(read_sources([g])).graph


def codes(rng, shape, dtype, spread="full"):
    limits = np.iinfo(dtype)
    middle = (limits.min + limits.max + 1) // 2
    values = {"full": range(limits.min, limits.max + 1), "ends": [limits.min, limits.max, limits.max]}
    values |= {"mild": [middle - 64, middle + 64, middle + 64], "nearly mild": [middle + 64, middle + 65]}
    return np.asarray(rng.choice(values[spread], shape)).astype(dtype)


def integer_case(seed):
    """A graph, and some sets of its arguments."""
    pick, rng, g = random.Random(seed).choice, np.random.default_rng(seed), kernelyard.Graph()
    data, dtype, spread = (
        pick(["uint8", "int8"]),
        pick(["uint8", "int8"]),
        pick(["full", "ends", "mild", "nearly mild"]),
    )
    filters, channels, groups = pick([1, 5, 16, 40, 70, 300]), pick([1, 3, 8, 37]), 1
    if seed % 3 == 0:
        channels = pick([1, 6, 64, 301, 1100])
        shape, shapes = (channels, filters), [(rows, channels) for rows in (0, 1, 2, 7, pick([50, 200]))]
    else:
        filters, channels, groups = pick(
            [(filters, channels, 1), (18, 4, 2), (6, 1, 3)] * (seed % 3 - 1) or [(0, 1, 0)]
        )
        filters, groups = (filters, groups) if groups else [pick([2, 16, 21, 100])] * 2
        window = pick([(1, 1), (3, 3), (3, 3), (2, 5), (9,), (4,)])
        shape = (filters, channels, *window)
        shapes = [(n, channels * groups, *size[-len(window) :]) for n, *size in [(2, 5, 17), (1, 13, pick([20, 150]))]]
    middle = np.array(128 * (dtype == "uint8"), dtype)
    weights = codes(rng, shape, dtype, spread), pick([middle, codes(rng, (), dtype), codes(rng, filters, dtype)])
    sizes = [f"n{axis}" if axis != 1 else size for axis, size in enumerate(shapes[0])]
    operands = g.input("x", sizes, dtype=data), weights[0], g.input("zero", [], dtype=data), weights[1]
    if seed % 3 == 0:
        g.output(g.nn.QuantizedMatMul(*operands))
    else:
        choices = {"stride": [1, 1, 2, 3], "dilation": [1, 1, 2], "head": [0, 0, 1, 3], "tail": [0, 0, 2]}
        g.output(
            g.nn.QuantizedConv(*operands, groups=groups, **{k: [pick(v) for _ in window] for k, v in choices.items()})
        )
    return g, [(codes(rng, it, data, pick(["full", "ends"])), codes(rng, (), data)) for it in shapes]


def data_case(seed):
    """Both operands are inputs, in either order of their last axes."""
    pick, rng, g = random.Random(seed).choice, np.random.default_rng(seed), kernelyard.Graph()
    batch, columns, dtypes = pick([(), (2, 3)]), pick([1, 21, 150]), [pick(["uint8", "int8"]) for _ in "ab"]
    steps, zero_shapes, operands = [pick([1, -1]) for _ in "ab"], [(), pick([(), (columns,)])], []
    for name, sizes, step, dtype in zip("ab", [("n", "k"), ("k", columns)], steps, dtypes, strict=True):
        order = [*range(len(batch)), *[len(batch), len(batch) + 1][::step]]
        operands.append(g.transpose(g.input(name, [*batch, *sizes[::step]], dtype=dtype), order))
    zeros = [g.input(name, shape, dtype=dtype) for name, shape, dtype in zip("yz", zero_shapes, dtypes, strict=True)]
    g.output(g.nn.QuantizedMatMul(*operands, *zeros))

    def arguments(rows, depth):
        shapes = [(*batch, *it[::step]) for it, step in zip([(rows, depth), (depth, columns)], steps, strict=True)]
        return [codes(rng, *it, pick(["full", "ends"])) for it in zip(shapes + zero_shapes, dtypes * 2, strict=True)]

    return g, [arguments(*it) for it in [(3, 0), (0, 5), (1, 64), (8, 3), (200, 8), (13, 303)]]


def decoded_case(seed):
    """Dequantised operands. With scales that are powers of two, the floats as stated are exact too."""
    pick, rng, g = random.Random(seed).choice, np.random.default_rng(seed), kernelyard.Graph()
    data, dtype, kind = pick(["uint8", "int8"]), pick(["uint8", "int8"]), seed % 4
    shapes = [((9, 21), (21, 18)), ((9, 21), (18, 21)), ((2, 9, 21), (2, 18, 21)), ((1, 6, 7, 3), (18, 3, 3, 3))][kind]
    names, each = "xw" if kind == 2 else "x", () if kind == 2 else pick([(), (18,)])
    arguments = [codes(rng, *it) for it in zip(shapes, (data, dtype), strict=True)]
    x, w = (
        *(g.input(name, it.shape, dtype=it.dtype.name) for name, it in zip(names, arguments, strict=False)),
        *arguments[len(names) :],
    )
    x = g.nn.Dequantize(x, np.array(0.5, "f"), codes(rng, (), data))
    w = g.nn.Dequantize(w, np.asarray(rng.choice([0.25, 2], each), "f"), codes(rng, each, dtype), axis=int(kind == 0))
    y = g.Conv2D(x, w, pad_list=[1, 0, 2, 1]) if kind == 3 else g.MatMul(x, w, transpose_b=kind > 0)
    y = g.Maximum(y + rng.integers(-9000, 9000, 18).astype("f"), -3000)
    g.output(pick([y, *[g.nn.Quantize(y, np.array(512, "f"), np.array(3, data), to=data)] * 2]))
    return g, [arguments[: len(names)]]


def block_case(seed):
    """Each block of the data is whole numbers, of which one is 127, times a power of two; so no rounding can tie."""
    pick, rng, g = random.Random(seed).choice, np.random.default_rng(seed), kernelyard.Graph()
    bits, block, depth, columns = (
        pick([4, 4, 8]),
        pick([16, 32, 32, 64, 256]),
        pick([1, 32, 77, 576]),
        pick([1, 21, 70, 1100]),
    )
    blocks = -(-depth // block)
    weights = codes(rng, (columns, blocks * block * bits // 8), "uint8", pick(["full", "ends"]))
    scales = rng.standard_normal((columns, blocks), "f")
    scales = pick([scales, scales.astype("e").astype("f"), (scales.view("i") & -65536).view("f")])
    zeros = pick([np.float32([[2 ** (bits - 1)]]), codes(rng, (columns, -(-blocks * bits // 8)), "uint8")])
    rounded = g.nn.RoundToBytes(g.input("x", ["n", depth]), block_size=block)
    g.output(g.PackedMatMul(rounded, weights, scales, zeros, transpose_b=True, bits=bits, block_size=block))

    def data(rows):
        x = pick(
            [
                rng.integers(-126, 127, (rows, blocks, block)) + rng.uniform(-0.4, 0.4, block),
                np.full((rows, blocks, block), 127.0),
            ]
        )
        x[..., 0] = 127
        x *= rng.choice([0, -1, 0.25, 8], (rows, blocks, 1))
        return [x.reshape(rows, blocks * block)[:, :depth].astype("f")]

    return g, [data(rows) for rows in (0, 1, 3, 4, 53)]


@pytest.fixture(scope="module")
def cases():
    made = [*map(integer_case, range(24)), *map(data_case, range(8)), *map(block_case, range(12))]
    made += map(decoded_case, range(8))
    return [(g, [(it, *evaluate(stated(g), it).values()) for it in calls]) for g, calls in made]


def check(cases, adopt=lambda program: program, **options):
    programs = kernelyard.build([g for g, _ in cases], **options).programs
    for number, (program, (_, calls)) in enumerate(zip(map(adopt, programs), cases, strict=True)):
        for arguments, expected in calls:
            assert_same(program(*arguments)[0], expected, f"case {number}, shape {arguments[0].shape}")


def assert_same(actual, expected, message=""):
    allowed = 2e-5 * abs(expected).max(initial=0) if expected.dtype == "float32" else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=message, strict=True)


def test_the_primitives_mean_what_was_stated(cases):
    for g, calls in cases:
        graph = multiply_integers(stated(g), CPU)
        assert sum(op.name in ("IntegerConv", "IntegerMatMul", "BlockMatMul") for op in graph.ops) == 1
        assert_same(*evaluate(graph, calls[-1][0]).values(), calls[-1][1])


def test_every_instruction_set(cases, warm_cache, any_cpu):
    target, adopt = any_cpu
    check(cases[:: 3 if target == "cpu:neon" else 1], adopt, target=target, cache_dir=warm_cache)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_without_vnni(cases, warm_cache, tmp_path, monkeypatch, name):
    if choose(name).missing():
        pytest.skip(f"this CPU lacks {name}")
    (tmp_path / "cpuid.h").write_text("#include_next <cpuid.h>\n#define __get_cpuid_count(...) 0\n")
    old_assembler = "-Wa,-march=generic64+avx2+fma+f16c+xsave" if name == "avx2" else ""
    monkeypatch.setenv("CC", f"cc -I{tmp_path} {old_assembler}")
    check(cases, target=f"cpu:{name}", cache_dir=tmp_path / "cache")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or bool(emulator.MISSING), reason="it needs a cross compiler and qemu"
)
@pytest.mark.parametrize("cpu", [emulator.WITH_DOT_PRODUCT, emulator.WITHOUT_DOT_PRODUCT])
def test_aarch64_uses_dot_products_only_where_it_has_them(cases, warm_cache, tmp_path, cpu):
    with emulator.under_qemu(tmp_path, cpu, ["-d", "in_asm", "-D", tmp_path / "trace"]) as machine:
        check(cases[1::8], machine.adopt, target="cpu:neon", cache_dir=warm_cache)
    sdot = re.search(r"\b4e[89]\w9[4-7]\w\w\b", (tmp_path / "trace").read_text())
    assert bool(sdot) == (cpu == emulator.WITH_DOT_PRODUCT)


@pytest.mark.parametrize("rows", [2, 9])
def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(warm_cache, rows):
    g, weights = kernelyard.Graph(), (np.full((3, 32), 0x99, "uint8"), np.ones((3, 2), "f"), np.float32([[8]]))
    rounded = g.nn.RoundToBytes(g.input("x", ["n", 64]), block_size=32)
    g.output(g.PackedMatMul(rounded, *weights, transpose_b=True, bits=4, block_size=32))
    [program], x = kernelyard.build(g, cache_dir=warm_cache).programs, np.ones((rows, 64), "f")
    for x[0, 35] in (np.nan, np.inf, -np.inf):
        np.testing.assert_allclose(program(x)[0], [[np.nan] * 3] + [[64] * 3] * (rows - 1), rtol=1e-6)


def test_scales_that_vary_along_the_depth_stay_floats():
    g = kernelyard.Graph()
    x = g.nn.Dequantize(g.input("x", [2, 3], dtype="uint8"), np.array(0.5, "f"))
    g.output(x @ g.nn.Dequantize(np.ones((3, 3), "int8"), np.float32([1, 2, 3]), axis=0))
    assert "MatMul" in [op.name for op in multiply_integers(stated(g), CPU).ops]


@pytest.mark.parametrize("op", ["Maximum", "Minimum"])
def test_a_bound_that_is_nan_gives_nan(warm_cache, op):
    g, x = kernelyard.Graph(), np.float32([1, -2, np.nan])
    given = g.input("x", [3])
    for bound in (np.nan, 0):
        g.output(g.op(op, given, bound))
    [program] = kernelyard.build(g, cache_dir=warm_cache).programs
    np.testing.assert_array_equal(program(x), [getattr(np, op.lower())(x, bound) for bound in (np.nan, 0)])


def test_what_the_passes_write_can_be_built_again_for_a_cpu(cases, warm_cache, tmp_path):
    for number, (g, calls) in enumerate(cases[1::12]):
        g.save(path := tmp_path / f"{number}.json")
        kernelyard.build(path, cache_dir=warm_cache, dump=tmp_path / str(number))
        [dumped] = (tmp_path / str(number)).glob("*simplify.json")
        check([(dumped, calls)], cache_dir=warm_cache)
        with pytest.raises(InputError, match="only for CPUs"):
            multiply_integers(stated(dumped), GPU)


def test_bundles_and_libraries_keep_the_packed_weights(cases, warm_cache, tmp_path):
    for number, (g, calls) in enumerate(cases[1::12]):
        for ending in ("kyb", "so"):
            kernelyard.build(g, cache_dir=warm_cache, output=tmp_path / f"m{number}.{ending}")
        for program in (*kernelyard.load(tmp_path / f"m{number}.kyb").programs, Library(tmp_path / f"m{number}.so")):
            assert_same(program(*calls[-1][0])[0], calls[-1][1])
