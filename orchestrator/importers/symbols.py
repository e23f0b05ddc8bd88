"""A description's dynamic dimensions: names in `symbolic_shape`, some defined by `symbol_calc_expr`."""

import ast
from collections.abc import Mapping

from kernelyard.backends.ir.sizes import Size, derive, symbol

_FUNCTIONS = {
    "ScalarAdd": "add",
    "ScalarSub": "sub",
    "ScalarDiv": "div",
    "ScalarFloorDiv": "div",
    "ScalarMod": "mod",
    "ScalarMax": "max",
    "ScalarMin": "min",
}
_MOST_DEPTH = 32
_MOST_CHARACTERS = 500


class Symbols:
    """An op's shape rule gives most sizes, so a name that cannot be worked out is not an error here."""

    def __init__(self, definitions: Mapping[str, str]) -> None:
        self._definitions = definitions
        self._sizes: dict[str, Size | None] = {}

    def of_input(self, name: str) -> Size:
        """The dimension of an input, which its argument will give."""
        self._sizes[name] = size = symbol(name)
        return size

    def learn(self, name: str, size: Size) -> None:
        """Record what a name came to in an op's result."""
        if self._sizes.get(name) is None:
            self._sizes[name] = size

    def known(self, name: str) -> Size | None:
        return self._sizes.get(name)

    def derived(self, name: str, depth: int = 0) -> Size | None:
        """The size that a name is known or defined to be. A definition is parsed, and never run."""
        if name not in self._sizes and depth < _MOST_DEPTH:
            self._sizes[name] = None
            try:
                tree = ast.parse(self._definitions.get(name, "")[:_MOST_CHARACTERS].strip(), mode="eval")
            except (SyntaxError, ValueError, MemoryError):
                return None
            self._sizes[name] = self._size(tree.body, depth + 1)
        return self._sizes.get(name)

    def _size(self, tree: ast.expr, depth: int) -> Size | None:
        match tree:
            case ast.Constant(int(number)) if number < 2**48:
                return number
            case ast.Name(name):
                return self.derived(name, depth)
            case ast.Call(ast.Name(function), [left, right]) if depth < _MOST_DEPTH:
                a, b = self._size(left, depth + 1), self._size(right, depth + 1)
                if a is not None and b is not None and function in (*_FUNCTIONS, "ScalarMul"):
                    size = a * b if function == "ScalarMul" else derive(_FUNCTIONS[function], a, b)
                    return size if len(repr(size)) < _MOST_CHARACTERS else None
        return None
