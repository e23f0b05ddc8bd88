"""Direct mode gives what the long way would, or stands aside."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from compilers import HAS_EXP, chain
from graphs import assert_right, sketch, write

import kernelyard
from kernelyard.backends.base import process
from kernelyard.backends.c import family
from kernelyard.backends.c.toolchain import Toolchain
from kernelyard.backends.costs import GPU
from kernelyard.cache import disk, maintenance
from kernelyard.cache.entry import decode
from kernelyard.cache.memory import MEMORY
from kernelyard.orchestrator.build import plan_cache, prepare
from kernelyard.orchestrator.build.plan_cache import package_version
from kernelyard.orchestrator.ops.table import OPS

REJECT_FUSED_EXP = f"""{HAS_EXP} && grep -q '^/\\*.* \\(Tanh Exp\\|Exp Neg\\) ' "$src" && exit 1"""
X = np.linspace(-1, 1, 37, dtype=np.float32)


@pytest.fixture(autouse=True)
def read(monkeypatch):
    """The names of the inputs that have gone the long way. Other tests' expanders are put aside."""
    for name, op in list(OPS.items()):
        if not op.built_in:
            monkeypatch.delitem(OPS, name)
    names, real = [], prepare.read_input

    def noting(it, snapshots):
        # Checking a cached program reads its file again, outside any build.
        if it.data is not None or it.given.suffix == ".onnx":
            names.append(it.given.name)
        return real(it, snapshots)

    monkeypatch.setattr(prepare, "read_input", noting)
    return names


def _entries(cache):
    with disk.transaction(cache) as store:
        return {address: decode(address, record)[0] for address, record in store.scan("entry/")}


def _kinds(cache):
    return [header.kind for header in _entries(cache).values()]


def test_summary_and_statistics_are_those_of_the_long_way(shop, read):
    shop.hook(REJECT_FUSED_EXP)
    paths = shop.inputs(chain("Tanh", "Exp", "Neg", "Abs"), chain("Tanh", "Exp"), chain("Exp"), chain("Sin", "Cos"))
    assert shop.build(paths).splits >= 2
    for chosen in (paths, paths[:1], paths[1:3], paths[3:], paths[:1] * 2):
        read.clear()
        before = kernelyard.stats()
        found = shop.build(chosen)
        assert not read
        between = kernelyard.stats()
        assert found == shop.build(chosen, direct=False)
        after = kernelyard.stats()
        for name in ("hits", "misses", "splits", "seconds_saved", "entries"):
            first, second, third = (getattr(it, name) for it in (before, between, after))
            assert second - first == pytest.approx(third - second)
    [twin] = shop.inputs(chain("Tanh", "Exp"))
    mixed = [paths[0], twin, paths[3]]
    assert shop.build(mixed) == shop.build(mixed, direct=False)

    shop.hook("")
    assert shop.build(paths[:1], retry_failures=True).splits == 0
    assert shop.build(paths[1:2]).splits == 1
    assert shop.build(paths[1:2], retry_failures=True, direct=False).splits == 0
    assert shop.build(paths[1:2]).splits == 0


