"""The Python API."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelyard.orchestrator.build.result import BuildError, BuildResult
from kernelyard.orchestrator.build.several import build_targets
from kernelyard.orchestrator.config import StrPath, load_options
from kernelyard.orchestrator.importers.builder import Graph


def build(
    paths: StrPath | Graph | Iterable[StrPath | Graph],
    target: str | None = None,
    cache_dir: StrPath | None = None,
    executor: str | None = None,
    *,
    output: StrPath | None = None,
    **options: Any,
) -> BuildResult:
    """Build descriptions, graph files, folders of them and `Graph`s, and load a program for each.

    Any option is a keyword, and `config` names a TOML file of them. If an input fails, `BuildError` holds the rest.
    `output` names a bundle to write, for which `target` may list several targets, with commas between them.
    """
    chosen = load_options(target=target, cache_dir=cache_dir, executor=executor, **options)
    # A Graph answers to any attribute, so the type checker cannot tell it from an iterable.
    inputs: Any = [paths] if isinstance(paths, str | os.PathLike | Graph) else paths
    listed = [it if isinstance(it, Graph) else Path(it) for it in inputs]
    result = build_targets(listed, chosen, None if output is None else Path(output))
    if result.summary.errors:
        raise BuildError(result)
    return result
