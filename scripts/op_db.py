"""Runs PyTorch's own op samples under `torch.compile` beside eager, and prints the faults that `aot_eager` lacks.

A case is one op in one variant. Its samples are compiled several to a graph, half of them with odd strides, and each
graph is then called again with edge values. Gradients, and inputs after the call, are compared too.
"""

import argparse
import faulthandler
import json
import logging
import math
import multiprocessing
import random
import re
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernelyard.orchestrator.frontends.pytorch.lowerings import LOWERINGS
from kernelyard.orchestrator.integrations.pytorch.backend import backend
from kernelyard.pytorch import report

VARIANTS = ("float32", "bfloat16", "int64", "float32-dynamic", "float16", "bool", "uint8", "float64", "int32-dynamic")
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FAULTS = ("wrong", "raised", "silent", "crashed")
"""`silent` is a result where eager raises. A call may also come to `agrees`; to `shared`, where `aot_eager` differs
from eager too; or to `rounding`, where the order of a sum or eager's own rounding or overflow makes the difference."""

_UNINITIALISED = ("empty", "new_empty", "resize_")
_READ_STORAGE = ("as_strided", "native_group_norm")
"""Eager gives these another result for other strides."""
_UNSTEADY = [f"nn.functional.{name}" for name in ("celu", "elu", "hardswish", "hardtanh", "relu6", "selu")]
"""Eager's vector and scalar loops give these different gradients at NaN."""
_LONGEST_CASE = 300
_NUMBERS = (0.3, -2.7, 1e5, 1e-9, 2, -3, 257, 2**24 + 1, 2**53 + 1, -(2**62) - 1, math.inf, True)


@cache
def database():
    """Each OpInfo by its name."""
    from torch.testing._internal import common_methods_invocations as invocations

    on_lists = [op for name, ops in vars(invocations).items() if re.fullmatch(r"foreach_\w+_op_db", name) for op in ops]
    return {op.full_name: op for op in (*invocations.op_db, *on_lists)}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_plain(x):
    return x.layout == torch.strided and not x.is_conj()


def _with_odd_strides(x, rng):
    """The same values with their axes in another order in memory and, half the time, gaps and an offset."""
    order, step = rng.sample(range(x.ndim), x.ndim), rng.choice((1, 2))
    memory = x.new_zeros([x.shape[axis] * step + step - 1 for axis in order])[(slice(step - 1, None, step),) * x.ndim]
    return memory.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)


def _in_own_memory(x, change=lambda memory: memory.clone()):
    """A tensor with the same layout, over a changed copy of its whole storage."""
    memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return change(memory).as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def _mixed(x, rng, values, share):
    picks = torch.Generator().manual_seed(rng.getrandbits(32))
    chosen = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape, generator=picks)]
    return torch.where(torch.rand(x.shape, generator=picks) < share, chosen, x.cpu()).to(x.device)


def _edges(dtype):
    """For each kind of edge value, a function that puts it into a flat tensor."""
    if dtype == torch.bool:
        return {"equal": partial(_mixed, values=[False], share=1)}
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        large = [n for n in (low + 1, high, high - 1, 2**24 + 1, 2**53 + 1, -(2**48) - 1) if low <= n <= high]
        return {"huge": partial(_mixed, values=large, share=0.5), "zeros": partial(_mixed, values=[0, 1], share=0.3)}
    info = torch.finfo(dtype)
    # Where eager overflows or cancels in float64, no wider type could tell who is right.
    extremes = {"huge": lambda x, rng: x * info.max**0.6, "tiny": lambda x, rng: x * info.tiny**0.6}
    return {
        "not finite": partial(_mixed, values=[math.nan, math.inf, -math.inf], share=0.15),
        "minus infinity": partial(_mixed, values=[-math.inf], share=0.9),
        "ties": partial(_mixed, values=[0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.0, -3.0, 6.0], share=0.8),
        "equal": lambda x, rng: torch.full_like(x, rng.choice((0.1, 0.7, 7.7))),
        "large": lambda x, rng: x * 12,
        **({} if dtype == torch.float64 else extremes),
    }


def _flat(result):
    """A result's leaves, as dense tensors or Python values."""
    return [x.to_dense() if isinstance(x, torch.Tensor) else x for x in tree_leaves(result)]


