"""Writes a shared library of one function and some data, with no compiler or linker.

The function only passes its argument on, with the data's address, to a function of another library.
"""

import platform
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Self

from kernelyard.backends.base.errors import SetupError
from kernelyard.lazy import NamedTuple

_PAGE = 1 << 16  # the largest that either kind of processor is run with
HEADER, SEGMENT, SYMBOL, RELOCATION = (
    struct.Struct(it) for it in ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<QQq")
)
LOAD, DYNAMIC, STACK = 1, 2, 0x6474E551
READ, WRITE, EXECUTE = 4, 2, 1
NEEDED, HASH, STRTAB, SYMTAB, RELA, RELASZ, RELAENT, STRSZ, SYMENT = 1, 4, 5, 6, 7, 8, 9, 10, 11
GLOBAL, FUNCTION = 0x10, 2
_CODE_AT, _CODE_BYTES = 320, 16


class Address(int):
    """A word for the system's loader to fill in: where a symbol is or, with none, so many bytes into the data."""

    symbol: str

    def __new__(cls, offset: int = 0, symbol: str = "") -> Self:
        self = super().__new__(cls, offset)
        self.symbol = symbol
        return self


def _x86_64(data: int, target: int) -> bytes:
    """lea data(%rip), %rsi; jmp *target(%rip)"""
    return b"\x48\x8d\x35" + struct.pack("<i", data - 7) + b"\xff\x25" + struct.pack("<i", target - 13)


def _aarch64(data: int, target: int) -> bytes:
    """adr x1, data; ldr x16, target; br x16"""
    return struct.pack("<3I", 0x10000001 | data // 4 << 5, 0x58000010 | (target - 4) // 4 << 5, 0xD61F0200)


class Machine(NamedTuple):
    number: int
    absolute: int
    relative: int
    imports: tuple[int, int]
    """The relocations of a GOT and of a PLT."""
    page: int
    code: Callable[[int, int], bytes]
    """Given the distances to the data, and to the word that holds the other function's address."""


MACHINES = {
    "x86_64": Machine(62, 1, 8, (6, 7), 1 << 12, _x86_64),
    "aarch64": Machine(183, 257, 1027, (1025, 1026), _PAGE, _aarch64),
}


def padded(data: bytes, multiple: int = 64) -> bytes:
    """With zeros at its end, up to a multiple of so many bytes."""
    return data + bytes(-len(data) % multiple)


def shared_library(symbol: str, target: str, words: Sequence[int], rest: bytes, needed: Sequence[str]) -> bytes:
    """A library in which `symbol(x)` is `target(x, data)`, where the data is the words and then the rest.

    The data is writable, and aligned to 64 bytes. Symbols are found in the `needed` files, which lie beside this one.
    """
    if (machine := MACHINES.get(platform.machine())) is None:
        raise SetupError(f"libraries can be written for {' and '.join(MACHINES)}, but this is {platform.machine()}")
    # The file: headers and code; then, mapped a page further on and writable, the target's address, data and tables.
    words = [*[0] * 7, Address(symbol=target), *words]
    words_at = _PAGE + _CODE_AT + 64
    data_at = words_at + 64
    addresses = [(words_at + 8 * place, it) for place, it in enumerate(words) if isinstance(it, Address)]
    imported = dict.fromkeys(it.symbol for _, it in addresses if it.symbol)
    numbers = {name: number for number, name in enumerate(imported, 2)}
    files = [f"$ORIGIN/{name}" for name in needed]

    strings, offsets = b"\0", {}
    for text in (symbol, *imported, *files):
        offsets[text], strings = len(strings), strings + text.encode() + b"\0"
    symbols = [bytes(SYMBOL.size), SYMBOL.pack(offsets[symbol], GLOBAL | FUNCTION, 0, 1, _CODE_AT, _CODE_BYTES)]
    symbols += [SYMBOL.pack(offsets[name], GLOBAL, 0, 0, 0, 0) for name in imported]
    relocations = b"".join(
        RELOCATION.pack(at, numbers[it.symbol] << 32 | machine.absolute, it)
        if it.symbol
        else RELOCATION.pack(at, machine.relative, data_at + it)
        for at, it in addresses
    )
    one_bucket = array("I", [1, len(symbols), 1, *[0] * len(symbols)]).tobytes()

    body = padded(array("q", words).tobytes() + rest)
    tags = [(NEEDED, offsets[file]) for file in files]
    tags += [(STRSZ, len(strings)), (SYMENT, SYMBOL.size), (RELASZ, len(relocations)), (RELAENT, RELOCATION.size)]
    for tag, table in ((HASH, one_bucket), (STRTAB, strings), (SYMTAB, b"".join(symbols)), (RELA, relocations)):
        tags.append((tag, words_at + len(body)))
        body += padded(table, 8)
    dynamic = array("q", [number for pair in (*tags, (0, 0)) for number in pair]).tobytes()

    def segment(kind: int, access: int, at: int, size: int, alignment: int) -> bytes:
        return SEGMENT.pack(kind, access, max(at - _PAGE, 0), at, at, size, size, alignment)

    segments = [
        segment(LOAD, READ | EXECUTE, 0, _CODE_AT + _CODE_BYTES, _PAGE),
        segment(LOAD, READ | WRITE, words_at, len(body) + len(dynamic), _PAGE),
        segment(DYNAMIC, READ | WRITE, words_at + len(body), len(dynamic), 8),
        segment(STACK, READ | WRITE, 0, 0, 16),
    ]
    sizes = (HEADER.size, SEGMENT.size, len(segments))
    header = HEADER.pack(b"\x7fELF\2\1\1", 3, machine.number, 1, 0, HEADER.size, 0, 0, *sizes, 0, 0, 0)
    code = machine.code(data_at - _CODE_AT, data_at - 8 - _CODE_AT)
    return padded(header + b"".join(segments), _CODE_AT) + padded(code) + body + dynamic
