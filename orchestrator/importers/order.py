"""Topological order."""

from collections.abc import Callable, Iterable, Sequence

from kernelyard.backends.errors import InputError

_MOST_NAMED = 10


def topological(needs: Sequence[Sequence[int]], first: Iterable[int], name: Callable[[int], str]) -> list[int]:
    """Every item after those that it needs: depth first, so the order follows the graph and not the file."""
    done: dict[int, None] = {}
    for start in (*first, *range(len(needs))):
        path = {} if start in done else {start: iter(needs[start])}
        while path:
            item = next(reversed(path))
            wanted = next((other for other in path[item] if other not in done), None)
            if wanted is None:
                done[path.popitem()[0]] = None
            elif wanted in path:
                cycle = [*path][[*path].index(wanted) :]
                names = [*map(name, cycle[:_MOST_NAMED]), *["..."] * (len(cycle) > _MOST_NAMED), name(wanted)]
                raise InputError(f"there is a cycle: {' needs '.join(names)}")
            else:
                path[wanted] = iter(needs[wanted])
    return list(done)
