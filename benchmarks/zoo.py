"""Published ONNX models beside ONNX Runtime and OpenVINO, on the CPU. A ratio is the better peer's figure over ours.

    pip install onnx onnxruntime onnx-ir torch transformers && pip install --no-deps openvino
    python benchmarks/zoo.py [--small | NAME...]

"cold" and "warm" are the seconds from a file to its first result, in a new process, with an empty and a full cache.
Imports are counted. "call" is the best later call, and "memory" the warm process's peak. A runtime is left out of a
model's race if it fails, or if its results are too far from ONNX Runtime's.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
from timing import machine
from zoo_models import MAIN, SMALL, small
from zoo_runner import RUNTIMES

MEASURES = ("cold", "warm", "call", "memory")
RUNNER = Path(__file__).with_name("zoo_runner.py")


def by_name(feed, model):
    if isinstance(feed, dict):
        return feed
    graph = onnx.load(model, load_external_data=False).graph
    weights = {it.name for it in graph.initializer}
    return dict(zip((it.name for it in graph.input if it.name not in weights), feed, strict=True))


def measure(runtime, model, folder, seconds):
    command = [sys.executable, RUNNER, runtime, model, folder, str(seconds)]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)]
    (cold, call, _), (warm, again, memory) = (map(float, run.stdout.split()[-3:]) for run in runs)
    return {"cold": cold, "warm": warm, "call": min(call, again), "memory": memory}


def error_of(runtime, folder):
    results, wanted = (np.load(f"{folder}/{name}.npz").values() for name in (runtime, "onnxruntime"))
    return np.max([small.distance(*pair) for pair in zip(results, wanted, strict=True)])


def race(name, entry, downloads, seconds):
    """The ratios, or None if kernelyard is not right."""
    model, rows = entry.fetch(downloads), {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/feed.npz", **by_name(entry.feed(np.random.default_rng(0)), model))
        for runtime in RUNTIMES:
            try:
                row = measure(runtime, model, folder, seconds)
            except subprocess.CalledProcessError as failure:
                print(f"{name:17} {runtime:12} failed: {failure.stderr.strip()[-100:]!r}", flush=True)
                continue
            if (error := error_of(runtime, folder)) <= entry.tolerance:
                rows[runtime] = row
            print(
                f"{name:17} {runtime:12} cold {row['cold']:5.2f} s  warm {row['warm']:5.3f} s  "
                f"call {row['call'] * 1e3:8.3f} ms  {row['memory']:4.0f} MB  error {error:.0e}",
                flush=True,
            )
    ours = rows.pop("kernelyard", None)
    return ours and {key: min(row[key] for row in rows.values()) / ours[key] for key in MEASURES}


def main():
    entries = MAIN | SMALL
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(entries))
    parser.add_argument("--small", action="store_true", help="the models of scripts/published_models.py")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="where the downloads are kept")
    parser.add_argument("--seconds", type=float, default=1.5, help="for which each process repeats the call")
    options = parser.parse_args()
    if unknown := set(options.names) - set(entries):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    print(machine())
    names = options.names or (SMALL if options.small else MAIN)
    ratios = {name: race(name, entries[name], options.folder.resolve(), options.seconds) for name in names}
    if right := [row for row in ratios.values() if row]:
        ratios["geometric mean"] = {key: geometric_mean(row[key] for row in right) for key in MEASURES}
    print(f"\n{'':17}", *(f"{key:>6}" for key in MEASURES))
    for name, row in ratios.items():
        print(f"{name:17}", *((f"{row[key]:6.2f}" for key in MEASURES) if row else ["not right"]))
    return int(len(right) < len(names))


if __name__ == "__main__":
    sys.exit(main())
