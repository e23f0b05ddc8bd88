"""Usual attributes are checked without pydantic, and must come out as they would from it."""

import inspect
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from kernelyard.backends.base.errors import InputError
from kernelyard.orchestrator.ops.table import OPS
from kernelyard.orchestrator.ops.validation import checked, validated

SCALARS = [0, 1, 2, -1, 2**70, True, 0.0, 1.0, 0.5, -2.5, float("nan"), np.int64(3), np.float64(0.5), None]
SCALARS += ["", "1", "tanh", "max", "NCHW", "NCHW8c", "NCHW\n"]
VALUES = [*SCALARS, [], *([it] for it in SCALARS), *((it, 2) for it in SCALARS), [("a", 1, 0.5), "relu"], [1, 2, 3]]


def outcome(check, *arguments):
    try:
        return repr(check(*arguments, "it"))
    except InputError as error:
        return str(error)


def test_every_type_of_attribute_is_checked_as_pydantic_does():
    functions = [op.rule._function for op in OPS.values() if op.built_in and hasattr(op.rule, "_function")]
    parameters = [it for f in functions for it in inspect.signature(f, eval_str=True).parameters.values()]
    kinds = {it.annotation for it in parameters if it.kind is it.KEYWORD_ONLY and it.annotation is not it.empty}
    assert len(kinds) > 20
    for kind in kinds | {Any, list[Any], int | float, bool | int, tuple[str, str, str], tuple[()]}:
        adapter = TypeAdapter(kind)
        for value in VALUES:
            assert outcome(checked, kind, value) == outcome(validated, adapter, value), (kind, value)
