"""Loggers for the modules of a warm build, which has nothing to say unless its program has set up logging."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["get_logger"]


class _Logger:
    """Until something imports `logging`, no handler can exist that would show less than a warning."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, method: str) -> Any:
        if method in ("debug", "info") and "logging" not in sys.modules:
            return lambda *arguments, **named: None
        return getattr(import_module("logging").getLogger(self._name), method)


if TYPE_CHECKING:
    from logging import getLogger as get_logger
else:
    get_logger = _Logger
