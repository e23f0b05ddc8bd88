"""The fixpoint loop."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelyard.backends.base import Backend, Outcome, Unit
from kernelyard.orchestrator.build.compiler import Compiler
from kernelyard.orchestrator.build.memo import Memo
from kernelyard.orchestrator.build.plan import Plan

logger = logging.getLogger("kernelyard.build")

Progress = Callable[[int, int], None]
"""Is told how many of a round's misses are done, and how many there are."""


@dataclass
class Ledger:
    """Every outcome that a build has seen, by name; `fresh` are those that it did not find in the cache."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    fresh: set[str] = field(default_factory=set)
    rounds: int = 0


def drive(plan: Plan, backend: Backend, memo: Memo, compiler: Compiler, progress: Progress) -> Ledger:
    """Look up, compile and re-split until every step of the plan has an artifact. Splits are strict, so it ends."""
    ledger = Ledger()
    while steps := plan.unbuilt():
        ledger.rounds += 1
        kernels = {step.kernel.name: step.kernel for step in steps}
        libraries = {library.name: library for kernel in kernels.values() for library in backend.libraries(kernel)}
        units: dict[str, Unit] = {**libraries, **kernels}
        ledger.outcomes |= memo.recall(unit for name, unit in units.items() if name not in ledger.outcomes)
        misses = {name: unit for name, unit in units.items() if name not in ledger.outcomes}
        missed = len(misses.keys() & kernels.keys())
        line = "round %d: %d nodes, %d kernels, %d cached, %d to compile"
        logger.info(line, ledger.rounds, len(steps), len(kernels), len(kernels) - missed, missed)

        done = 0
        progress(done, len(misses))
        for outcomes in compiler.compile(list(misses.values())):
            memo.remember(outcomes)
            ledger.outcomes |= {unit.name: outcome for unit, outcome in outcomes.items()}
            progress(done := done + len(outcomes), len(misses))
        ledger.fresh |= misses.keys()
        plan.advance(ledger.outcomes)
    return ledger
