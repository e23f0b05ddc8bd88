"""Writes MindSpore kernel descriptions for tests."""

import copy


def tensor(name, shape, dtype="float32", layout="DefaultFormat"):
    """A name in `shape` is a dynamic dimension."""
    sizes = [-1 if isinstance(size, str) else size for size in shape]
    symbols = {"symbolic_shape": list(map(str, shape))} if -1 in sizes else {}
    return {"tensor_name": name, "data_type": dtype, "shape": sizes, "format": layout, **symbols}


def constant(value, dtype="float32"):
    """An inline constant: a number, or a list of them."""
    return tensor("constant", [len(value) if isinstance(value, list) else 1], dtype) | {"value": value}


class Description:
    """`d.Add(x, y)` adds an op and returns its result, declared like its first input unless told otherwise."""

    def __init__(self):
        self.inputs, self.ops, self.keys = [], [], {}

    def input(self, *shape, dtype="float32", layout="DefaultFormat"):
        self.inputs.append(tensor(f"input_{len(self.inputs)}", shape, dtype, layout))
        return self.inputs[-1]

    def __getattr__(self, op):
        def add(*inputs, result=None, dtype=None, layout=None, **attributes):
            first = inputs[0]
            shape = [int(size) if str(size).isdigit() else size for size in first.get("symbolic_shape", first["shape"])]
            name, shape = f"output_0_{len(self.ops)}", shape if result is None else result
            output = tensor(name, shape, dtype or first["data_type"], layout or first["format"])
            attr = [{"name": key, "data_type": type(it).__name__, "value": it} for key, it in attributes.items()]
            operands = [[dict(operand)] for operand in inputs]
            self.ops.append({"name": op, "attr": attr or None, "input_desc": operands, "output_desc": [dict(output)]})
            return output

        return add


def describe(define):
    """The description for `define(d)`, which returns an output or a list of them, and may set `d.keys`."""
    d = Description()
    outputs = define(d)
    document = {
        "op": "Fused_example",
        "process": "cpu",
        "input_desc": [[given] for given in d.inputs] or None,
        "op_desc": d.ops,
        "output_desc": outputs if isinstance(outputs, list) else [outputs],
    }
    return copy.deepcopy(document | d.keys)
