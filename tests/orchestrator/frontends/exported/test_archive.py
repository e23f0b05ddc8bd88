"""`.pt2` files: nothing in one runs, damage is named, and PyTorch is needed only to read one."""

import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import kernelyard
from kernelyard.cache.config import WEIGHTS as WEIGHTS_FOLDER

torch = pytest.importorskip("torch")

PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    path, model = tmp_path_factory.mktemp("saved") / "layer.pt2", torch.nn.Linear(400, 400)
    torch.export.save(
        torch.export.export(model, (torch.ones(2, 400),), dynamic_shapes=({0: torch.export.Dim("n")},)), path
    )
    return path, model(torch.ones(3, 400)).detach().numpy()


def build(saved, path):
    return kernelyard.build(path, cache_dir=saved[0].parent / "cache", executor="local").programs[0]


def rewritten(saved, folder, change):
    """Zipped again, as a user's tool would, with its JSON and bytes changed."""
    with zipfile.ZipFile(saved[0]) as source:
        files = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    files |= {name: json.loads(data) for name, data in files.items() if name.endswith(".json")}
    change(files)
    with zipfile.ZipFile(folder / "changed.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for name, data in files.items():
            target.writestr(f"other/{name}", data if isinstance(data, bytes) else json.dumps(data))
    return folder / "changed.pt2"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def graph(files):
    return files[PROGRAM]["graph_module"]["graph"]


def code(marker):
    return f"__import__('pathlib').Path({str(marker)!r}).touch()"


def in_weight(files, marker):
    payload = files[WEIGHTS]["config"]["bias"]
    payload["use_pickle"] = True
    torch.save(Touch(marker), marker.with_name("pickle"))
    files[f"data/weights/{payload['path_name']}"] = marker.with_name("pickle").read_bytes()


def in_size(files, marker):
    graph(files)["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = code(marker)


def in_guard(files, marker):
    files[PROGRAM]["guards_code"] = [code(marker)]


def in_op(target, *names):
    def change(files, marker):
        inputs = [{"name": name, "arg": {"as_string": str(marker)}, "kind": 1} for name in names]
        graph(files)["nodes"].insert(0, {"target": target, "inputs": inputs, "outputs": [], "metadata": {}})

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (in_weight, "'bias' is a pickle"),
        (in_size, "size or guard"),
        (in_guard, "size or guard"),
        (in_op("torch.os.mkdir", "path"), "lacks: torch.os.mkdir"),
        (in_op("torch.ops.aten.save.default", "item", "filename"), "lacks: aten.save"),
        (in_op("torch.ops.aten.from_file.default", "filename"), "lacks: aten.from_file"),
        (in_op("torch.ops.load_library", "path"), "lacks: load_library"),
        (in_op("_operator.add", "a", "b"), "_operator.add of a tensor"),
    ],
)
def test_code_that_is_needed_is_refused(saved, tmp_path, change, message):
    marker = tmp_path / "marker"
    with pytest.raises(kernelyard.BuildError, match=message):
        build(saved, rewritten(saved, tmp_path, lambda files: change(files, marker)))
    assert not marker.exists()


def test_code_that_is_not_needed_is_passed_over(saved, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "planted.py").write_text(code(marker))
    monkeypatch.syspath_prepend(tmp_path)

    def change(files):
        files["data/sample_inputs/model.pt"] = files["data/constants/opaque_obj_0"] = pickle.dumps(Touch(marker))
        unused = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
        files["data/constants/model_constants_config.json"]["config"]["unused"] = unused
        files["data/aotinductor/model/model.wrapper.so"] = b"not a library"
        context = {"default_factory_module": "planted", "default_factory_name": "f", "dict_context": ["y"]}
        leaf = {"type": None, "context": None, "children_spec": []}
        spec = {"type": "collections.defaultdict", "context": context, "children_spec": [leaf]}
        files[PROGRAM]["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = json.dumps([1, spec])
        graph(files)["nodes"][0]["name"] = code(marker)

    [result] = build(saved, rewritten(saved, tmp_path, change))(np.ones((3, 400), np.float32))
    np.testing.assert_allclose(result, saved[1], atol=1e-5)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.update({"data/weights/weight_0": b"1234", "data/weights/weight_1": b"1234"}), "not hold"),
        (lambda files: files.pop(WEIGHTS), "PyTorch 2.9 or later"),
        (lambda files: files.update({"data/aotinductor/model/a.so": files.pop(PROGRAM)}), "AOTInductor"),
        (lambda files: files[PROGRAM]["schema_version"].update(major=9), "schema is version 9"),
        (lambda files: graph(files).pop("tensor_values"), "damaged"),
        (lambda files: files[PROGRAM].update(guards_code=["9**9**9**9 > 0"]), "a power of"),
    ],
)
def test_a_file_of_another_form_is_explained(saved, tmp_path, change, message):
    with pytest.raises(kernelyard.BuildError, match=message):
        build(saved, rewritten(saved, tmp_path, change))


def test_damage_is_named(saved, tmp_path):
    data, path = saved[0].read_bytes(), tmp_path / "damaged.pt2"
    torch.save({"a": torch.ones(1)}, path)
    cases = [(path.read_bytes(), "pickle from torch.save"), (b"", "truncated"), (data[:-100], "truncated")]
    cases += [(data[:300_000] + b"flipped" + data[300_007:], "checksum"), (b"version https://git-lfs.x", "Git LFS")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(kernelyard.BuildError, match=message):
            build(saved, path)


def test_a_warm_build_and_a_bundle_need_no_pytorch(saved, tmp_path):
    path, cache, shared = tmp_path / "layer.pt2", tmp_path / "cache", tmp_path / "shared"
    path.write_bytes(saved[0].read_bytes())
    shared.mkdir()
    kernelyard.build(path, cache_dir=cache, executor="local", shared=str(shared), output=tmp_path / "layer.kyb")
    [packed] = (cache / WEIGHTS_FOLDER).iterdir()
    for sample in (file.read_bytes()[300_000:][:64] for file in (path, packed)):
        assert {sample in it.read_bytes() for it in shared.rglob("*") if it.is_file()} == {False}
    script = """if True:
        import sys, numpy as np, kernelyard
        [warm] = kernelyard.build("layer.pt2", cache_dir="cache").programs
        open("layer.pt2", "r+b").truncate(0)
        x = np.ones((3, 400), np.float32)
        np.save("results", [warm(x)[0], kernelyard.load("layer.kyb").programs[0](x)[0]])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "results.npy"), [saved[1]] * 2, atol=1e-5)


def test_a_plan_holds_for_one_version_of_pytorch(saved, warm_cache, monkeypatch, caplog):
    def cached():
        caplog.clear()
        with caplog.at_level("INFO", "kernelyard"):
            kernelyard.build(saved[0], cache_dir=warm_cache, executor="local")
        return "have their plans and kernels cached" in caplog.text

    cached()
    assert cached()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    assert not cached()
