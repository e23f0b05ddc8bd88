"""`torch.compile` as users meet it: training, dynamic shapes, views, mutation, fallbacks and errors."""

import copy
import functools
import logging
import os
import re
import signal
import weakref
from pathlib import Path

import pytest

from kernelyard.orchestrator.integrations.pytorch.counts import Report, record
from kernelyard.pytorch import report

torch = pytest.importorskip("torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(40, 16)
        self.norm, self.qkv, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 20)
        self.feed = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 16))
        self.drop = nn.Dropout(dropout)

    def forward(self, tokens):
        x = self.drop(self.words(tokens) + self.places(torch.arange(tokens.shape[1])))
        parts = (it.unflatten(2, (2, 8)).transpose(1, 2) for it in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.feed(x))


def convolutional():
    layers = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 20))


def train(model, wrap, x, target):
    torch.manual_seed(1)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1, 0.9), []
    step = wrap(lambda: F.cross_entropy(model(x).flatten(0, -2), target))
    for _ in range(20):
        optimiser.zero_grad()
        losses.append(step())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.8 * losses[0]
    return losses, model.state_dict()


def test_a_transformer_with_dropout_trains_as_in_eager(compiled):
    model, data = Transformer(0.1), (torch.randint(20, (4, 9)), torch.randint(20, (36,)))
    want = train(copy.deepcopy(model), lambda step: step, *data)
    assert_close(train(model, compiled, *data), want, rtol=1e-3, atol=1e-4)
    assert (report().graphs, report().programs, report().fallbacks) == (2, 2, {"aten.bernoulli.p": 2})


def test_a_convolutional_network_trains_as_in_eager(compiled):
    model, data = convolutional(), (torch.randn(4, 3, 10, 10), torch.randint(20, (4,)))
    want = train(copy.deepcopy(model), lambda step: step, *data)
    assert_close(train(model, compiled, *data), want, rtol=1e-3, atol=1e-4)
    assert report().fallbacks == {}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_may_be_retained_after_its_backward_graph_is_compiled(compiled, dynamic):
    def loss(x, weights):
        return (x @ weights).sin().sum()

    x, weights, run = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5), compiled(loss, dynamic=dynamic)
    run(x, weights).backward()
    y = run(x, weights)
    for _ in range(2):
        assert_close(torch.autograd.grad(y, x, retain_graph=True), (x.grad,))


@torch.no_grad()
def test_other_lengths_and_batches_compile_nothing(compiled):
    model = Transformer()
    run = compiled(model, dynamic=True)
    for shape in [(3, 7), (2, 33), (5, 5), (3, 7)]:
        tokens = torch.randint(20, shape)
        assert_close(run(tokens), model(tokens))
    assert (report().graphs, report().programs, report().fallbacks) == (1, 1, {})


@torch.no_grad()
def test_images_of_other_sizes_compile_nothing(compiled):
    model = convolutional().eval()
    run = compiled(model, dynamic=True)
    for shape in [(2, 3, 12, 15), (5, 3, 21, 10)]:
        x = torch.randn(shape)
        assert_close(run(x), model(x))
    assert (report().graphs, report().programs, report().fallbacks) == (1, 1, {})


def test_a_graph_seen_before_has_its_plan_cached_and_another_constant_does_not(compiled, caplog):
    x, found = torch.randn(3, 41), []
    for factor in 0.37, 0.37, 0.73:
        torch.compiler.reset()
        caplog.clear()
        with caplog.at_level("INFO", "kernelyard.build"):
            function = functools.partial(torch.nn.functional.leaky_relu, negative_slope=factor)
            assert_close(compiled(lambda x, function=function: function(x).sum(1))(x), function(x).sum(1))
        found.append("plans and kernels cached" in caplog.text)
    assert found == [False, True, False]


def test_sizes_and_changing_numbers_are_operands_and_results(compiled):
    def function(x, count, factor):
        y = torch.cat([x, x[1:]])
        return y * count / y.shape[0] + factor, y.shape[0] * 2

    run = compiled(function, dynamic=True)
    for length, count, factor in [(4, 3, 0.5), (9, -7, 1.5), (6, 12, -2.0)]:
        x = torch.randn(length)
        assert_close(run(x, count, factor), function(x, count, factor))
    assert not report().fallbacks


