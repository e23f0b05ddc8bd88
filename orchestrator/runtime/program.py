"""A built graph, callable on NumPy arrays or, for a GPU target, on device arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelyard.backends.api import Artifact, Executable, Linker, Unit
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.base.forks import cached_property
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.randomness import KEY
from kernelyard.backends.plan.frame import frame_for
from kernelyard.backends.plan.instructions import FlagError, Plan
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.runtime.seeds import RandomKeys
from kernelyard.orchestrator.runtime.signature import TensorInfo, input_infos, output_infos

if TYPE_CHECKING:
    from kernelyard.backends.plan.assemble import Step

_MOST_SHAPES = 256
_HOST_DEVICES = (1, 3, 11)  # in DLPack: the CPU's memory, plain or pinned by CUDA or ROCm


def is_on_device(argument: Any) -> bool:
    """Whether an argument is an array that DLPack places outside the host's memory."""
    return hasattr(argument, "__dlpack_device__") and argument.__dlpack_device__()[0] not in _HOST_DEVICES


def _unlinked(arguments: tuple[Any, ...]) -> None:
    """Takes no arguments, so that the first call links the plan."""


Recompile = Callable[[Mapping[str, str], Collection[str], Callable[[], Mapping[str, Unit]]], Mapping[str, Artifact]]
"""Given the labels, some kernels' names and a way to those kernels, gives artifacts that hold nothing else."""


class Module(NamedTuple):
    """The loaded code that the programs of one build share. `artifacts` has the kernels and the `libraries`."""

    labels: Mapping[str, str]
    artifacts: Mapping[str, Artifact]
    libraries: tuple[str, ...]
    link: Linker
    recompile: Recompile | None = None


class Lowered(NamedTuple):
    """What a plan was assembled from."""

    graph: Graph
    steps: Sequence[Step]


STAND_INS: list[Callable[[Program], Program]] = []
"""While the profiler runs: what gives the program that `torch.compile` is to call in another's place."""


