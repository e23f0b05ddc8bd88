"""Splits a cluster into the kernels that the cost model finds fastest.

Ops are taken last first. One that only feeds a single group, element for element, joins it: that always pays. Any
other is tried with each consumer that could compute it on the way, by lowering the two together. Groups are bounded in
size, and each op brings a bounded number of trials, so the time is linear in the graph.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Graph, Node, Op, Tensor, apply
from kernelyard.backends.ir.ops import Kind
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.passes.cost import Estimate, Estimates
from kernelyard.orchestrator.passes.epilogues import find_chains, find_requantisations
from kernelyard.orchestrator.passes.grouping import Atom, Group, Grouping, in_order
from kernelyard.orchestrator.passes.split import placed_nodes

_LIGHT = (Kind.ELEMENTWISE, Kind.VIEW)
_STREAMING = (*_LIGHT, Kind.REDUCTION, Kind.SCAN)
_SOURCES = ("Window", "Position")
"""Like a load, these need no other op of their kernel."""
_MOST_TRIALS = 8
_MOST_EFFORT = 2**16
"""Or an op with thousands of operands would be lowered again for each of them."""
_MOST_SIBLINGS = 4
_MOST_NESTS = 16
"""Neighbours are gathered up to this. Each trial lowers them all, and more would save next to nothing."""
_MOST_REPEATED_OPS = 8
_MOST_REPEATS = 4
_SMALL = 4
"""A kernel is worth packing with others if it takes no longer than this many launches."""


@dataclass(frozen=True)
class Rules:
    """What may be fused, if it pays. The defaults allow everything."""

    most_ops: int = 200
    stitch: bool = True
    recompute: bool = True
    horizontal: bool = True
    pack: bool = True
    """Whether a kernel may gather groups that share no loop."""
    reduce_depth: int = -1
    """The most ops before a reduction; negative for any number."""

    def allow(self, ops: Sequence[Op], weight: int) -> bool:
        """Whether these ops, which count as `weight`, may be one kernel."""
        return (
            weight <= self.most_ops
            and (self.stitch or not _stitches(ops))
            and (self.reduce_depth < 0 or _reduce_depth(ops) <= self.reduce_depth)
        )


def cost_split(graph: Graph, machine: Machine, whole: Collection[Node] = ()) -> Graph:
    """The graph with each node split into kernels, except those that stay `whole`."""
    return replace(graph, nodes=tuple(split_nodes(graph.nodes, machine, whole, graph.updates.keys())), fused=True)


def split_nodes(
    nodes: Iterable[Node], machine: Machine, whole: Collection[Node], assigned: Collection[Tensor]
) -> Iterator[Node]:
    """A node's kernels depend on no other node, so any worker can find them."""
    estimates = Estimates(machine)
    # The sections of a long graph are often alike, since its layers are.
    known: dict[Hashable, list[Group]] = {}
    for node in nodes:
        if node in whole:
            yield node
            continue
        atoms = _atoms(node)
        ops = tuple([op for atom in atoms for op in atom.ops])
        written = [x in assigned for op in ops for x in (*op.inputs, op.output)] if assigned else []
        key = ops and estimates.structure(replace(node, ops=ops)), tuple([len(it.ops) for it in atoms]), tuple(written)
        if (found := known.get(key)) is None:
            found = known[key] = _Search(Grouping(atoms, node.outputs), estimates, Rules()).run(assigned).groups()
        groups = [(f"{node.name}_{n}", _own_ops(atoms, it), node.device) for n, it in enumerate(found)]
        yield from placed_nodes(groups, node.outputs)


def _atoms(node: Node) -> list[Atom]:
    """Each op alone, but a convolution or integer product with its epilogue, or that would flow on into its reader."""
    links = {op: link for chain in find_chains(node.ops, node.outputs) for link in chain for op in link}
    for link in find_requantisations(node.ops, node.outputs):
        if links.keys().isdisjoint(link):
            links |= dict.fromkeys(link, link)
    return [Atom(ops, len(ops)) for op in node.ops if (ops := links.get(op, (op,)))[-1] is op]


def _own_ops(atoms: Sequence[Atom], group: Group) -> list[Op]:
    """A group's ops, with a tensor of its own for each that it repeats."""
    stated = [op for number in sorted(group.atoms | group.borrowed) for op in atoms[number].ops]
    if not group.borrowed:
        return stated
    repeated = {op for number in group.borrowed for op in atoms[number].ops}
    copies: dict[Tensor, Tensor] = {}
    ops = []
    for op in stated:
        inputs = tuple([copies.get(x, x) for x in op.inputs])
        if op in repeated:
            ops.append(apply(op.name, inputs, op.output.name, op.origin, **op.attributes))
            copies[op.output] = ops[-1].output
        else:
            ops.append(replace(op, inputs=inputs) if copies else op)
    return ops


