"""Bundles, from Python."""

import json
import platform
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xxhash
from graphs import sketch, write

import kernelyard
from kernelyard.backends.base.errors import InputError, SetupError, UsageError
from kernelyard.backends.c import isa
from kernelyard.backends.plan.instructions import Launch
from kernelyard.orchestrator.runtime.bundle import container
from kernelyard.orchestrator.runtime.bundle.read import read_bundle
from kernelyard.orchestrator.runtime.bundle.write import write_bundle

WEIGHT = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((3, 64)).astype(np.float32)
x86 = pytest.mark.skipif(isa.choose(None) is isa.BASELINE, reason="it needs two instruction sets")


def _model():
    g = kernelyard.Graph("model")
    g.output(g.Tanh(g.MatMul(g.input("x", ["batch", 64]), WEIGHT)))
    return g


def _accumulate(g):
    total, step, scale = g.input("n"), g.input("n"), g.input(1)
    return g.Assign(total, g.Add(total, g.Mul(step, scale)))


@pytest.fixture(scope="module")
def built(tmp_path_factory, warm_cache):
    folder = tmp_path_factory.mktemp("bundle")
    documents = {"accumulate": sketch(_accumulate), "half": sketch(lambda g: g.Neg(g.input(2, dtype="bfloat16")))}
    inputs, path = [_model(), *write(folder, documents)], folder / "model.kyb"
    return path, kernelyard.build(inputs, "cpu:baseline, cpu", warm_cache, "local", output=path)


@pytest.fixture
def bundle(built):
    return built[0]


def _rewritten(bundle, folder, change):
    manifest, code, weights = (it.tobytes() for it in container.sections(np.fromfile(bundle, np.uint8))[1:])
    change(manifest := json.loads(manifest))
    container.write(folder / "changed.kyb", json.dumps(manifest).encode(), [code], [weights])
    return folder / "changed.kyb"


@pytest.mark.parametrize("target", [None, "cpu", "cpu:native", "cpu:baseline"])
def test_a_bundle_runs_as_its_build_did(bundle, target):
    loaded = kernelyard.load(bundle, target)
    assert loaded.target == (target if target == "cpu:baseline" else f"cpu:{isa.choose(None).name}")
    model, accumulate, half = loaded.programs
    for rows in (3, 1):
        np.testing.assert_allclose(model(x=X[:rows])[0], np.tanh(X[:rows] @ WEIGHT), atol=1e-4)
    total = np.ones(5, np.float32)
    accumulate(total, np.arange(5, dtype=np.float32), np.float32([2]))
    assert total.tolist() == [1, 3, 5, 7, 9]
    assert half(np.array([1, -2], ml_dtypes.bfloat16))[0].tolist() == [-1, 2]
    with pytest.raises(UsageError, match=r"'x' has shape \[3, 63\]"):
        model(X[:, 1:])


def test_loading_needs_no_compiler_cache_or_heavy_import(bundle, tmp_path):
    script = f"""import sys, numpy, kernelyard
print(kernelyard.load({str(bundle)!r}).programs[0](numpy.zeros((2, 64), "f"))[0].shape, *sys.modules)"""
    environment = {"PYTHONPATH": ":".join(sys.path), "CC": "absent", "PATH": "", "HOME": str(tmp_path)}
    words = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert words[:2] == ["(2,", "256)"]
    assert not {"ray", "torch", "onnx", "triton", "pydantic", "sqlite3", "kernelyard.cache.tiers"} & set(words)
    assert not list(tmp_path.iterdir())


def test_weights_are_safetensors_stored_once_and_aligned(bundle):
    [stored] = safetensors.numpy.load(container.sections(np.fromfile(bundle, np.uint8)).weights.tobytes()).values()
    np.testing.assert_array_equal(np.hstack(stored), WEIGHT)  # it is packed, as panels
    [constant] = kernelyard.load(bundle).programs[0].plan.constants
    assert (constant.value.flags.owndata, constant.value.flags.writeable) == (False, False)
    assert constant.value.ctypes.data % 64 == 0


def test_bound_inputs_become_weights(built, tmp_path):
    accumulate, path = built[1].programs[1], tmp_path / "bound.kyb"
    write_bundle(path, [[accumulate]], {"x1": np.float32([1, 2, 3]), "unused": X})
    [program] = read_bundle(path.read_bytes(), None, 1).programs
    program(total := np.zeros(3, np.float32), np.float32([2]))
    assert total.tolist() == [2, 4, 6]
    with pytest.raises(UsageError, match="n = 3"):
        program(np.zeros(4, np.float32), np.float32([2]))
    refusals = {"is assigned": {"x0": total}, "has dtype": {"x2": np.ones(1)}, "has shape": {"x2": total}}
    for reason, bound in refusals.items():
        with pytest.raises(UsageError, match=reason):
            write_bundle(path, [[accumulate]], bound)


