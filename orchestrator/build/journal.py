"""Records a build: in its cache's statistics and history, and as a trace."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from kernelyard.orchestrator.build.timeline import Timeline

if TYPE_CHECKING:
    from kernelyard.backends.base import Artifact
    from kernelyard.cache.division import Division
    from kernelyard.orchestrator.build.driver import Ledger
    from kernelyard.orchestrator.build.result import Summary
    from kernelyard.orchestrator.build.setting import Setting
    from kernelyard.orchestrator.config import Options


class Journal:
    """Enter it inside the setting's block, before any work. `started` is on the monotonic clock."""

    def __init__(self, setting: Setting, options: Options, started: float) -> None:
        self.timeline = Timeline()
        self._setting, self._options, self._started = setting, options, started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def record(
        self,
        summary: Summary,
        ledger: Ledger,
        kernels: Collection[str],
        artifacts: Mapping[str, Artifact],
        inputs: Sequence[tuple[str, Sequence[Division]]],
    ) -> None:
        """`kernels` are those that `summary.unique` counts, and `artifacts` has them and their libraries.

        `inputs` has the path of every input, built or not, with its divisions.
        """
        self._setting.cache.count(
            hits=summary.hits,
            misses=summary.compiled,
            failed=summary.failed,
            splits=summary.splits,
            seconds_saved=sum(artifact.seconds for name, artifact in artifacts.items() if name not in ledger.fresh),
            seconds_compiling=sum(artifact.seconds for name, artifact in artifacts.items() if name in ledger.fresh),
        )
