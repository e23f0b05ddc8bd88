"""Small stand-ins for the files that the manual's examples name."""

import json
from importlib.util import find_spec

import numpy as np
from descriptions import describe

import kernelyard

_ENCODER = """(int64[batch, n] input_ids, int64[batch, n] attention_mask) => (float[batch, n, 4] hidden) {
    embedded = Gather(table, input_ids)
    weights = Cast<to=1>(attention_mask)
    column = Unsqueeze(weights, last)
    hidden = Mul(embedded, column)
}"""
_CHAIN = """(float[1, 4, 16, 16] x) => (float[1, 4, 12, 12] y) {
    first = Conv(x, w)
    active = Relu(first)
    y = Conv(active, w)
}"""


def _softmax(d):
    powers = d.Exp(d.input(8, 32))
    return d.RealDiv(powers, d.ReduceSum(powers, result=[8, 1], axis=[1], keep_dims=True))


def write_inputs(folder):
    for name in ("kernels", "kernel_meta"):
        (folder / name).mkdir()
        (folder / name / "Fused_Softmax.info").write_text(json.dumps(describe(_softmax)))
    g = kernelyard.Graph()
    g.output(g.input("x", [8]) + 1)
    g.save(folder / "add.json")
    if find_spec("onnx"):
        from onnx_models import model, normal

        (folder / "model.onnx").write_bytes(model(_ENCODER, table=normal(8000, 4), last=[-1]).SerializeToString())
        (folder / "resnet.onnx").write_bytes(model(_CHAIN, w=normal(4, 4, 3, 3)).SerializeToString())
        np.savez(folder / "x.npz", input_ids=np.int64([[1, 2, 3]]), attention_mask=np.int64([[1, 1, 0]]))
