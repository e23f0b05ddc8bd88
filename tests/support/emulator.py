"""Runs programs that were built for AArch64 under qemu, so that they can be called like any other."""

import shutil
import struct
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from kernelyard.backends.c.libraries import RUNTIME
from kernelyard.backends.c.load import PlanEncoder
from kernelyard.backends.plan.frame import ArrayType, LateType
from kernelyard.backends.plan.instructions import FlagError
from kernelyard.orchestrator.runtime.program import Program

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
MISSING = [tool for tool in (COMPILER, QEMU) if not shutil.which(tool)]
WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "neoverse-n1", "cortex-a72"

_WRITE, _READ, _FIND, _MAP, _UNMAP, _RUN = range(6)
_RESULT_WORDS = 18


def under_qemu(folder, cpu=WITH_DOT_PRODUCT, flags=()):
    """An emulated processor of this model."""
    loader = subprocess.check_output([COMPILER, "-print-file-name=ld-linux-aarch64.so.1"], text=True).strip()
    return Emulator(folder, [COMPILER], [QEMU, "-cpu", cpu, "-L", Path(loader).resolve().parents[1], *flags])


class Emulator(ExitStack):
    """A process that holds programs' code. Each array there ends at a page that cannot be touched.

    Each call is made by `callers` threads at once, `times` times over, and they must all get the same bytes.
    """

    callers = times = 1

    def __init__(self, folder, compiler, launcher=()):
        super().__init__()
        self._folder, self._paths, self._addresses = Path(folder), {}, {}
        server = self._folder / "emulator"
        subprocess.run([*compiler, "-pthread", Path(__file__).with_suffix(".c"), "-o", server, "-ldl"], check=True)
        self._process = subprocess.Popen([*launcher, server], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.callback(self._process.wait)
        self.callback(self._process.kill)

    def adopt(self, program, threads=3):
        """The same program, whose calls run here."""
        link = partial(self._link, program.module.artifacts, threads)
        return Program(program.path, program.plan, program.module._replace(link=link), lambda: program.lowered)

    def _request(self, *words, data=b"", size=8):
        with suppress(BrokenPipeError):
            self._process.stdin.write(struct.pack("8q", *words, *[0] * (8 - len(words))) + data)
            self._process.stdin.flush()
        if len(answer := self._process.stdout.read(size)) < size:
            raise ChildProcessError(f"the emulated process ended with status {self._process.wait()}")
        return answer

    def _ask(self, *words, data=b""):
        return struct.unpack("q", self._request(*words, data=data))[0]

    def _put(self, stack, data):
        address = self._ask(_MAP, len(data))
        stack.callback(self._ask, _UNMAP, address, len(data))
        self._ask(_WRITE, address, len(data), data=data)
        return address

    def _put_words(self, stack, words):
        return self._put(stack, np.array(words, "q").tobytes())

    def _get(self, address, dtype, shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer(self._request(_READ, address, size, size=size), dtype).reshape(shape).copy()

    def _find(self, code, symbol):
        if code not in self._paths:
            self._paths[code] = self._folder / f"{len(self._paths)}.so"
            self._paths[code].write_bytes(code)
        if (key := (self._paths[code], symbol)) not in self._addresses:
            with ExitStack() as stack:
                self._addresses[key] = self._ask(_FIND, *(self._put(stack, f"{it}\0".encode()) for it in key))
        return self._addresses[key]

    def _link(self, artifacts, threads, frame):
        encoder = PlanEncoder({name: self._find(it.code, it.symbol) for name, it in artifacts.items()}, threads)

        def execute(arguments):
            given = [(getattr(getattr(it, "dtype", None), "name", None), np.shape(it)) for it in arguments]
            if given != list(frame.inputs):
                return None
            with ExitStack() as stack:
                constants = [self._put(stack, it.tobytes()) for it in frame.constants]
                words, messages = encoder._words_and_messages(frame, constants)
                lists = [self._arrays(stack, frame, arguments) for _ in range(self.callers)]
                table = self._put_words(stack, [self._put_words(stack, it) for it in lists])
                run = self._find(artifacts[RUNTIME.name].code, "ky_run")
                if status := self._ask(_RUN, run, self._put_words(stack, words), table, self.callers, self.times):
                    raise MemoryError if status < 0 else FlagError(messages[status - 1])
                for slot in frame.plan.assigned:
                    arguments[slot][...] = self._get(lists[0][slot], *frame.inputs[slot])
                first, *others = (tuple(map(self._result, frame.results, it[len(arguments) :])) for it in lists)
                assert all(x.tobytes() == y.tobytes() for it in others for x, y in zip(first, it, strict=True))
                return first

        return execute

    def _arrays(self, stack, frame, arguments):
        """Outputs start as NaNs, so that an element that is never written shows."""
        results = frame.results[: len(frame.plan.outputs)]
        sizes = [it.nbytes if isinstance(it, ArrayType) else 8 * _RESULT_WORDS for it in results]
        return [self._put(stack, it) for it in (*(x.tobytes() for x in arguments), *(b"\xff" * n for n in sizes))]

    def _result(self, kind, address):
        if isinstance(kind, LateType):
            data, _, *shape = self._get(address, "q", [_RESULT_WORDS]).tolist()
            return self._get(data, kind.dtype, shape[: len(kind.shape)])
        return self._get(address, *kind) if isinstance(kind, ArrayType) else kind
