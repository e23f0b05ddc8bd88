"""Matrix products and attention."""

from typing import Any

from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.orchestrator.frontends.pytorch.lowerings.arithmetic import scaled
from kernelyard.orchestrator.frontends.pytorch.lowerings.table import lowers, require
from kernelyard.orchestrator.frontends.pytorch.lowerings.writer import AtenWriter, all_axes
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.reductions import summed


@lowers("mm bmm")
def matmul(g: AtenWriter, a: Value, b: Value) -> Any:
    """In float32, so that a narrow result is rounded only once, after its bias."""
    return g.MatMul(a, b, dtype="float32")


@lowers("addmm baddbmm")
def addmm(g: AtenWriter, bias: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Any:
    result = scaled(g, matmul(g, a, b), alpha)
    return result if beta == 0 else result + scaled(g, g.widened(bias), beta)


@lowers("mv dot")
def dot(g: AtenWriter, a: Value, b: Value) -> Any:
    return summed(g, g.widened(a) * g.widened(b), all_axes(a)[-1:])


def _attending(
    g: AtenWriter,
    query: Value,
    key: Value,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value | None, dict[str, Any]]:
    """The mask and the attributes, if this attention is one that we take."""
    require(dropout == 0, "dropout")
    require(key.shape[0] == query.shape[0], "attention that broadcasts its batch")
    require(attn_mask is None or attn_mask.dtype in FLOATS, "a mask that is not of floats")
    return attn_mask, {"causal": causal, "scale": scale}


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(g: AtenWriter, query: Value, key: Value, value: Value, *rest: Any, **keywords: Any) -> Any:
    mask, attributes = _attending(g, query, key, *rest, **keywords)
    return g.nn.Attention(query, key, value, mask, **attributes)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    g: AtenWriter,
    dy: Value,
    query: Value,
    key: Value,
    value: Value,
    y: Value,
    logsumexp: Value,
    *rest: Any,
    **keywords: Any,
) -> Any:
    mask, attributes = _attending(g, query, key, *rest, **keywords)
    return g.nn.AttentionGrad(dy, query, key, value, y, logsumexp, mask, **attributes)