def _results(function, batch):
    """For each sample: its results, its inputs afterwards, and their gradients."""
    batch = tree_map_only(torch.Tensor, _in_own_memory, batch)
    torch.manual_seed(0)
    results = [_flat(it) for it in function(batch)]
    outputs = [y for y in _tensors(results) if y.requires_grad]
    if outputs:
        weights = [(torch.arange(y.numel()) + 1.0).sin().bfloat16().view(y.shape).to(y) for y in outputs]
        torch.autograd.backward(outputs, weights)

    def gradient(x):
        return torch.zeros_like(x) if x.grad is None else x.grad.to_dense()

    inputs = map(_tensors, batch)
    return [[*ys, *xs, *(gradient(x) for x in xs if x.requires_grad)] for ys, xs in zip(results, inputs, strict=True)]


def _attempt(function, batch):
    try:
        return _results(function, batch)
    except Exception as error:
        return error


def _misses(have, want, tolerance, typical=0.1):
    """Where two tensors differ. Sums cancel, so an error may also be a small share of the median magnitude."""
    if not (want.is_floating_point() or want.is_complex()):
        return have != want
    wide = torch.complex128 if want.is_complex() else torch.float64
    tolerance, least = max(tolerance, TOLERANCES.get(have.dtype, 0)), torch.finfo(have.dtype).tiny
    have, want = have.to(wide), want.to(wide)
    sizes = want[want.isfinite() & (want != 0)].abs()
    floor = tolerance * max(sizes.median().item() if sizes.numel() else 0, typical) + least
    return ~torch.isclose(have, want, tolerance, floor, equal_nan=True)


def _excused(exact, elementwise, singular, number, have, want, tolerance):
    """Where eager overflowed on the way or, for sums, where the order of their terms can explain a difference.

    `exact` are eager's results in float64. Only the first result of an elementwise op is sure to have no sum in it.
    With `singular` values, a sum's order also decides whether eager comes to inf - inf or 0 / 0.
    """
    if not have.is_floating_point() or exact[number].shape != have.shape:
        return torch.tensor(False)
    true = exact[number].detach().cpu()
    if elementwise and number == 0:
        return ~_misses(have, true.to(have.dtype), tolerance) & ~want.isfinite()
    right = ~_misses(have, true.to(have.dtype), tolerance, typical=1)
    near = (have.double() - true).abs() <= 4 * (want.double() - true).abs().nan_to_num(0, 0).max()
    return right | near | ~(have.isfinite() | want.isfinite()) | (want.isnan() & singular)


