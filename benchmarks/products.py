"""float32 matrix products and convolutions beside PyTorch. A ratio is PyTorch's time over ours.

python benchmarks/products.py [TARGET]
"""

import sys
import tempfile
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from timing import machine, race

import kernelyard

# Rows, depth, columns.
PRODUCTS = [(64, 64, 64), (128, 384, 1536), (1024, 1024, 1024), (100, 4096, 4096), (2048, 64, 2048), (1, 2048, 2048)]
# ResNet's layers: batch, side, channels in and out, window, stride.
CONVOLUTIONS = [
    (8, 224, 3, 64, 7, 2),
    (8, 56, 64, 64, 3, 1),
    (8, 56, 128, 128, 3, 2),
    (8, 28, 512, 128, 1, 1),
    (8, 14, 256, 256, 3, 1),
    (1, 7, 512, 512, 3, 1),
]


def product(rows, depth, columns, transposed):
    def peer(a, b):
        return a @ (b.T if transposed else b)

    shapes = (rows, depth), (columns, depth) if transposed else (depth, columns)
    return (
        f"{rows}x{depth} by {depth}x{columns}{', transposed' * transposed}",
        "MatMul",
        shapes,
        {"transpose_b": transposed},
        peer,
    )


def convolution(batch, side, channels, filters, window, stride):
    def peer(x, weights):
        """Channels last, which is also PyTorch's faster layout."""
        return torch.conv2d(x.permute(0, 3, 1, 2), weights.permute(0, 3, 1, 2), None, stride, window // 2).permute(
            0, 2, 3, 1
        )

    shapes = (batch, side, side, channels), (filters, window, window, channels)
    name = f"{batch}x{side}x{side}x{channels} to {filters}, {window}x{window}/{stride}"
    return name, "Conv2D", shapes, {"stride": stride, "pad_list": [window // 2] * 4}, peer


def main(target="cpu"):
    print(f"{machine()}, {target}, PyTorch {torch.__version__}")
    cases = [product(*sizes, transposed) for sizes in PRODUCTS for transposed in (False, True)]
    ratios = {"MatMul": [], "Conv2D": []}
    with tempfile.TemporaryDirectory() as cache:
        for name, op, shapes, attributes, peer in cases + [convolution(*sizes) for sizes in CONVOLUTIONS]:
            g = kernelyard.Graph()
            g.output(g.op(op, g.input("a", shapes[0]), g.input("b", shapes[1]), **attributes))
            [program] = kernelyard.build(g, target=target, cache_dir=cache).programs
            tensors = [torch.rand(shape) for shape in shapes]
            arrays = [tensor.numpy() for tensor in tensors]
            np.testing.assert_allclose(program(*arrays)[0], peer(*tensors), rtol=1e-4)
            theirs, ours = race(partial(peer, *tensors), partial(program, *arrays))
            ratios[op].append(theirs / ours)
            print(
                f"{op} {name:42} PyTorch {theirs * 1e3:8.3f} ms  kernelyard {ours * 1e3:8.3f} ms  {theirs / ours:5.2f}"
            )
    for op, each in ratios.items():
        print(f"{op}: geometric mean {geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
