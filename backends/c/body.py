"""Writes the C function for one pass: loops over a tile's rows and columns, a vector of columns at a time."""

from collections.abc import Sequence
from enum import Flag, auto

from kernelyard.backends.c.isa import Isa
from kernelyard.backends.c.schedule import NO_AXIS, Pass, Schedule
from kernelyard.backends.c.specialise import FixedNumbers
from kernelyard.backends.c.spellings import spell
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.meanings import identity
from kernelyard.backends.loops.kernel import (
    NO_BUFFER,
    SCATTERING,
    SCATTERS,
    Nest,
    Store,
    Value,
    combiner,
    copied_by,
    running,
)
from kernelyard.lazy import NamedTuple

# A loop of more values than this hides the cost of masking, and a copy for the tail would only slow the compiler.
_MOST_VALUES_COPIED = 24
# One of 64-bit elements goes through memory, and so counts as several.
_WIDE, _WIDE_VALUE = ("const ky_int64 ", "const ky_uint64 "), 12
_MOST_STREAMS_DOWN = 3
# The shortest loops would spend most of their time waiting for a total or, with narrow vectors, counting.
_MOST_VALUES_UNROLLED, _UNROLLING = 3, 4
_DENSE = ("KY_READ", "KY_WRITE")
_FOLDS = {"ReduceSum": "ky_fold_sum", "ReduceMax": "ky_fold_max", "ReduceMin": "ky_fold_min"}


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
    return combiner(value.op) or running(value.op) or SCATTERS.get(value.op, "")


def identity_bits(value: Value, dtype: str) -> int:
    """What a reduction starts from, as a signed integer."""
    return int.from_bytes(identity(_repeated(value), dtype).tobytes(), "little", signed=True)


def _start(value: Value) -> str:
    return f"ky_decode_{value.dtype}(ky_splat_int{8 * ITEMSIZE[value.dtype]}({identity_bits(value, value.dtype):#x}))"


def _typed(dtype: str) -> str:
    return f"{dtype}, {8 * ITEMSIZE[dtype]}"


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def _over_columns(lines: list[str], masked: bool, turn: Sequence[str] = ()) -> list[str]:
    """One loop whose last vector may be partial or, unless `masked`: unrolled turns, whole vectors, and the rest."""
    if masked:
        loop = "for (int64_t column = 0; column < columns; column += KY_LANES)"
        return _block(loop, ["const int n = ky_lanes(columns - column);", *lines])
    whole = "enum { n = KY_LANES };"
    several = _block(f"for (const int64_t end = columns & -({_UNROLLING} * KY_LANES); column < end;)", [whole, *turn])
    return [
        "int64_t column = 0;",
        *(several if turn else ()),
        *_block("for (const int64_t end = columns & -KY_LANES; column < end; column += KY_LANES)", [whole, *lines]),
        *_block("if (column < columns)", ["const int n = columns - column;", *lines]),
    ]


