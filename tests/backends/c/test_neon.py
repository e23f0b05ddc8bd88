"""Cross-built code for AArch64, run under qemu. scripts/aarch64.py runs all the cases."""

import itertools
import platform

import emulator
import numpy as np
import pytest
from cases import CASES
from graphs import assert_right, sketch, write
from networks import arguments_for, mobilenet, stated

import kernelyard
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.c.backend import for_target

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or bool(emulator.MISSING), reason="it needs x86-64, a cross compiler and qemu"
)

SLICE = [name for name in sorted(CASES)[::6] if "conv_dynamic" not in name]


@pytest.fixture(autouse=True)
def _no_compiler_is_named(monkeypatch):
    for name in ("CC", "CC_x86_64", "CC_aarch64"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def programs(build_graphs):
    return build_graphs({name: CASES[name] for name in SLICE}, target="cpu:neon")


@pytest.mark.parametrize("name", SLICE)
def test_case(programs, qemu, name):
    assert_right(qemu.adopt(programs[name]))


@pytest.mark.parametrize("devices", [1, "2,1"])
def test_callers_share_the_thread_pool(warm_cache, qemu, monkeypatch, devices):
    graph = mobilenet(size=32)
    arguments = arguments_for(stated(graph))
    [program] = kernelyard.build(graph, target="cpu:neon", cache_dir=warm_cache, devices=devices).programs
    [alone] = qemu.adopt(program, threads=1)(*arguments)
    monkeypatch.setattr(qemu, "callers", 3)
    monkeypatch.setattr(qemu, "times", 2)
    assert np.array_equal(qemu.adopt(program, threads=5)(*arguments)[0], alone)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_way_of_multiplying_matrices_is_exact(warm_cache, qemu, dtype):
    random, graphs = np.random.default_rng(0), []
    flags = [{"transpose_a": a, "transpose_b": b} for a, b in itertools.product([False, True], repeat=2)]
    for its in flags:
        graphs.append(g := kernelyard.Graph())
        a, b = (
            ["k", name] if first else [name, "k"]
            for name, first in zip("mn", [its["transpose_a"], not its["transpose_b"]], strict=True)
        )
        g.output(g.MatMul(g.input("a", a, dtype=dtype), g.input("b", b, dtype=dtype), dtype="float32", **its))
    programs = kernelyard.build(graphs, target="cpu:neon", cache_dir=warm_cache).programs
    for (program, its), (m, k, n) in itertools.product(
        zip(programs, flags, strict=True), [(1, 70, 301), (7, 401, 75), (131, 150, 3), (31, 401, 75)]
    ):
        a, b = random.integers(-4, 5, (m, k)), random.integers(-4, 5, (k, n))
        operands = (
            np.ascontiguousarray(x.T if flag else x, dtype) for x, flag in zip((a, b), its.values(), strict=True)
        )
        np.testing.assert_array_equal(qemu.adopt(program)(*operands)[0], a @ b)


def test_a_quantised_product_of_any_depth_is_exact(warm_cache, qemu):
    random, g = np.random.default_rng(0), kernelyard.Graph()
    shapes = {"a": ((5, 600), "uint8"), "b": ((600, 21), "int8"), "a_zero": ((), "uint8"), "b_zero": ((21,), "int8")}
    g.output(g.nn.QuantizedMatMul(*(g.input(name, shape, dtype=dtype) for name, (shape, dtype) in shapes.items())))
    a, b, a_zero, b_zero = (np.asarray(random.integers(0, 256, shape)).astype(it) for shape, it in shapes.values())
    [program] = kernelyard.build(g, target="cpu:neon", cache_dir=warm_cache).programs
    expected = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(qemu.adopt(program)(a, b, a_zero, b_zero)[0], expected)


@pytest.fixture
def build(tmp_path, warm_cache):
    paths = write(tmp_path, {"negate": sketch(lambda g: g.Neg(g.input(5)))})
    return lambda **options: kernelyard.build(paths, **{"cache_dir": warm_cache, "executor": "local"} | options)


@pytest.mark.parametrize("compiler", ["", "gcc", emulator.COMPILER])
def test_one_bundle_is_for_both_families(build, tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    build(target="cpu:neon,cpu:baseline", output=(bundle := tmp_path / "both.kyb"))
    assert kernelyard.load(bundle).programs[0](np.ones(5, "f"))[0].tolist() == [-1] * 5
    with pytest.raises(SetupError, match="it is for aarch64, and this is x86_64"):
        kernelyard.load(bundle, "cpu:neon")


def test_a_program_for_another_family_says_why_it_cannot_run(build):
    with pytest.raises(SetupError, match="cannot run cpu:neon: it lacks the aarch64 instructions"):
        build(target="cpu:neon").programs[0](np.ones(5, "f"))


@pytest.mark.parametrize(
    ("variable", "compiler", "target"),
    [("CC_aarch64", "gcc", "cpu:neon"), ("CC", emulator.COMPILER, "cpu"), ("CC_x86_64", emulator.COMPILER, "cpu:avx2")],
)
def test_a_compiler_for_the_wrong_family_is_refused(build, tmp_path, monkeypatch, variable, compiler, target):
    monkeypatch.setenv(variable, compiler)
    with pytest.raises(SetupError, match=r"builds for \w+, but the target is for"):
        build(target=target, cache_dir=tmp_path / "cache")


def test_a_wrapper_that_misstates_its_family_leaves_no_entry(build, tmp_path, monkeypatch):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in *.c*) exec {emulator.COMPILER} "$@" ;; esac\nexec gcc "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    for _ in range(2):
        with pytest.raises(SetupError, match="builds for aarch64, but the target is for x86_64"):
            build(target="cpu:baseline", cache_dir=tmp_path / "cache")


def test_a_wrapper_of_any_name_may_be_the_cross_compiler(tmp_path, monkeypatch):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec {emulator.COMPILER} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    assert for_target("neon").toolchain.command == (str(wrapper),)


def test_a_missing_cross_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="no C compiler 'aarch64-linux-gnu-gcc'; install one for aarch64"):
        for_target("neon").fingerprint()


def test_neon_is_the_default_on_aarch64(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    backend = for_target(None)
    assert (backend.isa.name, backend.toolchain.command) == ("neon", ("cc",))