class Program:
    """Takes its inputs by position or name, and returns a tuple of new arrays.

    It writes in place to the inputs that its graph assigns, and to no others. Any thread may call it.
    Only calling it, `run`, `seed`, `inputs` and `outputs` are public; the rest is for kernelyard's own use.
    """

    def __init__(
        self, path: Path, plan: Plan | Callable[[], Plan], module: Module, lowered: Callable[[], Lowered] | None = None
    ) -> None:
        """It runs from the plan and the module alone. Functions are called when their values are first needed."""
        self.path, self.module = path, module
        self._plan, self._lowered = plan, lowered
        self._executables: dict[tuple[tuple[int, ...], ...], Executable] = {}
        self._latest: Executable = _unlinked

    def __call__(self, /, *arguments: Any, **named: Any) -> tuple[Array, ...]:
        if named:
            arguments = self._in_order(arguments, named)
        try:
            results = self._latest(arguments)
            return self._call_with_care(arguments) if results is None else results
        except FlagError as error:
            raise self._refusal(str(error)) from None

    def __repr__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {tensor}" for tensor in self.inputs)
        return f"<Program {self.path.name}({inputs}) -> {', '.join(map(str, self.outputs))}>"

    def run(self, inputs: Mapping[str, Any], outputs: Iterable[str] | str | None = None) -> dict[str, Array]:
        """Call it with inputs by name, and get all the outputs by name, or only these."""
        if not isinstance(inputs, Mapping):
            raise self._refusal(f"`run` takes a dict of inputs by name, not a {type(inputs).__name__}")
        names = [x.name for x in self.outputs]
        wanted = names if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
        if unknown := [name for name in wanted if name not in names]:
            raise self._refusal(f"there is no output {unknown[0]!r}, only {names}")
        results = dict(zip(names, self(*self._in_order((), inputs)), strict=True))
        return {name: results[name] for name in wanted}

    def seed(self, seed: int | None) -> None:
        """Start the program's random numbers again. With None, they cannot be foreseen."""
        self._keys = RandomKeys(seed)

    @cached_property
    def _keys(self) -> RandomKeys:
        return RandomKeys()

    @cached_property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a caller passes, in order."""
        return input_infos(self.plan.inputs)

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What a call returns, in order."""
        return output_infos(self.plan.outputs)

    @cached_property
    def plan(self) -> Plan:
        with collector_paused():
            return self._plan if isinstance(self._plan, Plan) else self._plan()

    @cached_property
    def lowered(self) -> Lowered:
        """For those who check a program, or compile its kernels again."""
        if self._lowered is None:
            raise self._refusal("a bundle does not hold the graph")
        return self._lowered()

    def executable(self, shapes: tuple[tuple[int, ...], ...]) -> Executable:
        """The plan, linked for arguments of these shapes."""
        if (executable := self._executables.get(shapes)) is None:
            try:
                frame = frame_for(self.plan, shapes)
            except InputError as error:
                raise self._refusal(str(error)) from None
            if len(self._executables) >= _MOST_SHAPES:
                self._executables.clear()
            executable = self._executables[shapes] = self.module.link(frame)
        self._latest = executable
        return executable

    @cached_property
    def _names(self) -> list[str]:
        return [tensor.name for tensor in self.inputs]

    @cached_property
    def _assigned(self) -> Collection[Tensor]:
        return dict.fromkeys(self.plan.inputs[slot] for slot in sorted(self.plan.assigned))

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self.path}: {reason}")

    def _in_order(self, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._names
        rest = names[len(arguments) :]
        if extra := named.keys() - set(rest):
            name = min(extra, key=str)
            raise self._refusal(
                f"input {name!r} is given twice" if name in names else f"there is no input {name!r}, only {names}"
            )
        if missing := [name for name in rest if name not in named]:
            raise self._refusal(f"input {missing[0]!r} is missing")
        return (*arguments, *(named[name] for name in rest))

    def _call_with_care(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        """For arguments that the last executable would not take: say what is wrong, or make them fit."""
        inputs, updates = self.plan.inputs, self._assigned
        keyed = len(arguments) == len(inputs) and getattr(arguments and arguments[-1], "dtype", None) == KEY.dtype
        if len(arguments) != len(self.inputs) and not keyed:
            names = ", ".join(self._names)
            raise self._refusal(f"the program takes {len(self.inputs)} input(s) ({names}), not {len(arguments)}")
        if len(arguments) < len(inputs):
            arguments = (*arguments, self._keys.take())
            if (results := self._latest(arguments)) is not None:
                return results
        if any(map(is_on_device, arguments)):
            return self._call_on_device(arguments)
        given = {tensor: self._array(tensor, argument) for tensor, argument in zip(inputs, arguments, strict=True)}
        executable = self.executable(tuple([array.shape for array in given.values()]))
        if (results := executable(tuple(given.values()))) is not None:
            return results
        dense = {x: np.require(array, requirements=("C", "A")).view(x.dtype) for x, array in given.items()}
        copied = [x for x in updates if not np.may_share_memory(dense[x], given[x])]
        if not copied and (results := executable(tuple(dense.values()))) is not None:
            return results
        for written in updates:
            for other in inputs:
                if other is not written and other in updates and np.shares_memory(given[written], given[other]):
                    raise self._refusal(
                        f"inputs {written.name!r} and {other.name!r} share memory, and both are assigned"
                    )
                if other is not written and np.may_share_memory(dense[written], dense[other]):
                    dense[other] = dense[other].copy()
        results = executable(tuple(dense.values()))
        assert results is not None
        for written in copied:
            given[written][...] = dense[written]
        return results

    def _call_on_device(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        """Device arrays go to the backend as they are; it returns arrays of their kind."""
        passed = []
        for tensor, argument in zip(self.plan.inputs, arguments, strict=True):
            if not is_on_device(argument):
                argument = self._array(tensor, argument)
                argument = argument if tensor in self._assigned else argument.copy("C")
            passed.append(argument)
        results = self.executable(tuple([tuple(argument.shape) for argument in passed]))(tuple(passed))
        if results is None:
            name = next(x.name for x, given in zip(self.plan.inputs, passed, strict=True) if is_on_device(given))
            raise self._refusal(
                f"input {name!r} is a device array, which takes a cuda target on an NVIDIA GPU, "
                "and that any assigned NumPy input beside it be dense and overlap no other"
            )
        return results

    def _array(self, tensor: Tensor, argument: Any) -> Array:
        if tensor in self._assigned and not (isinstance(argument, np.ndarray) and argument.flags.writeable):
            what = "read-only" if isinstance(argument, np.ndarray) else f"a {type(argument).__name__}"
            raise self._refusal(
                f"input {tensor.name!r} is assigned, so it must be a writable NumPy array, but is {what}"
            )
        try:
            array = np.asarray(argument)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._refusal(f"input {tensor.name!r} cannot be read as an array: {error}") from None
        if array.dtype != numpy_dtype(tensor.dtype):
            if not hasattr(argument, "dtype"):
                advice = "; unpack it with ** to pass its arrays by name" if isinstance(argument, Mapping) else ""
                kind = type(argument).__name__
                raise self._refusal(f"input {tensor.name!r} is a {kind}, not an array of {tensor.dtype}{advice}")
            raise self._refusal(f"input {tensor.name!r} has dtype {array.dtype}, not {tensor.dtype}")
        return array
