"""The helper process's side of MindSpore's compile requests."""

import logging
import threading
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelyard.backends.api import find_family
from kernelyard.backends.loops.kernel import Kernel
from kernelyard.orchestrator.build.compiler import Compiler
from kernelyard.orchestrator.build.outcome_cache import open_cache
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.integrations.akg.compiler import compile_descriptions
from kernelyard.orchestrator.integrations.exec.helper import Run

logger = logging.getLogger("kernelyard.exec")

_USUAL_VECTORS = "avx"


class MindSporeService:
    """A `Service`. The first is made as the program imports MindSpore, seconds before any request."""

    def __init__(self, run: Run) -> None:
        self._options = run.options
        run.shared(_start_preparing)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        folder = Path(request["folder"])
        return {"refused": compile_descriptions(request["texts"], request["vectors"], folder, self._options)}

    def flush(self) -> None:
        """Each build has recorded itself."""


def _start_preparing(run: Run) -> None:
    thread = threading.Thread(target=_prepare, args=[run.options], daemon=True)
    thread.start()
    run.cleanup.callback(thread.join)


def _prepare(options: Options) -> None:
    """Does what any first batch would wait for: the runtime takes longer to compile than a network's kernels."""
    try:
        if not (options.fail_on_miss or options.read_only or options.toolchain):
            family = find_family(options.target, options.generator)
            if family.export:
                target = family.for_vectors(options.target, _USUAL_VECTORS)
                _compile_runtime(replace(options, target=target, executor="local"))
        for module in ("build.loop", "build.prepare", "frontends.mindspore.read"):
            import_module(f"kernelyard.orchestrator.{module}")
    except Exception:
        logger.debug("preparing for MindSpore failed; a build will say why", exc_info=True)


def _compile_runtime(options: Options) -> None:
    with open_cache(options) as cache, Compiler(cache, options) as compiler:
        libraries = {it.name: it for it in cache.backend.libraries(Kernel(()))}
        for claimed in cache.claim(cache.missing(libraries)):
            for outcomes in compiler.compile(claimed):
                cache.store(outcomes)
