"""Lowered ops beside eager PyTorch: values, dtypes, strides and gradients. Each test is one compile."""

import contextlib
import math
import random
import re
from pathlib import Path

import pytest

from kernelyard.pytorch import report

torch = pytest.importorskip("torch")
F = torch.nn.functional

SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 1e-9, -1.0, 1.0, 30.0, -89.0, math.inf, -math.inf, math.nan]


def agree(compiled, function, *arguments, tolerance=None, left=(), **options):
    """`function` returns a dict, so that a failure names its case. Inputs that want gradients have them compared."""

    def results(run):
        found = run(*arguments)
        leaves = [x for x in arguments if x.requires_grad]
        if not leaves:
            return found
        outputs = [y for y in found.values() if y.requires_grad]
        weights = [torch.arange(y.numel()).sin().view(y.shape).to(y.dtype) for y in outputs]
        return found | dict(enumerate(torch.autograd.grad(outputs, leaves, weights)))

    want, have = results(function), results(compiled(function, **options))
    torch.testing.assert_close(have, want, equal_nan=True, rtol=tolerance, atol=tolerance)
    assert set(report().fallbacks) == set(left)
    return have, want


def test_functions_of_special_values(compiled):
    names = (
        "abs acos asinh atan atanh ceil cosh erf exp2 expm1 floor log1p log2 round rsqrt sigmoid sign sinh tan trunc"
    )
    functions = {name: getattr(torch, name) for name in [*names.split(), "isnan", "isinf", "relu"]}
    functions |= {name: getattr(F, name) for name in ("elu", "softplus", "hardswish", "leaky_relu", "relu6")}
    functions |= {power: lambda x, power=power: x**power for power in (2, 0.5, -1, -2, 1.7)}
    agree(compiled, lambda x: {name: function(x) for name, function in functions.items()}, torch.tensor(SPECIAL))


def test_promotion_and_scalars(compiled):
    def function(real, whole, small, flag, double, half):
        return {
            "int and float": whole + 0.5,
            "true division": whole / 2,
            "floor division": whole // -3,
            "truncation": torch.div(whole, -3, rounding_mode="trunc"),
            "remainder": real % -0.75,
            "wrapping": small * 100,
            "a tensor without axes gives way": real * double,
            "unless it is of a higher kind": whole * double,
            "bool sum": flag + flag,
            "count": flag.sum(),
            "alpha": torch.sub(real, whole, alpha=3),
            "compared as floats": whole > 1.5,
            "compared as halves": half == 0.1,
            "a scalar is not rounded": half * 1e5,
            "two halves": half + half.bfloat16(),
            "bits": (whole & 6) ^ (~whole << 2),
            "logic": ~flag | (real > 0),
            "where": torch.where(flag, whole, 2.5),
            "clamp": whole.clamp(-1.5, 2),
            "a number that does not fit": small > -1,
            "running sum": small.cumsum(0),
            "range": torch.arange(1, 2, 0.25) + torch.arange(8, 0, -2),
        }

    whole, half = torch.tensor([-7, -1, 2, 8]), torch.tensor([0.1, -0.25, 0.5, 0.01]).half()
    small, double = torch.tensor([0, 3, 200, 255], dtype=torch.uint8), torch.tensor(1.25).double()
    agree(compiled, function, torch.randn(4), whole, small, whole > 0, double, half, left=["aten.gt.Scalar"])


def test_reductions_with_nan_and_ties(compiled):
    def function(x):
        return {
            "max": x.max(1),
            "argmin": x.argmin(0, keepdim=True),
            "argmax of all": x.argmax(),
            "any": (x > 4).any(1),
            "all": x.all(0),
            "variance": torch.var_mean(x[:2], 1),
            "product": x.prod(1),
            "norm": x.norm(dim=1),
            "logsumexp": x.logsumexp(1),
            "without axes": x[0, 0].sum(0),
            "pool": F.max_pool2d(x[None], 2, 1, 1, return_indices=True),
        }

    rows = [[1, 5, 5, 0], [2, math.nan, 7, math.nan], [-math.inf] * 4]
    agree(compiled, function, torch.tensor(rows))