@x86
def test_a_cpu_without_the_instructions_gets_another_target_or_their_names(bundle, monkeypatch):
    widest = f"cpu:{isa.choose(None).name}"
    monkeypatch.setattr(isa, "_host_features", lambda: frozenset({"avx2"}))
    assert kernelyard.load(bundle).target == "cpu:baseline"
    with pytest.raises(SetupError, match=rf"model.kyb: this machine cannot run {widest} \(this CPU lacks fma, f16c"):
        kernelyard.load(bundle, widest)
    with pytest.raises(UsageError, match="no target 'cuda', only cpu:baseline"):
        kernelyard.load(bundle, "cuda")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda it: b"", "not a kernelyard bundle"),
        (lambda it: b'{"ops": []}', "not a kernelyard bundle"),
        (lambda it: it[:20], "truncated"),
        (lambda it: it[:-1], "truncated"),
        (lambda it: it + b"\0", "damaged"),
        (lambda it: it[:8] + b"\3" + it[9:], "version 3"),
        *(
            (lambda it, at=at: it[:at] + bytes([it[at] ^ 1]) + it[at:][1:], "damaged")
            for at in (16, 32, 100, 30000, -5)
        ),
    ],
)
def test_a_file_that_is_not_whole_is_refused(bundle, tmp_path, damage, reason):
    (tmp_path / "bad.kyb").write_bytes(damage(bundle.read_bytes()))
    with pytest.raises(InputError, match=f"bad.kyb: .*{reason}"):
        kernelyard.load(tmp_path / "bad.kyb")


@pytest.mark.parametrize("name", ["", "absent.kyb"])
def test_what_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        kernelyard.load(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({"layout": 99}, SetupError, "newer kernelyard"),
        ({"machine": "vax"}, SetupError, "it is for vax"),
        ({"units": {}}, InputError, "not those of a bundle"),
        ({"programs": [7]}, InputError, "not those of a bundle"),
    ],
)
def test_a_foreign_manifest_is_refused(bundle, tmp_path, change, error, reason):
    path = _rewritten(bundle, tmp_path, lambda manifest: [it.update(change) for it in manifest["targets"]])
    with pytest.raises(error, match=reason):
        kernelyard.load(path)


def _unary(op):
    g = kernelyard.Graph(op)
    g.output(g.op(op, g.input("x", ["n"])))
    return g


def test_a_bundle_holds_no_kernel_of_another_model(tmp_path):
    options, path = {"cache_dir": tmp_path / "cache", "executor": "local", "jobs": 1}, tmp_path / "own.kyb"
    _unary("Tanh").save(file := tmp_path / "tanh.json")
    [shared, *_] = kernelyard.build([file, *map(_unary, ("Erf", "Sin", "Cos"))], **options).programs
    assert any(b"Tanh_" in it.code and b"Erf_" in it.code for it in shared.module.artifacts.values())
    with pytest.raises(SetupError, match=r"other models' kernels.*--toolchain"):
        kernelyard.build(file, output=path, toolchain="any", **options)

    def assert_alone(*ops):
        assert {op for op in ("Tanh", "Erf", "Sin", "Cos") if f"{op}_".encode() in path.read_bytes()} == set(ops)
        for op, program in zip(ops, kernelyard.load(path).programs, strict=True):
            np.testing.assert_allclose(program(X[0])[0], getattr(np, op.lower())(X[0]), atol=1e-6)

    session = kernelyard.Session(**options)
    session.compile("phase", _unary("Cos"))
    session.export("phase", path)
    assert_alone("Cos")
    for toolchain in (None, "any"):
        kernelyard.build([file, _unary("Sin")], output=path, toolchain=toolchain, **options)
        assert_alone("Tanh", "Sin")


def test_a_failed_build_leaves_the_old_bundle(tmp_path, warm_cache):
    (path := tmp_path / "old.kyb").write_text("old")
    with pytest.raises(kernelyard.BuildError):
        kernelyard.build([_model(), tmp_path / "absent.json"], cache_dir=warm_cache, output=path)
    for output, reason in [(tmp_path, "not a plain file"), (tmp_path / "a/b", "not a plain file"), (path, "own inp")]:
        with pytest.raises(UsageError, match=reason):
            kernelyard.build(path, cache_dir=warm_cache, output=output)
    assert [it.read_text() for it in tmp_path.iterdir()] == ["old"]


def test_an_input_that_links_to_itself_is_an_error_of_that_input(tmp_path, warm_cache):
    (loop := tmp_path / "loop.json").symlink_to(loop)
    with pytest.raises(kernelyard.BuildError, match="symbolic links"):
        kernelyard.build(loop, cache_dir=warm_cache, output=tmp_path / "model.kyb")


