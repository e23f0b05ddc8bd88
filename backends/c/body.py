"""Writes the C function for one pass: loops over a tile's rows and columns, a vector of columns at a time."""

from enum import Flag, auto
from typing import NamedTuple

from kernelyard.backends.c.isa import Isa
from kernelyard.backends.c.schedule import NO_AXIS, Pass, Schedule
from kernelyard.backends.c.spellings import spell
from kernelyard.backends.c.twin import Known
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.meanings import identity
from kernelyard.backends.loops.kernel import NO_BUFFER, Nest, Store, Value, combiner, running


class Operand(NamedTuple):
    """A `ky_operand`."""

    role: str
    size: int
    buffer: int
    number: int


class Slot(NamedTuple):
    """Scratch for a value, or with `partial` for a reduction under way."""

    value: int
    partial: bool


class Varies(Flag):
    NEVER = 0
    BY_ROW = auto()
    BY_COLUMN = auto()
    ALWAYS = BY_ROW | BY_COLUMN


def partial_dtype(value: Value) -> str:
    """Partial sums are kept in float64, so a long sum is as accurate as a short one."""
    return "float64" if value.op in ("ReduceSum", "CumSum") and value.dtype == "float32" else value.dtype


def _repeated(value: Value) -> str:
    return combiner(value.op) or running(value.op) or ""


def identity_bits(value: Value, dtype: str) -> int:
    """What a reduction starts from, as a signed integer."""
    return int.from_bytes(identity(_repeated(value), dtype).tobytes(), "little", signed=True)


def _typed(dtype: str) -> str:
    return f"{dtype}, {8 * ITEMSIZE[dtype]}"


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def _over_columns(lines: list[str], masked: bool) -> list[str]:
    """One loop whose last vector may be partial or, unless `masked`, whole vectors and then the rest."""
    if masked:
        loop = "for (int64_t column = 0; column < columns; column += KY_LANES)"
        return _block(loop, ["const int n = ky_lanes(columns - column);", *lines])
    return [
        "int64_t column = 0;",
        *_block("for (; column + KY_LANES <= columns; column += KY_LANES)", ["enum { n = KY_LANES };", *lines]),
        *_block("if (column < columns)", ["const int n = columns - column;", *lines]),
    ]