@pytest.mark.parametrize("dynamic", [False, True])
def test_moves_and_lookups_and_their_gradients(compiled, dynamic):
    def function(x, index):
        changed = x.clone()
        changed[:, 1:3] = x[:, :2] * 2
        changed[-1] = 7
        return {
            "slices": x[1:, ::2, -3:] + x[-1, 0, 0],
            "joins": torch.cat([torch.stack(x.flip(1).split(3, 2)[:1]), x.new_empty(0), x[None] * 2], -1),
            "padding": F.pad(x, (2, -1, 0, 1), value=3),
            "stores": changed.tril(1),
            "embedding": F.embedding(index, x[0], padding_idx=1),
            "gather": x[0].gather(1, index),
            "apart": x[index, :, index - 3],
            "sums": x.index_add(1, index[0], x[:, : index.shape[1]]),
        }

    index = torch.tensor([[2, 0, 2], [1, 1, 0]])
    agree(compiled, function, torch.randn(4, 5, 6, requires_grad=True), index, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_stores_at_indices_and_their_gradients(compiled, dynamic):
    def function(x, index):
        return {
            "copy": x.index_copy(1, index, x[:, 1:4].sin()),
            "last axis": x.transpose(0, 2).index_copy(-1, index, x[1:].permute(2, 1, 0)),
            "fill": x.index_fill(0, index - 3, 2.5),
            "apart": torch.ops.aten.index_put(x, [index[:, None], None, index - 3], x[0, :, 0]),
            "elements": x[0].scatter(0, index[:, None].expand(-1, 2), x[1, :3, :2]),
            "on zeros": torch.zeros_like(x).index_copy(0, index, x[1:]),
        }

    agree(compiled, function, torch.randn(4, 5, 6, requires_grad=True), torch.tensor([2, 0, 3]), dynamic=dynamic)


def test_norms_pools_and_losses_and_their_gradients(compiled):
    def function(x, weight, target):
        return {
            "layer": F.layer_norm(x, [6], weight, weight * 2),
            "group": F.group_norm(x, 2, weight, weight),
            "batch": F.batch_norm(x, weight.detach(), weight.detach().exp(), weight),
            "max": F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            "mean": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            "softmax": F.silu(F.gelu(x)).softmax(1),
            "loss": F.cross_entropy(x[0, 0], target, ignore_index=3),
        }

    x, weight = torch.randn(2, 6, 5, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    agree(compiled, function, x, weight, torch.tensor([0, 3, 5, 1, 1]), tolerance=1e-4)


def test_small_max_pools_with_ties_nans_and_infinities_and_their_gradients(compiled):
    ways = [
        (2, 2, 0, 1, False),
        (3, 2, 1, 1, True),
        (3, 1, 1, 1, False),
        (2, 3, 1, 1, True),
        ((1, 3), (2, 1), 0, 1, False),
    ]

    def function(x):
        pools = [F.max_pool2d(x, *how[:4], ceil_mode=how[4], return_indices=True) for how in ways]
        return {f"{number} {part}": y for number, pool in enumerate(pools) for part, y in enumerate(pool)}

    x = torch.randint(3, (2, 3, 9, 8)).float()
    x[0, 0, :4], x[1, 1, 2:4, 3] = -torch.inf, torch.nan
    agree(compiled, function, x.requires_grad_())


def test_adaptive_pools_and_their_gradients(compiled):
    def function(x):
        return {
            "global": F.adaptive_max_pool2d(x, 1),
            "tiles": F.adaptive_max_pool2d(x[0], (2, 3)),
            "mean": F.adaptive_avg_pool2d(x, (2, 3)),
            "uneven": F.adaptive_max_pool2d(x, 3),
        }

    agree(compiled, function, torch.randn(2, 3, 4, 6, requires_grad=True), left=["aten.adaptive_max_pool2d"])
    assert report().fallbacks.total() == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_rarer_functions_stay_in_the_program(compiled, dynamic):
    def function(x, special, whole):
        return {
            "response norm": F.local_response_norm(x, 3, alpha=1.0),
            "volume": F.avg_pool3d(x, (2, 3, 2), (1, 2, 3), divisor_override=5),
            "cube": F.avg_pool3d(x[None], 2),
            "patches": F.unfold(x, 2, padding=1, stride=2),
            "borders": [F.pad(x, (1, 2, 0, 1, 1, 1), mode) for mode in ("reflect", "replicate")],
            "turned": x.rot90(1, (2, 3)),
            "cross": torch.linalg.cross(x[..., :3], x[..., 1:4]),
            "renorm": x.renorm(2, 1, 7.0),
            "margin": F.soft_margin_loss(x, x.sign()),
            "infinite": [special.isposinf(), special.isneginf(), whole.isposinf(), (whole > 1).isneginf()],
            "entropy": [torch.special.entr(special), torch.special.xlog1py(special, special.flip(0))],
            "powers of two": torch.logaddexp2(special, special[:, None]),
            "shifts": [whole << whole[:, None], whole >> whole[:, None]],
        }

    arguments = torch.randn(2, 4, 5, 6), torch.tensor(SPECIAL), torch.tensor([-9, -1, 0, 1, 5, 63, 64])
    agree(compiled, function, *arguments, dynamic=dynamic)


def test_attention_with_masked_rows_and_shared_heads(compiled):
    def function(query, key, mask):
        return {
            "masked": F.scaled_dot_product_attention(query, query * 2, query.sin(), mask),
            "causal": F.scaled_dot_product_attention(query, key, key.cos(), is_causal=True, enable_gqa=True, scale=0.3),
        }

    mask = torch.rand(5, 5) > 0.3
    mask[2] = False
    query, key = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, 2, 7, 8, requires_grad=True)
    have, _ = agree(compiled, function, query, key, mask, tolerance=1e-4)
    assert not have["masked"][:, :, 2].any()
    assert report().programs == 2


def test_convolutions_keep_eagers_memory_format(compiled):
    def function(x, last, weights, bias):
        return {
            "grouped": F.conv2d(x, weights, bias, (2, 1), (1, 2), (1, 2), groups=2),
            "channels last": F.max_pool2d(F.conv2d(last, weights, groups=2).relu(), 2),
            "one axis": F.conv1d(x[:, :2, 0], weights[:, :, 0], bias, 2, 1),
            "transposed": F.conv_transpose2d(x[:, :, :2], weights[:4]),
        }

    x = torch.randn(2, 4, 9, 8)
    arguments = x, x.contiguous(memory_format=torch.channels_last), torch.randn(6, 2, 3, 3), torch.randn(6)
    have, want = agree(compiled, function, *arguments, tolerance=1e-4)
    assert [y.stride() for y in have.values()] == [y.stride() for y in want.values()]


def random_convolution(rng):
    """An image, filters and a bias, and the arguments that follow them in `torch.convolution`."""
    while True:
        rank, groups, transposed = rng.choice((1, 2, 2, 2, 3)), rng.choice((1, 1, 2, 3)), rng.random() < 0.4
        channels, filters = rng.choice(((1, 1), (1, 2), (3, 2), (4, 5)))
        sizes, taps, stride, padding, dilation = (
            [rng.choice(options) for _ in range(rank)]
            for options in (range(3, 10), (1, 2, 3, 3, 4), (1, 1, 2, 2, 3), (0, 0, 1, 1, 3), (1, 1, 1, 2))
        )
        extra = [rng.randrange(max(pair)) * transposed for pair in zip(stride, dilation, strict=True)]
        ends = (groups * channels, filters) if transposed else (groups * filters, channels)
        shapes = (2, groups * channels, *sizes), (*ends, *taps), (groups * filters,)
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        how = stride, padding, dilation, transposed, extra, groups
        with contextlib.suppress(RuntimeError):
            if torch.convolution(*tensors, *how).numel():
                return tensors, how


@pytest.mark.parametrize(("seed", "count", "dynamic"), [(0, 10, False), (1, 3, True)])
def test_convolutions_of_every_form_and_their_gradients(compiled, seed, count, dynamic):
    rng = random.Random(seed)
    cases = [random_convolution(rng) for _ in range(count)]
    hows = [how for _, how in cases]
    for (x, _, _), _ in cases if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(x, [0, *range(2, x.ndim)])

    def function(*tensors):
        return {f"{place}": torch.convolution(*tensors[3 * place :][:3], *how) for place, how in enumerate(hows)}

    agree(compiled, function, *(x for tensors, _ in cases for x in tensors), tolerance=2e-4)


def test_a_nan_spreads_no_further_than_a_transposed_convolutions_window(compiled):
    x = torch.randn(1, 2, 5, 5)
    x[0, 0, 2, 2] = math.nan
    agree(compiled, lambda x, weights: {"y": F.conv_transpose2d(x, weights, stride=2)}, x, torch.randn(2, 3, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ops_on_lists_of_tensors(compiled, dtype):
    def function(special, matrix, number):
        xs, ys = [special, matrix.t()], [special.flip(0), matrix[:, ::2].sum(1) + matrix.t()]
        return {
            "sums": [torch._foreach_add(xs, ys, alpha=0.5), torch._foreach_sub(xs, [1, 0.3])],
            "by a tensor": [torch._foreach_mul(xs, number), torch._foreach_div(xs, number)],
            "bounds": [torch._foreach_maximum(xs, ys), torch._foreach_clamp_max(xs, 0.5)],
            "powers": [torch._foreach_pow(0.9, xs), torch._foreach_pow(xs, [2, 0.5]), torch._foreach_sqrt(xs)],
            "fused": [torch._foreach_addcmul(xs, ys, ys, 0.1), torch._foreach_addcdiv(xs, ys, xs, [2, -1])],
            "between": [torch._foreach_lerp(xs[1:], ys[1:], 0.1), torch._foreach_lerp(xs[1:], ys[1:], xs[1:])],
            "reductions": [torch._foreach_norm(xs), torch.ops.aten._foreach_max(xs)],
        }

    arguments = torch.tensor(SPECIAL, dtype=dtype), torch.randn(3, 5).to(dtype), torch.tensor(1.7)
    agree(compiled, function, *arguments, tolerance=2e-2 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_floats_round_after_each_op(compiled, dtype):
    def function(x, weights):
        return {
            "absorbed": (x + 4096) - 4096,
            "long sum": x.new_ones(5000).sum(),
            "layer": F.layer_norm(F.linear(x, weights, weights[0]), [16]).softmax(-1),
        }

    have, want = agree(compiled, function, torch.randn(3, 16).to(dtype), torch.randn(16, 16).to(dtype), tolerance=2e-2)
    assert torch.equal(have["absorbed"], want["absorbed"])


def test_the_guide_lists_the_ops():
    import torch._inductor.inductor_prims  # defines prims.fma

    from kernelyard.orchestrator.frontends.pytorch.decompositions import decompositions
    from kernelyard.orchestrator.frontends.pytorch.lowerings import LOWERINGS

    for name in LOWERINGS:
        packet, _, overload = name.removeprefix("prims.").partition(".")
        assert (overload or "default") in getattr(
            torch.ops.prims if "prims" in name else torch.ops.aten, packet
        ).overloads()
    lowered = {re.sub(r"^prims\.|\.\w+$", "", name) for name in LOWERINGS}
    decomposed = {op.overloadpacket.__name__ for op in decompositions()}
    text = " ".join((Path(__file__).parents[4] / "docs/pytorch.md").read_text().split())
    for heading, names in {"Lowered": lowered, "Decomposed": decomposed}.items():
        listing = f"### {heading} " + ", ".join(f"`{name}`" for name in sorted(names)) + "."
        assert listing in text, f"docs/pytorch.md should say:\n{listing}"
