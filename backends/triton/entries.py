"""Imports generated source, in a child process."""

import importlib.util
from pathlib import Path
from typing import Any


def import_entry(name: str, text: str, file: Path) -> Any:
    """The function `name` of a module with this text. Triton reads a function's source from its file."""
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)
