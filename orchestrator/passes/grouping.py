"""Groups of atoms in an order that is always topological, so that no merge can make a cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import attrgetter

from kernelyard.backends.ir.graph import Node, Op, Tensor
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.passes.cost import Estimate

_PLACE = attrgetter("place")


class Atom(NamedTuple):
    """Ops that stay together. It counts as `weight` ops, and may not run before the atoms numbered in `after`."""

    ops: Sequence[Op]
    weight: int = 1
    after: Collection[int] = ()


@dataclass(eq=False)
class Group:
    """`borrowed` are atoms of earlier groups that this one repeats. `effort` is its operands, over all its trials."""

    atoms: set[int]
    weight: int
    place: int
    borrowed: frozenset[int] = frozenset()
    estimate: Estimate | None = None
    effort: int = 0


class Grouping:
    """The atoms, which are in topological order, are placed last first."""

    def __init__(self, atoms: Sequence[Atom], results: Iterable[Tensor]) -> None:
        self.atoms, self.results = atoms, set(results)
        self.homes: dict[int, Group] = {}
        self.makers = {op.output: number for number, atom in enumerate(atoms) for op in atom.ops}
        self.readers: dict[Tensor, list[int]] = defaultdict(list)
        self.uses: dict[Tensor, list[tuple[int, Op]]] = defaultdict(list)
        self.before: list[set[int]] = []
        self.later: list[list[int]] = [[] for _ in atoms]
        for number, atom in enumerate(atoms):
            for op in atom.ops:
                for x in op.inputs:
                    self.uses[x].append((number, op))
            inputs = {x: None for op in atom.ops for x in op.inputs if x.value is None or x.value.ndim}
            for x in inputs:
                self.readers[x].append(number)
            self.before.append({*atom.after, *[self.makers[x] for x in inputs if x in self.makers]} - {number})
            for earlier in self.before[-1]:
                self.later[earlier].append(number)
        self._ops = [atom.ops for atom in atoms]
        self._operands = [sum([len(op.inputs) for op in ops]) for ops in self._ops]
        # Each atom's tensors with their readers, or with None for a result.
        self._made = [
            [(op.output, None if op.output in self.results else self.readers.get(op.output, ())) for op in ops]
            for ops in self._ops
        ]

    def groups(self) -> list[Group]:
        """In order."""
        return in_order(self.homes.values())

    def start(self, number: int) -> Group:
        """A new first group."""
        self.homes[number] = Group({number}, self.atoms[number].weight, number)
        return self.homes[number]

    def join(self, number: int, group: Group) -> None:
        """Put an atom in the only group that follows it."""
        self.homes[number] = group
        group.atoms.add(number)
        group.weight, group.estimate = group.weight + self.atoms[number].weight, None

    def followers(self, atoms: Iterable[int]) -> set[Group]:
        return {self.homes[later] for number in atoms for later in self.later[number]}

    def union(self, a: Group, b: Group) -> Group | None:
        """The two as one, if either can move to the other's place past all that lies between. Nothing is changed."""
        first, second = (a, b) if a.place <= b.place else (b, a)
        for moved, neighbours, place in ((first, self.later, second.place), (second, self.before, first.place)):
            others = map(self.homes.get, chain.from_iterable(map(neighbours.__getitem__, moved.atoms)))
            if not any(group and first.place < group.place < second.place for group in set(others)):
                return Group(a.atoms | b.atoms, a.weight + b.weight, place, effort=max(a.effort, b.effort))
        return None

    def adopt(self, group: Group) -> None:
        """Make a union real."""
        self.homes.update(dict.fromkeys(group.atoms, group))

    def ops(self, group: Group) -> list[Op]:
        numbers = sorted(group.atoms | group.borrowed if group.borrowed else group.atoms)
        return [op for number in numbers for op in self._ops[number]]

    def operands(self, group: Group) -> int:
        """How many its ops have in all."""
        return sum(map(self._operands.__getitem__, chain(group.atoms, group.borrowed - group.atoms)))

    def node(self, group: Group) -> Node:
        """The group's outputs are the results, and what other groups read and do not repeat."""
        atoms, homes, outputs = group.atoms, self.homes, []
        for maker in sorted(atoms):
            for tensor, readers in self._made[maker]:
                if readers is None:
                    outputs.append(tensor)
                    continue
                for reader in readers:
                    if reader not in atoms and reader in homes and maker not in homes[reader].borrowed:
                        outputs.append(tensor)
                        break
        return Node("", tuple(self.ops(group)), tuple(outputs))


def in_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(set(groups), key=_PLACE)
