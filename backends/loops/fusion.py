"""Fills one nest: follows each root's index back through the ops, down to loads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import field
from typing import TypeAlias

from kernelyard.backends.ir.dtypes import FLOATS, HALVES, SUB_BYTE, computed_in, integer_range
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.meanings import Array, identity
from kernelyard.backends.ir.ops import ATTENTIONS, PRIMITIVES, Kind
from kernelyard.backends.ir.sizes import Size, dense_strides
from kernelyard.backends.loops import index
from kernelyard.backends.loops.attention import attention_operands
from kernelyard.backends.loops.domain import Domain
from kernelyard.backends.loops.draft import Draft, Place, Scalar, Step
from kernelyard.backends.loops.factors import factors
from kernelyard.backends.loops.index import Axis, Index, NotFusible
from kernelyard.backends.loops.kernel import SCATTERS
from kernelyard.backends.loops.roots import Root, behind_reshapes
from kernelyard.lazy import dataclass

# A tensor wanted at more indices than this goes through memory, or recomputing it could grow exponentially.
_MOST_INDICES = 8
# Keeps a nest's streams few, even for one op with many parts, which no split could make smaller.
_MOST_STORES = 24
_SCATTERS = dict(zip(("SegmentSum", "SegmentProd", "SegmentMax", "SegmentMin"), SCATTERS, strict=True))

Request: TypeAlias = tuple[Tensor, Index]
Rule: TypeAlias = Generator[Request, int, int]
"""Yields the operands that it wants, is sent their steps, and returns its own. Deep chains then need no recursion."""


@dataclass
class Scope:
    """What the nests of one node share."""

    producers: dict[Tensor, Op]
    rounded: set[Tensor]
    """The 16-bit float tensors that are rounded even between ops."""
    temporaries: dict[Tensor, Tensor] = field(default_factory=dict)
    """The buffer of each tensor that must pass through memory."""
    claimed: set[Op] = field(default_factory=set)
    """Reductions and products that some nest computes already."""

    def temporary(self, tensor: Tensor) -> Tensor:
        if tensor not in self.temporaries:
            self.temporaries[tensor] = Tensor(tensor.name, tensor.dtype, tensor.shape)
        return self.temporaries[tensor]


class WantsDomain(Exception):
    """A plain nest has met a reduction or product, and should start again in its domain."""

    def __init__(self, op: Op) -> None:
        self.op = op


class Fusion:
    """Only the first root may send tensors through memory. A later one that would need to raises `NotFusible`."""

    def __init__(self, scope: Scope, domain: Domain) -> None:
        self.draft = Draft(domain)
        self.claims: set[Op] = set()
        self._scope, self._domain = scope, domain
        self._cuts = domain.cuts()
        self._sorts = False
        self._done: dict[Request, int] = {}
        self._wanted: defaultdict[Tensor, int] = defaultdict(int)

    def add(self, root: Root) -> None:
        """Compute a root in this nest, and store it."""
        self._root = root
        if self._sorts:
            raise NotFusible
        op = self._scope.producers.get(root.tensor)
        if op and op.kind is Kind.SCATTER and root.size == root.buffer.size:
            self._scatter(op, root.buffer)
            return
        if op and op.kind is Kind.SORT and root.size == root.buffer.size and root.strides == dense_strides(root.shape):
            self._sort(op, root.buffer)
            return
        at = self._domain.index_of(root.size)
        if at is None or len(self.draft.stores) >= _MOST_STORES:
            raise NotFusible
        target = self._remap(at, index.strided(root.shape, root.strides))
        number = self._resolve((root.tensor, at))
        step, dtype = self.draft.steps[number], root.buffer.dtype
        if step.op == f"to_{dtype}" and self._dtype(step.operands[0]) == "float32":
            number = step.operands[0]
        kept = at == self._domain.kept and not self._domain.sequential
        self.draft.stores.append((Place(root.buffer, dtype, target, root.offset), number, kept))

    def _scatter(self, op: Op, buffer: Tensor) -> None:
        """A scatter writes where its indices say, so it is always a whole root, and the first of its nest."""
        (x, segments, *bases), name = op.inputs, _SCATTERS.get(op.name, "put")
        if self.draft.stores:
            raise NotFusible
        if x.size == 0:
            place = Place(buffer, buffer.dtype, index.flat(buffer.size))
            if bases:
                number = self._resolve((bases[0], place.at))
            else:
                number = self._constant(identity(SCATTERS[name], x.dtype), op.output)
            self.draft.stores.append((place, number, False))
            return
        if self._domain != Domain.of(op):
            raise WantsDomain(op)
        at = index.flat(x.size)
        row = self._remap(at, index.strided(x.shape, (1, 0)))
        value, segment = self._resolve((x, at)), self._convert(self._resolve((segments, row)), "int64", op)
        bounds = (self._size(size, (op, axis)) for axis, size in enumerate((op.attributes["count"], x.shape[1])))
        step, kept = Step(name, computed_in(x.dtype), (value, segment, *bounds)), self._domain.kept or ()
        if bases and bases[0].is_scalar:
            step = step._replace(operands=(*step.operands, self._resolve((bases[0], ()))))
        elif bases:
            step = step._replace(source=Place(self._in_memory(bases[0]), x.dtype, kept))
        self.draft.stores.append((Place(buffer, buffer.dtype, kept), self.draft.add(step, op), False))

    def _sort(self, op: Op, buffer: Tensor) -> None:
        """A sort takes whole rows from memory to memory, so it has a nest to itself."""
        if self.draft.stores:
            raise NotFusible
        if self._domain != Domain.of(op):
            raise WantsDomain(op)
        [x], self._sorts = op.inputs, True
        rows = self._remap(index.flat(x.size), index.strided(x.shape, (x.shape[1], 0)))
        sizes = self._size(x.shape[1], (op, "length")), self._size(op.attributes["count"], (op, "count"))
        number = self.draft.add(Step("sort", x.dtype, (self._load(self._in_memory(x), rows), *sizes)), op)
        self.draft.stores.append((Place(buffer, buffer.dtype, rows), number, False))

    def _resolve(self, request: Request) -> int:
        stack = [(request, self._tensor(*request))]
        answer: int | None = None
        while stack:
            request, rule = stack[-1]
            try:
                wanted = next(rule) if answer is None else rule.send(answer)
            except StopIteration as finished:
                answer = self._done[request] = finished.value
                stack.pop()
            else:
                if (answer := self._done.get(wanted)) is None:
                    stack.append((wanted, self._tensor(*wanted)))
        assert answer is not None
        return answer

    def _tensor(self, tensor: Tensor, at: Index) -> Rule:
        if tensor.value is not None and tensor.is_scalar:
            return self._constant(tensor.value, tensor)
        op = self._scope.producers.get(tensor)
        if op and tensor.size == 0:  # no nest writes it, and the dynamic size that led here must be 0 too
            return self._constant(identity("Add", tensor.dtype), tensor)
        if op is None:
            return self._load(tensor, at)
        temporary = self._scope.temporaries.get(tensor)
        if temporary and temporary is not self._root.buffer:
            return self._load(self._barrier(tensor), at)
        self._wanted[tensor] += 1
        try:
            if self._wanted[tensor] > _MOST_INDICES:
                raise NotFusible
            number = yield from _RULES.get(op.name, _KIND_RULES[op.kind])(self, op, at)
        except NotFusible:
            if temporary or self.draft.stores:
                raise
            return self._load(self._barrier(tensor), at)
        return self._round(number, op) if tensor in self._scope.rounded else number

    def _remap(self, at: Index, axes: list[Axis]) -> Index:
        result = index.remap(at, axes)
        new = index.cuts(result) - self._cuts
        if not all(self._domain.allows(cut) and index.nested(cut, old) for cut in new for old in self._cuts | new):
            raise NotFusible
        self._cuts |= new
        return result

    def _dtype(self, number: int) -> str:
        return self.draft.steps[number].dtype

    def _load(self, buffer: Tensor, at: Index) -> int:
        return self.draft.add(Step("load", computed_in(buffer.dtype), (), Place(buffer, buffer.dtype, at)))

    def _barrier(self, tensor: Tensor) -> Tensor:
        buffer = self._scope.temporary(tensor)
        self.draft.add(Step("barrier", tensor.dtype, (), buffer), self._scope.producers[tensor])
        return buffer

    def _in_memory(self, tensor: Tensor) -> Tensor:
        """The buffer of an operand that is read at random, so cannot be computed on the way."""
        source = behind_reshapes(tensor, self._scope.producers)
        if source not in self._scope.producers or source.size == 0:
            return source
        if self.draft.stores:
            raise NotFusible
        return self._barrier(source)

    def _constant(self, value: Array, owner: Tensor) -> int:
        dtype = computed_in(owner.dtype)
        bits = int.from_bytes(value.astype(dtype).tobytes(), "little", signed=True)
        return self.draft.add(Step("scalar", dtype, (), Scalar(bits, owner)))

    def _size(self, size: Size, owner: object) -> int:
        return self.draft.add(Step("scalar", "int64", (), Scalar(size, owner)))

    def _round(self, number: int, op: Op) -> int:
        step, dtype = self.draft.steps[number], op.output.dtype
        loaded = step.op == "load" and isinstance(step.source, Place) and step.source.dtype == dtype
        return (
            number
            if loaded or step.op == f"to_{dtype}"
            else self.draft.add(Step(f"to_{dtype}", "float32", (number,)), op)
        )

    def _convert(self, number: int, dtype: str, op: Op) -> int:
        return number if self._dtype(number) == dtype else self.draft.add(Step("Cast", dtype, (number,)), op)

    def _operands(self, op: Op, at: Index) -> Generator[Request, int, tuple[int, ...]]:
        shape = op.output.shape
        requests = [
            (x, at if x.shape == shape else () if x.size == 1 else self._remap(at, index.broadcasting(shape, x.shape)))
            for x in op.inputs
        ]
        numbers = []
        for request in requests:
            numbers.append((yield request))
        return tuple(numbers)

    def _elementwise(self, op: Op, at: Index) -> Rule:
        operands = yield from self._operands(op, at)
        return self.draft.add(Step(op.name, computed_in(op.output.dtype), operands), op)

    def _cast(self, op: Op, at: Index) -> Rule:
        number = yield op.inputs[0], at
        if op.inputs[0].dtype in SUB_BYTE:
            number = self._wrapped(self._convert(number, "int32", op), op.inputs[0].dtype, op)
        if bits := SUB_BYTE.get(op.output.dtype):
            number = self._convert(number, "int32", op)
            if op.inputs[0].dtype in FLOATS:
                fits = self.draft.add(Step("Equal", "bool", (number, self._wrapped(number, op.output.dtype, op))), op)
                number = self.draft.add(Step("Mul", "int32", (number, self._convert(fits, "int32", op))), op)
            number = self._with_scalar("BitwiseAnd", number, 2**bits - 1, op)
        if op.output.dtype not in HALVES:
            return self._convert(number, op.output.dtype, op)
        if op.inputs[0].dtype not in FLOATS or op.output.dtype == "bfloat16":
            number = self._convert(number, "float32", op)
        return number if op.inputs[0].dtype == "bool" else self._round(number, op)

    def _wrapped(self, number: int, dtype: str, op: Op) -> int:
        """The value of an int32's low bits, read as a dtype that is narrower than a byte."""
        least, most = integer_range(dtype)
        raised = self._with_scalar("BitwiseAnd", self._with_scalar("Sub", number, least, op), most - least, op)
        return self._with_scalar("Add", raised, least, op)

    def _with_scalar(self, name: str, number: int, scalar: int, op: Op) -> int:
        operand = self.draft.add(Step("scalar", "int32", (), Scalar(scalar, (op, name))))
        return self.draft.add(Step(name, "int32", (number, operand)), op)

    def _power(self, op: Op, at: Index) -> Rule:
        exponent = op.inputs[1].value
        if exponent is None or exponent.ndim or exponent not in (1, 2, 3):
            return (yield from self._elementwise(op, at))
        result = base = (yield from self._operands(op, at))[0]
        for _ in range(int(exponent) - 1):
            result = self.draft.add(Step("Mul", self._dtype(base), (result, base)), op)
        return result

    def _reshape(self, op: Op, at: Index) -> Rule:
        return (yield op.inputs[0], at)

    def _broadcast_to(self, op: Op, at: Index) -> Rule:
        return (yield from self._operands(op, at))[0]

    def _rearranged(self, op: Op, at: Index) -> Rule:
        return (yield op.inputs[0], self._remap(at, index.viewed(op)))

    def _root_only(self, op: Op, at: Index) -> Rule:
        raise NotFusible

    def _gather(self, op: Op, at: Index) -> Rule:
        (x, indices), axis, shape = op.inputs, op.attributes["axis"], op.output.shape
        strides, picked = dense_strides(x.shape), len(indices.shape)
        around = self._remap(at, index.strided(shape, strides[:axis] + (0,) * picked + strides[axis + 1 :]))
        among = self._remap(at, index.broadcasting(shape, indices.shape + (1,) * (len(x.shape) - axis - 1)))
        place = Place(self._in_memory(x), x.dtype, around)
        choice, length = (yield indices, among), self._size(x.shape[axis], (op, "length"))
        if indices.dtype == "uint64":  # or a huge index would turn negative, and count from the end
            choice = self.draft.add(Step("Minimum", "uint64", (choice, self._convert(length, "uint64", op))), op)
        operands = (self._convert(choice, "int64", op), length, self._size(strides[axis], (op, "stride")))
        return self.draft.add(Step("gather", computed_in(x.dtype), operands, place), op)

    def _window(self, op: Op, at: Index) -> Rule:
        """Also a `Position`, which is a window onto no buffer."""
        within = self._remap(at, index.viewed(op))
        buffer, dtype = self._in_memory(op.inputs[0]) if op.name == "Window" else None, op.output.dtype
        place = Place(buffer, dtype, within, op.attributes["offset"])
        yield from ()
        return self.draft.add(Step("load" if buffer else "position", computed_in(dtype), (), place), op)

    def _one_hot(self, op: Op, at: Index) -> Rule:
        (indices, on, off), axis, shape = op.inputs, op.attributes["axis"], op.output.shape
        among = self._remap(at, index.broadcasting(shape, (*indices.shape[:axis], 1, *indices.shape[axis:])))
        along = self._remap(at, index.strided(shape, [int(other == axis) for other in range(len(shape))]))
        dtype = "int64" if indices.dtype.endswith("64") else "int32"
        choice = self._convert((yield indices, among), dtype, op)
        position = self.draft.add(Step("position", dtype, (), Place(None, dtype, along)), op)
        hot = self.draft.add(Step("Equal", "bool", (choice, position)), op)
        return self.draft.add(Step("Select", computed_in(on.dtype), (hot, (yield on, ()), (yield off, ()))), op)

    def _claim(self, op: Op, at: Index) -> None:
        """Check that a reduction or product is wanted just as this nest can make it."""
        domain = Domain.of(op)
        elsewhere = op in self._scope.claimed and op not in self.claims
        if elsewhere and op.output not in self._scope.temporaries:
            raise NotFusible
        plain = self._domain == Domain(self._domain.size) and not self.draft.stores
        if plain and domain.index_of(self._root.size) is not None:
            raise WantsDomain(op)
        if domain != self._domain or at != domain.index_of(op.output.size):
            raise NotFusible
        self.claims.add(op)

    def _reduction(self, op: Op, at: Index) -> Rule:
        x, combiner = op.inputs[0], PRIMITIVES[op.name].combiner
        if x.size == 0 and combiner:
            return self._constant(identity(combiner, x.dtype), op.output)
        if x.size == op.output.size:
            return (yield x, at)
        self._claim(op, at)
        return self.draft.add(Step(op.name, computed_in(x.dtype), ((yield x, index.flat(x.size)),)), op)

    def _scan(self, op: Op, at: Index) -> Rule:
        x = op.inputs[0]
        if x.shape[op.attributes["axis"]] == 1:
            return (yield x, at)
        self._claim(op, at)
        return self.draft.add(Step(op.name, computed_in(x.dtype), ((yield x, at),)), op)

    def _product(self, op: Op, at: Index) -> Rule:
        self._claim(op, at)
        if op.name in ATTENTIONS:
            sources, self.draft.attention = attention_operands(op, self._scope.producers)
        else:
            sources, self.draft.geometry = factors(op, self._scope.producers)
        self.draft.factors = tuple(map(self._in_memory, sources))
        yield from ()
        return self.draft.add(Step("product", computed_in(op.output.dtype)), op)


_KIND_RULES: dict[Kind, Callable[[Fusion, Op, Index], Rule]] = {
    Kind.ELEMENTWISE: Fusion._elementwise,
    Kind.VIEW: Fusion._rearranged,
    Kind.JOIN: Fusion._root_only,
    Kind.SCATTER: Fusion._root_only,
    Kind.SORT: Fusion._root_only,
    Kind.SCAN: Fusion._scan,
    Kind.LOOKUP: Fusion._gather,
    Kind.REDUCTION: Fusion._reduction,
    Kind.PRODUCT: Fusion._product,
}
_RULES: dict[str, Callable[[Fusion, Op, Index], Rule]] = {
    "Cast": Fusion._cast,
    "Pow": Fusion._power,
    "Reshape": Fusion._reshape,
    "BroadcastTo": Fusion._broadcast_to,
    "OneHot": Fusion._one_hot,
    "Window": Fusion._window,
    "Position": Fusion._window,
}
