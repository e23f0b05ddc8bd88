"""Compiles the libraries ahead of any build. `setup.py` calls this, and after an edit so can you."""

import argparse
import platform
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path

from kernelyard.backends.api import Library
from kernelyard.backends.base.cores import usable_cores
from kernelyard.backends.base.errors import KernelyardError, SetupError
from kernelyard.backends.base.process import Limits, Scope
from kernelyard.backends.c import prebuilt
from kernelyard.backends.c.isa import ISAS, Isa, choose
from kernelyard.backends.c.libraries import RECIPES
from kernelyard.backends.c.prebuilt import LibrarySource
from kernelyard.backends.c.toolchain import Toolchain

_LIMITS = Limits(seconds=600, memory=2**46)


def prebuild(folder: Path, isas: Sequence[Isa] = ()) -> int:
    """Brings a folder up to date, by default for each instruction set of this family. Gives how many it compiled."""
    isas = isas or [it for it in ISAS if it.machine == platform.machine()]
    toolchains = {it.machine: Toolchain.from_environment(it.machine) for it in isas}
    identities = {machine: _identity(it) for machine, it in toolchains.items()}
    sources = {LibrarySource.of(library, isa) for isa in isas for library in RECIPES}
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.so"):
        if Library(path.name.partition(".")[0]) not in RECIPES:
            path.unlink()
    scope = Scope()
    jobs = [
        partial(_update, folder, it, toolchains[it.isa.machine], identities[it.isa.machine])
        for it in sorted(sources, key=lambda it: -RECIPES[it.library].seconds)
    ]
    with ThreadPoolExecutor(usable_cores()) as pool, closing(scope):
        # One that this compiler cannot make does not stop the others.
        return sum(it.result() for it in wait([pool.submit(scope.call, job) for job in jobs]).done)


def _update(folder: Path, source: LibrarySource, toolchain: Toolchain, identity: str) -> bool:
    """Leaves one file of the library's in the folder. Gives whether that took a compile."""
    prefix = source.prefix(identity)
    kept = prebuilt.read(folder, prefix) or prebuilt.read(prebuilt.FOLDER, prefix)
    code = kept or toolchain.compile(source.text, source.flags, [source.library.name], _LIMITS)
    if not isinstance(code, bytes):
        raise toolchain.broken(code.message)
    if source.prefix(identity) != prefix:
        raise SetupError(f"the source of {source.library.name} changed while it was compiled; run this again")
    if not prebuilt.read(folder, prefix):
        (folder / (prefix + prebuilt.suffix(code))).write_bytes(code)
    for path in folder.glob(f"{source.stem}*"):
        if path.name != prefix + prebuilt.suffix(code):
            path.unlink(missing_ok=True)
    return not kept


def _identity(toolchain: Toolchain) -> str:
    identity = toolchain.identity()
    if not toolchain.is_one_binary():
        raise SetupError(
            f"the C compiler {shlex.join(toolchain.command)!r} may add flags that other builds do not want; "
            "set CC to a compiler itself, with no script or arguments"
        )
    return identity


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description="Compiles kernelyard's C libraries.")
    parser.add_argument(
        "isas", nargs="*", metavar="ISA", help="such as avx2, or native; by default, all of this family"
    )
    try:
        count = prebuild(prebuilt.FOLDER, [choose(it.removeprefix("cpu:")) for it in parser.parse_args().isas])
    except (KernelyardError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{count} compiled; the rest were up to date")


if __name__ == "__main__":
    main()