@torch.no_grad()
def test_changed_and_replaced_parameters_are_seen_and_nothing_is_kept(compiled):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(model)
    first = run(x)
    model.weight.mul_(2)
    assert_close(run(x), model(x))
    model.weight.data = torch.randn(3, 4)
    last = run(x)
    assert_close(last, model(x))
    assert first.data_ptr() != last.data_ptr()
    assert last.resize_(1000).numel() == x.resize_(1000).numel()
    storages = [weakref.ref(it.untyped_storage()) for it in (x, last)]
    del x, last
    assert [it() for it in storages] == [None, None]
    assert report().graphs == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_inputs_and_aliased_outputs(compiled, dynamic):
    def function(turned, gaps, spread):
        y = turned + gaps * spread
        return y, y.t()[1:], turned[0], turned.sin()

    arguments = torch.randn(5, 4).t(), torch.randn(9, 11)[1::2, 1::2], torch.randn(5).expand(4, 5)
    have = compiled(function, dynamic=dynamic)(*arguments)
    assert_close(have, function(*arguments), check_stride=True)
    assert have[1].data_ptr() == have[0][0, 1].data_ptr()
    assert have[2].data_ptr() == arguments[0].data_ptr()
    assert (report().programs, report().fallbacks) == (1, {})


def test_inputs_are_changed_in_place(compiled):
    def function(a, b, c, d):
        before = a * 1
        a.add_(b.t())
        b[0].mul_(a.sum())
        c.copy_(c.flip(0) + 1)
        d.neg_()
        return before, a, d.sort().values

    def run(function):
        torch.manual_seed(1)
        whole = torch.randn(8)
        arguments = torch.randn(3, 3), torch.randn(3, 3).t(), torch.randn(40), whole[::2]
        results = function(*arguments)
        assert results[1] is arguments[0]
        assert all(x._version for x in arguments)
        return results, arguments, whole

    assert_close(run(compiled(function)), run(function))


def test_an_input_is_not_changed_before_its_last_reader(compiled):
    def function(x):
        old = x + 0
        x.mul_(2)
        return x.sort().values + old.flip(0), torch.kthvalue(old, 2).values

    x = torch.randn(6)
    y = x.clone()
    assert_close((compiled(function)(x), x), (function(y), y))


def test_inputs_that_overlap(compiled):
    def function(a, b):
        a.mul_(2)
        return a + b

    x = torch.randn(6)
    y = x.clone()
    assert_close((compiled(function)(x[:4], x[2:]), x), (function(y[:4], y[2:]), y))


def test_what_we_lack_runs_in_pytorch_in_few_pieces(compiled, caplog):
    def function(x):
        a, b = (x + 1).sort().values * 2, torch.fft.fft(x * 3).real.exp()
        return a + b + torch.rand(8), torch.randn(2), x.double()[None] @ x.double()[:, None]

    x, results = torch.randn(8) / 9, []
    with caplog.at_level(logging.INFO, "kernelyard.pytorch"):
        for run in (compiled(function), function):
            torch.manual_seed(3)
            results.append(run(x))
    assert_close(*results)
    assert report().programs == 2
    assert set(report().fallbacks) == {"aten.sort", "aten._fft_r2c", "aten.rand", "aten.randn", "aten.mm"}
    assert "aten.sort x1" in caplog.text


@torch.no_grad()
def test_attention_of_any_length_is_ours(compiled):
    run = compiled(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), dynamic=True)
    for length in 9, 2**14 + 1, 12:
        x = torch.randn(1, 1, length, 2)
        with torch.profiler.profile() as profile:
            have = run(x)
        rows, exact = torch.arange(0, length, 1 + length // 100), x.double()
        wanted = F.scaled_dot_product_attention(exact[:, :, rows], exact, exact, torch.arange(length) <= rows[:, None])
        assert_close(have[:, :, rows], wanted.float())
        assert length == 9 or not any("flash" in event.name for event in profile.events())
    assert report().graphs == 1


def test_a_jagged_tensor(compiled):
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    assert_close(compiled(lambda x: x.sin() * 2)(x).values(), x.values().sin() * 2)


def test_sizes_that_depend_on_data_and_branches(compiled):
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2])
        return y[y > 0].sum() + y

    run = compiled(function)
    for x in (torch.rand(6), -torch.rand(6) * 3):
        assert_close(run(x), function(x))


