"""The process that runs Triton's compiler. It reads `job.json`, and leaves each result as soon as it has it."""

import contextlib
import io
import json
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernelyard.backends.triton.children import import_entry

_TENSOR_COLUMNS = 512  # on the GPUs that keep their products' sums there
_TRIVIAL = {
    "name": "trivial",
    "text": "import triton\nimport triton.language as tl\n@triton.jit\ndef trivial(p):\n    tl.store(p, 0)\n",
    "parameters": {"p": ["*i32", 1]},
    "options": {},
}


def _compile(attempt: dict[str, Any], target: Any, stem: str) -> tuple[dict[str, Any], bytes]:
    entry = import_entry(attempt["name"], attempt["text"], Path(f"kernel{stem}.py").absolute())
    signature = {name: its for name, (its, _) in attempt["parameters"].items()}
    divisors = [divisor for _, divisor in attempt["parameters"].values()]
    hints = {(place,): [["tt.divisibility", divisor]] for place, divisor in enumerate(divisors) if divisor > 1}
    with contextlib.redirect_stdout(io.StringIO()) as log:
        built = triton.compile(ASTSource(entry, signature, attrs=hints), target=target, options=attempt["options"])
    metadata = built.metadata
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise RuntimeError("the kernel wants scratch memory from Triton's own launcher")
    if target.backend == "cuda":
        assembly = built.asm["ptx"]
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue())))
        hidden = assembly.partition(".entry")[2].partition(")")[0].count(".param") - len(signature)
    else:
        assembly = built.asm["amdgcn"]
        spilled, hidden = 4 * sum(map(int, re.findall(r"\.vgpr_spill_count:\s*(\d+)", assembly))), 2
    facts = {"warps": metadata.num_warps, "shared": metadata.shared, "spilled": spilled, "hidden": hidden}
    return facts | {"assembly": assembly, "columns": getattr(metadata, "tmem_size", None) or 0}, built.kernel


def _first_that_fits(kernel: dict[str, Any], job: dict[str, Any], target: Any, number: int) -> dict[str, Any]:
    for place, attempt in enumerate(kernel["attempts"]):
        facts, image = _compile(attempt, target, f"{number}_{place}")
        if facts["shared"] > job["shared"]:
            reason = f"it needs {facts['shared']} bytes of shared memory, and the GPU has {job['shared']}"
        elif facts["columns"] > _TENSOR_COLUMNS:
            reason = f"it needs {facts['columns']} columns of tensor memory, and the GPU has {_TENSOR_COLUMNS}"
        elif facts["spilled"] > kernel["spill"]:
            reason = f"it spills {facts['spilled']} bytes of registers"
        else:
            Path(f"{number}.image").write_bytes(image)
            return facts | {"attempt": place}
    return {"unfit": reason}


def _describe(error: BaseException) -> str:
    """Triton wraps an error in a function once for each caller; the cause is at the far end."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    family, architecture, warp_size = job["target"]
    target = GPUTarget(family, int(architecture) if family == "cuda" else architecture, warp_size)
    if (family, architecture) == ("cuda", "90"):
        # Triton would take its assembler for CUDA 13, whose binaries the many drivers for CUDA 12 refuse.
        os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
    # Triton's own cache lasts as long as this process, so hashing all of Triton for its keys is a second wasted.
    vars(triton.runtime.cache)["triton_key"] = str
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    Path("started").touch()
    for number, kernel in enumerate(job["kernels"]):
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, job["seconds"])
        try:
            result = _first_that_fits(kernel, job, target, number)
        except Exception as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            result = {"error": _describe(error)}
            try:
                _compile(_TRIVIAL | {"text": f"{_TRIVIAL['text']}    tl.store(p, {number})\n"}, target, str(number))
            except Exception as second:
                result = {"error": _describe(second), "broken": True}
        signal.setitimer(signal.ITIMER_REAL, 0)
        Path("result").write_text(json.dumps(result | {"seconds": time.perf_counter() - start}))
        Path("result").rename(f"{number}.json")


if __name__ == "__main__":
    main()
