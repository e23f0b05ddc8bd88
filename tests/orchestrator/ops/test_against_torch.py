"""Every expander, built and run, beside PyTorch and its autograd."""

from functools import partial

import numpy as np
import pytest
from graphs import build_all, sketch

from kernelyard.orchestrator.ops.expanders import is_expanded
from kernelyard.orchestrator.ops.table import OPS

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEED = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=SEED)


def positive(*shape):
    return torch.rand(shape, generator=SEED) + 0.5


def gradients(function, dy, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, dy)


def splitmix(state, number=0):
    z = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def fractions(count, first, digits):
    """Some bits of each number that the key 7 gives."""
    bits = [splitmix(splitmix(7), number) << first & 2**64 - 1 for number in range(count)]
    return torch.tensor([(it >> 64 - digits) / 2**digits for it in bits], dtype=torch.float64)


def parts(spectrum):
    return spectrum.real, spectrum.imag


def sorted_by_torch(x, count=None, **attributes):
    return tuple(it[..., :count] for it in torch.sort(x, stable=True, **attributes))


def recurrent(name, order, states):
    """A layer's case. `order` says which of PyTorch's gates comes in each place."""
    layer, first = getattr(torch.nn, name)(4, 6), [normal(1, 3, 6) for _ in range(states)]
    for weight in layer.requires_grad_(False).parameters():
        weight.copy_(normal(*weight.shape) / 2)
    w, r, *biases = (it.unflatten(0, (-1, 6))[order].flatten(0, 1) for it in layer.parameters())
    y, last = layer(x := normal(11, 3, 4), tuple(first) if states > 1 else first[0])
    operands = [x, w, r, *(biases if name == "GRU" else [sum(biases)]), *(it[0] for it in first)]
    return f"nn.{name}", operands, {}, (y, *(it.view(3, 6) for it in last))


SECOND, WHOLE = torch.tensor([1]), torch.tensor([[0.0, 0, 8, 6]])
SQUARES = torch.tensor([[[0.0, 0, 2, 2], [2.1, 2, 0, 0], [5, 5, 6, 6]]])
AWKWARD = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-40, -1e-40, 2, -2] * 3)
HALF_BITS = torch.arange(-(2**15), 0x7C01).short()
HALF_BITS = HALF_BITS[~HALF_BITS.view(torch.float16).isnan()]
PRIME, POINTS = normal(2, 2, 521) / 16, normal(2, 4, 3, 2)
X, DY, GAMMA, BETA = normal(3, 5, 21), normal(3, 5, 21), normal(21), normal(21)
IMAGE, DIMAGE, SCALE, BIAS = normal(2, 5, 9, 8), normal(2, 5, 9, 8), normal(5), normal(5)
MEAN, VARIANCE = normal(5), positive(5)
LOGITS, CLASSES, SOFT = normal(6, 19), torch.tensor([0, 18, 3, 3, 7, 1]), normal(6, 19).softmax(1)
MASK, NOISE = (X > 0).float(), positive(3, 5, 21) - 0.5
TUPLES = torch.tensor([[0, 4], [2, 1], [0, 4]])
W, M, V, G = normal(4, 9), normal(4, 9), positive(4, 9), normal(4, 9)
HIDDEN = torch.tensor([[0.5, -torch.inf, 2], [-torch.inf] * 3])
LAYER = torch.native_layer_norm(X, [21], GAMMA, BETA, 1e-5)
QUERY, KEY, VALUE, SEEN = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 8), normal(5, 7) > -0.5
CAUSAL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(QUERY, KEY, VALUE, is_causal=True)
STEPS, ZEROS = positive(5) / 50, torch.arange(-2, 3, dtype=torch.int8)
QUANTISED = ((IMAGE / STEPS.view(5, 1, 1)).round() + ZEROS.view(5, 1, 1)).clamp(-128, 127).char()
BYTES = torch.randint(200, 256, (3, 700), generator=SEED, dtype=torch.uint8)
LABELS = CLASSES[:, None], CLASSES[:, None] != 3, positive(19)
attended = partial(F.scaled_dot_product_attention, enable_gqa=True)


