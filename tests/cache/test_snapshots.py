"""A loaded program keeps its meaning, whatever becomes of its files, and the copies that see to it stay bounded."""

import fcntl
import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model

import kernelyard
from kernelyard import onnx_backend
from kernelyard.cache import snapshots
from kernelyard.cache.config import WEIGHTS
from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.config.options import Options

MIB = 2**20


def save(folder, value, width, external=False):
    """Written in place, as `onnx.save` does."""
    proto = model(
        f"(float[n, {width}] x) => (float y) {{ y = MatMul(x, w) }}", w=np.full((width, width), value, np.float32)
    )
    if external:
        [weight] = proto.graph.initializer
        (folder / "m.data").write_bytes(weight.raw_data)
        onnx.external_data_helper.set_external_data(weight, "m.data")
        weight.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def copies(cache):
    return sorted((cache / WEIGHTS).glob("*"))


def mappings(folder):
    """The inode of each mapping of a file in the folder."""
    gc.collect()
    return [line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def take(path, cache, **options):
    with Snapshots(Options(cache_dir=cache, **options).disk) as files:
        return files.take(path).data


def filled(path, value, size=MIB):
    path.write_bytes(bytes([value]) * size)
    return path


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("width", "options"), [(32, {}), (384, {}), (385, {"direct": False}), (386, {"read_only": True})]
)
def test_saving_over_a_model_or_bundle_leaves_its_programs_alone(tmp_path, warm_cache, external, width, options):
    path, bundle = save(tmp_path, 1, width, external), tmp_path / "m.kyb"
    options = options | {"cache_dir": warm_cache, "executor": "local"}
    programs = [kernelyard.build(path, output=output, **options).programs[0] for output in (bundle, None)]
    programs += kernelyard.load(bundle, **options).programs
    prepared, session = onnx_backend.prepare(path, **options), kernelyard.Session(**options)
    session.compile("phase", path)
    programs += [prepared.run, lambda x: session.run("phase", x)]
    assert not mappings(tmp_path)
    save(tmp_path, 2, width, external)
    bundle.write_bytes(b"")
    snapshots.clear(warm_cache)
    for program in programs:
        assert (program(np.ones((1, width), np.float32))[0] == width).all()


def test_a_model_that_is_built_when_it_is_run_is_the_one_that_was_prepared(tmp_path, warm_cache):
    text = "(int64[2] shape) => (int32 y) { y = Reshape(w, shape) }"
    proto, path = model(text, w=np.ones(512, np.int32)), tmp_path / "m.onnx"
    onnx.save(model(text, w=np.ones(512, np.int32)), path, save_as_external_data=True, location="m.data")
    prepared = [onnx_backend.prepare(it, cache_dir=warm_cache) for it in (proto, path)]
    proto.graph.initializer[0].raw_data = bytes(2048)
    (tmp_path / "m.data").write_bytes(bytes(2048))
    assert all(it.run([np.int64([2, 256])])[0].all() for it in prepared)


