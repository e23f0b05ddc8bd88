"""`kernelyard run`: a model or a bundle on the arrays of an .npz file, or on random ones."""

import json
import os
import re
import statistics
import time
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np

from kernelyard.backends.base.errors import InputError, UsageError, writing
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.meanings import Array
from kernelyard.cache.atomic import replacing, writable
from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.build.builder import BuildError, build_inputs
from kernelyard.orchestrator.cli.flags import BUILD_FLAGS, PATH, json_flag, with_options
from kernelyard.orchestrator.cli.samples import chosen_dimensions, sample
from kernelyard.orchestrator.cli.terminal import printable, progress_bar, say
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.diagnostics.profile import profile
from kernelyard.orchestrator.frontends.inputs import is_bundle
from kernelyard.orchestrator.runtime.bundle.read import read_bundle
from kernelyard.orchestrator.runtime.program import Program
from kernelyard.orchestrator.runtime.signature import TensorInfo
from kernelyard.orchestrator.telemetry.stored_profiles import write_trace

_UNREADABLE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
# The options that would change what runs, or write a file.
_FOR_BUILDS = (
    "generator",
    "devices",
    "cost_split",
    "op_level",
    "enable_ops",
    "disable_ops",
    "enable_ops_only",
    "dump",
    "trace",
)


@click.command()
@click.argument("model", type=PATH)
@click.option("--inputs", type=PATH, metavar="FILE", help="An .npz file with an array for each input.")
@click.option("--random", is_flag=True, help="Make up the inputs that the file lacks.")
@click.option("--dim", multiple=True, metavar="NAME=N", help="A dimension's size in made-up inputs. Default: 1.")
@click.option("--output", "-o", type=PATH, metavar="FILE", help="Write the results to an .npz file.")
@click.option(
    "--repeat", type=click.IntRange(0), default=10, show_default=True, metavar="N", help="Timed calls after the first."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Seed the model, and made-up inputs.")
@click.option("--program", metavar="NAME", help="Which program: its name or position.")
@click.option("--target", metavar="TARGET", help="Default: cpu, or a bundle's best here.")
@click.option("--profile", "profiled", is_flag=True, help="Time each kernel too.")
@json_flag
@with_options(*(flag for flag in BUILD_FLAGS if flag != "target"))
def run(
    options: Options,
    model: Path,
    inputs: Path | None,
    random: bool,
    dim: tuple[str, ...],
    output: Path | None,
    repeat: int,
    seed: int | None,
    program: str | None,
    target: str | None,
    profiled: bool,
    as_json: bool,
) -> None:
    """MODEL is a bundle, or any input of `build`."""
    if output:
        with writing(output):
            real = writable(output)
        if real in [Path(os.path.realpath(it)) for it in (model, inputs) if it]:
            raise UsageError(f"the results would replace {output}, which they are computed from; name another file")
    if (
        profiled
        and options.trace
        and os.path.realpath(options.trace) in map(os.path.realpath, filter(None, (model, inputs, output)))
    ):
        raise UsageError(f"the trace would replace {options.trace}; name another file")
    arrays = _read_arrays(inputs) if inputs else {}
    start = time.perf_counter()
    chosen = _choose(model, _programs(model, target, options, profiled), program)
    plan, ready = chosen.plan, time.perf_counter() - start
    given = _given(chosen.inputs, arrays, inputs, whole=bool(inputs) and not random)
    arguments = _completed(chosen.inputs, given, dim or (), seed or 0)
    chosen.seed(seed)
    start = time.perf_counter()
    try:
        returned = chosen(*arguments)
    except UsageError as error:
        if len(given) < len(arguments):
            raise UsageError(f"{error}; made-up inputs may not suit it, so try --dim or --inputs") from None
        raise
    first = time.perf_counter() - start
    named = [(x.name, array) for x, array in zip(chosen.outputs, returned, strict=True)]
    results = _by_key([*named, *((plan.inputs[n].name, arguments[n].copy()) for n in sorted(plan.assigned))])
    if output:
        _write_arrays(output, results)
    times = [_timed(chosen, arguments) for _ in range(repeat)] or [first]
    seconds = {"ready": ready, "first": first, "best": min(times), "median": statistics.median(times)}
    target = chosen.module.labels.get("target")
    kept = None if options.read_only else options.cache_dir
    found = profile(chosen, arguments, repeat=max(repeat, 1), cache_dir=kept) if profiled else None
    if found and options.trace:
        write_trace(options.trace, found, after_build=not is_bundle(model))
    if as_json:
        described = [{"name": key, "dtype": x.dtype.name, "shape": x.shape} for key, x in results.items()]
        document: dict[str, object] = {"target": target, "outputs": described, "repeat": repeat, "seconds": seconds}
        if found:
            peaks = {"threads": found.threads, "flops": found.peak_flops, "bytes": found.peak_bytes}
            document |= {"kernels": list(map(asdict, found.kernels)), "peaks": peaks}
        print(json.dumps(document))
        return
    for key, array in results.items():
        print(f"{key}: {array.dtype.name}{list(array.shape)}")
    print(printable(f"{target}: " + ", ".join(f"{what} {value * 1e3:.3f} ms" for what, value in seconds.items())))
    if found:
        print(f"\n{found}")


def _timed(program: Program, arguments: Sequence[Array]) -> float:
    start = time.perf_counter()
    program(*arguments)
    return time.perf_counter() - start


def _programs(model: Path, target: str | None, options: Options, profiled: bool) -> Sequence[Program]:
    if is_bundle(model):
        stated = [name for name in _FOR_BUILDS if getattr(options, name) != getattr(Options, name)]
        if idle := [name for name in stated if not (profiled and name == "trace")]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in idle)
            say(f"warning: {model} is already built, so these have no effect: {flags}; give them to `kernelyard build`")
        with Snapshots(options.disk) as snapshots:
            return read_bundle(model, target, options.threads, snapshots).programs
    with progress_bar("building") as progress:
        result = build_inputs([model], replace(options, target=target or options.target), progress)
    if result.summary.errors:
        raise BuildError(result)
    return [program for program in result.programs if program]


