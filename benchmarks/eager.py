"""`torch.compile` with kernelyard beside eager PyTorch, on the CPU. A ratio is the peer's time over ours.

    python benchmarks/eager.py [rows] [attention] [training] [--inductor]

rows       one row times a large matrix, as in decoding a token
attention  causal attention over a long sequence, and how much the first call adds to the peak of resident memory
training   a forward pass, a backward pass and a step of SGD. It needs `transformers`
"""

import argparse
import copy
import re
import sys
from functools import partial
from pathlib import Path

import torch
from timing import machine, race
from torch.nn import functional


def contenders(function, backends):
    torch.compiler.reset()
    return [function, *(torch.compile(function, backend=backend) for backend in backends)]


def show(name, calls, backends, budget=0.2):
    *theirs, ours = race(*calls, budget=budget)
    peers = (
        f"{peer} {it * 1e3:8.2f} ms {it / ours:5.2f}" for peer, it in zip(["eager", *backends], theirs, strict=False)
    )
    print(f"{name:42} kernelyard {ours * 1e3:8.2f} ms", *peers, sep="  ", flush=True)


def assert_near(ours, theirs, tolerance):
    error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
    assert error <= tolerance, f"the results differ by {error:.1e}"


@torch.no_grad()
def rows(backends):
    forms = {
        "linear": (lambda x, w: functional.linear(x, w), (16384, 576)),
        "x @ w": (lambda x, w: x @ w, (576, 16384)),
    }
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2)):
        for name, (function, shape) in forms.items():
            x, weights = torch.randn(1, 576, dtype=dtype), torch.randn(shape, dtype=dtype)
            calls = [partial(it, x, weights) for it in contenders(function, backends)]
            assert_near(calls[-1](), calls[0](), tolerance)
            show(f"one row by {shape}, {name}, {str(dtype)[6:]}", calls, backends)


def added_megabytes(call):
    Path("/proc/self/clear_refs").write_text("5")  # brings the peak down to what is resident now
    before = Path("/proc/self/status").read_text()
    call()
    peaks = [int(re.search(r"VmHWM:\s*(\d+)", it)[1]) for it in (before, Path("/proc/self/status").read_text())]
    return (peaks[1] - peaks[0]) / 1024


@torch.no_grad()
def attention(backends):
    def causal(query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    contenders(causal, backends)[-1](*torch.randn(3, 1, 9, 64, 64))  # so that imports are not counted as memory
    for length in (4096, 8192):
        operands = [torch.randn(1, 9, length, 64) for _ in range(3)]
        calls = [partial(it, *operands) for it in contenders(causal, backends)]
        memory = added_megabytes(calls[-1])
        assert_near(calls[-1](), calls[0](), 1e-5)
        show(f"causal (1, 9, {length}, 64), adds {memory:.0f} MB", calls, backends)


def trainer(model, backend, inputs, labels):
    """A function that takes a step, and the gradients of the first."""
    model = copy.deepcopy(model)
    forward = torch.compile(model, backend=backend) if backend else model
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimiser.zero_grad()
        functional.cross_entropy(forward(inputs).logits, labels).backward()
        optimiser.step()

    step()
    return step, torch.cat([it.grad.flatten() for it in model.parameters()])


def training(backends):
    # transformers would take kernels.py, in this folder, for its own package of that name.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    import transformers

    def resnet(*widths, depth):
        sizes = {"embedding_size": widths[0], "hidden_sizes": widths, "depths": [depth] * len(widths)}
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    bert = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    for name, model, inputs in [
        ("ResNet-14, 32 images of 128 x 128", resnet(16, 32, 64, depth=2), torch.randn(32, 3, 128, 128)),
        ("ResNet-18, 16 images of 64 x 64", resnet(64, 128, 256, 512, depth=2), torch.randn(16, 3, 64, 64)),
        ("MiniLM, 8 x 128 tokens", transformers.BertForSequenceClassification(bert), torch.randint(9999, (8, 128))),
    ]:
        torch.compiler.reset()
        labels = torch.randint(2, inputs.shape[:1])
        steps, gradients = zip(*(trainer(model, it, inputs, labels) for it in (None, *backends)), strict=True)
        assert_near(gradients[-1], gradients[0], 1e-2)  # a ReLU at nearly zero may fall either way
        show(name, steps, backends, budget=0.5)


def main():
    groups = {it.__name__: it for it in (rows, attention, training)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
    parser.add_argument("--inductor", action="store_true", help="race it too")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    print(f"{machine()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    for name in options.groups or groups:
        groups[name](["inductor"] * options.inductor + ["kernelyard"])


if __name__ == "__main__":
    main()