def divide(
    atoms: Sequence[Atom], results: Iterable[Tensor], machine: Machine, rules: Rules, assigned: Collection[Tensor]
) -> Grouping:
    """Group atoms, which are in topological order. What reads or makes an `assigned` tensor is never repeated."""
    return _Search(Grouping(atoms, results), Estimates(machine), rules).run(assigned)


class _Search:
    def __init__(self, grouping: Grouping, estimates: Estimates, rules: Rules) -> None:
        self.grouping, self._estimates, self._rules = grouping, estimates, rules
        # Nothing flows through a reshape that a product, lookup or join reads, or a transpose that a product reads, as
        # these only rename memory; nor through a reshape that is broadcast, or all that leads to it would be repeated
        # without a trial.
        self._renaming: set[Op] = set()
        for op in reversed([op for atom in grouping.atoms for op in atom.ops if op.name in ("Reshape", "Transpose")]):
            users = [user for _, user in grouping.uses.get(op.output, ())]
            if (op.name == "Reshape" and not all(self._streams(op.output, user) for user in users)) or (
                op.name == "Transpose" and any(user.kind is Kind.PRODUCT or user in self._renaming for user in users)
            ):
                self._renaming.add(op)

    def run(self, assigned: Collection[Tensor]) -> Grouping:
        self.fuse_producers()
        if self._rules.horizontal:
            self.fuse_siblings()
        if self._rules.pack:
            self.pack()
        if self._rules.recompute:
            self.repeat_producers(assigned)
        return self.grouping

    def _streams(self, x: Tensor, op: Op) -> bool:
        """Whether the op reads each element of its operand once, as it comes."""
        spreads = (kind := op.kind) in _LIGHT and x.size not in (1, op.output.size)
        return kind in _STREAMING and op not in self._renaming and not spreads

    def fuse_producers(self) -> None:
        grouping = self.grouping
        for number in reversed(range(len(grouping.atoms))):
            followers = in_order(grouping.followers([number]))
            if len(followers) == 1 and self._flows_into(number, followers[0]):
                grouping.join(number, followers[0])
                continue
            group = grouping.start(number)
            for follower in followers[:_MOST_TRIALS]:
                if self._reads(follower, number) and not self._needs_barrier(number, follower):
                    group = self._merged(group, follower) or group

    def fuse_siblings(self) -> None:
        homes = self.grouping.homes
        for readers in self.grouping.readers.values():
            if len(readers) > 1 and len(groups := in_order(map(homes.__getitem__, readers))) > 1:
                self._merge_neighbours(groups)

    def pack(self) -> None:
        limit = _SMALL * self._estimates.machine.prices.launches
        self._merge_neighbours([group for group in self.grouping.groups() if self._cost(group).seconds <= limit])

    def _merge_neighbours(self, groups: list[Group]) -> None:
        """Try each group with the last few that are still apart.

        Many groups are first merged in pairs, and pairs of pairs: growing one group by one op at a time would lower it
        again for each.
        """
        while len(groups) > 2 * _MOST_SIBLINGS:
            pairs = [groups[start : start + 2] for start in range(0, len(groups), 2)]
            before, groups = len(groups), [it for pair in pairs for it in self._gathered(pair)]
            if len(groups) > 0.75 * before:
                break
        self._gathered(groups)

    def _gathered(self, groups: list[Group]) -> list[Group]:
        apart: list[Group] = []
        for group in groups:
            for place in reversed(range(len(apart))[-_MOST_SIBLINGS:]):
                roomy = self._cost(apart[place]).nests + self._cost(group).nests <= _MOST_NESTS
                if roomy and (merged := self._merged(apart[place], group)):
                    apart[place] = merged
                    break
            else:
                apart.append(group)
        return apart

    def repeat_producers(self, assigned: Collection[Tensor]) -> None:
        grouping = self.grouping
        for tensor, maker in reversed(grouping.makers.items()):
            home = grouping.homes.get(maker)
            users = [
                it for it in set(map(grouping.homes.get, grouping.readers.get(tensor, ()))) if it and it is not home
            ]
            if home and 0 < len(users) <= _MOST_REPEATS and (cone := self._cone(maker, home, assigned)):
                self._try_repeating(cone, home, in_order(users))

    def _cone(self, number: int, home: Group, assigned: Collection[Tensor]) -> frozenset[int]:
        """An atom and all that it needs from its own group, if that is little and light."""
        cone, stack = set(), [number]
        while stack:
            cone.add(number := stack.pop())
            ops = self.grouping.atoms[number].ops
            if max(len(cone), len(ops)) > _MOST_REPEATED_OPS or any(
                op.kind not in _LIGHT or any(x in assigned for x in (*op.inputs, op.output)) for op in ops
            ):
                return frozenset()
            stack += (self.grouping.before[number] & (home.atoms | home.borrowed)) - cone
        return frozenset(cone)

    def _try_repeating(self, cone: frozenset[int], home: Group, users: list[Group]) -> None:
        groups = [home, *users]
        if not self._afford(*groups):
            return
        before, saved = [self._cost(group) for group in groups], [user.borrowed for user in users]
        for user in users:
            user.borrowed |= cone
        after = [self._estimate(group) for group in groups] if all(map(self._allows, users)) else []
        if (
            after
            and all(new.barriers <= old.barriers for old, new in zip(before, after, strict=True))
            and sum(it.seconds for it in after) < sum(it.seconds for it in before)
        ):
            for group, cost in zip(groups, after, strict=True):
                group.estimate = cost
        else:
            for user, borrowed in zip(users, saved, strict=True):
                user.borrowed = borrowed

    def _reads(self, group: Group, number: int) -> bool:
        """False if the group is only ordered after the atom."""
        outputs = (op.output for op in self.grouping.atoms[number].ops)
        return any(not group.atoms.isdisjoint(self.grouping.readers.get(tensor, ())) for tensor in outputs)

    def _needs_barrier(self, number: int, group: Group) -> bool:
        """Whether the group must plainly have the atom's result in memory, so that a trial would fail."""
        op = self.grouping.atoms[number].ops[-1]
        if op.name == "Reshape" or op.output.size == 0:
            return False
        is_computed, stack = op.kind is not Kind.VIEW and op.name != "Window", [op.output]
        while stack:
            for reader, user in self.grouping.uses.get(x := stack.pop(), ()):
                if reader not in group.atoms:
                    continue
                if user.name == "Reshape":
                    stack.append(user.output)
                elif (
                    (user.kind is Kind.PRODUCT and is_computed)
                    or (user.name in ("Gather", "Window") and user.inputs[0] is x)
                    or (op.kind is Kind.JOIN and user.kind not in (Kind.JOIN, Kind.VIEW))
                ):
                    return True
        return False

    def _flows_into(self, number: int, group: Group) -> bool:
        atoms, rules = self.grouping.atoms, self._rules
        if group.weight + atoms[number].weight > rules.most_ops or rules.reduce_depth >= 0:
            return False
        read = False
        for op in atoms[number].ops:
            if (op.kind not in _LIGHT and op.name not in _SOURCES) or op.output in self.grouping.results:
                return False
            renames = op.name == "Reshape" and len(atoms[number].ops) == 1
            for reader, user in self.grouping.uses.get(op.output, ()):
                if reader != number and not (read := renames or self._streams(op.output, user)):
                    return False
        return read

    def _merged(self, a: Group, b: Group) -> Group | None:
        """Merge two groups if that is allowed and no slower."""
        if a.weight + b.weight > self._rules.most_ops or not self._afford(a, b):
            return None
        union = self.grouping.union(a, b)
        if union and self._allows(union) and self._pays(self._cost(a), self._cost(b), self._cost(union)):
            self.grouping.adopt(union)
            return union
        return None

    def _afford(self, *groups: Group) -> bool:
        """Charge the groups for one more trial, unless one has had its share."""
        if max([group.effort for group in groups]) >= _MOST_EFFORT:
            return False
        for group in groups:
            group.effort += self.grouping.operands(group)
        return True

    def _pays(self, first: Estimate, second: Estimate, both: Estimate) -> bool:
        packed = both.nests >= first.nests + second.nests > max(first.nests, second.nests)
        return (
            both.barriers <= first.barriers + second.barriers
            and both.seconds <= first.seconds + second.seconds
            and (self._rules.pack or not packed)
        )

    def _allows(self, group: Group) -> bool:
        weight = group.weight + sum([self.grouping.atoms[number].weight for number in group.borrowed])
        if self._rules.stitch and self._rules.reduce_depth < 0:
            return weight <= self._rules.most_ops
        return self._rules.allow(self.grouping.ops(group), weight)

    def _cost(self, group: Group) -> Estimate:
        group.estimate = group.estimate or self._estimate(group)
        return group.estimate

    def _estimate(self, group: Group) -> Estimate:
        return self._estimates.of(self.grouping.node(group))


def _stitches(ops: Sequence[Op]) -> bool:
    """Whether some op broadcasts what follows from a reduction."""
    reduced: set[Tensor] = set()
    for op in ops:
        followed = [x for x in op.inputs if x in reduced]
        if op.kind is not Kind.REDUCTION and any(x.size != op.output.size for x in followed):
            return True
        if followed or op.kind is Kind.REDUCTION:
            reduced.add(op.output)
    return False


def _reduce_depth(ops: Sequence[Op]) -> int:
    """The most stated ops that lead to any one reduction."""
    behind: dict[Tensor, set[object]] = {}
    most = 0
    for op in ops:
        leading = set().union(*(behind.get(x, ()) for x in op.inputs))
        most = max(most, len(leading - {op.origin})) if op.kind is Kind.REDUCTION else most
        behind[op.output] = leading | {op.origin or op}
    return most