def _choose(model: Path, programs: Sequence[Program], wanted: str | None) -> Program:
    found = [it for place, it in enumerate(programs) if wanted in (None, str(place), it.path.name, it.path.stem)]
    if len(found) != 1:
        names = ", ".join(f"{place} ({it.path.name})" for place, it in enumerate(programs[:20]))
        raise UsageError(f"{model} has {len(programs)} program(s), so --program must name one of: {names}")
    return found[0]


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory: {error}") from None
    except _UNREADABLE as error:
        raise InputError(f"{path} is not an .npz file of numbers ({error}); write it with numpy.savez") from None


def _given(wanted: Sequence[TensorInfo], arrays: dict[str, Array], path: Path | None, whole: bool) -> dict[str, Array]:
    """By name or, as `numpy.savez` numbers those that have none, by position."""
    keys = [x.name if x.name in arrays else f"arr_{place}" for place, x in enumerate(wanted)]
    if arrays.keys() - keys or (whole and keys - arrays.keys()):
        taken = ", ".join(f"{x.name}: {x}" for x in wanted) or "no input"
        advice = "" if arrays.keys() - keys else "; --random makes up the rest"
        raise UsageError(f"the program takes {taken}, but {path} has {', '.join(arrays) or 'no array'}{advice}")
    return {x.name: _as_stored(x, arrays[key]) for x, key in zip(wanted, keys, strict=True) if key in arrays}


def _completed(wanted: Sequence[TensorInfo], given: dict[str, Array], flags: Sequence[str], seed: int) -> list[Array]:
    dimensions, random = chosen_dimensions(wanted, given, flags), np.random.default_rng(seed)
    if count := len(wanted) - len(given):
        sizes = "".join(f", {name}={size}" for name, size in dimensions.items())
        say(f"made-up values for {count} of {len(wanted)} inputs{sizes}")
    return [given[x.name] if x.name in given else sample(x, dimensions, random) for x in wanted]


def _as_stored(tensor: TensorInfo, array: Array) -> Array:
    """NumPy stores bfloat16 as two plain bytes, and keeps an array's order of axes and of bytes."""
    if tensor.dtype == "bfloat16" and array.dtype == "V2":
        array = array.view(numpy_dtype(tensor.dtype))
    return np.require(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), "C")


def _by_key(results: Sequence[tuple[str, Array]]) -> dict[str, Array]:
    """Keys become the names of an archive's files, so they lead to no folder."""
    keyed: dict[str, Array] = {}
    for name, array in results:
        key = re.sub(r"[^\w.:-]", "_", name)[:200]
        while key in keyed:
            key += "_"
        keyed[key] = array
    return keyed


def _write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    # numpy.savez would take an output called "file" for its own argument.
    with writing(path), replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
