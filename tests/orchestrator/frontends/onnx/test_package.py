"""A model is read without importing the `onnx` package, which must still work afterwards."""

import subprocess
import sys

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402

from kernelyard.backends.ir.dtypes import DTYPES, numpy_dtype  # noqa: E402
from kernelyard.cache.snapshots import Snapshots  # noqa: E402
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import code_of  # noqa: E402
from kernelyard.orchestrator.frontends.onnx.weights import Weights  # noqa: E402

SCRIPT = """import sys, numpy, kernelyard
[program] = kernelyard.build(sys.argv[1], cache_dir=sys.argv[2]).programs
print(program(numpy.float32([[1, 2]]))[0].tolist(), {"onnx", "pydantic", "ml_dtypes"} & set(sys.modules))
import onnx
from kernelyard.orchestrator.frontends.onnx import package
onnx.checker.check_model(sys.argv[1], full_check=True)
assert onnx.onnx_cpp2py_export.defs is package.defs and onnx.onnx_ml_pb2.ModelProto is package.ModelProto
assert onnx.onnx_cpp2py_export.__spec__.origin == onnx.onnx_cpp2py_export.__file__
print(onnx.defs.get_schema("Gemm").attributes["alpha"].default_value.f)"""


@pytest.mark.parametrize(("kind", "needed"), [(TensorProto.INT8, set()), (TensorProto.INT4, {"ml_dtypes"})])
def test_a_cold_build_imports_nothing_slow_that_it_does_not_need(tmp_path, warm_cache, kind, needed):
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["w"]),
        helper.make_node("Gemm", ["x", "w"], ["h"]),
        helper.make_node("LeakyRelu", ["h"], ["y"], alpha=0.5),
    ]
    weights = [
        helper.make_tensor("codes", kind, [2, 2], [1, -2, 3, -4]),
        helper.make_tensor("scale", TensorProto.FLOAT, [], [2]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "m.onnx", warm_cache], capture_output=True)
    assert (done.stdout.decode().splitlines(), done.stderr) == ([f"[[14.0, -10.0]] {needed}", "1.0"], b"")


@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_a_tensor_is_read_as_onnx_reads_it(dtype):
    values = np.array([[0, 1, -3], [100, -128, 77]]).astype(numpy_dtype(dtype))
    for tensor in (numpy_helper.from_array(values), helper.make_tensor("t", code_of(dtype), [2, 3], values.ravel())):
        read = Weights(None, Snapshots()).array(tensor)
        assert (read.dtype, read.shape, read.tobytes()) == (values.dtype, values.shape, values.tobytes())
