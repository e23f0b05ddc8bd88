"""Imports stand at the top of their files, but for the few that keep a start quick."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
MOST_LATE_IMPORTS = 20


def late_imports(file):
    text = file.read_text()
    if "    from kernelyard" not in text and "    import kernelyard" not in text:
        return set()
    functions = [it for it in ast.walk(ast.parse(text)) if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef)]
    imports = [it for function in functions for it in ast.walk(function) if isinstance(it, ast.Import | ast.ImportFrom)]
    return {f"{file.relative_to(ROOT)}:{it.lineno}" for it in imports if "kernelyard" in ast.unparse(it)}


def test_few_of_our_modules_are_imported_late():
    files = [file for package in ("backends", "cache", "orchestrator") for file in (ROOT / package).rglob("*.py")]
    late = sorted(place for file in files for place in late_imports(file))
    assert 0 < len(late) <= MOST_LATE_IMPORTS, late
