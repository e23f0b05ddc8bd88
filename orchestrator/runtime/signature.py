"""What a program takes and returns, in plain values."""

from collections.abc import Sequence

from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.randomness import stated_inputs
from kernelyard.backends.ir.sizes import Size, is_late
from kernelyard.lazy import NamedTuple


class TensorInfo(NamedTuple):
    """An input or an output. A size is a number, a dimension's name or a formula in those, or None if data decides."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


def input_infos(inputs: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    """Of those inputs of a graph or plan that its caller passes."""
    return tuple(TensorInfo(x.name, x.dtype, tuple(map(_plain, x.shape))) for x in stated_inputs(inputs))


def output_infos(outputs: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    """A name that repeats gets underscores, so that each output has its own."""
    infos: dict[str, TensorInfo] = {}
    stated = {x.name for x in outputs}
    for x in outputs:
        name = x.name
        while name in infos or (name != x.name and name in stated):
            name += "_"
        infos[name] = TensorInfo(name, x.dtype, tuple(map(_plain, x.shape)))
    return tuple(infos.values())


def _plain(size: Size) -> int | str | None:
    return size if isinstance(size, int) else None if is_late(size) else str(size)