def scalars(*values):
    return [torch.tensor([value]) for value in values]


def batch_norm_training():
    mean, variance = MEAN.clone(), VARIANCE.clone()
    y = F.batch_norm(IMAGE, mean, variance, SCALE, BIAS, training=True, momentum=0.2)
    return y, mean, variance, IMAGE.mean((0, 2, 3)), (IMAGE.var((0, 2, 3), correction=0) + 1e-5).rsqrt()


def optimised(optimiser, step, **settings):
    weight = W.clone().requires_grad_()
    weight.grad, it = G.clone(), optimiser([weight], lr=0.01, betas=(0.9, 0.99), **settings)
    it.state[weight] = state = {"step": torch.tensor(step - 1.0), "exp_avg": M.clone(), "exp_avg_sq": V.clone()}
    it.step()
    return weight.detach(), state["exp_avg"], state["exp_avg_sq"]


def lamb():
    """AdamW's step, rescaled by the trust ratio."""
    weight, m, v = optimised(torch.optim.AdamW, 3, eps=1e-6, weight_decay=0.1)
    return W - 0.01 * W.norm() * (W - weight) / (W - weight).norm(), m, v


def layer_norm(x, gamma, beta):
    return F.layer_norm(x, [21], gamma, beta, 1e-5)


def batch_norm(training):
    statistics = (None, None) if training else (MEAN, VARIANCE)
    return lambda x, scale, bias: F.batch_norm(x, *statistics, scale, bias, training=training)


def nll_loss(x):
    return F.nll_loss(x, CLASSES, LABELS[2], ignore_index=3, reduction="none")[:, None]


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def padded_blocks(x):
    return F.pad(x, [0, 11, 0, 11]).reshape(3, 1, 16, 2, 16).permute(0, 3, 1, 2, 4)


