"""Picks an executor and opens it."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from kernelyard.backends.errors import SetupError
from kernelyard.orchestrator.build.executors.base import Executor

if TYPE_CHECKING:
    from kernelyard.orchestrator.build.executors.link import Link

# Twenty times what Ray takes to start and stop.
_WORTH_RAY_SECONDS = 60


def choose(
    kind: Literal["auto", "local", "ray"], *, address: str | None, work_seconds: float, jobs: int
) -> Literal["local", "ray"]:
    """Resolves "auto": Ray when a cluster is named or connected, or when the work dwarfs starting one."""
    if kind != "auto":
        return kind
    worth_it = work_seconds / jobs > _WORTH_RAY_SECONDS and find_spec("ray") is not None
    return "ray" if address or ray_is_initialised() or worth_it else "local"


def open_executor(kind: Literal["local", "ray"], *, address: str | None, jobs: int) -> Executor:
    """Opens an executor, which the caller must close."""
    if kind == "local":
        from kernelyard.orchestrator.build.executors.local import LocalExecutor

        return LocalExecutor(jobs)

    from kernelyard.orchestrator.build.executors.distributed import RayExecutor

    # To Ray, "local" asks for a new cluster, which it would open to the network.
    address = None if address == "local" else address
    return RayExecutor(open_link(address, jobs), private=not address and not ray_is_initialised())


def open_link(address: str | None, jobs: int) -> "Link":
    """Connects through the Ray that is initialised, or else to the address, or else to a private cluster."""
    initialised = ray_is_initialised()
    if sys.modules["ray"].util.client.ray.is_connected() if initialised else "://" in (address or ""):
        raise SetupError(
            "Ray Client (ray://) is not supported: build on a node of the cluster and name its head as HOST:PORT, "
            "or use --executor local"
        )
    if initialised:
        from kernelyard.orchestrator.build.executors.direct import DirectLink

        return DirectLink()

    from kernelyard.orchestrator.build.executors.child import ChildLink

    return ChildLink(address, jobs)


def ray_is_initialised() -> bool:
    """Whether this process is connected to Ray. It does not import Ray to find out."""
    # The module may be a user's own ray.py.
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
