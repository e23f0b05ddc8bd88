"""Constant weights are packed once, and a warm build maps them in place of the model's files."""

import errno
import gc
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx_models import model

import kernelyard
from kernelyard.backends.c import packers
from kernelyard.backends.plan import packing
from kernelyard.cache import snapshots
from kernelyard.cache.config import WEIGHTS
from kernelyard.orchestrator.build import plan_cache, prepare

DEPTH = 384
X = np.random.default_rng(0).integers(-4, 5, (3, DEPTH)).astype("f")


def _weights(seed, columns=512):
    return np.random.default_rng(seed).integers(-4, 5, (DEPTH, columns)).astype("f")


def _save(folder, weights, external=False):
    proto = model(f"(float[n, {DEPTH}] x) => (float y) {{ y = MatMul(x, w) }}", w=weights)
    (folder / "m.data").unlink(missing_ok=True)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def _mapped(cache):
    gc.collect()
    return [
        line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if f"{cache / WEIGHTS}" in line
    ]


@pytest.fixture
def build(warm_cache, monkeypatch):
    """Gives a program, and whether its model had to be read."""
    read, real = [], prepare.read_input
    monkeypatch.setattr(prepare, "read_input", lambda *given: read.append(given[0]) or real(*given))
    snapshots.clear(warm_cache)

    def one(path, **options):
        read.clear()
        [program] = kernelyard.build(path, cache_dir=warm_cache, executor="local", **options).programs
        return program, bool(read)

    return one


@pytest.mark.parametrize(("external", "columns"), [(False, 512), (True, 512), (True, 500)])
def test_a_program_maps_only_the_packed_weights(tmp_path, warm_cache, build, external, columns):
    path = _save(tmp_path, weights := _weights(0, columns), external)
    before = _mapped(warm_cache)
    cold, _ = build(path)
    assert_array_equal(cold(X)[0], X @ weights)
    [file] = (warm_cache / WEIGHTS).iterdir()
    assert sorted(_mapped(warm_cache)) == sorted([*before, str(file)])
    assert cold.lowered.graph.inputs[0].name == "x"
    assert file.read_bytes()[:128] == weights[:2, :16].tobytes()
    before = _mapped(warm_cache)
    program, was_read = build(path)
    assert not was_read
    assert sorted(_mapped(warm_cache)) == sorted([*before, str(file)])
    assert_array_equal(program(X)[0], X @ weights)


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_never_served_stale(tmp_path, build, external):
    for seed in (1, 2, 1):
        assert_array_equal(build(_save(tmp_path, _weights(seed), external))[0](X)[0], X @ _weights(seed))


@pytest.mark.parametrize("damage", [b"", b"\1" * _weights(0).nbytes, None], ids=["empty", "changed", "evicted"])
def test_packed_weights_that_are_lost_are_made_again(tmp_path, warm_cache, build, damage):
    build(path := _save(tmp_path, _weights(3)))
    [file] = (warm_cache / WEIGHTS).iterdir()
    file.unlink()
    if damage is not None:
        file.write_bytes(damage)
    for expected in (True, False):
        program, was_read = build(path)
        assert was_read == expected
        assert_array_equal(program(X)[0], X @ _weights(3))


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("known", ["not", "packed", "plain"])
def test_a_model_that_is_saved_over_once_it_is_hashed(tmp_path, warm_cache, build, monkeypatch, external, known):
    """The build gives either model, and neither is later taken for the other."""
    seeds, real = [10 * len(known) + 2 * external + it for it in (0, 1)], snapshots.Snapshots.digest
    path, results = _save(tmp_path, _weights(seeds[0]), external), [X @ _weights(it) for it in seeds]
    if known == "plain":
        monkeypatch.setattr(packers, "PACKERS", ())
    if known != "not":
        build(path)
        snapshots.clear(warm_cache)

    def meddling(self, file):
        digest = real(self, file)
        if file.name == ("m.data" if external and known != "not" else "m.onnx"):
            patch.undo()
            _save(tmp_path, _weights(seeds[1]), external)
        return digest

    with monkeypatch.context() as patch:
        patch.setattr(snapshots.Snapshots, "digest", meddling)
        [result] = build(path)[0](X)
    assert any(np.array_equal(result, it) for it in results)
    for seed, expected in zip(seeds, results, strict=True):
        assert_array_equal(build(_save(tmp_path, _weights(seed), external))[0](X)[0], expected)


@pytest.mark.parametrize("read_only", [False, True])
def test_packed_weights_that_others_could_change_are_copied_and_need_no_reader(tmp_path, warm_cache, build, read_only):
    build(path := _save(tmp_path, _weights(7)))
    [file] = (warm_cache / WEIGHTS).iterdir()
    file.chmod(0o666)
    with file.open("r+b") as other:
        program, was_read = build(path, read_only=read_only)
        other.write(bytes(4096))
    assert not was_read
    assert_array_equal(program(X)[0], X @ _weights(7))


def test_a_disk_that_fills_while_weights_are_packed_loses_nothing(tmp_path, warm_cache, build, monkeypatch):
    def filling(plan):
        yield b"some"
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(packing, "constants_file", filling)
    for _ in range(2):
        assert_array_equal(build(_save(tmp_path, _weights(8)))[0](X)[0], X @ _weights(8))
    assert all(len(file.name) == 32 for file in (warm_cache / WEIGHTS).iterdir())


def test_large_weights_that_cannot_be_cached_are_not_packed(tmp_path, build, monkeypatch):
    monkeypatch.setattr(plan_cache, "_LARGEST_PLAN", 2**16)
    program, _ = build(_save(tmp_path, _weights(4)), direct=False)
    assert_array_equal(program.plan.constants[0].value, _weights(4))
    assert_array_equal(program(X)[0], X @ _weights(4))


def test_weights_that_are_also_looked_up_are_held_once(tmp_path, build):
    text = "(int64[n] i) => (float y) { x = Gather(w, i) t = Transpose(w) y = MatMul(x, t) }"
    onnx.save(model(text, w=(weights := _weights(5))), tmp_path / "m.onnx")
    program, _ = build(tmp_path / "m.onnx")
    assert sum(x.value.nbytes for x in program.plan.constants) == weights.nbytes
    assert_array_equal(program(np.int64([7, 0]))[0], weights[[7, 0]] @ weights.T)


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_whose_transpose_is_looked_up_are_held_once(tmp_path, build, axis):
    steps = f"t = Transpose(w) found = Gather<axis = {axis}>(t, i) y = MatMul(x, w)"
    text = f"(float[3, {DEPTH}] x, int64[2, n] i) => (float found, float y) {{ {steps} }}"
    onnx.save(model(text, w=(weights := _weights(5))), tmp_path / "m.onnx")
    program, indices = build(tmp_path / "m.onnx")[0], np.int64([[7, 0, -1], [3, 3, 100]])
    assert sum(x.value.nbytes for x in program.plan.constants) == weights.nbytes
    found, y = program(X, indices)
    assert_array_equal(found, weights.T.take(indices, axis))
    assert_array_equal(y, X @ weights)


def test_a_bundle_holds_the_packed_weights(tmp_path, warm_cache, build):
    for _ in range(2):
        build(_save(tmp_path, _weights(6)), output=tmp_path / "m.kyb")
        assert_array_equal(kernelyard.load(tmp_path / "m.kyb", cache_dir=warm_cache).programs[0](X)[0], X @ _weights(6))
