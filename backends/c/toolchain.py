"""The C compiler: who it is, and what came of running it."""

import mmap
import os
import platform
import re
import shlex
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Self

import xxhash

from kernelyard.backends.api import Exhausted, Interrupted, Rejected
from kernelyard.backends.base import process
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Limits
from kernelyard.lazy import dataclass, pattern

NATIVE = Path(__file__).parent / "native"
SOURCE_NAME = "kernels.c"
# No contraction: a fused multiply-add would round, and overflow, differently from NumPy.
_SEMANTICS = ("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off")
COMMON_FLAGS = ("-shared", "-fPIC", "-pipe", "-w", "-Wno-psabi", *_SEMANTICS)

_ADVICE = "install gcc or clang, or set CC to one that works"
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
# As in aarch64-linux-gnu-gcc, or --target=aarch64-linux-gnu.
_NAMED_MACHINE = pattern(rf"(?:^|[ /=])({'|'.join(_ELF_MACHINES)})-[^ /]+(?: |$)")
_ANSWER_LIMITS = Limits(seconds=30, memory=2**46)
# Standard error is no part of an answer, so only a question that fails is asked again for it.
_QUESTION = """flag=$1; shift
"$@" $flag 2>/dev/null || { printf %s "$flag ended with status $? "; "$@" $flag; exit 1; }
printf '\\0'
"""
# This runs nothing, and may fail.
_PROBE = """ "$@" '-###' -x c /dev/null; exit 0"""
# A wrapper may print lines of its own around these.
_VERSION = pattern(r"^.*(?:cc|CC|clang).* \d+\.\d.*$", re.MULTILINE)
_MACHINE = pattern(r"^\w+(?:-[\w.]+)+$", re.MULTILINE)
_TARGET = pattern(r"^Target: (.+)$", re.MULTILINE)
_MOST_WORDS = 2000
# A shell gives 126 and 127 if it cannot start a command, and 128 + N for signal N. A script that passes on
# Python's -N gives 256 - N. But 255 is mostly `exit(-1)`.
_REFUSALS = {*range(1, 126), 128, 255}
_OUT_OF_MEMORY = pattern(r"out of memory|memory exhausted|Cannot allocate memory|bad_alloc|MemoryError")
_INTERRUPTED = pattern(
    r"signal terminated program|terminated with signal|due to signal|unable to execute command: Killed"
    r"|No space left on device|Disk quota exceeded|Input/output error|Too many open files|temporarily unavailable"
)

_FLAGS_WITH_FILES = ("-include", "-imacros", "-specs", "--config")

# A wrapper may print lines of its own around these.
_COMMAND = pattern(r'^ (?:"(?:[^"\n]*[/-])?|(?:\S*[/-])?)(?:cc1|clang|as|collect2|ld|lld|mold)\b[^/\s]*(.*)$', re.M)
_WORD = pattern(r'"((?:[^"\\]|\\.)*)"|(\S+)')
# These differ between machines, users or runs, and our code needs nothing that is found through them.
_SEARCHES = pattern(r"-(?:[IL]|[\w+-]*isystem|idirafter|iquote|rpath(?:-link)?)")
_INCIDENTAL = pattern(r"-[IL].+|-f[\w-]+-(?:dir|prefix-map)=.*|-frandom-seed=.*|.*/.*\.(?:o|s|res)")
_FOLDER = pattern(r"(?:^|(?<==))/.*/")

_plain_gccs: dict[tuple[str, bytes], str] = {}
"""The identities that a program's own bytes decide. Each job checks its compiler, and these need no asking."""


