"""A transformer block: built, built again from the cache, run, and checked against NumPy."""

import sys
import tempfile
import time

import numpy as np

import kernelyard

WIDTH, HEADS, HIDDEN = 256, 4, 1024
WEIGHTS = {
    **dict.fromkeys(("query", "key", "value", "mix"), (WIDTH, WIDTH)),
    **dict.fromkeys(("gain1", "shift1", "gain2", "shift2", "down_bias"), (WIDTH,)),
    "up": (WIDTH, HIDDEN),
    "up_bias": (HIDDEN,),
    "down": (HIDDEN, WIDTH),
}


def block():
    g = kernelyard.Graph("transformer_block")
    x = g.input("x", ["batch", "tokens", WIDTH])
    w = {name: g.parameter(name, shape) for name, shape in WEIGHTS.items()}

    def heads(tensor):
        return g.Transpose(g.Reshape(tensor, shape=["batch", "tokens", HEADS, WIDTH // HEADS]), perm=[0, 2, 1, 3])

    normal, _, _ = g.LayerNorm(x, w["gain1"], w["shift1"], epsilon=1e-5)
    query, key, value = (heads(normal @ w[name]) for name in ("query", "key", "value"))
    attention = g.Softmax(g.MatMul(query, key, transpose_b=True) * (WIDTH // HEADS) ** -0.5)
    x = x + g.Reshape(g.Transpose(attention @ value, perm=[0, 2, 1, 3]), shape=x.shape) @ w["mix"]
    normal, _, _ = g.LayerNorm(x, w["gain2"], w["shift2"], epsilon=1e-5)
    g.output(x + g.GeLU(normal @ w["up"] + w["up_bias"]) @ w["down"] + w["down_bias"])
    return g


def in_numpy(x, w):
    def layer_norm(x, gain, shift):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift

    x = x.astype(np.float64)
    normal = layer_norm(x, w["gain1"], w["shift1"])
    query, key, value = ((normal @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in ("query", "key", "value"))
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(WIDTH // HEADS))
    x = x + np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), value).reshape(x.shape) @ w["mix"]
    up = layer_norm(x, w["gain2"], w["shift2"]) @ w["up"] + w["up_bias"]
    return x + 0.5 * up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) @ w["down"] + w["down_bias"]


def main():
    graph = block()
    with tempfile.TemporaryDirectory() as cache:
        for attempt in ("first build", "second build"):
            start = time.perf_counter()
            result = kernelyard.build(graph, cache_dir=cache)
            summary, seconds = result.summary, time.perf_counter() - start
            print(
                f"{attempt}: {summary.nodes} fused nodes in {seconds:.2f} s; "
                f"{summary.compiled} kernels compiled, {summary.hits} from the cache"
            )

    random = np.random.default_rng(0)
    weights = {
        name: random.normal(0, shape[0] ** -0.5 if len(shape) > 1 else 0.5, shape).astype("f")
        for name, shape in WEIGHTS.items()
    }
    for batch, tokens in ((2, 128), (5, 37)):
        x = random.standard_normal((batch, tokens, WIDTH), np.float32)
        [y] = result.programs[0](x, **weights)
        error = np.abs(y - in_numpy(x, weights)).max()
        print(f"batch {batch}, {tokens} tokens: the largest difference from NumPy is {error:.1e}")
        if not error < 1e-4:
            sys.exit("wrong")
    print("right")


if __name__ == "__main__":
    main()
