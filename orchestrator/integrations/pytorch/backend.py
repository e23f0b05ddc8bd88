"""The entry point that `torch.compile` finds. AOTAutograd turns dynamo's graph into graphs of aten ops for it."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule
from xxhash import xxh3_128_digest

from kernelyard.backends.api import find_family, variant_of
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import SetupError, UsageError
from kernelyard.orchestrator.build.builder import BuildError, build_inputs
from kernelyard.orchestrator.config.options import Options, load_options
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.frontends.pytorch.aliases import rebase_views
from kernelyard.orchestrator.frontends.pytorch.decompositions import decompositions
from kernelyard.orchestrator.frontends.pytorch.pieces import Piece, cut
from kernelyard.orchestrator.frontends.pytorch.saving import partition
from kernelyard.orchestrator.frontends.pytorch.translation import Translation
from kernelyard.orchestrator.integrations.pytorch.counts import Report, record
from kernelyard.orchestrator.integrations.pytorch.stitching import Boxed, stitch

logger = logging.getLogger("kernelyard.pytorch")

_untraced: Callable[..., Any] = torch.compiler.disable
"""Autograd may compile and call a backward graph from a frame that dynamo is watching."""


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are the keywords of `kernelyard.build`. `mode` names presets of Inductor's, and is ignored."""
    if any(isinstance(x, list | tuple | dict) for x in inputs):
        flattened: Callable[..., Any] = flatten_graph_inputs(module, inputs, partial(backend, options=options))
        return flattened
    chosen = load_options(**options or {})
    if "threads" not in (options or {}):
        chosen = replace(chosen, threads=min(chosen.threads, torch.get_num_threads()))
    # Dynamo cuts a DistributedDataParallel model in parts, and tells by this count that a part's first call is its own.
    counters["aot_autograd"]["total"] += 1
    context = TracingContext.try_get()
    guarded = context is not None and not context.fakify_first_call  # it guards the whole, and not each part
    with collector_paused():
        compiled: Callable[..., Any] = aot_module_simplified(
            module,
            inputs,
            fw_compiler=partial(_compile, options=chosen, kind="forward", guarded=guarded),
            bw_compiler=_untraced(partial(_compile, options=chosen, kind="backward", guarded=False)),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
    return compiled


def _compile(module: GraphModule, inputs: Sequence[Any], *, options: Options, kind: str, guarded: bool) -> Any:
    if kind == "forward" and (context := TracingContext.try_get()):
        rebase_views(module.graph, context.fw_metadata)
        module.recompile()
        # No program overwrites a saved tensor, so `retain_graph` need not be refused. Other records share this list.
        if context.fw_metadata and (donated := context.fw_metadata.bw_donated_idxs):
            donated.clear()
    fallbacks: Counter[str] = Counter()
    try:
        translation = Translation(module.graph, _device(module), guarded)
        fallbacks = translation.fallbacks + translation.lowered
        function, counts = _built(module, translation, _for_device(options, translation.device), kind)
    except Exception as error:
        if isinstance(error, UsageError) or options.strict or options.fail_on_miss:
            raise
        logger.warning("a %s graph runs wholly in PyTorch, as it could not be built: %s", kind, error)
        function, counts = (lambda arguments: module.forward(*arguments)), Report(graphs=1, fallbacks=fallbacks)
    record(counts)
    left = ", ".join(f"{name} x{count}" for name, count in counts.fallbacks.most_common()) or "nothing"
    logger.info("%s graph: %d op(s) in %d program(s); left to PyTorch: %s", kind, counts.lowered, counts.programs, left)
    boxed: Any = _untraced(function) if kind == "backward" else partial(function)
    boxed._boxed_call = True
    return boxed


def _built(module: GraphModule, translation: Translation, options: Options, kind: str) -> tuple[Boxed, Report]:
    pieces = cut(translation)
    programs: Sequence[Any] = ()
    hits = compiled = 0
    if pieces:
        result = build_inputs([_source(it, kind) for it in pieces], options)
        if result.summary.errors:
            raise BuildError(result)
        programs, hits, compiled = result.programs, result.summary.hits, result.summary.compiled
    function = stitch(module, translation, list(zip(pieces, programs, strict=True)))
    return function, Report(1, len(pieces), translation.lowered.total(), translation.fallbacks, hits, compiled)


def _source(piece: Piece, kind: str) -> Source:
    """The pickle is only hashed. It holds every field, so graphs that differ never share a plan."""
    digest = xxh3_128_digest(pickle.dumps(piece.graph))
    return Source(Path(f"{kind}_{piece.stage // 2}"), piece.graph, digest=digest)


def _device(module: GraphModule) -> torch.device:
    """The first GPU that the graph uses, or else the CPU. Ops on any other device are left to PyTorch."""
    fakes = (node.meta.get("val") for node in module.graph.nodes)
    gpus = (x.device for x in fakes if isinstance(x, torch.Tensor) and x.is_cuda and not torch.version.hip)
    return next(gpus, torch.device("cpu"))


def _for_device(options: Options, device: torch.device) -> Options:
    """A target that is stated holds only for tensors that it can run on."""
    stated = options.target
    if device.type == "cpu":
        return options if find_family(stated).on_host(variant_of(stated)) else replace(options, target=device.type)
    major, minor = torch.cuda.get_device_capability(device)
    choose = find_family(device.type).for_device
    if choose and (target := choose(stated, 10 * major + minor)):
        return replace(options, target=target)
    raise SetupError(f"there is no target for {device}, whose compute capability is {major}.{minor}")