def test_the_trace_cannot_be_the_bundle(tmp_path, warm_cache):
    with pytest.raises(UsageError, match="cannot both be"):
        kernelyard.build(_model(), cache_dir=warm_cache, output=tmp_path / "out", trace=tmp_path / "out")


def test_an_argument_of_another_rank_is_told_no_sizes(bundle):
    with pytest.raises(UsageError, match=r"has shape \[64\], not \[batch, 64\]$"):
        kernelyard.load(bundle).programs[0](X[0])


def test_a_triton_target_keeps_its_nests(tmp_path, warm_cache):
    pytest.importorskip("triton")
    path = tmp_path / "both.kyb"
    kernelyard.build(_model(), "cuda:interpreter,cpu", warm_cache, "local", output=path)
    assert kernelyard.load(path).target.startswith("cpu")
    np.testing.assert_allclose(kernelyard.load(path, "cuda").programs[0](X)[0], np.tanh(X @ WEIGHT), atol=1e-4)


def test_version_1_is_still_read(bundle):
    """Every byte here is spelled out, but for the code, which is today's runtime."""
    sections = container.sections(np.fromfile(bundle, np.uint8))
    [today, *_] = json.loads(sections.manifest.tobytes())["targets"]
    n, twice = {"size": 0}, {"size": 1}
    plan = {
        "sizes": [[1, [["n", "", []]]], [1, [["add(n, 2)", "add", [n, 2]]]]],
        "inputs": [{"name": "x", "dtype": "int16", "shape": [n]}],
        "outputs": [{"name": "y", "dtype": "int16", "shape": [2]}, {"name": "z", "dtype": "bool", "shape": [twice]}],
        "constants": [{"name": "w", "dtype": "int16", "shape": [2], "stored": [2], "at": "w"}],
        **{"temporaries": [], "assigned": [], "placeholders": [1], "kernels": {}, "launches": [], "shares": []},
        "copies": [[1, 3, 4]],
        "checks": [
            {
                "op": "Reshape",
                "operands": [[n]],
                "attributes": {"shape": [3]},
                "result": {"name": "r", "dtype": "int16", "shape": [3]},
            }
        ],
    }
    target = {"name": "cpu:baseline", "generator": "c", "layout": today["layout"], "machine": platform.machine()}
    target |= {"features": [], "labels": {}, "libraries": ["ky_runtime"], "programs": [{"name": "p", "plan": plan}]}
    manifest = json.dumps({"targets": [target | {"units": {"ky_runtime": today["units"]["ky_runtime"]}}]}).encode()
    header = b'{"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}  '
    weights, start = struct.pack("<Q56s2h", 56, header, 5, -6), 64 + len(manifest) + len(sections.code)
    body = struct.pack("<4Q", len(manifest), len(sections.code), start, start + len(weights))
    body += manifest + sections.code.tobytes() + weights
    content = b"\x89KYB\r\n\x1a\n\1\0\0\0\0\0\0\0" + xxhash.xxh3_128_digest(body) + body
    [program] = read_bundle(content, None, 1).programs
    y, z = program(x=np.zeros(3, np.int16))
    assert (y.tolist(), z.shape) == ([5, -6], (5,))
    with pytest.raises(UsageError, match="do not fit Reshape 'r'"):
        program(np.zeros(4, np.int16))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_version_2_is_still_read(target):
    """The file has `Gather(w, ids)` and `Gather(ids, 1)`, where `w` counts to 6 in three rows."""
    if target == "cuda":
        pytest.importorskip("triton")
    elif platform.machine() != "x86_64":
        pytest.skip("its C code is for x86-64")
    path = Path(__file__).with_name("version-2.kyb")
    [program] = kernelyard.load(path, target).programs
    rows, second = program(np.int64([2, -3]))
    assert (path.read_bytes()[8], rows.tolist(), second) == (2, [[4, 5], [0, 1]], -3)
    for ids, error in [([0, 3], "'rows': an index is out of range for a size of 3"), ([0], "'second': an index")]:
        with pytest.raises(UsageError, match=error):
            program(np.int64(ids))


def test_a_plan_on_devices_keeps_them(tmp_path, warm_cache):
    g, weight = kernelyard.Graph("chain"), np.random.default_rng(2).standard_normal((32, 3, 3, 32)).astype(np.float32)
    image = g.input("image", [1, 64, 64, 32])
    g.output(g.Conv2D(g.ReLU(g.Conv2D(image, weight, pad_list=[1] * 4)), weight, pad_list=[1] * 4))
    result = kernelyard.build(g, cache_dir=warm_cache, devices="3,1", output=tmp_path / "chain.kyb")
    [program], x = kernelyard.load(tmp_path / "chain.kyb").programs, np.ones((1, 64, 64, 32), np.float32)
    assert (program.plan.shares, {it.device for it in program.plan.only(Launch)} >= {0, 1}) == ((3, 1), True)
    np.testing.assert_array_equal(program(x)[0], result.programs[0](x)[0])