def test_bytes_decide_and_not_sizes_or_times(shop, read):
    [path] = shop.inputs(chain("Sin"))
    shop.build([path])
    status = path.stat()
    path.write_text(path.read_text().replace("Sin", "Cos"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_allclose(kernelyard.build(path).programs[0](X)[0], np.cos(X), atol=1e-6)
    (moved := shop.folder / "elsewhere").mkdir()
    (moved / "other.json").write_text("{}")
    shutil.copy(path, moved)
    read.clear()
    assert shop.build([moved]).graphs == 1
    assert read == ["other.json"]


def test_what_shapes_a_plan_is_in_its_key(shop, read, monkeypatch):
    paths = shop.inputs(chain("Sin", "Cos"))
    shop.build(paths)
    shop.build(paths, jobs=1, threads=1, timeout=99, strict=True, fail_on_miss=True)
    assert len(read) == 1
    for options in ({"op_level": 0}, {"cost_split": True}, {"disable_ops": "Sin"}, {"devices": 2}, {"direct": False}):
        read.clear()
        shop.build(paths, **options)
        assert read, options
    read.clear()
    shop.build(paths, dump=shop.folder / "dump")
    with monkeypatch.context() as patch:
        patch.setattr(plan_cache, "source_digest", lambda *patterns: "another release")
        shop.build(paths)
    monkeypatch.setitem(OPS, "Own", OPS["Softmax"]._replace(built_in=False))  # to be removed afterwards
    kernelyard.expander("Own")(lambda g, x: x)
    shop.build(paths)
    assert len(read) == 3


def test_a_generator_s_own_cost_model_is_used_and_is_in_the_key(shop, monkeypatch):
    paths, used, fuse = shop.inputs(chain("Sin", "Cos")), [], prepare.fuse
    monkeypatch.setattr(prepare, "fuse", lambda graph, it, *rest: used.append(it) or fuse(graph, it, *rest))
    for machine in (family.CPU, family.CPU, GPU):
        monkeypatch.setattr(family, "SPECIALISED", replace(family.SPECIALISED, machine=machine))
        kernelyard.build(paths, generator="specialised")
    assert used == [family.CPU, GPU]


def test_the_digest_covers_the_front_end():
    root = Path(process.__file__).parents[1]
    covered = {file.name for it in plan_cache.FRONT_END for file in root.glob(it)}
    assert {"prepare.py", "read.py", "weights.py", "basic.py", "simplify.py", "resplit.py", "assemble.py"} <= covered


def test_a_plan_whose_kernel_is_gone_is_not_served(shop, read):
    paths = shop.inputs(chain("Sin"), chain("Cos"))
    shop.build(paths)
    [address] = [address for address, header in _entries(shop.cache).items() if header.name.startswith("Sin")]
    with disk.transaction(shop.cache) as store:
        store.remove(address)
    read.clear()
    summary = shop.build(paths)
    assert (summary.hits, summary.compiled, read) == (1, 1, [paths[0].name])


@pytest.mark.parametrize("failure", ["kill -9 $$", "{ echo out of memory; exit 1; }"])
def test_a_plan_that_rests_on_a_passing_failure_is_not_kept(shop, failure):
    shop.hook(REJECT_FUSED_EXP.replace("exit 1", failure))
    assert shop.build(shop.inputs(chain("Tanh", "Exp"))).splits == 1
    assert "plan" not in _kinds(shop.cache)


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_changes_while_it_is_read_is_built_as_it_was_hashed(shop, monkeypatch, restored):
    [path] = shop.inputs(chain("Sin"))
    text, real = path.read_text(), prepare.read_input

    def meddling(it, *more):
        path.write_text(text.replace("Sin", "Cos"))
        source = real(it, *more)
        if restored:
            path.write_text(text)
        return source

    with monkeypatch.context() as patch:
        patch.setattr(prepare, "read_input", meddling)
        np.testing.assert_allclose(kernelyard.build(path).programs[0](X)[0], np.sin(X), atol=1e-6)
    for name, meaning in (("Cos", np.cos), ("Sin", np.sin)):
        path.write_text(text.replace("Sin", name))
        np.testing.assert_allclose(kernelyard.build(path).programs[0](X)[0], meaning(X), atol=1e-6)


def test_plans_are_no_entries_and_stay_out_of_the_shared_tier(shop, read):
    paths, tier, other = shop.inputs(chain("Sin")), shop.folder / "tier", shop.folder / "other"
    shop.build(paths, shared=tier)
    assert (sorted(_kinds(shop.cache)), kernelyard.stats().entries) == (["artifact", "library", "plan"], 1)
    assert not any(b'"plan"' in file.read_bytes() for file in tier.rglob("*") if file.is_file())
    assert maintenance.check(shop.cache).unusable == 0
    shutil.copytree(shop.cache, other)
    before = (other / disk.DATABASE).read_bytes()
    assert shop.build(paths, cache_dir=other, read_only=True).hits == shop.build(paths, shared=tier).hits == 1
    assert (len(read), (other / disk.DATABASE).read_bytes()) == (1, before)


def test_only_a_compiler_that_holds_its_answers_is_not_asked_again(tmp_path, warm_cache, shop, monkeypatch):
    paths, asked, real = write(tmp_path, {"asked": sketch(chain("Sin"))}), [], process.run
    monkeypatch.setattr(process, "run", lambda command, *rest: asked.append(command) or real(command, *rest))
    for compiler, questions in ((str(shop.cc), 1), ("gcc", 0)):
        if not shutil.which(compiler) or not Toolchain((compiler,)).identity().startswith("gcc ("):
            pytest.skip("it needs gcc")
        monkeypatch.setenv("CC", compiler)
        kernelyard.build(paths, cache_dir=warm_cache)
        asked.clear()
        MEMORY.reset()
        [program] = kernelyard.build(paths, cache_dir=warm_cache).programs
        assert len(asked) == questions
        assert program.module.labels["compiler"] == Toolchain((compiler,)).identity()


def _model(folder, weight, external):
    onnx = pytest.importorskip("onnx")
    helper, tensor = onnx.helper, onnx.numpy_helper.from_array
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, 1, ["n", 300]) for name in "xy")
    constants = [tensor(weight, "w"), helper.make_tensor("b", 1, [300], range(300))]
    folder.mkdir(exist_ok=True)
    (folder / "model.data").unlink(missing_ok=True)
    model = helper.make_model(helper.make_graph(nodes, "model", [x], [y], constants))
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.data", size_threshold=9999)
    return folder / "model.onnx"