class Body:
    """Each statement goes in the outermost loop that it can. `slots` is extended with those that the pass uses."""

    def __init__(self, nest: Nest, plan: Schedule, sweep: Pass, isa: Isa, slots: dict[Slot, int]) -> None:
        self.operands: dict[Operand, str] = {}
        self._nest, self._pass, self._isa, self._slots = nest, sweep, isa, slots
        self._row_axis = NO_AXIS if sweep.kept else plan.row_axis
        self._column_axis = plan.kept_axis if sweep.kept else len(nest.axes) - 1
        self._columns_kept = sweep.kept or nest.axes[-1] == "k"
        # Sums down the columns stay in registers if the rows are the inner loop.
        down = not sweep.kept and self._columns_kept and (sweep.accumulated or "s" in nest.axes)
        self._inner = Varies.BY_ROW if down else Varies.BY_COLUMN
        self._varies: dict[int, Varies] = {}
        self._top: list[str] = []
        self._before: list[str] = []
        self._inside: list[str] = []
        self._after: list[str] = []
        for number in sweep.values:
            if nest.values[number].op != "scatter":
                self._define(number, nest.values[number])
        for number in sweep.accumulated:
            self._accumulate(number, nest.values[number])
        for number in sweep.saved:
            dtype = nest.values[number].dtype
            self._inside.append(f"ky_store({_typed(dtype)}, {self._slot(number, dtype)}, v{number}, n);")
        for store in sweep.stores:
            if nest.values[store.value].op == "scatter":
                self._scatter(store, nest.values[store.value])
                continue
            dtype = nest.accesses[store.access].dtype
            at = self._address(
                self._access("KY_WRITE", store.access), dtype, self._moves(store.access) | Varies.BY_COLUMN
            )
            self._inside.append(f"ky_store({_typed(dtype)}, {at}, v{store.value}, n);")

    def lines(self, known: Known | None = None) -> list[str]:
        """The function's statements; with the nest's numbers, a copy for those comes first."""
        head = ["const int64_t rows = tile->rows, columns = tile->columns, *const scalars = tile->scalars;"]
        head += [f"const ky_cursor {name} = tile->operands[{k}];" for k, name in enumerate(self.operands.values())]
        if known and not self._pass.kept:
            special = [*self._constants(known), *self._loops(masked=False), "return;"]
            head += _block(f"if (columns == {known.width})", special)
        return [*head, *self._loops(self._isa.masks or self._pass.kept)]

    def _constants(self, known: Known) -> list[str]:
        scalars = "".join(f"{bits % 2**64:#x}, " for bits in known.scalars)
        lines = [f"static const int64_t columns = {known.width}, scalars[] = {{{scalars}0}};"]
        for k, (operand, name) in enumerate(self.operands.items()):
            strides = known.strides[operand.number] if operand.role in ("KY_READ", "KY_WRITE") else [0]
            if strides[-1] == 1 and self._row_axis != NO_AXIS:  # any other is staged
                lines.append(
                    f"const ky_cursor {name} = {{tile->operands[{k}].at, {strides[self._row_axis] * operand.size}}};"
                )
        return lines

    def _loops(self, masked: bool) -> list[str]:
        rows = "for (int64_t row = 0; row < rows; row++)"
        if self._inner is Varies.BY_ROW:
            return [*self._top, *_over_columns([*self._before, *_block(rows, self._inside), *self._after], masked)]
        loops = [*self._before, *_over_columns(self._inside, masked), *self._after]
        return [*self._top, *(loops if self._pass.kept else _block(rows, loops))]

    def _cursor(self, operand: Operand) -> str:
        return self.operands.setdefault(operand, f"p{len(self.operands)}")

    def _access(self, role: str, number: int) -> str:
        buffer, dtype, _ = self._nest.accesses[number]
        return self._cursor(Operand(role, 1 if buffer == NO_BUFFER else ITEMSIZE[dtype], buffer, number))

    def _moves(self, access: int) -> Varies:
        steps = self._nest.accesses[access].steps
        by_row = self._row_axis != NO_AXIS and steps[self._row_axis] != "0"
        by_column = self._column_axis != NO_AXIS and steps[self._column_axis] != "0"
        return Varies(by_row * Varies.BY_ROW.value + by_column * Varies.BY_COLUMN.value)

    def _address(self, cursor: str, dtype: str | None, varies: Varies) -> str:
        """Columns are dense, unless no dtype is given."""
        at = f"{cursor}.at + row * {cursor}.row" if Varies.BY_ROW in varies else f"{cursor}.at"
        return (
            f"{at} + column * {ITEMSIZE[dtype] if dtype else f'{cursor}.column'}" if Varies.BY_COLUMN in varies else at
        )

    @property
    def _by_kept(self) -> Varies:
        return Varies.BY_COLUMN if self._columns_kept else Varies.BY_ROW

    def _slot(self, number: int, dtype: str, partial: bool = False, varies: Varies = Varies.NEVER) -> str:
        place = self._slots.setdefault(Slot(number, partial), len(self._slots))
        cursor = self._cursor(Operand("KY_PARTIAL" if partial else "KY_SLOT", ITEMSIZE[dtype], NO_BUFFER, place))
        return self._address(cursor, dtype, varies | self._by_kept)

    def _read(self, dtype: str, at: str, varies: Varies) -> str:
        return (
            f"ky_load({_typed(dtype)}, {at}, n)"
            if Varies.BY_COLUMN in varies
            else f"ky_broadcast({_typed(dtype)}, {at})"
        )

    def _define(self, number: int, value: Value) -> None:
        if number in self._pass.recalled:
            varies = self._by_kept
            expression = self._read(value.dtype, self._slot(number, value.dtype), varies)
        elif self._pass.parked and number == self._pass.parked.value:
            varies, expression = self._load(Value("load", value.dtype, (), self._pass.parked.access))
        elif running(value.op):
            varies, expression = Varies.ALWAYS, self._scan(number, value)
        elif combiner(value.op):
            varies, expression = Varies.BY_COLUMN, self._finish(number, value)
        else:
            varies = Varies.NEVER
            for operand in value.operands:
                varies |= self._varies[operand]
            moves, expression = _SOURCES.get(value.op, Body._computed)(self, value)
            varies |= moves
        self._varies[number] = varies
        lines = self._inside if self._inner in varies else self._before if varies else self._top
        lines.append(f"const ky_{value.dtype} v{number} = {expression};")

    def _computed(self, value: Value) -> tuple[Varies, str]:
        names = [f"v{operand}" for operand in value.operands]
        return Varies.NEVER, spell(value.op, names, self._nest.values[value.operands[-1]].dtype, value.dtype)

    def _scalar(self, value: Value) -> tuple[Varies, str]:
        return Varies.NEVER, self._read(value.dtype, f"scalars + {value.source}", Varies.NEVER)

    def _load(self, value: Value) -> tuple[Varies, str]:
        moves, dtype = self._moves(value.source), self._nest.accesses[value.source].dtype
        cursor = self._access("KY_READ" if Varies.BY_COLUMN in moves else "KY_AS_IS", value.source)
        return moves, self._read(dtype, self._address(cursor, dtype, moves), moves)

    def _product(self, value: Value) -> tuple[Varies, str]:
        at = self._address(self._cursor(Operand("KY_PRODUCT", 4, NO_BUFFER, 0)), "float32", Varies.ALWAYS)
        return Varies.ALWAYS, self._read("float32", at, Varies.ALWAYS)

    def _position(self, value: Value) -> tuple[Varies, str]:
        moves, cursor, dtype = self._moves(value.source), self._access("KY_AS_IS", value.source), value.dtype
        first = f"ky_splat_{dtype}((int64_t)({self._address(cursor, None, moves)}))"
        return moves, f"{first} + ky_convert(KY_LANE_NUMBERS, ky_{dtype}) * ({dtype}_t){cursor}.column"

    def _gather(self, value: Value) -> tuple[Varies, str]:
        access, cursor = self._nest.accesses[value.source], self._access("KY_AS_IS", value.source)
        moves = self._moves(value.source) | Varies.BY_COLUMN
        adjacent = self._column_axis != NO_AXIS and access.steps[self._column_axis] == "1"
        function = (
            "ky_gather_run" if adjacent and Varies.BY_COLUMN not in self._varies[value.operands[0]] else "ky_gather"
        )
        names = ", ".join(f"v{operand}" for operand in value.operands)
        return (
            moves,
            f"{function}({_typed(access.dtype)}, {self._address(cursor, None, moves)}, {cursor}.column, {names}, n)",
        )

    def _combine(self, value: Value, total: str, other: str, dtype: str) -> str:
        combined = spell(_repeated(value), [total, "other"], dtype, dtype)
        return f"{{ const ky_{dtype} other = {other}; {total} = {combined}; }}"

    def _accumulate(self, number: int, value: Value) -> None:
        dtype, wide, total, term = value.dtype, partial_dtype(value), f"total{number}", f"v{value.operands[0]}"
        start = f"ky_decode_{dtype}(ky_splat_int{8 * ITEMSIZE[dtype]}({identity_bits(value, dtype):#x}))"
        at = self._slot(number, wide, partial=True)
        self._before.append(f"ky_{dtype} {total} = {start};")
        if self._columns_kept:
            self._inside.append(self._combine(value, total, term, dtype))
            self._after += [
                f"ky_{wide} all{number} = {spell('Cast', [total], dtype, wide)};",
                self._combine(value, f"all{number}", f"ky_load({_typed(wide)}, {at}, KY_LANES)", wide),
                f"ky_store({_typed(wide)}, {at}, all{number}, KY_LANES);",
            ]
            return
        self._inside.append(
            self._combine(value, total, f"ky_select_{dtype}(KY_LANE_NUMBERS < n, {term}, {start})", dtype)
        )
        for bit in reversed(range(self._isa.lanes.bit_length() - 1)):
            self._after.append(self._combine(value, total, f"ky_swap_lanes({total}, {1 << bit})", dtype))
        if value.op == "ReduceSum":
            self._after.append(f"*(__typeof__((ky_{wide}){{0}}[0]) *)({at}) += {total}[0];")
        else:
            self._after.append(self._combine(value, total, self._read(dtype, at, Varies.BY_ROW), dtype))
            self._after.append(f"*(int{8 * ITEMSIZE[dtype]}_t *)({at}) = ky_encode_{dtype}({total})[0];")

    def _scan(self, number: int, value: Value) -> str:
        """The running total passes from one tile to the next in a slot."""
        wide, total = partial_dtype(value), f"total{number}"
        at = self._slot(number, wide, partial=True)
        self._before.append(f"ky_{wide} {total} = ky_load({_typed(wide)}, {at}, KY_LANES);")
        self._inside.append(
            self._combine(value, total, spell("Cast", [f"v{value.operands[0]}"], value.dtype, wide), wide)
        )
        self._after.append(f"ky_store({_typed(wide)}, {at}, {total}, KY_LANES);")
        return spell("Cast", [total], wide, value.dtype)

    def _scatter(self, store: Store, value: Value) -> None:
        term, index, length, stride = (f"v{operand}" for operand in value.operands)
        start, typed = (
            self._address(self._access("KY_AS_IS", store.access), value.dtype, Varies.BY_COLUMN),
            _typed(value.dtype),
        )
        at = f"{start} + segment * {stride}[0] * {ITEMSIZE[value.dtype]}"
        if self._pass.kept:
            head, new = f"for (int64_t segment = 0; segment < {length}[0]; segment++)", f"(ky_{value.dtype}){{0}}"
        else:
            self._inside.append(f"const int64_t segment = {index}[0];")
            head, new = f"if (segment >= 0 && segment < {length}[0])", f"ky_load({typed}, {at}, n) + {term}"
        self._inside += _block(head, [f"ky_store({typed}, {at}, {new}, n);"])

    def _finish(self, number: int, value: Value) -> str:
        """Combine a reduction's partial results, which are the rows of a kept pass."""
        wide, total = partial_dtype(value), f"total{number}"
        first, next_ = (
            f"ky_load({_typed(wide)}, {self._slot(number, wide, True, varies)}, KY_LANES)"
            for varies in (Varies.NEVER, Varies.BY_ROW)
        )
        self._inside.append(f"ky_{wide} {total} = {first};")
        self._inside.append(f"for (int64_t row = 1; row < rows; row++) {self._combine(value, total, next_, wide)}")
        return spell("Cast", [total], wide, value.dtype)


_SOURCES = {
    "scalar": Body._scalar,
    "load": Body._load,
    "product": Body._product,
    "position": Body._position,
    "gather": Body._gather,
}