class Body:
    """Each statement goes in the outermost loop that it can. `slots` is extended with those that the pass uses."""

    def __init__(self, nest: Nest, plan: Schedule, sweep: Pass, isa: Isa, slots: dict[Slot, int]) -> None:
        self.operands: dict[Operand, int] = {}
        self._nest, self._pass, self._isa, self._slots = nest, sweep, isa, slots
        self._row_axis = NO_AXIS if sweep.kept else plan.row_axis
        self._column_axis = plan.kept_axis if sweep.kept else len(nest.axes) - 1
        self._columns_kept = sweep.kept or nest.axes[-1] == "k"
        self._inner = Varies.BY_ROW if self._goes_down() else Varies.BY_COLUMN
        self._stepping: dict[int, None] = {}
        self._totals: dict[str, Value] = {}
        self._varies: dict[int, Varies] = {}
        self._copies_rows = False
        self._top: list[str] = []
        self._before: list[str] = []
        self._inside: list[str] = []
        self._after: list[str] = []
        for number in sweep.values:
            if nest.values[number].op not in SCATTERING:
                self._define(number, nest.values[number])
        for number in sweep.accumulated:
            self._accumulate(number, nest.values[number])
        for number in sweep.saved:
            dtype = nest.values[number].dtype
            self._inside.append(f"ky_store({_typed(dtype)}, {self._slot(number, dtype)}, v{number}, n);")
        for store in sweep.stores:
            if nest.values[store.value].op in SCATTERS:
                self._scatter(store, nest.values[store.value])
                continue
            if nest.values[store.value].op == "put":
                self._put(store, nest.values[store.value])
                continue
            if nest.values[store.value].op == "sort":
                self._sort(store, nest.values[store.value])
                continue
            dtype = nest.accesses[store.access].dtype
            at = self._address(
                self._access("KY_WRITE", store.access), dtype, self._moves(store.access) | Varies.BY_COLUMN
            )
            ahead = f"__builtin_prefetch({at} + KY_AHEAD); " * self._copies_rows
            self._inside.append(f"{ahead}ky_store({_typed(dtype)}, {at}, v{store.value}, n);")

    def _goes_down(self) -> bool:
        """With rows as the inner loop, totals stay in registers, but each operand is as many streams as rows."""
        sweep, nest = self._pass, self._nest
        if sweep.kept or not self._columns_kept or "s" in nest.axes:
            return not sweep.kept and "s" in nest.axes
        loads = [nest.values[number].source for number in sweep.values if nest.values[number].op == "load"]
        streams = sum(self._moves(access) is Varies.ALWAYS for access in loads)
        return bool(sweep.accumulated) and not sweep.stores and streams <= _MOST_STREAMS_DOWN

    def lines(self, known: FixedNumbers | None = None) -> list[str]:
        """The function's statements; with the nest's numbers, a copy for those comes first."""
        if self._only_copies():
            return [f"ky_copy_tile(tile, {next(iter(self.operands)).size});"]
        head = ["const int64_t rows = tile->rows, columns = tile->columns, *const scalars = tile->scalars;"]
        head += [f"char *p{k} = tile->operands[{k}].at;" for k in self.operands.values()]
        if known and not self._pass.kept:
            width = f"static const int64_t columns = {known.width};"
            special = [width, *self._loops(False, self._known_steps(known)), "return;"]
            head += _block(f"if (columns == {known.width})", special)
        length = sum(_WIDE_VALUE if line.startswith(_WIDE) else 1 for line in self._inside)
        hidden = self._inner is Varies.BY_ROW or length > _MOST_VALUES_COPIED
        return [*head, *self._loops(self._pass.kept or (self._isa.masks and hidden), {})]

    def _only_copies(self) -> bool:
        dtypes = {self._nest.accesses[operand.number].dtype for operand in self.operands if operand.role in _DENSE}
        roles = tuple(operand.role for operand in self.operands)
        return roles == _DENSE and len(self._pass.values) == len(dtypes) == 1 and not self._pass.kept

    def _known_steps(self, known: FixedNumbers) -> dict[int, int]:
        """The bytes from row to row, of the operands that are not staged."""
        return {
            k: known.strides[operand.number][self._row_axis] * operand.size
            for operand, k in self.operands.items()
            if k in self._stepping and operand.role in _DENSE and known.strides[operand.number][-1] == 1
        }

    def _loops(self, masked: bool, steps: dict[int, int]) -> list[str]:
        rows = "for (int64_t row = 0; row < rows; row++)"
        if self._inner is Varies.BY_ROW:
            return [*self._top, *_over_columns([*self._before, *_block(rows, self._inside), *self._after], masked)]
        loops = [*self._before, *_over_columns(self._inside, masked, self._turn()), *self._after]
        loops += [f"p{k} += {steps.get(k, f'tile->operands[{k}].row')};" for k in self._stepping]
        return [*self._top, *(loops if self._pass.kept else _block(rows, loops))]

    def _turn(self) -> list[str]:
        """Several vectors of a very short loop. They have their own total, and so do not wait for the last ones."""
        if len(self._inside) > _MOST_VALUES_UNROLLED or (self._isa.masks and not self._totals):
            return []
        copies = ["{", *(f"    {line}" for line in self._inside), "}", "column += KY_LANES;"] * _UNROLLING
        for total, value in self._totals.items():
            aside = f"const ky_{value.dtype} before_{total} = {total}; {total} = {_start(value)};"
            copies = [aside, *copies, self._combine(value, total, f"before_{total}", value.dtype)]
        return copies

    def _cursor(self, operand: Operand) -> int:
        return self.operands.setdefault(operand, len(self.operands))

    def _access(self, role: str, number: int) -> int:
        buffer, dtype, _ = self._nest.accesses[number]
        return self._cursor(Operand(role, 1 if buffer == NO_BUFFER else ITEMSIZE[dtype], buffer, number))

    def _moves(self, access: int) -> Varies:
        steps = self._nest.accesses[access].steps
        by_row = self._row_axis != NO_AXIS and steps[self._row_axis] != "0"
        by_column = self._column_axis != NO_AXIS and steps[self._column_axis] != "0"
        return Varies(by_row * Varies.BY_ROW.value + by_column * Varies.BY_COLUMN.value)

    def _address(self, cursor: int, dtype: str | None, varies: Varies) -> str:
        """Columns are dense, unless no dtype is given. Where rows are the outer loop, the pointer steps with them."""
        at = f"p{cursor}"
        if Varies.BY_ROW in varies and (self._pass.kept or self._inner is Varies.BY_ROW):
            at += f" + row * tile->operands[{cursor}].row"
        elif Varies.BY_ROW in varies:
            self._stepping[cursor] = None
        step = ITEMSIZE[dtype] if dtype else f"tile->operands[{cursor}].column"
        return f"{at} + column * {step}" if Varies.BY_COLUMN in varies else at

    @property
    def _by_kept(self) -> Varies:
        return Varies.BY_COLUMN if self._columns_kept else Varies.BY_ROW

    def _slot(self, number: int, dtype: str, partial: bool = False, varies: Varies = Varies.NEVER) -> str:
        return self._address(self._slot_cursor(number, dtype, partial), dtype, varies | self._by_kept)

    def _slot_cursor(self, number: int, dtype: str, partial: bool) -> int:
        place = self._slots.setdefault(Slot(number, partial), len(self._slots))
        return self._cursor(Operand("KY_PARTIAL" if partial else "KY_SLOT", ITEMSIZE[dtype], NO_BUFFER, place))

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
        self._lines_for(varies).append(f"const ky_{value.dtype} v{number} = {expression};")

    def _lines_for(self, varies: Varies) -> list[str]:
        return self._inside if self._inner in varies else self._before if varies else self._top

    def _computed(self, value: Value) -> tuple[Varies, str]:
        names = [f"v{operand}" for operand in value.operands]
        last = self._nest.values[value.operands[-1]]
        return Varies.NEVER, spell(value.op, names, last.dtype, value.dtype, last.op == "scalar")

    def _scalar(self, value: Value) -> tuple[Varies, str]:
        return Varies.NEVER, self._read(value.dtype, f"scalars + {value.source}", Varies.NEVER)

    def _load(self, value: Value) -> tuple[Varies, str]:
        moves, dtype = self._moves(value.source), self._nest.accesses[value.source].dtype
        cursor = self._access("KY_READ" if Varies.BY_COLUMN in moves else "KY_AS_IS", value.source)
        at = self._address(cursor, dtype, moves)
        if self._inner is Varies.BY_ROW and moves is Varies.ALWAYS:
            # The processor does not foresee this order, so the same place in the next tile is asked for.
            self._inside.append(f"__builtin_prefetch({at} + rows * tile->operands[{cursor}].row, 0, 2);")
        return moves, self._read(dtype, at, moves)

    def _product(self, value: Value) -> tuple[Varies, str]:
        at = self._address(self._cursor(Operand("KY_PRODUCT", 4, NO_BUFFER, 0)), value.dtype, Varies.ALWAYS)
        return Varies.ALWAYS, self._read(value.dtype, at, Varies.ALWAYS)

    def _position(self, value: Value) -> tuple[Varies, str]:
        moves, cursor, dtype = self._moves(value.source), self._access("KY_AS_IS", value.source), value.dtype
        first = f"ky_splat_{dtype}((int64_t)({self._address(cursor, None, moves)}))"
        step = f"ky_splat_{dtype}(tile->operands[{cursor}].column)"
        return moves, f"{first} + ky_convert(KY_LANE_NUMBERS, ky_{dtype}) * {step}"

    def _gather(self, value: Value) -> tuple[Varies, str]:
        access, cursor = self._nest.accesses[value.source], self._access("KY_AS_IS", value.source)
        moves, typed = self._moves(value.source) | Varies.BY_COLUMN, _typed(access.dtype)
        adjacent = self._column_axis != NO_AXIS and access.steps[self._column_axis] == "1"
        names, chosen = [f"v{operand}" for operand in value.operands], self._varies[value.operands[0]]
        if not adjacent or Varies.BY_COLUMN in chosen:
            at, step = self._address(cursor, None, moves), f"tile->operands[{cursor}].column"
            return moves, f"ky_gather({typed}, {at}, {step}, {', '.join(names)}, n)"
        varies, row, size = moves & Varies.BY_ROW, f"row{len(self._varies)}", ITEMSIZE[access.dtype]
        where = f"{self._address(cursor, None, varies)}, {', '.join(f'{it}[0]' for it in names)} * {size}"
        self._top.append(f"const char *{row} = 0;")
        self._lines_for(varies | chosen).append(f"KY_CHOOSE_ROW({row}, {where});")
        self._copies_rows |= self._inner is Varies.BY_COLUMN and not self._pass.kept
        return moves, f"ky_load_chosen({typed}, {row}, column * {size}, n)"

    def _combine(self, value: Value, total: str, other: str, dtype: str) -> str:
        combined = spell(_repeated(value), [total, "other"], dtype, dtype)
        return f"{{ const ky_{dtype} other = {other}; {total} = {combined}; }}"

    def _accumulate(self, number: int, value: Value) -> None:
        dtype, wide, total, term = value.dtype, partial_dtype(value), f"total{number}", f"v{value.operands[0]}"
        start = _start(value)
        at = self._slot(number, wide, partial=True)
        if self._columns_kept and self._inner is Varies.BY_COLUMN:
            self._inside += self._deposit(value, at, term)
            return
        self._before.append(f"ky_{dtype} {total} = {start};")
        if self._columns_kept:
            self._inside.append(self._combine(value, total, term, dtype))
            self._after += self._deposit(value, at, total)
            return
        self._totals[total] = value
        self._inside.append(self._combine(value, total, f"ky_first({dtype}, n, {term}, {start})", dtype))
        if dtype == "float32" and value.op in _FOLDS:
            self._after.append(f"{_FOLDS[value.op]}({at}, {total});")
            return
        for bit in reversed(range(self._isa.lanes.bit_length() - 1)):
            self._after.append(self._combine(value, total, f"ky_swap_lanes({total}, {1 << bit})", dtype))
        self._after.append(self._combine(value, total, self._read(dtype, at, Varies.BY_ROW), dtype))
        self._after.append(f"*(int{8 * ITEMSIZE[dtype]}_t *)({at}) = ky_encode_{dtype}({total})[0];")

    def _deposit(self, value: Value, at: str, name: str) -> list[str]:
        """Combine a vector with the partial results of its columns."""
        if partial_dtype(value) != value.dtype:
            return [f"ky_add_to_wide({at}, {name});"]
        typed = _typed(value.dtype)
        return [
            f"{{ ky_{value.dtype} all = ky_load({typed}, {at}, KY_LANES);",
            f"  {self._combine(value, 'all', name, value.dtype)}",
            f"  ky_store({typed}, {at}, all, KY_LANES); }}",
        ]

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
        cursor, size, typed = self._access("KY_AS_IS", store.access), ITEMSIZE[value.dtype], _typed(value.dtype)
        if self._pass.kept:
            pattern = int.from_bytes(identity(_repeated(value), value.dtype).tobytes() * (8 // size), "little")
            rows = f"{length}[0], {stride}[0] * {size}, columns * {size}"
            self._top.append(f"ky_fill_rows(p{cursor}, {rows}, {pattern:#x});")
            return
        at = f"{self._address(cursor, value.dtype, Varies.BY_COLUMN)} + segment * {stride}[0] * {size}"
        new = spell(_repeated(value), ["old", term], value.dtype, value.dtype)
        lines = [f"const ky_{value.dtype} old = ky_load({typed}, {at}, n);", f"ky_store({typed}, {at}, {new}, n);"]
        self._inside.append(f"const int64_t segment = {index}[0];")
        self._inside += _block(f"if (segment >= 0 && segment < {length}[0])", lines)

    def _put(self, store: Store, value: Value) -> None:
        term, index, length, stride, *fill = (f"v{operand}" for operand in value.operands)
        cursor, dtype = self._access("KY_AS_IS", store.access), self._nest.accesses[store.access].dtype
        pitch = f"{stride}[0] * {ITEMSIZE[dtype]}"
        at = f"{self._address(cursor, dtype, Varies.BY_COLUMN)} + segment * {pitch}"
        if not self._pass.kept:
            self._inside.append(f"const int64_t segment = {index}[0];")
            head = f"if (segment >= 0 && segment < {length}[0])"
        elif (base := copied_by(value)) is None:
            head, [term] = f"for (int64_t segment = 0; segment < {length}[0]; segment++)", fill
        else:
            rows = f"{length}[0], {pitch}, columns * {ITEMSIZE[dtype]}"
            self._top.append(f"ky_copy_rows(p{cursor}, p{self._access('KY_AS_IS', base)}, {rows});")
            return
        self._inside += _block(head, [f"ky_store({_typed(dtype)}, {at}, {term}, n);"])

    def _sort(self, store: Store, value: Value) -> None:
        keys, length, count = value.operands
        cursors = (self._access("KY_AS_IS", access) for access in (store.access, self._nest.values[keys].source))
        rows = ", ".join(f"p{k} + (column + lane) * tile->operands[{k}].column" for k in cursors)
        self._inside.append(f"for (int lane = 0; lane < n; lane++) ky_sort({rows}, v{length}[0], v{count}[0]);")

    def _finish(self, number: int, value: Value) -> str:
        """Combine a reduction's partial results, which are the rows of a kept pass."""
        wide, total = partial_dtype(value), f"total{number}"
        if wide != value.dtype:
            at = self._slot(number, wide, True)
            return f"ky_sum_of_parts({at}, rows, tile->operands[{self._slot_cursor(number, wide, True)}].row)"
        first, next_ = (
            f"ky_load({_typed(wide)}, {self._slot(number, wide, True, varies)}, KY_LANES)"
            for varies in (Varies.NEVER, Varies.BY_ROW)
        )
        self._inside.append(f"ky_{wide} {total} = {first};")
        self._inside.append(f"for (int64_t row = 1; row < rows; row++) {self._combine(value, total, next_, wide)}")
        return total


_SOURCES = {
    "scalar": Body._scalar,
    "load": Body._load,
    "product": Body._product,
    "position": Body._position,
    "gather": Body._gather,
}