@dataclass(frozen=True)
class Toolchain:
    """A compiler's command: a program, perhaps with arguments; and the processor family that it must build for."""

    command: tuple[str, ...]
    machine: str = field(default=platform.machine(), kw_only=True)

    @classmethod
    def from_environment(cls, machine: str | None = None) -> Self:
        """`CC_MACHINE`, or `CC`, or else the first of the usual names that exists.

        One build may be for two families. So, given a machine, a `CC` that is for the other family is left to that.
        """
        host, text = platform.machine(), os.environ.get("CC", "").strip()
        wanted = machine or host
        if own := os.environ.get(f"CC_{wanted}", "").strip():
            return cls._parse(own, wanted)
        named = _NAMED_MACHINE.search(text)
        if text and not (machine and named and named[1] != machine):
            given = cls._parse(text, wanted)
            if wanted == host or named or (builds_for := given._builds_for()) == wanted:
                return given
            if "clang" in text:
                return replace(given, command=(*given.command, f"--target={wanted}-linux-gnu"))
            if builds_for != host:
                return given
        return cls.usual(wanted)

    @classmethod
    def usual(cls, machine: str) -> Self:
        """The one that is used if the environment names none."""
        names = ("cc", "gcc", "clang") if machine == platform.machine() else (f"{machine}-linux-gnu-gcc",)
        return cls((next(filter(shutil.which, names), names[0]),), machine=machine)

    @classmethod
    def _parse(cls, text: str, machine: str) -> Self:
        try:
            program, *arguments = [text] if shutil.which(text) else shlex.split(text)
        except ValueError as error:
            raise SetupError(f"CC is not a command ({error}): {text}") from None
        # The compiler runs in a scratch folder, where relative paths would mean something else.
        program = str(Path(program).absolute()) if "/" in program else program
        arguments = [str(Path(word).absolute()) if _is_file(word) else word for word in arguments]
        return cls((program, *arguments), machine=machine)

    def _builds_for(self) -> str | None:
        """The processor family that the compiler says it builds for, if it answers."""
        try:
            return _line(_MACHINE, self._ask("-dumpmachine")[0]).partition("-")[0]
        except (SetupError, OSError):
            return None

    @property
    def _advice(self) -> str:
        if self.machine == platform.machine():
            return _ADVICE
        package = f"gcc-{self.machine.replace('_', '-')}-linux-gnu"
        return f"install one for {self.machine} ({package} on Debian and Ubuntu), or name one in CC_{self.machine}"

    def _require_machine(self, machine: str) -> None:
        if machine != self.machine:
            raise SetupError(
                f"the C compiler {shlex.join(self.command)!r} builds for {machine}, but the target is for "
                f"{self.machine}; choose another --target, or name a compiler for it in CC_{self.machine}"
            )

    def identity(self) -> str:
        """The version and target that the compiler reports, and a digest of its files and added flags; no paths."""
        if not shutil.which(self.command[0]):
            raise SetupError(f"there is no C compiler {self.command[0]!r}; {self._advice}")
        try:
            before = _digests(self._contents())
            if known := _plain_gccs.get((self.machine, before)):
                return known
            version, commands = self._ask("--version", then=_PROBE)
            machine = found[1] if (found := _TARGET.search(commands)) else self._ask("-dumpmachine")[0]
            parts = list(self._contents())
        except OSError as error:
            raise self.broken(str(error)) from None
        if (family := _line(_MACHINE, machine).partition("-")[0]) in _ELF_MACHINES:
            self._require_machine(family)
        # gcc starts with whatever name it was called by.
        version = re.sub(r"^\S*cc\S* (?=\()", "gcc ", _line(_VERSION, version))
        answers = f"{version} for {_line(_MACHINE, machine)}"
        is_plain = len(parts) == 1 and is_plain_gcc(parts[0], answers)
        digests = _digests(parts if is_plain else [*parts, *_significant_words(commands)])
        identity = f"{answers}, {xxhash.xxh3_64_hexdigest(digests)}"
        if is_plain and digests == before:
            _plain_gccs[self.machine, digests] = identity
        return identity

    def is_one_binary(self) -> bool:
        """Whether it has no arguments and is no script, either of which may add flags."""
        with suppress(OSError):
            if len(self.command) == 1 and (program := shutil.which(self.command[0])):
                with Path(program).open("rb") as file:
                    return file.read(4) == b"\x7fELF"
        return False

    def describe(self) -> str:
        """Its version, target and path, for people."""
        return f"{self.identity().rpartition(', ')[0]} ({shutil.which(self.command[0])})"

    def _ask(self, flag: str, then: str = "") -> tuple[str, str]:
        """The answer to a flag, and the output of some shell that follows it."""
        done = process.run(["/bin/sh", "-c", _QUESTION + then, "sh", flag, *self.command], _ANSWER_LIMITS)
        if done.timed_out:
            raise self.broken(f"it did not say its version and target in {_ANSWER_LIMITS.seconds:g} s")
        answer, answered, rest = done.output.partition("\0")
        if done.status or not answered:
            raise self.broken(answer[:_MOST_WORDS])
        return answer, rest

    def _contents(self) -> Iterator[bytes]:
        """What each word stands for. A plain file that is given to a script, such as its log, is only a name."""
        after_script = False
        for before, word in zip(("", *self.command), self.command, strict=False):
            program = shutil.which(word)
            names_a_file = word.startswith("/") and not Path(word).is_dir()
            if after_script and names_a_file and not program and before not in _FLAGS_WITH_FILES:
                yield os.fsencode(Path(word).name)
            elif program or _is_file(word):
                yield (content := Path(program or word).read_bytes())
                after_script = not content.startswith(b"\x7fELF")
            else:
                yield os.fsencode(word)

    def broken(self, evidence: str, advice: str = "") -> SetupError:
        """The error for a compiler that can build nothing."""
        advice = advice or self._advice
        return SetupError(f"the C compiler {shlex.join(self.command)!r} does not work: {evidence.strip()}\n{advice}")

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
            if not _usable(code, symbols):
                return Interrupted(f"the compiler left no usable object {words}".strip())
            if (number := int.from_bytes(code[18:20], "little")) != _ELF_MACHINES.get(self.machine, number):
                names = {known: name for name, known in _ELF_MACHINES.items()}
                self._require_machine(names.get(number, f"ELF machine {number}"))
            return code
        if _OUT_OF_MEMORY.search(done.output):
            return Exhausted(f"the compiler needed more than {limits.memory >> 20} MiB: {words}", limits)
        if done.status not in _REFUSALS or _INTERRUPTED.search(done.output):
            return Interrupted(f"the compiler was stopped (status {done.status}) {words}".strip())
        return Rejected(words or f"the compiler ended with status {done.status}")


