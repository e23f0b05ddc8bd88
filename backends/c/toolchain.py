"""The C compiler: who it is, and what came of running it."""

import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from kernelyard.backends import process
from kernelyard.backends.base import Exhausted, Interrupted, Rejected
from kernelyard.backends.errors import SetupError
from kernelyard.backends.process import Limits

NATIVE = Path(__file__).parent / "native"
SOURCE_NAME = "kernels.c"

_ADVICE = "install gcc or clang, or set CC to one that works"
_ANSWER_SECONDS = 30
_MOST_WORDS = 2000
_OUT_OF_MEMORY = re.compile(r"out of memory|memory exhausted|Cannot allocate memory|bad_alloc|MemoryError")
_INTERRUPTED = re.compile(
    r"signal terminated program|terminated with signal|due to signal|unable to execute command: Killed"
    r"|No space left on device|Disk quota exceeded|Input/output error|Too many open files|temporarily unavailable"
)


@dataclass(frozen=True)
class Toolchain:
    """A compiler's command: a program, perhaps with arguments."""

    command: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> Self:
        """`CC`, or else the first of the usual names that exists."""
        text = os.environ.get("CC", "").strip() or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
        try:
            program, *arguments = [text] if shutil.which(text) else shlex.split(text)
        except ValueError as error:
            raise SetupError(f"CC is not a command ({error}): {text}") from None
        # The compiler runs in a scratch folder, where relative paths would mean something else.
        program = str(Path(program).absolute()) if "/" in program else program
        return cls((program, *(str(Path(word).absolute()) if _is_file(word) else word for word in arguments)))

    def identity(self) -> str:
        """The version and target that the compiler reports, and a digest of its command's files; no paths."""
        if not shutil.which(self.command[0]):
            raise SetupError(f"there is no C compiler {self.command[0]!r}; {_ADVICE}")
        version, machine = self._ask("--version"), self._ask("-dumpmachine")
        version = re.sub(r"^\S*cc\S* (?=\()", "", version)  # gcc starts with whatever name it was called by
        digest = xxhash.xxh3_64()
        for word in self.command:
            file = shutil.which(word) or word
            digest.update(xxhash.xxh3_128_digest(Path(file).read_bytes() if _is_file(file) else word.encode()))
        return f"{version} for {machine}, {digest.hexdigest()}"

    def _ask(self, flag: str) -> str:
        try:
            done = subprocess.run(
                [*self.command, flag],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=os.environ | {"LC_ALL": "C"},
                timeout=_ANSWER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"the C compiler does not run ({error}); {_ADVICE}") from None
        if done.returncode:
            raise self.broken(f"`{flag}` ended with status {done.returncode} {done.stderr.decode(errors='replace')}")
        return done.stdout.decode(errors="replace").partition("\n")[0].strip()

    def broken(self, evidence: str) -> SetupError:
        """The error for a compiler that can build nothing."""
        return SetupError(f"the C compiler {shlex.join(self.command)!r} does not work: {evidence.strip()}\n{_ADVICE}")

    def compile(
        self, text: str, flags: Sequence[str], symbols: Sequence[str], limits: Limits
    ) -> bytes | Rejected | Exhausted | Interrupted:
        """A shared object that defines `symbols`, or why there is none."""
        try:
            with tempfile.TemporaryDirectory(prefix="kernelyard-") as scratch:
                source, output = Path(scratch, SOURCE_NAME), Path(scratch, "kernels.so")
                source.write_text(text)
                command = [*self.command, f"-I{NATIVE}", str(source), "-o", str(output), *flags]
                done = process.run(command, limits, Path(scratch))
                code = output.read_bytes() if output.exists() else b""
        except OSError as error:
            return Interrupted(str(error))
        words = done.output.replace(f"{scratch}/", "").replace(f"{NATIVE}/", "").strip()[:_MOST_WORDS]
        if done.timed_out:
            return Exhausted(f"the compiler took more than {limits.seconds:g} s", limits)
        if done.status == 0:
            return (
                code if _usable(code, symbols) else Interrupted(f"the compiler left no usable object {words}".strip())
            )
        if _OUT_OF_MEMORY.search(done.output):
            return Exhausted(f"the compiler needed more than {limits.memory >> 20} MiB: {words}", limits)
        if not 0 < done.status < 126 or _INTERRUPTED.search(done.output):
            return Interrupted(f"the compiler was stopped (status {done.status}) {words}".strip())
        return Rejected(words or f"the compiler ended with status {done.status}")


def _is_file(word: str) -> bool:
    return not word.startswith("-") and Path(word).is_file()


def _usable(code: bytes, symbols: Sequence[str]) -> bool:
    """Whether this is a whole ELF shared object, which ends with its section table, and names the symbols."""
    if len(code) < 64 or code[:4] != b"\x7fELF":
        return False
    kind, sections_at, section_size, sections = struct.unpack_from("<16xH22xQ10xHH", code)
    whole = kind == 3 and sections_at + section_size * sections <= len(code)
    return whole and all(symbol.encode() + b"\0" in code for symbol in symbols)


def error_line(message: str) -> int | None:
    """The line of the generated file at which the compiler first complains."""
    found = re.search(rf"{re.escape(SOURCE_NAME)}:(\d+):(?:\d+:)? (?:error|internal|fatal|note: in expansion)", message)
    return int(found[1]) if found else None