@pytest.mark.parametrize("external", [False, True])
def test_a_models_weights_stay_in_its_files(tmp_path, warm_cache, read, external):
    x = np.ones((2, 300), np.float32)
    for scale in (1, 2):
        weight = np.full((300, 300), scale, np.float32) + np.eye(300, dtype=np.float32)
        path = _model(tmp_path / "model", weight, external)
        read.clear()
        cold, warm = (kernelyard.build(path, cache_dir=warm_cache).programs[0] for _ in range(2))
        assert len(read) == 1
        for program in (cold, warm):
            np.testing.assert_array_equal(program(x=x)[0], x @ weight + np.arange(300))
        assert_right(warm)
    with disk.transaction(warm_cache) as store:
        assert not any(weight.tobytes()[:4000] in blob for _, blob in store.scan(""))

    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    script = f"""import json, sys, numpy, kernelyard
[program] = kernelyard.build({str(copy)!r}, cache_dir={str(warm_cache)!r}).programs
print(json.dumps([float(program(numpy.ones((1, 300), "f"))[0][0, 1]), list(sys.modules)]))"""
    value, modules = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert value == 602
    heavy = {"onnx", "pydantic", "ray", "torch", "fsspec", "rich", "ml_dtypes", "expanders", "passes", "prepare"}
    heavy |= {"planner", "preparer", "compile_job", "assemble", "generator", "render", "logging", "subprocess"}
    assert not heavy & {part for module in modules for part in module.split(".")}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_a_model_that_changes_during_its_build_is_not_taken_for_another(shop, monkeypatch, external, early):
    ones, real = np.ones((300, 300), np.float32), prepare.read_input
    path = _model(shop.folder / "model", ones, external)

    def meddling(it, *more):
        source = None if early else real(it, *more)
        _model(path.parent, 2 * ones, external)
        return source or real(it, *more)

    with monkeypatch.context() as patch:
        patch.setattr(prepare, "read_input", meddling)
        kernelyard.build(path)
    for scale in (2, 1):
        _model(path.parent, scale * ones, external)
        assert kernelyard.build(path).programs[0](ones)[0][0, 0] == 300 * scale


def test_no_weight_is_exported_or_uploaded(tmp_path):
    cache, tier, random = tmp_path / "cache", tmp_path / "tier", np.random.default_rng(0)
    weight, g = random.random((300, 300), np.float32), kernelyard.Graph()
    g.output(g.input("confidential", [8]) * weight[1, :8])
    g.save(tmp_path / "graph.json")
    kernelyard.build([_model(tmp_path / "model", weight, False), tmp_path / "graph.json"], cache_dir=cache, shared=tier)
    maintenance.export_to(cache, tmp_path / "cache.zip", None)
    with zipfile.ZipFile(tmp_path / "cache.zip") as archive:
        archive.extractall(tmp_path / "exported")
    for folder in (tier, tmp_path / "exported"):
        sent = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        assert b"ky_runtime" in sent
        assert not any(it in sent for it in (weight[0, :8].tobytes(), weight[1, :8].tobytes(), b"confidential"))


def test_a_models_plan_holds_for_one_version_of_onnx(tmp_path, warm_cache, read, monkeypatch):
    path = _model(tmp_path / "model", np.full((300, 300), 7, np.float32), False)
    version = sys.modules["onnx"].__version__
    kernelyard.build(path, cache_dir=warm_cache)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "onnx")
        assert package_version("onnx") == version
        (other := tmp_path / "onnx-1.99.dist-info").mkdir()
        (other / "METADATA").write_text("Metadata-Version: 2.1\nName: onnx\nVersion: 1.99\n")
        patch.syspath_prepend(tmp_path)
        assert package_version("onnx") == "1.99"
        patch.setitem(sys.modules, "onnx", None)
        assert kernelyard.build(path, cache_dir=warm_cache).programs[0](np.ones((1, 300), "f"))[0][0, 0] == 2100
    assert len(read) == 1
    monkeypatch.setattr("onnx.__version__", "1.99")
    kernelyard.build(path, cache_dir=warm_cache)
    assert len(read) == 2