@dataclass(frozen=True)
class Recorded(Toolchain):
    """Stands in for a compiler whose identity the cache has."""

    recorded: str

    def identity(self) -> str:
        return self.recorded


def is_plain_gcc(program: bytes | mmap.mmap, answers: str) -> bool:
    """Whether a program holds its own version and target, as gcc does. It takes no flags from its environment."""
    name, *words = answers.replace(" for ", " ").split()
    return name == "gcc" and program[:4] == b"\x7fELF" and all(program.find(word.encode()) >= 0 for word in words)


def _digests(parts: Iterable[bytes]) -> bytes:
    return b"".join(map(xxhash.xxh3_128_digest, parts))


def _line(pattern: re.Pattern[str], answer: str) -> str:
    """The lines that match, or else the first."""
    return "; ".join(pattern.findall(answer)).strip() or answer.strip().partition("\n")[0]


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


def _significant_words(answer: str) -> Iterator[bytes]:
    """The arguments of the commands that `-###` shows, and so the flags that a wrapper adds, from anywhere.

    They have no folder or scratch file. A forced header stands for its contents.
    """
    for arguments in _COMMAND.findall(answer):
        words = [re.sub(r"\\(.)", r"\1", quoted) or plain for quoted, plain in _WORD.findall(arguments)]
        for before, word in zip(("", *words), words, strict=False):
            if before in _FLAGS_WITH_FILES and word.startswith("/"):
                with suppress(OSError):
                    yield Path(word).read_bytes()
            elif word.startswith("-D") or before == "-D":
                yield os.fsencode(word)
            elif not (_SEARCHES.fullmatch(word) or _SEARCHES.fullmatch(before) or _INCIDENTAL.fullmatch(word)):
                yield os.fsencode(_FOLDER.sub("", word))
