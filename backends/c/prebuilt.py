"""The libraries that were compiled when kernelyard was installed, and when one may stand in for a compile."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from xxhash import xxh3_64_hexdigest

from kernelyard.backends.api import Library
from kernelyard.backends.base.files import read_if_plain
from kernelyard.backends.c.isa import BASELINE, Isa
from kernelyard.backends.c.libraries import RECIPES, STANDALONE
from kernelyard.backends.c.toolchain import COMMON_FLAGS, NATIVE, Toolchain
from kernelyard.lazy import NamedTuple

FOLDER = NATIVE / "prebuilt"

_INCLUDE = re.compile(rb'#\s*include\s*"([^"]+)"')
_GLIBC = re.compile(rb"\0GLIBC_(\d+)\.(\d+)")


class LibrarySource(NamedTuple):
    """What the compiler is given, to make a library for an instruction set."""

    library: Library
    isa: Isa

    @classmethod
    def of(cls, library: Library, isa: Isa) -> Self:
        return cls(library, replace(BASELINE, machine=isa.machine) if library == STANDALONE else isa)

    @property
    def text(self) -> str:
        return "".join(f'#include "{file}"\n' for file in RECIPES[self.library].files)

    @property
    def flags(self) -> tuple[str, ...]:
        return (*COMMON_FLAGS, "-O2", "-pthread", *self.isa.flags)

    @property
    def stem(self) -> str:
        """What the names of its prebuilt files start with, whatever they were made from."""
        return f"{self.library.name}.{self.isa.machine}-{self.isa.name}."

    def digest(self) -> str:
        """Of its flags, the kind of C library, and the files that it may include."""
        files, unread = dict[str, str](), list(RECIPES[self.library].files)
        while unread:
            if (name := unread.pop()) not in files:
                text = read_if_plain(NATIVE / name) or b""
                files[name] = xxh3_64_hexdigest(text)
                unread += map(os.fsdecode, _INCLUDE.findall(text))
        return xxh3_64_hexdigest(ascii([self.text, self.flags, bool(_glibc()), files]).encode())

    def prefix(self, identity: str | None) -> str:
        """The same, for those made from today's source: by the compiler with this identity, or else by any."""
        return f"{self.stem}{self.digest()}.{xxh3_64_hexdigest(identity.encode()) if identity else ''}"


def suffix(code: bytes) -> str:
    """How the name of a file with these contents ends."""
    return f".{xxh3_64_hexdigest(code)}.so"


def read(folder: Path, prefix: str) -> bytes | None:
    """The code in a file whose name starts so, if it is whole, and this machine's C library has all that it needs."""
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):  # noqa: PTH208
            code = read_if_plain(folder / name) if name.startswith(prefix) else None
            if code and name.endswith(suffix(code)) and _has_its_symbols(code):
                return code
    return None


def find(library: Library, isa: Isa, toolchain: Toolchain, identity: str) -> bytes | None:
    """Any compiler's work stands in for the usual one's. Whoever chooses another wants its flags and its C library."""
    is_usual = toolchain == Toolchain.usual(toolchain.machine) and toolchain.is_one_binary()
    return read(FOLDER, LibrarySource.of(library, isa).prefix(None if is_usual else identity))


def _glibc() -> tuple[int, ...]:
    """Its version here; empty under another C library."""
    try:
        return tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]))
    except (OSError, ValueError):
        return ()


def _has_its_symbols(code: bytes) -> bool:
    """Loading it would tell too, but that runs instructions which this CPU may lack."""
    here = _glibc()
    return all((int(major), int(minor)) <= here for major, minor in _GLIBC.findall(code))