ROW_MEAN, ROW_VARIANCE = X.mean(-1, keepdim=True), X.var(-1, correction=0, keepdim=True)
ROW_SCALE = (X.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
POOL = {"kernel_size": [3, 3], "strides": [2, 2]}

# The op, its inputs, its attributes, and what PyTorch says.
CASES = [
    ("Square", [X], {}, X.square()),
    ("ReLU", [X], {}, X.relu()),
    ("ReluGrad", [DY, X.relu()], {}, gradients(F.relu, DY, X)),
    ("ReLUGrad", [DY, X.relu()], {}, gradients(F.relu, DY, X)),
    ("Sigmoid", [X * 50], {}, (X * 50).sigmoid()),
    ("SigmoidGrad", [X.sigmoid(), DY], {}, gradients(F.sigmoid, DY, X)),
    ("SiLU", [X], {}, F.silu(X)),
    ("SiLUGrad", [DY, X], {}, gradients(F.silu, DY, X)),
    ("GeLU", [X * 4], {}, tanh_gelu(X * 4)),
    ("GeLU", [X], {"approximate": "none"}, F.gelu(X)),
    ("GeLUGrad", [DY, X, tanh_gelu(X)], {}, gradients(tanh_gelu, DY, X)),
    ("GeLUGrad", [DY, X], {"approximate": "none"}, gradients(F.gelu, DY, X)),
    ("Dropout", [X, X > 0], {"keep_prob": 0.8}, X * MASK / 0.8),
    ("DropoutGrad", [DY, MASK], {"keep_prob": 0.8}, gradients(lambda x: x * MASK / 0.8, DY, X)),
    ("GkDropout", [X, NOISE], {"keep_prob": 0.7}, (X * (NOISE <= 0.7) / 0.7, (NOISE <= 0.7).float())),
    ("ReduceMean", [X], {"axis": [0, -1]}, X.mean((0, 2))),
    ("ReduceMean", [X], {"keep_dims": True}, X.mean().reshape(1, 1, 1)),
    ("BiasAdd", [IMAGE, BIAS], {}, IMAGE + BIAS[:, None, None]),
    ("BiasAdd", [X, BETA], {"format": "NHWC"}, X + BETA),
    ("BiasAddGrad", [DIMAGE], {}, gradients(lambda bias: IMAGE + bias[:, None, None], DIMAGE, BIAS)),
    ("Softmax", [X * 100], {}, (X * 100).softmax(-1)),
    ("Softmax", [X.half()], {"axis": 1}, X.half().float().softmax(1).half()),
    ("SoftmaxGrad", [X.softmax(-1), DY], {}, gradients(lambda x: x.softmax(-1), DY, X)),
    ("LogSoftmax", [X], {"axis": 0}, X.log_softmax(0)),
    ("LogSoftmaxGrad", [X.log_softmax(-1), DY], {}, gradients(lambda x: x.log_softmax(-1), DY, X)),
    ("LayerNorm", [X, GAMMA, BETA], {"epsilon": 1e-5}, (layer_norm(X, GAMMA, BETA), ROW_MEAN, ROW_VARIANCE)),
    ("LayerNorm", [X, DY[0], DY[1]], {"begin_norm_axis": 1}, F.layer_norm(X, [5, 21], DY[0], DY[1], 1e-7)),
    ("LayerNorm", [(X * 300).half(), GAMMA, BETA], {}, layer_norm((X * 300).half().float(), GAMMA, BETA).half()),
    (
        "LayerNormGrad",
        [X, DY, ROW_VARIANCE, ROW_MEAN, GAMMA],
        {"epsilon": 1e-5},
        gradients(layer_norm, DY, X, GAMMA, BETA),
    ),
    ("RmsNorm", [X, GAMMA], {}, (F.rms_norm(X, [21], GAMMA, 1e-6), ROW_SCALE)),
    ("RmsNormGrad", [DY, X, ROW_SCALE, GAMMA], {}, gradients(lambda x, g: F.rms_norm(x, [21], g, 1e-6), DY, X, GAMMA)),
    ("BatchNorm", [IMAGE, SCALE, BIAS, MEAN, VARIANCE], {}, batch_norm(False)(IMAGE, SCALE, BIAS)),
    ("BatchNorm", [IMAGE, SCALE, BIAS, MEAN, VARIANCE], {"is_training": True, "momentum": 0.2}, batch_norm_training()),
    (
        "BatchNorm",
        [IMAGE.permute(0, 2, 3, 1), SCALE, BIAS, MEAN, VARIANCE],
        {"is_training": True, "format": "NHWC"},
        batch_norm_training()[0].permute(0, 2, 3, 1),
    ),
    (
        "BatchNormGrad",
        [DIMAGE, IMAGE, SCALE, MEAN, VARIANCE],
        {},
        gradients(batch_norm(False), DIMAGE, IMAGE, SCALE, BIAS),
    ),
    (
        "BatchNormGrad",
        [DIMAGE, IMAGE, SCALE, *batch_norm_training()[3:]],
        {"is_training": True},
        gradients(batch_norm(True), DIMAGE, IMAGE, SCALE, BIAS),
    ),
    ("ClipByNorm", [LOGITS, *scalars(4.0)], {"axis": 1}, LOGITS.renorm(2, 0, 4.0)),
    (
        "SoftmaxCrossEntropyWithLogits",
        [LOGITS, SOFT],
        {},
        (
            F.cross_entropy(LOGITS, SOFT, reduction="none"),
            *gradients(lambda x: F.cross_entropy(x, SOFT, reduction="sum"), None, LOGITS),
        ),
    ),
    ("SparseSoftmaxCrossEntropyWithLogits", [LOGITS, CLASSES], {}, F.cross_entropy(LOGITS, CLASSES)),
    (
        "SparseSoftmaxCrossEntropyWithLogits",
        [LOGITS, CLASSES],
        {"is_grad": True},
        gradients(lambda x: F.cross_entropy(x, CLASSES), None, LOGITS),
    ),
    # PyTorch adds epsilon after the bias correction, and MindSpore before it.
    (
        "Adam",
        [W, M, V, *scalars(0.9**3, 0.99**3, 0.01, 0.9, 0.99, 0.1), G],
        {},
        optimised(torch.optim.Adam, 3, eps=0.1 / (1 - 0.99**3) ** 0.5),
    ),
    # After very many steps, there is no bias to correct.
    (
        "AdamWeightDecay",
        [W, M, V, *scalars(0.01, 0.9, 0.99, 1e-6, 0.1), G],
        {},
        optimised(torch.optim.AdamW, 10**6, eps=1e-6, weight_decay=0.1),
    ),
    ("Lamb", [W, M, V, *scalars(0.01, 0.9, 0.99, 1e-6, 0.1, 3), G], {}, lamb()),
    ("Sign", [X.round()], {}, X.round().sign()),
    ("IsFinite", [X.log() / MASK[0]], {}, (X.log() / MASK[0]).isfinite()),
    ("ZerosLike", [CLASSES], {}, torch.zeros_like(CLASSES)),
    ("SelectGT", [X, DY, GAMMA, BETA], {}, torch.where(X > DY, GAMMA, BETA)),
    ("SelectLT", [X, DY, GAMMA, BETA], {}, torch.where(X < DY, GAMMA, BETA)),
    ("ExpandDims", [X], {"axis": -2}, X.unsqueeze(-2)),
    ("Tile", [W], {"multiples": [2, 1, 3]}, W.tile(2, 1, 3)),
    ("StridedSlice", [X], {"begin": [1, -1, 2], "end": [9, 0, -3], "strides": [1, -2, 3]}, X[1:, [4, 2], 2:-3:3]),
    (
        "StridedSlice",
        [X],
        {"begin": [0, 0, -2], "end": [0, 0, 0], "new_axis_mask": 1, "ellipsis_mask": 2, "shrink_axis_mask": 4},
        X[None, ..., -2],
    ),
    ("StridedSlice", [X], {"begin": [2, 2], "end": [2, 2], "begin_mask": 1, "end_mask": 2}, X[:2, 2:]),
    ("CumSum", [X], {"axis": -1}, X.cumsum(-1)),
    ("CumSum", [X], {"axis": 1, "reverse": True, "exclusive": True}, X.flip(1).cumsum(1).flip(1) - X),
    ("CumProd", [V], {"axis": 1, "exclusive": True}, V.cumprod(1) / V),
    ("Argmax", [X.round()], {"axis": 1}, X.round().argmax(1).int()),
    ("Argmin", [X.log()], {"output_type": "int64"}, X.log().argmin(-1)),
    ("GatherNd", [X, TUPLES], {}, X[TUPLES[:, 0], TUPLES[:, 1]]),
    ("TensorScatterAdd", [X, TUPLES, DY[:, 0]], {}, X.index_put(tuple(TUPLES.T), DY[:, 0], accumulate=True)),
    (
        "UnsortedSegmentSum",
        [LOGITS, CLASSES],
        {"num_segments": 8},
        torch.zeros(19, 19).index_add(0, CLASSES, LOGITS)[:8],
    ),
    ("TransData", [X], {"src_format": "DefaultFormat", "dst_format": "FRACTAL_NZ"}, padded_blocks(X)),
    (
        "TransData",
        [padded_blocks(X)],
        {"src_format": "FRACTAL_NZ", "dst_format": "DefaultFormat", "shape": [3, 5, 21]},
        X,
    ),
    ("Pool2D", [IMAGE], {"pool_type": "max", "pad": [1] * 4, **POOL}, F.max_pool2d(IMAGE, 3, 2, 1)),
    ("Pool2D", [IMAGE], {"pool_type": "avg", "pad": [1] * 4, **POOL}, F.avg_pool2d(IMAGE, 3, 2, 1)),
    ("Pool2D", [IMAGE], {"pool_type": "avg", "round_mode": 1, **POOL}, F.avg_pool2d(IMAGE, 3, 2, ceil_mode=True)),
    ("Pool2D", [IMAGE], {"pool_type": "avg", "global": True}, F.adaptive_avg_pool2d(IMAGE, 1)),
    *((f"math.{name}", [X], {}, getattr(X, name.lower())()) for name in ("Sinh", "Cosh", "Tan", "Atan", "Ceil")),
    *((f"math.{name}", [V], {}, getattr(V, name.lower())()) for name in ("Log1p", "Log2", "Log10")),
    ("math.Trunc", [X * 3], {}, (X * 3).trunc()),
    ("math.Variance", [X, *scalars(1.0)], {"axis": [0, 2]}, torch.var_mean(X, (0, 2), keepdim=True)),
    ("math.Variance", [X, *scalars(0.0)], {"axis": 1, "root": True}, torch.std_mean(X, 1, correction=0, keepdim=True)),
    ("nn.BinaryCrossEntropy", [NOISE, MASK], {}, F.binary_cross_entropy(NOISE, MASK, reduction="none")),
    (
        "nn.SmoothL1LossGrad",
        [DY, X, NOISE, *scalars(0.5)],
        {},
        gradients(lambda x: F.smooth_l1_loss(x, NOISE, reduction="none", beta=0.5), DY, X),
    ),
    ("nn.NllLoss", [LOGITS, *LABELS], {"axis": 1}, (nll_loss(LOGITS), nll_loss(-torch.ones(6, 19)))),
    ("nn.NllLossGrad", [LOGITS[:, :1], LOGITS, *LABELS], {"axis": -1}, gradients(nll_loss, LOGITS[:, :1], LOGITS)),
    ("math.Atanh", [NOISE - 0.5], {}, (NOISE - 0.5).atanh()),
    ("math.LogSumExp", [X], {"axis": [0, 2]}, X.logsumexp((0, 2), True)),
    *(("math.Norm", [X], {"axis": 1, "order": p}, torch.linalg.vector_norm(X, p, 1, True)) for p in (0, 1, 2, 3)),
    ("nn.LeakyReLU", [X, *scalars(0.2)], {}, F.leaky_relu(X, 0.2)),
    ("nn.Elu", [X, *scalars(2.0, 0.5)], {}, F.celu(X, 2)),
    ("nn.Softplus", [X], {}, F.softplus(X)),
    ("nn.Mish", [X], {}, F.mish(X)),
    ("nn.HardSigmoid", [X * 3], {}, F.hardsigmoid(X * 3)),
    ("nn.HardSwish", [X * 3], {}, F.hardswish(X * 3)),
    ("Softmax", [HIDDEN], {"masked": True}, HIDDEN.softmax(-1).nan_to_num()),
    ("nn.Standardize", [X, GAMMA, BETA], {"axis": -1, "epsilon": 1e-5}, LAYER),
    (
        "nn.StandardizeGrad",
        [DY, X, *LAYER[1:], GAMMA],
        {"axis": -1, "shared_axis": [0, 1]},
        gradients(lambda x, *affine: F.layer_norm(x, [21], *affine), DY, X, GAMMA, BETA),
    ),
    *(
        (
            "nn.BatchNormInference",
            [IMAGE, *(it.view(5, 1, 1) for it in (SCALE, BIAS, MEAN, VARIANCE))],
            {"epsilon": 1e-5, "fold": fold},
            F.batch_norm(IMAGE, MEAN, VARIANCE, SCALE, BIAS),
        )
        for fold in (False, True)
    ),
    ("nn.Quantize", [IMAGE, STEPS, ZEROS], {"to": "int8"}, QUANTISED),
    ("nn.Dequantize", [QUANTISED, STEPS, ZEROS], {}, (QUANTISED.float() - ZEROS.view(5, 1, 1)) * STEPS.view(5, 1, 1)),
    (
        "nn.Requantize",
        [CLASSES.int(), *scalars(9.5), ZEROS[:1]],
        {},
        (CLASSES * 9.5).round().sub(2).clamp(max=127).char(),
    ),
    (
        "nn.RoundToBytes",
        [torch.tensor([[254.0, -3.2, 0, 0, 0.3]])],
        {"block_size": 2},
        torch.tensor([[254.0, -4, 0, 0, 0.3]]),
    ),
    (
        "nn.Rotary",
        [torch.tensor([[1.0, 2, 3, 4, 5]]), torch.tensor([0.0, 1]), torch.tensor([1.0, 0])],
        {},
        torch.tensor([[-3.0, 2, 1, 4, 5]]),
    ),
    ("nn.QuantizedMatMul", [BYTES, BYTES.T.contiguous(), *ZEROS[:2]], {}, (BYTES.int() + 2) @ (BYTES.T.int() + 1)),
    (
        "nn.QuantizedConv",
        [QUANTISED, QUANTISED[..., :3, :3], *ZEROS[:2]],
        {"stride": [2, 1], "dilation": [1, 2], "head": [1, 0], "tail": [1, 0]},
        F.conv2d(QUANTISED.double() + 2, QUANTISED[..., :3, :3].double() + 1, None, (2, 1), (1, 0), (1, 2)).int(),
    ),
    *(("math.Sort", [x], {}, sorted_by_torch(x)) for x in (AWKWARD, AWKWARD.double(), (X * 50).char(), X > 0)),
    ("math.Sort", [AWKWARD], {"descending": True, "count": 25}, sorted_by_torch(AWKWARD, 25, descending=True)),
    ("math.TopPlaces", [X[0]], {"count": 2, "descending": True}, X[0].topk(2).indices),
    ("math.Sort", [X], {"axis": 1}, sorted_by_torch(X, dim=1)),
    ("math.BitCast", [HALF_BITS], {"dtype": "float16"}, HALF_BITS.view(torch.float16)),
    ("math.BitCast", [HALF_BITS.view(torch.float16)], {"dtype": "int16"}, HALF_BITS),
    ("math.FFT", [X], {}, parts(torch.fft.fft(X))),
    ("math.FFT", list(PRIME), {}, parts(torch.fft.fft(torch.complex(*PRIME)))),
    ("math.FFT", [X, DY], {"inverse": True}, parts(torch.fft.ifft(torch.complex(X, DY)))),
    *(("math.InverseRealFFT", [X, DY], {"length": n}, torch.fft.irfft(torch.complex(X, DY), n)) for n in (30, 51)),
    ("nn.GridSample", [IMAGE, POINTS], {}, F.grid_sample(IMAGE, POINTS, align_corners=False)),
    recurrent("RNN", [0], 1),
    recurrent("GRU", [1, 0, 2], 1),
    recurrent("LSTM", [0, 3, 1, 2], 2),
    ("math.Det", [X[..., :5]], {}, torch.linalg.det(X[..., :5])),
    (
        "math.Unique",
        [CLASSES],
        {},
        (CLASSES.unique(), torch.tensor([0, 5, 2, 4, 1]), *CLASSES.unique(True, True, True)[1:]),
    ),
    ("nn.RoiAlign", [IMAGE, WHOLE, SECOND], {"bins": [3, 4]}, F.avg_pool2d(IMAGE[1:, :, :6], 2)),
    ("nn.RoiPool", [IMAGE, (WHOLE - 1).relu(), SECOND], {"bins": [3, 4]}, F.max_pool2d(IMAGE[1:, :, :6], 2)),
    (
        "nn.NonMaxSuppression",
        [SQUARES, torch.tensor([[[0.5, 0.9, 0.1]]]), torch.tensor(0.5)],
        {"most": 3},
        torch.tensor([[0, 0, 1], [0, 0, 2]]),
    ),
    ("math.RandomUniform", [torch.tensor(7)], {"shape": [3, 7]}, fractions(21, 0, 24).view(3, 7).float()),
    (
        "math.RandomNormal",
        [torch.tensor(7)],
        {"shape": [21]},
        ((-2 * fractions(21, 0, 31).log()).sqrt() * (2 * torch.pi * fractions(21, 32, 31)).cos()).float(),
    ),
    (
        "math.Multinomial",
        [torch.tensor(7), LOGITS],
        {"samples": 4},
        torch.searchsorted(LOGITS.double().softmax(1).cumsum(1), fractions(24, 0, 53).view(6, 4)),
    ),
    (
        "nn.FilterGradient",
        [(seen := normal(2, 4, 7, 6)).permute(0, 2, 3, 1), (made := normal(2, 6, 4, 4)).permute(0, 2, 3, 1)],
        {"window": [3, 2], "stride": [2, 1], "dilation": [1, 2], "padding": [1, 0], "groups": 2},
        torch.nn.grad.conv2d_weight(seen, (6, 2, 3, 2), made, (2, 1), (1, 0), (1, 2), 2).permute(0, 2, 3, 1),
    ),
    ("nn.Attention", [QUERY, KEY, VALUE, SEEN], {"scale": 0.3}, attended(QUERY, KEY, VALUE, attn_mask=SEEN, scale=0.3)),
    ("nn.Attention", [QUERY, KEY, VALUE], {"causal": True}, CAUSAL),
    (
        "nn.AttentionGrad",
        [QUERY.flip(0), QUERY, KEY, VALUE, *CAUSAL],
        {"causal": True},
        gradients(partial(attended, is_causal=True), QUERY.flip(0), QUERY, KEY, VALUE),
    ),
]
NAMED = {
    f"{op}_{number}": (op, inputs, attributes, expected if isinstance(expected, tuple) else (expected,))
    for number, (op, inputs, attributes, expected) in enumerate(CASES)
}


def document(op, inputs, attributes, expected):
    def define(g):
        getattr(g, op)(*(g.input(*x.shape, dtype=x.numpy().dtype.name) for x in inputs), **attributes)
        g.ops[-1]["output"] = [f"y{number}" for number in range(len(expected))]
        return g.ops[-1]["output"]

    return sketch(define)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return build_all(tmp_path_factory.mktemp("expanders"), {name: document(*case) for name, case in NAMED.items()})


@pytest.mark.parametrize("name", NAMED)
def test_agrees_with_torch(programs, name):
    op, inputs, _, expected = NAMED[name]
    arrays = [x.numpy().copy() for x in inputs]
    for got, want in zip(programs[name](*arrays), expected, strict=True):
        tolerance = 2e-3 if want.dtype == torch.float16 else 2e-5
        np.testing.assert_allclose(got, want.numpy(), rtol=tolerance, atol=tolerance, strict=True)
    if op in ("Adam", "AdamWeightDecay", "Lamb"):
        np.testing.assert_allclose(arrays[:3], torch.stack(expected), rtol=2e-5, atol=2e-5)
    elif op == "BatchNorm" and len(expected) > 1:
        np.testing.assert_allclose(arrays[3:], torch.stack(expected[1:3]), rtol=2e-5, atol=2e-5)


def test_every_built_in_expander_has_a_case():
    built_in = {name for name in OPS if is_expanded(name) and not name.startswith("Test")}
    assert built_in == {op for op, *_ in CASES} | {"nn.Unpack"}  # PyTorch has no 4-bit tensors
