"""Finds each convolution's epilogue, and the chains in which one convolution's result feeds only the next."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from heapq import heappop, heappush

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import Kind

_MOST_OPS = 128

Link = tuple[Op, ...]
"""A convolution, then elementwise ops of its shape. Only the last one's result is read from outside."""

Chain = tuple[Link, ...]


def find_chains(ops: Sequence[Op], results: Iterable[Tensor]) -> list[Chain]:
    """Every convolution, in one chain. Where two meet, as in a residual sum, the longer chain goes on."""
    convolutions = [op for op in ops if op.name == "Conv2D"]
    if not convolutions:
        return []
    flow = _Flow(ops, results)
    depths = dict.fromkeys(convolutions, 1)
    for op in convolutions:
        if following := flow.following(flow.link(op, ())):
            depths[following] = max(depths[following], depths[op] + 1)
    links: dict[Op, Link] = {}
    taken: set[Op] = set()
    for op in sorted(convolutions, key=lambda op: -depths[op]):
        links[op] = flow.link(op, taken)
        taken.update(links[op])
    chains = []
    for op in convolutions:
        chain: list[Link] = []
        following = op
        while following in links:
            chain.append(links.pop(following))
            following = flow.following(chain[-1])
        chains += [tuple(chain)] if chain else []
    return chains


def find_requantisations(ops: Sequence[Op], results: Iterable[Tensor]) -> list[Link]:
    """Each product in integers whose sums go straight on to become bytes again, with the ops that make them so."""
    products = [op for op in ops if op.kind is Kind.PRODUCT and op.output.dtype == "int32"]
    if not products:
        return []
    flow, links = _Flow(ops, results), []
    taken: set[Op] = set()
    for op in products:
        if link := flow.to_bytes(op, taken):
            links.append(link)
            taken.update(link)
    return links


class _Flow:
    def __init__(self, ops: Sequence[Op], results: Iterable[Tensor]) -> None:
        self._ops, self._results = ops, set(results)
        self._readers: defaultdict[Tensor, list[int]] = defaultdict(list)
        for number, op in enumerate(ops):
            for x in op.inputs:
                self._readers[x].append(number)

    def link(self, convolution: Op, taken: Collection[Op]) -> Link:
        """Readers are taken in order, so none of the link's other operands can depend on it."""
        ops, length = [convolution], 1
        waiting: list[int] = []
        unread: Counter[Tensor] = Counter()
        while len(ops) < _MOST_OPS and (last := ops[-1].output) not in self._results:
            unread[last] = len(self._readers[last])
            for number in set(self._readers[last]):
                heappush(waiting, number)
            if not waiting:
                break
            op = self._ops[number := heappop(waiting)]
            while waiting and waiting[0] == number:
                heappop(waiting)
            if (
                op in taken
                or op.output.shape != last.shape
                or not (op.kind is Kind.ELEMENTWISE or op.name == "Reshape")
            ):
                break
            ops.append(op)
            unread.subtract(x for x in op.inputs if x in unread)
            if not unread.total():
                length = len(ops)
        return tuple(ops[:length])

    def to_bytes(self, product: Op, taken: Collection[Op]) -> Link:
        """Empty unless a line of elementwise ops, each the only reader of the last, leads to bytes."""
        ops = [product]
        while ITEMSIZE[(last := ops[-1].output).dtype] > 1:
            if last in self._results or len(self._readers[last]) != 1 or len(ops) > _MOST_OPS:
                return ()
            op = self._ops[self._readers[last][0]]
            if op in taken or op.output.size != last.size or not (op.kind is Kind.ELEMENTWISE or op.name == "Reshape"):
                return ()
            ops.append(op)
        return tuple(ops)

    def following(self, link: Link) -> Op | None:
        """The convolution whose image is the link's result, if nothing else needs that."""
        result = link[-1].output
        if result in self._results or len(self._readers[result]) != 1:
            return None
        op = self._ops[self._readers[result][0]]
        return op if op.name == "Conv2D" and op.inputs[0] is result else None
