"""The Python API."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelyard.orchestrator.build.pipeline import build_paths
from kernelyard.orchestrator.build.result import BuildError, BuildResult
from kernelyard.orchestrator.config import StrPath, load_options
from kernelyard.orchestrator.importers.builder import Graph


def build(
    paths: StrPath | Graph | Iterable[StrPath | Graph],
    target: str | None = None,
    cache_dir: StrPath | None = None,
    executor: str | None = None,
    **options: Any,
) -> BuildResult:
    """Build descriptions, graph files, folders of them and `Graph`s, and load a program for each.

    Any option is a keyword, and `config` names a TOML file of them. If an input fails, `BuildError` holds the rest.
    """
    chosen = load_options(target=target, cache_dir=cache_dir, executor=executor, **options)
    # A Graph answers to any attribute, so the type checker cannot tell it from an iterable.
    inputs: Any = [paths] if isinstance(paths, str | os.PathLike | Graph) else paths
    result = build_paths([it if isinstance(it, Graph) else Path(it) for it in inputs], chosen)
    if result.summary.errors:
        raise BuildError(result)
    return result