def test_many_files_take_no_descriptors(tmp_path, warm_cache):
    count, width = 80, 2**17
    steps = " ".join(f"t{n + 1} = Add(t{n}, w{n})" for n in range(count))
    weights = {f"w{n}": np.full(width if n % 2 else (2, 1, 1), n, np.float32) for n in range(count)}
    proto = model(f"(float[{width}] t0) => (float t{count}) {{ {steps} }}", **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    script = f"""import kernelyard, numpy, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (38, 38))
built = [kernelyard.build("m.onnx", cache_dir={str(warm_cache)!r}, executor="local", jobs=1) for _ in range(2)]
print(*[it.programs[0](numpy.zeros({width}, "f"))[0].max() for it in built])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split() == [b"3160.0"] * 2


def test_those_who_start_together_share_one_copy_until_the_last_lets_go(tmp_path):
    cache, paths = tmp_path / "cache", [filled(tmp_path / str(n), 1, 8 * MIB) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        held = list(pool.map(lambda path: take(path, cache), paths))
    held.append(take(paths[0], cache, read_only=True))
    [copy] = copies(cache)
    assert mappings(cache) == [str(copy.stat().st_ino)] * 5
    assert (cache.stat().st_mode & 0o777, copy.stat().st_mode & 0o777) == (0o700, 0o400)
    held.clear()
    assert not mappings(cache)


@pytest.mark.parametrize("damage", [b"", b"\1" * 100, b"\1" * (MIB - 1) + b"\2", None], ids=range(4))
def test_a_copy_that_is_damaged_or_open_to_others_is_replaced(tmp_path, damage):
    path, cache = filled(tmp_path / "file", 1), tmp_path / "cache"
    take(path, cache)
    [copy] = copies(cache)
    copy.chmod(0o666 if damage is None else 0o600)
    if damage is not None:
        copy.write_bytes(damage)
    (scratch := copy.parent / ".kernelyard-draft-0").mkdir()
    (scratch / copy.name).write_bytes(b"left by a killed process")
    assert take(path, cache).tobytes() == path.read_bytes() == copy.read_bytes()
    assert (copies(cache), copy.stat().st_mode & 0o777) == ([copy], 0o400)


def test_without_a_cache_to_write_to_the_bytes_are_private(tmp_path, monkeypatch):
    path, cache = filled(tmp_path / "file", 1), tmp_path / "cache"
    held = [take(path, path / "no folder"), take(path, cache, read_only=True), take(path, cache, cache_size=MIB - 1)]
    assert not cache.exists()
    (cache / WEIGHTS).mkdir(parents=True)
    stalled = os.open(cache / WEIGHTS, os.O_RDONLY)
    fcntl.flock(stalled, fcntl.LOCK_EX)
    monkeypatch.setattr(snapshots, "_STALLED_SECONDS", 0)
    held.append(take(path, cache))
    os.close(stalled)
    filled(path, 2)
    assert all((it == 1).all() and it.size == MIB and not it.flags.writeable for it in held)


def test_a_file_that_is_written_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path, real = filled(tmp_path / "file", 1), snapshots._chunks

    def cut_short(file):
        for chunk in real(file):
            filled(path, 2, MIB // 2)
            yield chunk

    monkeypatch.setattr(snapshots, "_chunks", cut_short)
    with pytest.raises(OSError, match="being written"):
        take(path, tmp_path / "cache")


def test_the_least_recently_used_copies_go_first(tmp_path):
    cache = tmp_path / "cache"
    for value in (1, 2, 1, 3):
        for copy in copies(cache):
            os.utime(copy, (copy.stat().st_mtime - 3600,) * 2)
        take(filled(tmp_path / "file", value), cache, cache_size=2 * MIB)
    assert sorted(copy.read_bytes()[0] for copy in copies(cache)) == [1, 3]
    snapshots.prune(Options(cache_dir=cache, cache_days=1 / 48).disk)
    assert [copy.stat().st_mtime > time.time() - 1800 for copy in copies(cache)] == [True]


def test_kernels_and_copies_share_the_size_limit(tmp_path):
    cache, limit = tmp_path / "cache", 2 * MIB + 20_000
    for value in range(3):
        [program] = kernelyard.build(save(tmp_path, value, 512), cache_dir=cache, cache_size=limit).programs
        assert program(np.ones((1, 512), np.float32))[0][0, 0] == 512 * value
        assert MIB < sum(it.stat().st_size for it in cache.rglob("*") if it.is_file()) <= limit


def test_large_files_of_one_size_each_get_their_own_bytes(tmp_path):
    for value in (1, 2, 1, 2):
        path = filled(tmp_path / "weights", value, 8 * MIB)
        assert (take(path, tmp_path / "cache") == value).all()
    assert len(copies(tmp_path / "cache")) == 2


@pytest.mark.parametrize("changed", [False, True])
def test_a_copy_that_is_started_early_is_named_for_its_own_bytes(tmp_path, changed):
    (path := tmp_path / "file").write_bytes(b"a" * MIB)
    with Snapshots(Options(cache_dir=tmp_path / "cache").disk) as taken:
        digest = taken.digest(path)
        path.write_bytes((b"b" if changed else b"a") * MIB)
        taken.take_soon(path)
        snapshot = taken.take(path)
        assert snapshot.data.tobytes() == path.read_bytes()
        assert snapshot.digest == taken.digest(path) and (snapshot.digest != digest) == changed
    assert [copy.name for copy in copies(tmp_path / "cache")] == ([] if changed else [digest])


def test_a_guessed_file_is_served_only_under_its_own_digest_and_if_it_is_whole(tmp_path):
    config, packed = Options(cache_dir=tmp_path / "cache").disk, b"p" * (9 * MIB)
    (path := tmp_path / "file").write_bytes(b"m" * (9 * MIB))
    with Snapshots(config) as taken:
        name = taken.keep([packed], []).digest
    with Snapshots(config) as taken:
        assert taken.kept(taken.digest(path)) is None
        assert taken.kept(name).data.tobytes() == packed
    (copy := tmp_path / "cache" / WEIGHTS / name).unlink()
    copy.write_bytes(packed[:-1] + b"!")
    copy.chmod(0o400)
    with Snapshots(config) as taken:
        taken.digest(path)
        assert taken.kept(name) is None
