"""An input's fused nodes as kernels, and what takes the place of one that fails. No I/O."""

import logging
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kernelyard.backends.api import Backend, Crashed, Failure, Split, Unit
from kernelyard.backends.base.errors import InputError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.ir.control import kernel_nodes
from kernelyard.backends.ir.graph import Node, Op
from kernelyard.backends.loops.kernel import Binding, Kernel
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.loops.repeats import LoweringCache
from kernelyard.backends.plan.assemble import Step
from kernelyard.orchestrator.build.prepared import LoweredGraph
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.passes.split import can_split, split
from kernelyard.orchestrator.telemetry.summary import Resplit

logger = logging.getLogger("kernelyard.build")

# Asking about a kernel that is not split costs a rendering, and the workers wait for it.
_MOST_FORESEEN = 16


class GeneratorError(Exception):
    """kernelyard's own code generator raised, in a strict build."""


def lower_graph(source: Source, backend: Backend, strict: bool) -> LoweredGraph:
    """A step for each of a source's fused nodes."""
    lowering = _Lowering(LoweredGraph(source, backend, strict, error=source.error))
    nodes = kernel_nodes(source.graph.nodes if source.graph else ())
    return lowering.result(step for node in nodes for step in lowering.of(node))


def resplit(graph: LoweredGraph, failures: Mapping[str, Failure]) -> LoweredGraph:
    """The graph with smaller steps in place of those whose kernels failed."""
    if not failures or not any(step.kernel.name in failures for step in graph.steps):
        return graph
    lowering = _Lowering(replace(graph, earlier=(*graph.earlier, graph.steps)))
    return lowering.result(new for step in graph.steps for new in lowering.after(step, failures.get(step.kernel.name)))


def foresee(
    steps: Iterable[Step], misses: Collection[str], backend: Backend, limits: Limits
) -> tuple[dict[Unit, Split], list[Step]]:
    """The backend's requests for some of the misses that it will not compile, and the pieces that those end in."""
    requests: dict[Unit, Split] = {}
    pieces: list[Step] = []
    missed = {step.kernel.name: step for step in steps if step.kernel.name in misses and len(step.node.ops) > 1}
    likely = [it for it in missed.values() if backend.estimate(it.kernel) > backend.overhead or it.kernel.barriers()]
    for step in sorted(likely, key=lambda it: -backend.estimate(it.kernel))[:_MOST_FORESEEN]:
        # A fault in the generator comes up again where it is handled, in the worker or in `resplit`.
        with suppress(Exception):
            # There is no source only where the answer needs no compiler.
            asked = None if backend.source(step.kernel) else backend.compile([step.kernel], limits)[0]
            if isinstance(asked, Split):
                pieces += [step_for(node, backend) for node in split(step.node, step.binding.origins, asked)]
                requests[step.kernel] = asked
    if not pieces:
        return requests, pieces
    further, smaller = foresee(pieces, {it.kernel.name for it in pieces}, backend, limits)
    return requests | further, [it for it in pieces if it.kernel not in further] + smaller


def step_for(node: Node, backend: Backend) -> Step:
    """A fused node with its kernel."""
    return Step(node, *kernel_for(backend, node))


def kernel_for(backend: Backend, node: Node) -> tuple[Kernel, Binding]:
    """In the variant that suits the node's sizes."""
    kernel, binding = lower(node)
    return replace(kernel, variant=backend.variant(kernel, binding)), binding


class _Lowering:
    """Makes a graph's next steps, and notes each failure on the way."""

    def __init__(self, graph: LoweredGraph) -> None:
        self._graph, self._resplits = graph, list(graph.resplits)
        self._lowered = LoweringCache(partial(kernel_for, graph.backend))

    def result(self, steps: Iterator[Step]) -> LoweredGraph:
        try:
            return replace(self._graph, steps=list(steps), resplits=self._resplits)
        except InputError as error:
            return replace(self._graph, steps=(), error=str(error), resplits=self._resplits)

    def of(self, node: Node) -> list[Step]:
        try:
            return [Step(node, *self._lowered(node))]
        except InputError:
            raise
        except Exception:
            return self._pieces(node, node.name, (), Crashed(traceback.format_exc()))

    def after(self, step: Step, failure: Failure | None) -> list[Step]:
        if failure is None:
            return [step]
        if can_split(step.node) or step.kernel.basic:
            return self._pieces(step.node, step.kernel.name, step.binding.origins, failure)
        plain = replace(step, kernel=replace(step.kernel, basic=True))
        pieces = self._note(step.node, step.kernel.name, failure, "building it in its plainest form")
        pieces.append((step.node.name, plain.kernel.name))
        return [plain]

    def _pieces(self, node: Node, name: str, origins: Sequence[Op | None], failure: Failure) -> list[Step]:
        pieces = self._note(node, name, failure, "splitting it" if can_split(node) else "giving up")
        if not can_split(node):
            op = f"{node.ops[0].name} {node.ops[0].output.name!r} of node {node.name!r}"
            raise InputError(f"compile failed and cannot be split: kernel {name} ({op}): {failure.message}")
        steps = [step for piece in split(node, origins, failure) for step in self.of(piece)]
        pieces += [(step.node.name, step.kernel.name) for step in steps]
        return steps

    def _note(self, node: Node, name: str, failure: Failure, action: str) -> list[tuple[str, str]]:
        """Log and record a failure, and give the list that its pieces go in."""
        path = self._graph.source.path
        if not isinstance(failure, Crashed):
            logger.debug(
                "%s: %s: %s; %s", path, name, failure.message if isinstance(failure, Split) else failure, action
            )
        elif self._graph.strict:
            raise GeneratorError(f"{path}: the generator raised on {name}:\n{failure.message}")
        else:
            cause = failure.message.strip().rpartition("\n")[2]
            logger.warning("%s: the generator raised on %s (%s); %s. --strict shows where.", path, name, cause, action)
        pieces: list[tuple[str, str]] = []
        ops, kind = [op.name for op in node.ops], type(failure).__name__.lower()
        self._resplits.append(Resplit(node.name, name, ops, kind, failure.message, pieces))
        return pieces
