"""Projects a cold build on large clusters, by replaying the trace of a real one.

    python benchmarks/driver_scale.py [PATH...] --target cpu
    python benchmarks/driver_scale.py [PATH...] --target cuda:90

Measured: each kernel's compile time, from a real build's trace; a batch's fixed cost; and what a task costs on Ray.
Projected: a build of `--kernels` inputs, which are copies of those, each with kernels of its own. The real driver runs
it, and is timed. So are the real jobs that prepare the inputs. The workers' clocks and the compilers are simulated.
Start-up is left out, and so are failed nodes and the network's bandwidth. The runtime library is taken as cached.
"""

import argparse
import gc
import heapq
import itertools
import json
import os
import pickle
import random
import statistics
import tempfile
import time
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from driver_share import loopback_cluster, processor_seconds
from suite import write_variations
from timing import machine

from kernelyard.backends.api import Artifact, Library
from kernelyard.backends.base.collector import collector_paused
from kernelyard.orchestrator.build import compiler, resplit
from kernelyard.orchestrator.build.builder import build_inputs
from kernelyard.orchestrator.build.compile_job import Compiled, CompileJob
from kernelyard.orchestrator.build.loop import build_kernels
from kernelyard.orchestrator.build.outcome_cache import open_cache
from kernelyard.orchestrator.build.prepared import JobResult, Wave
from kernelyard.orchestrator.build.preparer import Preparer
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.executors import Done, open_executor
from kernelyard.orchestrator.frontends.inputs import inputs_of


class Recording(NamedTuple):
    """A real build, by the names of its units. Times are in seconds."""

    outcomes: dict
    compiles: dict
    batch: float


class RayCosts(NamedTuple):
    """Seconds for each task."""

    driver: float
    round_trip: float


def looked_up(paths, options):
    """The inputs' graphs as far as the cache knows them, and the cache."""
    with open_cache(replace(options, read_only=True)) as cache:
        build_kernels(
            [it for path in paths for it in inputs_of(path)], preparer := Preparer(options, cache), cache, None
        )
    return list(preparer.graphs.values()), cache


def one_input_per_kernel(paths, options):
    """Inputs that only repeat a kernel would be charged to the few kernels that differ."""
    graphs, _ = looked_up(paths, options)
    return list({tuple(step.kernel.name for step in it.steps): it.source.path for it in graphs if it.steps}.values())


def record(paths, options):
    build_inputs(paths, options)
    events = json.loads(options.trace.read_text())["traceEvents"]
    compiles = {it["name"]: it["args"]["seconds"] for it in events if it.get("cat") == "compiled"}
    _, cache = looked_up(paths, options)
    # A batch's fixed cost is what a job of one kernel takes beyond that kernel's recorded time.
    quickest = min(compiles.keys() & cache.units.keys(), key=compiles.__getitem__)
    jobs = [CompileJob(cache.backend, cache.labels, (cache.units[quickest],), cache.limits)() for _ in range(3)]
    return Recording(cache.outcomes, compiles, statistics.median(it.end - it.start for it in jobs) - compiles[quickest])


def measure_ray(count=200):
    """With tasks that do nothing, and carry about as much each way as a batch does."""
    task = partial(bytes, os.urandom(50_000))
    with (
        loopback_cluster(2) as cluster,
        patch.dict(os.environ, cluster),
        closing(open_executor("ray", address=cluster["RAY_ADDRESS"], jobs=2)) as executor,
    ):
        list(executor.run([task] * 20))
        before = processor_seconds()
        list(executor.run([task] * count))
        driver, trips = (processor_seconds() - before) / count, []
        for _ in range(20):
            start = time.perf_counter()
            list(executor.run([task]))
            trips.append(time.perf_counter() - start)
    return RayCosts(driver, statistics.median(trips))


class Copies:
    """Does the jobs of a build whose inputs are copies. A kernel's name says which copy it is from."""

    def __init__(self, recording):
        self._recording, self._originals, self._done, self._copy = recording, {}, {}, None
        objects = [it.code for it in recording.outcomes.values() if isinstance(it, Artifact)]
        self._shared = 2 * len(set(objects)) < len(objects)

    def prepare(self, task):
        """The pickle of a job's result, and its seconds. Each file is really prepared, once for all clusters."""
        settings, calls, *rest = task.args
        values, wave, seconds = [], Wave(), 0.0
        assert all(method == "file" for method, _ in calls), "only small files can be replayed"
        for method, (file, failures) in calls:
            if (key := (file.path, len(failures))) not in self._done:
                self._copy, start = Path(file.path).parent.name, time.thread_time()
                result = task.func(settings, [(method, (file, failures))], *rest)
                pickle.dumps(result)
                self._done[key] = result, time.thread_time() - start
            result, its_seconds = self._done[key]
            values, seconds = values + result.values, seconds + its_seconds
            wave.add(result.wave)
        return pickle.dumps(JobResult(values, wave, [], "", 0, 0)), seconds

    def kernel_for(self, backend, node, real=resplit.kernel_for):
        original, binding = real(backend, node)
        kernel = replace(original)
        vars(kernel)["name"] = f"{original.name}_{self._copy}"
        self._originals[kernel.name] = original.name
        return kernel, binding

    def compile(self, job):
        """Likewise. Where a batch's kernels share one object, so do these."""
        names = [it.name if isinstance(it, Library) else self._originals[it.name] for it in job.units]
        outcomes = [self._recording.outcomes[name] for name in names]
        if self._shared and (first := next((it for it in outcomes if isinstance(it, Artifact)), None)):
            outcomes = [first if isinstance(it, Artifact) else it for it in outcomes]
        seconds = self._recording.batch + sum(self._recording.compiles.get(name, 0) for name in names)
        return pickle.dumps(Compiled(outcomes, "", 0, 0)), seconds


