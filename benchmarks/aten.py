"""Restates a graph in ATen, for Inductor to compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernelyard.backends.ir.dimensions import dimension_names
from kernelyard.backends.ir.graph import Graph, Tensor


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **how: Any) -> torch.Tensor:
    """PyTorch's fastest kernels take no mask, so one that has a single element is taken to hide nothing."""
    if how["softcap"] or how["logsumexp"] or how["fill"] is not None or (how["causal"] and mask.numel() > 1):
        raise NotImplementedError
    given = mask if mask.numel() > 1 else None
    options = {"is_causal": how["causal"], "scale": how["scale"], "enable_gqa": q.shape[1] != k.shape[1]}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, given, **options)


_SAME_NAME = "Add Sub Mul Pow Maximum Minimum Neg Abs Sqrt Rsqrt Reciprocal Exp Expm1 Log Tanh Erf Sin Cos Asin ACos"
_SAME_NAME += " Asinh Acosh Atan2 Floor Round Greater Less IsInf IsNan"
IN_TORCH: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "GreaterEqual": torch.ge,
    "LessEqual": torch.le,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "LogicalAnd": torch.logical_and,
    "LogicalOr": torch.logical_or,
    "LogicalNot": torch.logical_not,
    "Select": torch.where,
    "Cast": lambda x, dtype: x,
    "Reshape": lambda x, shape: x.reshape(shape),
    "BroadcastTo": lambda x, shape: x.expand(shape),
    "Transpose": lambda x, perm: x.permute(perm),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ReduceSum": lambda x, axes, keep_dims: x.sum(axes, keep_dims) if axes else x,
    "ReduceMax": lambda x, axes, keep_dims: x.amax(axes, keep_dims) if axes else x,
    "ReduceMin": lambda x, axes, keep_dims: x.amin(axes, keep_dims) if axes else x,
    "ReduceAny": lambda x, axes, keep_dims: x.any(axes, keep_dims) if axes else x,
    "MatMul": lambda a, b, transpose_a, transpose_b, **_: (a.mT if transpose_a else a) @ (b.mT if transpose_b else b),
    "Attention": _attention,
}


def can_race(graph: Graph) -> bool:
    """Whether the graph has fixed sizes, an input to say which device it is on, and only ops in `IN_TORCH`."""
    known = all(op.name in IN_TORCH and not op.attributes.get("panel") for op in graph.ops)
    return known and bool(graph.inputs) and not dimension_names(graph)


def in_torch(graph: Graph, arguments: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The same work as an ATen graph: fresh dense outputs, and updates in place."""

    def function(*inputs: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))

        def value(tensor: Tensor) -> torch.Tensor:
            if tensor.value is None:
                return values[tensor]
            where = {"dtype": getattr(torch, tensor.dtype), "device": inputs[0].device}
            data = tensor.value.tolist()
            return torch.full(tensor.shape, data, **where) if tensor.is_scalar else torch.tensor(data, **where)

        for op in graph.ops:
            result = IN_TORCH[op.name](*map(value, op.inputs), **op.attributes)
            values[op.output] = result.to(getattr(torch, op.output.dtype))
        made = [x for x in (*graph.outputs, *graph.updates.values()) if x not in graph.placeholders]
        fresh = {x: values[x].clone(memory_format=torch.contiguous_format) for x in made}
        for old, new in graph.updates.items():
            values[old].copy_(fresh[new].reshape(old.shape))
        return [fresh[x] for x in graph.outputs if x in fresh]

    return make_fx(function)(*(argument.clone() for argument in arguments))
