"""`kernelyard.profile`: where a call's time goes, and how near each kernel comes to the machine's peak."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import UsageError
from kernelyard.orchestrator.config.options import StrPath, as_path
from kernelyard.orchestrator.diagnostics.timed import Execution, Site, Twins, Work
from kernelyard.orchestrator.runtime.program import STAND_INS, Program
from kernelyard.orchestrator.telemetry.profiles import KernelProfile, KernelRun, Profile
from kernelyard.orchestrator.telemetry.stored_profiles import keep_profile, write_trace

_MOST_RUNS = 100_000


def profile(
    model: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] = (),
    *,
    repeat: int = 10,
    trace: StrPath | None = None,
    cache_dir: StrPath | None = None,
) -> Profile:
    """Call a program, or anything that uses `torch.compile`, once, and then `repeat` times with each kernel timed.

    `inputs` go by position or by name. A program assigns to copies of them, and keeps its own random numbers.
    `trace` is a file for the last call's timeline. The cache in `cache_dir` keeps the profile for its report.
    """
    if type(repeat) is not int or repeat < 1:
        raise UsageError(f"`repeat` is the number of timed calls, 1 or more, not {repeat!r:.40}")
    if not isinstance(inputs, Mapping | list | tuple):
        raise UsageError(f"the inputs are a list, or a dict by name, not a {type(inputs).__name__}")
    if not callable(model):
        raise UsageError(f"only a program or a function can be profiled, not a {type(model).__name__}")
    twins = Twins()
    STAND_INS.append(twins.of)
    try:
        seconds, calls = _measured(model, inputs, repeat, twins)
    finally:
        STAND_INS.remove(twins.of)
    if not calls[-1]:
        raise UsageError("the function ran nothing that kernelyard built for torch.compile; pass a program as it is")
    name = str(model.path if isinstance(model, Program) else getattr(model, "__name__", type(model).__name__))
    found = _Summary(calls).profile(name, twins.targets[calls[-1][0].profiler], seconds)
    if trace is not None:
        write_trace(as_path(trace), found)
    if cache_dir is not None:
        keep_profile(as_path(cache_dir), found)
    return found


def _measured(
    model: Callable[..., Any], inputs: Sequence[Any] | Mapping[str, Any], repeat: int, twins: Twins
) -> tuple[float, list[list[Execution]]]:
    """The median time of the calls but the first, and what each of those ran."""
    assigned: set[object] = set()
    if isinstance(model, Program):
        assigned = {it for slot in model.plan.assigned for it in (slot, model.plan.inputs[slot].name)}
        model = twins.of(model)
    seconds, calls = [], []
    for number in range(1 + repeat):
        given = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        fresh: dict[Any, Any] = {key: _copy(it) if key in assigned else it for key, it in given}
        arguments, named = ((), fresh) if isinstance(inputs, Mapping) else (tuple(fresh.values()), {})
        twins.executions, twins.own_seconds, twins.keeps_spans = [], 0.0, number == repeat
        with collector_paused():
            start = time.perf_counter()
            model(*arguments, **named)
            seconds.append(time.perf_counter() - start - twins.own_seconds)
        calls.append(twins.executions)
    return statistics.median(seconds[1:]), calls[1:]


def _copy(array: Any) -> Any:
    """What is no array is left for the program to refuse."""
    return next((getattr(array, name)() for name in ("clone", "copy") if hasattr(array, name)), array)


class _Summary:
    """The times are those of all the calls, and the rest is the last one's."""

    def __init__(self, calls: Sequence[Sequence[Execution]]) -> None:
        self._last, self._profiler = calls[-1], calls[-1][0].profiler
        self._flops_per_second = cache(self._profiler.flops_per_second)
        self._times: defaultdict[object, list[float]] = defaultdict(lambda: [0.0] * len(calls))
        for place, call in enumerate(calls):
            for execution in call:
                for number, tally in execution.tallies.items():
                    self._times[execution.sites[number].kind][place] += tally.seconds
        self._groups: defaultdict[object, list[tuple[Site, Work]]] = defaultdict(list)
        self._footprint = max(it.frame.arena for it in self._last)
        for execution in self._last:
            lasting: dict[int, int] = {}
            for site, work in execution.works().items():
                self._groups[site.kind].append((site, work))
                lasting |= {slot: max(size, lasting.get(slot, 0)) for slot, size in work.lasting.items()}
            self._footprint += sum(lasting.values())

    def profile(self, name: str, target: str, seconds: float) -> Profile:
        kernels = dict(sorted(((it, self._kernel(it)) for it in self._groups), key=lambda pair: -pair[1].seconds))
        places, first = {kind: place for place, kind in enumerate(kernels)}, self._last[0].start
        runs = [
            KernelRun(places[site.kind], site.device, list(site.note.nodes), it.start - first + start, end - start)
            for it in self._last
            for number, start, end in it.spans
            if (site := it.sites[number])
        ]
        dtypes = sorted({site.note.arithmetic for group in self._groups.values() for site, it in group if it.flops})
        flops = {dtype: peak for dtype in dtypes if (peak := self._flops_per_second(dtype))}
        threads, bandwidth = self._profiler.threads, self._profiler.bytes_per_second(self._footprint)
        return Profile(name, target, threads, seconds, list(kernels.values()), flops, bandwidth, runs[:_MOST_RUNS])

    def _kernel(self, kind: object) -> KernelProfile:
        sites, works = zip(*self._groups[kind], strict=True)
        site, seconds, flops = sites[0], statistics.median(self._times[kind]), sum(it.flops for it in works)
        peak = self._flops_per_second(site.note.arithmetic) if flops else None
        least = {"bytes": sum(map(self._moving, works)), "flops": flops / peak if peak else 0.0}
        limit = max(least, key=least.__getitem__) if seconds and any(least.values()) else None
        return KernelProfile(
            name=site.name,
            seconds=seconds,
            best_seconds=min(self._times[kind]),
            calls=sum(it.runs for it in works),
            ops=list(site.note.ops),
            nodes=list(dict.fromkeys(node for it in sites for node in it.note.nodes if node)),
            inputs=list(site.inputs),
            outputs=list(site.outputs),
            flops=flops,
            bytes=sum(it.bytes for it in works),
            limit=limit,
            peak_share=least[limit] / seconds if limit else None,
        )

    def _moving(self, work: Work) -> float:
        """The least time for its bytes. In a loop, only the first trip fetches the lasting ones from afar."""
        near, far = (self._profiler.bytes_per_second(it) for it in (work.bytes // work.runs, self._footprint))
        fetched = sum(work.lasting.values())
        return fetched / far + (work.bytes - fetched) / near if near and far else 0.0