class Cluster:
    """An executor on a simulated clock, which the driver's own processor time moves on.

    As on Ray, two tasks for each worker are submitted at a time, and only while the driver attends to them.
    """

    def __init__(self, workers, copies, ray):
        self.peers, self.clock, self.driver = self, 0.0, 0.0
        self._free, self._copies, self._ray = [0.0] * workers, copies, ray
        self._waiting, self._running, self._ended = deque(), [], []
        self._order, self._mark = itertools.count(), time.thread_time()

    def workers(self):
        return len(self._free)

    def run(self, tasks):
        self._waiting.extendleft(reversed([(index, self._copies.compile, it) for index, it in enumerate(tasks)]))
        self._submit()
        return itertools.islice(filter(None, iter(self._next, ...)), len(tasks))

    def queue(self, number, task):
        self._waiting.append((number, self._copies.prepare, task))
        self._submit()

    def collect(self):
        while not self._ended:
            self._next()
        ended, self._ended = self._ended, []
        return ended

    def claim(self, digests, age):
        return digests, []

    def close(self, *_):
        """The driver's time so far goes on the clock."""
        now = time.thread_time()
        self.clock, self.driver, self._mark = self.clock + now - self._mark, self.driver + now - self._mark, now

    post = release = close

    @contextmanager
    def _off_the_clock(self):
        self.close()
        with collector_paused():
            yield
        self._mark = time.thread_time()

    def _submit(self):
        while self._waiting and len(self._running) < 2 * len(self._free):
            index, perform, task = self._waiting.popleft()
            pickle.dumps(task)
            self._mark -= self._ray.driver / 2
            with self._off_the_clock():
                result, seconds = perform(task)
                end = max(self._free[0], self.clock) + self._ray.round_trip + seconds
                heapq.heapreplace(self._free, end)
                heapq.heappush(self._running, (end, next(self._order), index, perform == self._copies.prepare, result))

    def _next(self):
        self._submit()
        with self._off_the_clock():
            end, _, index, queued, result = heapq.heappop(self._running)
            self.clock = max(self.clock, end)
        self._mark -= self._ray.driver / 2
        done = Done(index, pickle.loads(result), None)
        return self._ended.append(done) if queued else done


def replay(folder, options, copies, ray, workers):
    """The build's summary and seconds, and the driver's processor time."""
    # A real driver's collector would not have the simulation's objects to search.
    gc.collect()
    gc.freeze()
    with tempfile.TemporaryDirectory() as cache:
        options, cluster = replace(options, cache_dir=Path(cache), executor="ray"), Cluster(workers, copies, ray)
        with (
            patch.object(compiler, "open_executor", lambda *_, **__: cluster),
            patch.object(resplit, "kernel_for", copies.kernel_for),
        ):
            result = build_inputs([folder], options)
        cluster.close()
    return result.summary, cluster.clock, cluster.driver


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="*", help="small files; by default, variations on suite.py's graphs")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--most", type=int, default=150, help="how many of the inputs that differ are really built")
    parser.add_argument("--kernels", type=int, default=10_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = Options(target=arguments.target, cache_dir=folder / "cache", executor="local")
        paths = one_input_per_kernel(arguments.paths or [write_variations(folder / "suite")], options)
        paths = random.Random(0).sample(paths, min(len(paths), arguments.most))
        recording, ray = record(paths, replace(options, trace=folder / "trace.json")), measure_ray()
        mean = statistics.mean(recording.compiles.values())
        print(f"MEASURED on {machine()}: {len(recording.compiles):,} kernels for {arguments.target}")
        print(f"  compiling: {mean * 1e3:.1f} ms a kernel, and {recording.batch * 1e3:.0f} ms a batch")
        print(f"  a Ray task: {ray.driver * 1e3:.1f} ms of the driver's, {ray.round_trip * 1e3:.1f} ms there and back")

        for number in range(arguments.kernels):
            copy, place = divmod(number, len(paths))
            (parent := folder / f"copies/{copy}").mkdir(parents=True, exist_ok=True)
            (parent / f"{copy}_{place}{paths[place].suffix}").write_bytes(paths[place].read_bytes())
        copies, alone = Copies(recording), None
        print("PROJECTED, not measured; efficiency is against one worker")
        print(f"{'workers':>9}{'kernels':>9}{'build':>11}{'driver':>10}{'efficiency':>12}")
        # The first replay fills `copies`, and imports what the driver needs.
        replay(folder / "copies", options, copies, ray, 1)
        for workers in (1, *arguments.workers):
            summary, seconds, driver = replay(folder / "copies", options, copies, ray, workers)
            assert not summary.errors, summary.errors[0]
            alone = alone or seconds
            print(f"{workers:9}{summary.compiled:9,}{seconds:9.1f} s{driver:8.1f} s{alone / seconds / workers:12.1%}")


if __name__ == "__main__":
    main()
