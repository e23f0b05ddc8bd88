"""What the bundles of earlier releases rely on. docs/bundles.md says what to do if one of these has to change."""

import ctypes
import inspect
from array import array
from types import SimpleNamespace

import numpy as np

from kernelyard.backends.api import Artifact, find_family
from kernelyard.backends.c import layout_1, load
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.loops import kernel
from kernelyard.backends.plan.frame import ArrayType, Frame
from kernelyard.backends.plan.instructions import CheckFlag, Copy, FlagError, Launch, Plan

RECORDS = {
    "Access": "buffer dtype steps",
    "Value": "op dtype operands source",
    "Store": "access value kept",
    "Product": "op left right dtype",
    "Nest": "axes accesses values stores product",
    "Geometry": "batch rows columns depth left_strides right_strides panel placing window",
    "NestBinding": "sizes placements scalars geometry",
}
RULES = {
    "Add Select": (2, ""),
    "Cast": (1, "dtype"),
    "Reshape BroadcastTo": (1, "shape"),
    "Transpose": (1, "perm"),
    "UnPad": (1, "tail"),
    "Pad": (2, "head tail"),
    "Concat Gather": (2, "axis"),
    "OneHot": (3, "depth axis"),
    "Window Position": (1, "shape strides offset"),
    "CumSum CumProd": (1, "axis"),
    "SegmentSum": (2, "count"),
    "ReduceProd ReduceSum ReduceMax ReduceMin ReduceAny": (1, "axes keep_dims"),
    "MatMul": (2, "transpose_a transpose_b panel dtype"),
    "Conv2D": (2, "stride dilation pads groups dtype"),
}


def test_the_records_of_triton_layout_1_can_be_made():
    assert find_family("cuda").bundling.LAYOUT == 1
    for name, fields in RECORDS.items():
        assert set(getattr(kernel, name)(**dict.fromkeys(fields.split()))._fields) >= set(fields.split())


def test_the_checks_of_version_1_can_be_called():
    for names, (operands, attributes) in RULES.items():
        for name in names.split():
            assert inspect.signature(PRIMITIVES[name].shape).bind(*[()] * operands, **dict.fromkeys(attributes.split()))


CONSTANT, GIVEN = np.zeros(2), np.zeros(1)
PYTHON = [None, np.ndarray, np.empty, object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)]
OUTPUTS = [0, ((2, 3), np.dtype("int16")), 12, "given", 0, 0]


def _words(linker, monkeypatch, *checks):
    """Each block of words, with objects in place of their addresses."""
    addresses = {"ky_runtime": 101, "ky_products": 102, "first": 103, "second": 104}
    monkeypatch.setattr(load.objects, "load", lambda *_: {b"": SimpleNamespace(address=addresses.__getitem__)})
    launches = Launch("first", (0, 3, 4), numbers=(7, 8)), Launch("second", (4, 1), numbers=(9,), device=0)
    x, kind, kept = Tensor("x", "int16", (2, 3)), ArrayType("int16", (2, 3)), load.Kept()
    plan = Plan((*launches, Copy(0, 4, 12), *checks), (x,), (x, x), (x,), (12,), {0}, {1}, {}, (1,))
    frame = Frame(plan, {}, (kind,), (kind, GIVEN, *[ArrayType("int32", ())] * len(checks)), (CONSTANT,), (64,), 128)
    blocks = linker({name: Artifact(name, 0, b"") for name in addresses}, 2).encode(frame, kept)[:-2]
    objects = {id(it): it for it in (None, np.ndarray, FlagError, *kept)} | {id(GIVEN): "given"}
    return [[objects.get(word, word) for word in array("q", block)] for block in blocks]


def test_the_words_of_c_layout_1(monkeypatch):
    [words] = _words(layout_1.Layout1Linker, monkeypatch)
    assert words == [
        *(*PYTHON, 102, 2, 128, 1, 2, 1, 1, 3, 1),
        *(np.dtype("int16"), 1, 12, 2, 25),
        *OUTPUTS,
        *(CONSTANT.ctypes.data, 64),
        *(103, 27, 30, 0, 1, 32, 104, 35, 37),
        *(0, 4, 12),
        *(2, 3, 0, 3, 4, 7, 8, 2, 2, 3, 4, 1, 9),
    ]


def test_the_words_of_c_layout_2(monkeypatch):
    signature, plan = _words(load.NativeLinker, monkeypatch, CheckFlag(3, ("wrong",)))
    assert find_family("cpu").bundling.LAYOUT == 2
    assert signature == [*PYTHON, FlagError, ("wrong",), 1, 2, np.dtype("int16"), 1, 12, 2, 11, *OUTPUTS, 2, 3]
    assert plan == [
        *(34, 2, 192, 3, 1, 1, 1, 31, 5),
        *(0, 103, 20, 23, 1, 1, 25, 26, 0, 104, 28, 30),
        *(2, 0, 4, 12, 3, 3, 0, 0),
        *(0, 3, 4, 7, 8, 2, 2, 3, 4, 1, 9, 128, CONSTANT.ctypes.data, 64),
        *(0xCA8813C3, 102),
    ]
