"""Triton's compiler: who it is, and what came of running it."""

import importlib.util
import json
import os
import re
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import xxhash

from kernelyard.backends.api import Exhausted, Failure, Interrupted, Rejected, Split
from kernelyard.backends.base import process
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Finished, Limits
from kernelyard.backends.triton import children
from kernelyard.backends.triton.binary import Binary
from kernelyard.backends.triton.render import Source
from kernelyard.backends.triton.targets import Target
from kernelyard.backends.triton.tiling import DOTS, to_label

# A fused multiply-add would round differently from NumPy, and libdevice would flush denormals.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}

_ADVICE = "install it from kernelyard's checkout with: pip install '.[gpu]'"
_START_SECONDS = 120
_MOST_WORDS = 2000
# ptxas may spill a few registers to fit another block on a multiprocessor, which does no harm.
_HARMLESS_SPILL, _ANY_SPILL = 64, 2**31
_OUT_OF_MEMORY = re.compile(r"out of memory|Cannot allocate memory|bad_alloc|MemoryError|failed to map segment", re.I)
_INTERRUPTED = re.compile(
    r"No space left on device|Disk quota exceeded|Input/output error|Too many open files|temporarily unavailable"
    r"|ptxas` (?:raised SIG|failed with error code (?:-|1[3-9]\d))"
)


class Request(NamedTuple):
    """One kernel's sources, to be tried in order until one fits the GPU."""

    attempts: Sequence[Source]
    may_spill: bool = False


class Compiled(NamedTuple):
    """`assembly` is PTX or AMDGCN."""

    binary: Binary
    assembly: str
    seconds: float


Result: TypeAlias = Compiled | Failure


def identity() -> str:
    """Triton's version, with a digest of any assembler that replaces its own. Triton is not imported."""
    spec = importlib.util.find_spec("triton")
    if not spec or not spec.origin:
        raise SetupError(f"GPU targets need Triton; {_ADVICE}")
    package = Path(spec.origin)
    # The distribution's name varies, as in pytorch-triton, and its version may say more than the package's.
    releases = sorted(folder.stem for folder in package.parent.parent.glob("*triton*-*.dist-info"))
    version = re.search(r"__version__ = ['\"](.+?)['\"]", package.read_text())
    own = f"triton-{version[1] if version else 'unknown'}"
    parts = [own.replace("-", " ", 1), *(release for release in releases if release != own)]
    for name in children.ASSEMBLERS:
        if path := os.environ.get(name):
            try:
                parts.append(f"{name} {xxhash.xxh3_64_hexdigest(Path(path).read_bytes())}")
            except OSError as error:
                raise SetupError(f"{name} does not name an assembler: {error}") from None
    return ", ".join(parts)


def unbuilt(source: Source) -> Binary:
    """A binary with no machine code yet."""
    signature = {name: parameter.type for name, parameter in source.parameters.items()}
    return Binary(source.name, source.text, signature, to_label(source.tilings))


def compile_all(requests: Sequence[Request], target: Target, limits: Limits) -> list[Result]:
    """A result for each request; the time limit is for each. If the compiler dies, a new one takes the rest."""
    results: list[Result] = []
    while rest := requests[len(results) :]:
        try:
            with tempfile.TemporaryDirectory(prefix="kernelyard-") as scratch:
                results += _run(rest, target, limits, Path(scratch))
        except OSError as error:
            results += [Interrupted(str(error))] * (len(requests) - len(results))
    return results


def _run(requests: Sequence[Request], target: Target, limits: Limits, folder: Path) -> list[Result]:
    """Results for at least the first request."""
    job = {
        "target": [target.family, target.architecture, target.warp_size],
        "shared": target.shared_bytes,
        "seconds": limits.seconds,
        "kernels": [_described(request) for request in requests],
    }
    (folder / "job.json").write_text(json.dumps(job))
    settings = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_DUMP_PTXAS_LOG": "1", "TRITON_HOME": str(folder)}
    command = children.command("compile_child", TRITON_CACHE_DIR=str(folder / "cache"), **settings)
    seconds = _START_SECONDS + limits.seconds * len(requests)
    done = process.run(command, Limits(seconds, limits.memory), folder)
    words = done.output.replace(f"{folder}/", "").strip()[-_MOST_WORDS:]
    if not (folder / "started").exists():
        if done.status < 0 or _INTERRUPTED.search(words):
            return [Interrupted(f"Triton was stopped as it started (status {done.status}) {words}")] * len(requests)
        raise _broken(words, limits)
    results: list[Result] = []
    for number, request in enumerate(requests):
        if not (file := folder / f"{number}.json").exists():
            return [*results, _death(done, words, limits)]
        results.append(_result(json.loads(file.read_text()), request, file.with_suffix(".image"), target, limits))
    return results


def options_for(source: Source) -> dict[str, Any]:
    """Triton's options. The nests of a kernel share its threads and its pipeline's depth."""
    warps = max((tiling.warps for tiling in source.tilings), default=1)
    stages = min((tiling.stages for tiling in source.tilings if tiling.mode in DOTS), default=3)
    return OPTIONS | {"num_warps": warps, "num_stages": stages}


def _described(request: Request) -> dict[str, Any]:
    attempts = [
        {"name": source.name, "text": source.text, "parameters": source.parameters, "options": options_for(source)}
        for source in request.attempts
    ]
    return {"attempts": attempts, "spill": _ANY_SPILL if request.may_spill else _HARMLESS_SPILL}


def _result(facts: dict[str, Any], request: Request, image: Path, target: Target, limits: Limits) -> Result:
    if "unfit" in facts:
        return Split(f"even with its smallest tile, {facts['unfit']}", ())
    if "error" in facts:
        message = facts["error"].replace(f"{image.parent}/", "")[:_MOST_WORDS]
        if _INTERRUPTED.search(message):
            return Interrupted(message)
        if facts.get("broken"):
            raise _broken(f"even a trivial kernel fails: {message}", limits)
        return _out_of_memory(message, limits) or Rejected(message)
    code = image.read_bytes()
    if not code.startswith(b"\x7fELF"):
        return Interrupted("the compiler left no usable binary")
    binary = unbuilt(request.attempts[facts["attempt"]])._replace(
        threads=facts["warps"] * target.warp_size, shared=facts["shared"], hidden=facts["hidden"], image=code
    )
    return Compiled(binary, facts["assembly"], facts["seconds"])


def _death(done: Finished, words: str, limits: Limits) -> Failure:
    """Why the compiler ended in the middle of a kernel."""
    if done.timed_out or done.status == -signal.SIGALRM:
        return Exhausted(f"the compiler took more than {limits.seconds:g} s", limits)
    return _out_of_memory(words, limits) or Interrupted(f"the compiler died (status {done.status}) {words}".strip())


def _out_of_memory(words: str, limits: Limits) -> Exhausted | None:
    message = f"the compiler needed more than {limits.memory >> 20} MiB: {words}"
    return Exhausted(message, limits) if _OUT_OF_MEMORY.search(words) else None


def _broken(evidence: str, limits: Limits) -> SetupError:
    advice = f"raise compiler_memory from {limits.memory >> 20} MiB" if _OUT_OF_MEMORY.search(evidence) else _ADVICE
    return SetupError(f"Triton does not work: {evidence}\n{advice}")
