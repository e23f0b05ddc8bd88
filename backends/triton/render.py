"""Writes a kernel as a Triton module: a function for each stage of each nest, and one entry for them all."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelyard.backends.api import Split
from kernelyard.backends.generators import split_to_fit
from kernelyard.backends.loops.kernel import Kernel, Nest
from kernelyard.backends.triton.attention import attention_stages
from kernelyard.backends.triton.parameters import Parameter, declared
from kernelyard.backends.triton.products import product_stages
from kernelyard.backends.triton.sequences import sequence_stage
from kernelyard.backends.triton.sorting import sort_stage
from kernelyard.backends.triton.stages import stages
from kernelyard.backends.triton.sweeps import sort_of
from kernelyard.backends.triton.tiling import Tiling

# Past these, compile time grows faster than the kernel; and 4 KiB of arguments is what every driver takes.
_MOST_VALUES, _MOST_PARAMETERS = 1024, 500
_LINE = 120
_IMPORTS = "import triton\nimport triton.language as tl\n\nfrom kernelyard.backends.triton import maths as ky\n"


@dataclass(frozen=True)
class Source:
    """A module whose entry is the function `name`."""

    name: str
    text: str
    parameters: dict[str, Parameter]
    tilings: tuple[Tiling, ...]


def qualified(name: str, nest: int, nests: int) -> str:
    """What the entry calls one nest's parameter."""
    return name if nests == 1 else f"{name}_in{nest}"


def in_launch_order(counts: Iterable[int]) -> list[tuple[int, int]]:
    """Each stage and nest, given how many stages each nest has. Their programs are numbered in this order."""
    return sorted((stage, nest) for nest, count in enumerate(counts) for stage in range(count))


def size_split(kernel: Kernel, source: Source) -> Split | None:
    """The pieces to build instead, if the kernel is too large."""
    excess = max(kernel.value_count / _MOST_VALUES, len(source.parameters) / _MOST_PARAMETERS)
    return None if kernel.basic else split_to_fit(kernel, excess)


def render(kernel: Kernel, tilings: Sequence[Tiling]) -> Source:
    """The module for a kernel that needs no barrier."""
    written = [_stages(nest, tiling) for nest, tiling in zip(kernel.nests, tilings, strict=True)]
    order = in_launch_order(map(len, written))
    parameters: dict[str, Parameter] = {}
    functions, entry = [], ["program = tl.program_id(0)" + " + first" * (len(order) > 1)]
    for place, (stage, number) in enumerate(order):
        tiling, lines = tilings[number], written[number][stage]
        words = set(re.findall(r"\w+", "\n".join(lines)))
        own = {name: it for name, it in declared(kernel.nests[number], tiling).items() if name in words}
        passed = [qualified(name, number, len(written)) for name in own]
        parameters |= dict(zip(passed, own.values(), strict=True))
        lines = ["program = program.to(tl.int64)"] * tiling.wide + lines
        if len(order) == 1:
            entry += lines
            continue
        function = f"nest{number}" + f"_stage{stage}" * (len(written[number]) > 1)
        functions.append(_function(function, ["program", *own], lines))
        own_range = f"(program >= end{place - 1}) & (program < end{place})" if place else "program < end0"
        counted = f"program - end{place - 1}" if place else "program"
        entry += [f"if {own_range}:", *_wrapped(f"    {function}", [counted, *passed], "")]
    if len(order) > 1:
        parameters |= dict.fromkeys(["first", *(f"end{place}" for place in range(len(order)))], Parameter("i32"))
    heading = f"# {' '.join(kernel.ops) or 'Copy'}\n{_IMPORTS}"
    text = "\n\n".join([heading, *functions, _function(kernel.name, list(parameters), entry)])
    return Source(kernel.name, text, parameters, tuple(tilings))


def _stages(nest: Nest, tiling: Tiling) -> list[list[str]]:
    if nest.product and nest.product.attending:
        return attention_stages(nest, nest.product.attending, tiling)
    if nest.product:
        return product_stages(nest, nest.product, tiling)
    if store := sort_of(nest):
        return [sort_stage(nest, tiling, store)]
    return [sequence_stage(nest, tiling)] if tiling.mode == "sequence" else stages(nest, tiling)


def _function(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    return "\n".join(["@triton.jit", *_wrapped(f"def {name}", parameters, ":"), *(f"    {it}" for it in lines), ""])


def _wrapped(head: str, names: Sequence[str], tail: str) -> list[str]:
    """A call or a definition, over as many lines as it needs."""
    lines = [f"{head}("]
    for name in names:
        if len(lines[-1]) + len(name) > _LINE - 8:
            lines[-1:] = [lines[-1].rstrip(), " " * 8]
        lines[-1] += f"{name}, "
    return [*lines[:-1], f"{lines[-1].removesuffix(', ')}){tail}"]