def _difference(have, want, tolerance, excused=None):
    """How one sample's results differ from eager's, if they do."""
    if len(have) != len(want):
        return f"{len(have)} values, not {len(want)}"
    for number, (mine, theirs) in enumerate(zip(have, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            if repr(mine) != repr(theirs):
                return f"value {number} is {mine}, not {theirs}"
            continue
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return f"value {number} is {mine.dtype}{list(mine.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        mine, theirs = mine.detach().cpu(), theirs.detach().cpu()
        misses = _misses(mine, theirs, tolerance)
        if excused and misses.any():
            misses &= ~excused(number, mine, theirs, tolerance)
        if misses.any():
            shown = f"{mine[misses][:3].tolist()}, not {theirs[misses][:3].tolist()}"
            return f"value {number} has {shown}, at {int(misses.sum())} of {misses.numel()} places"
    return None


def _described(sample):
    def brief(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.tolist() if x.numel() <= 6 else f"{str(x.dtype)[6:]}{list(x.shape)}/{list(x.stride())}"

    return str(tree_map(brief, sample))[:400]


class _Case:
    def __init__(self, name, variant, device, seed, options):
        self.op, self.device, self.rng = database()[name], device, random.Random(f"{seed} {name} {variant}")
        self.dtype, self.dynamic = getattr(torch, variant.partition("-")[0]), variant.endswith("dynamic")
        self.tolerance, self.options = TOLERANCES.get(self.dtype, 0), options
        self.counts, self.notes, self.lowered = Counter(), [], 0
        function = self.op.get_op()
        self.eager = lambda batch: [function(x, *arguments, **keywords) for x, arguments, keywords in batch]
        self.kinds = {kind.__name__ for kind in type(self.op).__mro__}
        self.elementwise = bool(self.kinds & {"UnaryUfuncInfo", "BinaryUfuncInfo"})

    def samples(self, most):
        """A seeded choice among those that eager accepts, as an input, arguments and keywords."""
        op, rng = self.op, self.rng
        if self.dtype not in op.supported_dtypes(self.device) or op.name.startswith(_UNINITIALISED):
            return []
        gradients = op.supports_autograd and self.dtype in op.supported_backward_dtypes(self.device)
        stated = op.sample_inputs(self.device, self.dtype, requires_grad=gradients and self.dtype.is_floating_point)
        found = [(it.input, tuple(it.args), it.kwargs) for it in stated]
        found = [it for it in found if all(map(_is_plain, _tensors(it)))]
        if found and "BinaryUfuncInfo" in self.kinds and op.supports_rhs_python_scalar and "polynomial" not in op.name:
            x, _, keywords = max(found, key=lambda it: it[0].numel())
            found += [(x, (number,), keywords) for number in _NUMBERS]
        rng.shuffle(found)

        def restrided(x):
            return _with_odd_strides(x.detach(), rng).detach().requires_grad_(x.requires_grad)

        chosen = []
        for sample in found:
            if len(chosen) % 2 and not op.name.startswith(_READ_STORAGE):
                sample = tree_map_only(torch.Tensor, restrided, sample)
            if len(chosen) != most and self._is_safe(sample) and isinstance(_attempt(self.eager, [sample]), list):
                chosen.append(sample)
        return chosen

    def _is_safe(self, sample):
        """What eager refuses is an assertion on a GPU, after which the process can use it no more."""
        if self.device == "cpu":
            return True
        on_host = tree_map_only(torch.Tensor, partial(_in_own_memory, change=torch.Tensor.cpu), sample)
        outcome = _attempt(self.eager, [on_host])
        return isinstance(outcome, list | NotImplementedError)

    def run(self, batch):
        torch.compiler.reset()
        report(reset=True)
        ours = torch.compile(self.eager, backend=backend, dynamic=self.dynamic, options=self.options)
        theirs = torch.compile(lambda batch: self.eager(batch), backend="aot_eager", dynamic=self.dynamic)
        have = _attempt(ours, batch)
        if isinstance(have, Exception) and len(batch) > 1:
            for sample in batch:
                self.run([sample])
            return
        counts = report()
        self.lowered += counts.lowered
        self._judge("as given", batch, have, theirs)
        # PyTorch's other ops would only be compared with themselves, and some crash on such values.
        known = all(name.removeprefix("aten.") in LOWERINGS or "backward" in name for name in counts.fallbacks)
        holds_indices = not self.dtype.is_floating_point and not (self.elementwise or "ReductionOpInfo" in self.kinds)
        if isinstance(have, Exception) or not counts.lowered or not known:
            return
        for kind, change in _edges(self.dtype).items():
            if not holds_indices and not (kind == "not finite" and self.op.name in _UNSTEADY):
                self._run_on_edges(kind, partial(change, rng=self.rng), batch, ours, theirs)

    def _run_on_edges(self, kind, change, batch, ours, theirs):
        # An infinite filter gives NaN past the image's edge: a stated limit, on which eager's own kernels differ.
        padding_shows = ".conv" in self.op.name and kind in ("not finite", "minus infinity")
        filters = {id(arguments[0]) for _, arguments, _ in batch} if padding_shows else ()

        def changed(x):
            return _in_own_memory(x, change) if x.dtype == self.dtype and id(x) not in filters else x

        edged = [tree_map_only(torch.Tensor, changed, sample) for sample in batch]
        edged = [new if self._is_safe(new) else old for old, new in zip(batch, edged, strict=True)]
        refused = [place for place, sample in enumerate(edged) if isinstance(_attempt(self.eager, [sample]), Exception)]
        accepted = [batch[place] if place in refused else sample for place, sample in enumerate(edged)]
        self._judge(kind, accepted, _attempt(ours, accepted), theirs)
        for place in refused:
            spoilt = [*accepted[:place], edged[place], *accepted[place + 1 :]]
            if isinstance(_attempt(ours, spoilt), Exception):
                self.counts["agrees"] += 1
            else:
                outcome = "silent" if isinstance(_attempt(theirs, spoilt), Exception) else "shared"
                self._note(outcome, kind, edged[place], f"eager says: {_attempt(self.eager, spoilt)}")

    def _judge(self, kind, batch, have, theirs):
        want, plain = _results(self.eager, batch), cache(lambda: _attempt(theirs, batch))
        if isinstance(have, Exception):
            self._note("shared" if isinstance(plain(), Exception) else "raised", kind, batch[0], repr(have))
            return

        def widened(x):
            return _in_own_memory(x, torch.Tensor.double) if x.is_floating_point() else x

        for place, sample in enumerate(batch):
            if not (difference := _difference(have[place], want[place], self.tolerance)):
                self.counts["agrees"] += 1
                continue
            exact = _attempt(self.eager, [tree_map_only(torch.Tensor, widened, sample)])
            if isinstance(exact, list):
                excused = partial(_excused, *exact, self.elementwise, kind in ("huge", "equal"))
                left = _difference(have[place], want[place], self.tolerance, excused)
                if not left:
                    self._note("rounding", kind, sample, difference)
                    continue
                difference = left
            shared = isinstance(plain(), list) and _difference(plain()[place], want[place], self.tolerance)
            self._note("shared" if shared else "wrong", kind, sample, difference)

    def _note(self, outcome, kind, sample, detail):
        self.counts[outcome] += 1
        self.notes.append((outcome, f"{kind}: {' '.join(detail.split())[:400]}; for {_described(sample)}"))


def run_case(name, variant, device="cpu", most=None, seed=0, **options):
    """The number of calls that came to each outcome, a note on each that did not agree, and the ops lowered."""
    case, start = _Case(name, variant, device, seed, {"executor": "local", "strict": True} | options), time.monotonic()
    # The wrapper that seeds a random op would break the graph, and every call here is seeded.
    wrapper = "torch.testing._internal.common_methods_invocations.wrapper_set_seed"
    with warnings.catch_warnings(action="ignore"), mock.patch(wrapper, lambda op, *a, **k: op(*a, **k)):
        samples, size = case.samples(most), 3 if case.dynamic else 8
        for first in range(0, len(samples), size):
            case.run(samples[first : first + size])
    found = {"samples": len(samples), "lowered": case.lowered, "counts": case.counts, "notes": case.notes}
    return {"op": name, "variant": variant, **found, "seconds": round(time.monotonic() - start, 2)}


def _start_worker():
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def _run_in_time(*arguments):
    faulthandler.dump_traceback_later(_LONGEST_CASE, exit=True)
    try:
        return run_case(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _work(cases, done, file, arguments):
    """Runs cases in a child process, which is replaced if it dies."""
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _start_worker)
    pool, end = start(), time.monotonic() + arguments.seconds
    for name, variant in cases:
        first = done.get((name, VARIANTS[0]), {})
        if time.monotonic() > end:
            break
        if variant != VARIANTS[0] and first.get("samples") and not first["lowered"]:
            continue
        try:
            result = pool.submit(
                _run_in_time, name, variant, arguments.device, arguments.samples, arguments.seed
            ).result()
        except Exception as error:
            result = {"op": name, "variant": variant, "samples": 0, "lowered": 0, "counts": {"crashed": 1}}
            result["notes"] = [("crashed", repr(error)[:400])]
            if isinstance(error, BrokenProcessPool) or arguments.device != "cpu":
                pool.shutdown()
                pool = start()
        done[name, variant] = result
        file.write(json.dumps(result) + "\n")
    pool.shutdown()


def _has_faults(result):
    return any(outcome in FAULTS for outcome in result["counts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="run only the ops with these names")
    parser.add_argument("--results", type=Path, default=Path("op_db.jsonl"), help="cases in this file are not rerun")
    parser.add_argument("--retry", action="store_true", help="rerun those that had faults")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--variants", nargs="+", default=VARIANTS, help="dtypes, each perhaps with -dynamic")
    parser.add_argument("--samples", type=int, help="at most this many for each case; by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1", help="K/N runs every Nth op, from the Kth")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - set(database()):
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    shard, shards = map(int, arguments.shard.split("/"))
    names = (arguments.ops or list(database()))[shard - 1 :: shards]
    with arguments.results.open("a+", buffering=1) as file:
        file.seek(0)
        done = {(it["op"], it["variant"]): it for it in map(json.loads, file)}
        wanted = [(name, variant) for variant in arguments.variants for name in names]
        cases = iter([it for it in wanted if it not in done or (arguments.retry and _has_faults(done[it]))])
        with ThreadPoolExecutor(arguments.jobs) as threads:
            list(threads.map(lambda _: _work(cases, done, file, arguments), range(arguments.jobs)))
    results = [done[it] for it in wanted if it in done]
    for result in filter(_has_faults, results):
        faults = [note for note in result["notes"] if note[0] in FAULTS]
        print(f"{result['op']} {result['variant']}: {len(faults)} fault(s), first {' '.join(faults[0])}")
    counts = sum((Counter(it["counts"]) for it in results), Counter())
    cases, samples = sum(bool(it["samples"]) for it in results), sum(it["samples"] for it in results)
    print(f"torch {torch.__version__} on {arguments.device}: {cases} cases, {samples} samples, calls {dict(counts)}")
    return any(map(_has_faults, results))


if __name__ == "__main__":
    raise SystemExit(main())