@torch.no_grad()
def test_pytorchs_own_transformer_layers_in_inference(compiled):
    def function(x, padding, future):
        return first(x, future), second(x, src_key_padding_mask=padding), first.self_attn(x, x, x, padding)

    first = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    second = nn.TransformerEncoderLayer(16, 4, 24, activation="gelu", batch_first=True, norm_first=True).eval()
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), nn.Transformer.generate_square_subsequent_mask(5)
    arguments = torch.randn(2, 5, 16), padding, future
    assert_close(compiled(function)(*arguments), function(*arguments))
    assert (report().programs, report().fallbacks) == (1, {})


def test_dropout_of_a_transposed_tensor_draws_eagers_mask(compiled):
    def function(x):
        return F.dropout(x.permute(2, 0, 1) * 2, 0.4)

    x, results = torch.randn(3, 4, 5), []
    for run in (compiled(function), function):
        torch.manual_seed(3)
        results.append(run(x))
    assert_close(*results, check_stride=True)


def test_autocast(compiled):
    model, tokens = Transformer(), torch.randint(20, (2, 5))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(tokens), model(tokens), rtol=0.03, atol=0.03)
    assert (report().programs, report().fallbacks) == (1, {})


def test_what_eager_refuses_still_raises(compiled):
    def function(total, table, index, divisor):
        total += F.embedding(index, table) + (index // divisor)[:, None]

    run, total, table = compiled(function), torch.zeros(2, 3), torch.ones(4, 3)
    for index, divisor, error in [(4, 1, IndexError), (-1, 1, IndexError), (3, 0, RuntimeError)]:
        for refuses in (run, function):
            with pytest.raises(error, match=r"index out of range|ZeroDivisionError"):
                refuses(total, table, torch.tensor([0, index]), torch.tensor(divisor))
    run(total, table, torch.tensor([0, 3]), torch.tensor(1))
    assert total[:, 0].tolist() == [1, 4]


def test_without_a_compiler_pytorch_runs_it_all(compiled, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    x = torch.randn(3, requires_grad=True)
    compiled(lambda x: x.sin() * 2, cache_dir=tmp_path, strict=False)(x).sum().backward()
    assert_close(x.grad, x.cos() * 2)
    assert "no-such-compiler" in caplog.text
    assert (report().programs, report().fallbacks["aten.sin"]) == (0, 1)
    with pytest.raises(Exception, match="no-such-compiler"):
        compiled(lambda x: x.cos(), cache_dir=tmp_path)(x)


def test_options_reach_the_build(compiled, tmp_path):
    x = torch.randn(2, 3)
    assert_close(compiled(lambda x: x.softmax(1) + 1, disable_ops="Softmax", dump=tmp_path)(x), x.softmax(1) + 1)
    assert list(tmp_path.glob("*forward*.txt"))
    with pytest.raises(Exception, match="the option cache does not exist"):
        compiled(lambda x: x + 1, cache=1)(x)


def test_composite_ops_reach_the_graph_whole(compiled, tmp_path):
    def function(x):
        return F.scaled_dot_product_attention(F.layer_norm(x, [8]), x, x).log_softmax(-1)

    x = torch.randn(1, 2, 3, 8)
    assert_close(compiled(function, dump=tmp_path)(x), function(x))
    [read] = tmp_path.glob("*read*.txt")
    assert all(name in read.read_text() for name in ("nn.Standardize", "nn.Attention", "LogSoftmax"))
    assert "Reduce" not in read.read_text()


def test_a_child_forked_while_counts_are_recorded_can_report():
    class Forking(int):
        def __radd__(self, total):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                report()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            return total + 1

    report(reset=True)
    record(Report(graphs=Forking()))
    assert report().graphs == 1


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_result_asks_for_huge_pages(compiled):
    y = compiled(lambda x, row: x + row)(torch.ones(2**12, 1), torch.ones(2**12))
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    advised = [(int(start, 16), int(end, 16)) for start, end, flags in mappings if "hg" in flags.split()]
    assert any(start <= y[2**11].data_ptr() < end for start, end in advised)
    assert y.unique().tolist() == [2]
