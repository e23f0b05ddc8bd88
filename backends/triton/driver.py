"""NVIDIA's driver, through cuda-bindings: its errors as ours, and what is kept for each GPU."""

import importlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import xxhash

from kernelyard.backends.base.errors import KernelyardError, SetupError
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.triton.binary import Binary

# A function must opt in to more shared memory than this.
_DEFAULT_SHARED = 48 * 1024
# What the pool keeps between calls, so that a workspace does not go back to the driver at each synchronisation.
_KEPT_BYTES = 2**30
_HINTS = {"CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used after a fork"}


@dataclass(frozen=True)
class Constant:
    """An array on the GPU, which stays there while this is referred to."""

    address: int


class Resources:
    """What programs hold on one GPU between calls: their constants, and the handles that dead ones left.

    A finaliser only notes what to free: it can run in the middle of a caller's capture, which freeing would end.
    The GPU must be current whenever a method is called, except to retire something.
    """

    def __init__(self, driver: Any) -> None:
        self.pinned: set[Constant] = set()
        """Those in a caller's own graph, which may outlive any program."""
        self._driver = driver
        self._constants: weakref.WeakValueDictionary[bytes, Constant] = weakref.WeakValueDictionary()
        self._retired: deque[tuple[str, Any]] = deque()
        self._lock = threading.Lock()

    def constant(self, array: Array) -> Constant:
        """Equal bytes are held once, so that a dynamic program's weights are not copied for each shape."""
        digest = xxhash.xxh3_128_digest(array.reshape(-1).view("uint8").data)
        with self._lock:
            if (constant := self._constants.get(digest)) is None:
                constant = Constant(int(self._driver("cuMemAlloc", max(array.nbytes, 1))))
                weakref.finalize(constant, self._retired.append, ("cuMemFree", constant.address))
                if array.nbytes:
                    stream = self._driver.api.CUstream(0)
                    self._driver("cuMemcpyHtoDAsync", constant.address, array.ctypes.data, array.nbytes, stream)
                    self._driver("cuStreamSynchronize", stream)
                self._constants[digest] = constant
            return constant

    def retire(self, destroyer: str, handle: Any) -> None:
        self._retired.append((destroyer, handle))

    def free_retired(self) -> None:
        with self._lock:
            retired = [self._retired.popleft() for _ in range(len(self._retired))]
        if any(function == "cuMemFree" for function, _ in retired):
            self._driver("cuCtxSynchronize")  # a launch that reads it may still be queued
        for function, handle in retired:
            self._driver(function, handle)


class DriverError(KernelyardError):
    """A call to the GPU's driver failed."""


class Driver:
    """Calling it with a function's name calls that function, checks its status and returns its result."""

    def __init__(self) -> None:
        try:
            self.api: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError:
            raise SetupError(
                "cuda-bindings is not installed (in kernelyard's checkout: pip install '.[gpu]')"
            ) from None
        try:
            self("cuInit", 0)
        except (RuntimeError, DriverError) as error:
            raise SetupError(f"no NVIDIA GPU can be used here ({str(error).strip().rstrip('.')})") from None

    def __call__(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status:
            name = self.api.CUresult(status).name
            raise DriverError(f"{function} failed with {name}" + (f": {_HINTS[name]}" if name in _HINTS else ""))
        return results[0] if results else None

    def current_ordinal(self) -> int:
        """The GPU that this thread is using, or else the first."""
        return int(self("cuCtxGetDevice")) if int(self("cuCtxGetCurrent")) else 0

    def capability(self, ordinal: int) -> int:
        """As in `cuda:90`."""
        device, names = self("cuDeviceGet", ordinal), self.api.CUdevice_attribute
        major = self("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        return int(10 * major + minor)

    def check_can_load(self, binary: Binary) -> None:
        """A driver loads what the assemblers of its own major release made, and those of earlier ones."""
        needed, (major, minor) = binary.cuda_release, divmod(self("cuDriverGetVersion") // 10, 100)
        if needed > major:
            raise SetupError(
                f"the kernels need a driver for CUDA {needed}, and this one is for CUDA {major}.{minor}; upgrade it, "
                f"or build again with TRITON_PTXAS_BLACKWELL_PATH set to a ptxas of CUDA {major}"
            )


def present_capability() -> int:
    """The architecture of this machine's GPU; `SetupError` if it has none."""
    driver = Driver()
    return driver.capability(driver.current_ordinal())


class Device:
    """One GPU's primary context, which PyTorch and CuPy use too, with our functions and memory pool in it."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.capability = driver, driver.capability(ordinal)
        self.resources = Resources(driver)
        self._ordinal, self._handle = ordinal, driver("cuDeviceGet", ordinal)
        self.context = driver("cuDevicePrimaryCtxRetain", self._handle)
        self._side_stream: Any = None
        self._functions: dict[bytes, Any] = {}
        api = driver.api
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        with self:
            self._pool = driver("cuMemPoolCreate", properties)
            threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            driver("cuMemPoolSetAttribute", self._pool, threshold, api.cuuint64_t(_KEPT_BYTES))

    def __enter__(self) -> None:
        """Makes this GPU the thread's current one, until the block ends."""
        self.driver("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: object) -> None:
        self.driver.api.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        which = getattr(self.driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver("cuDeviceGetAttribute", which, self._handle))

    def function(self, binary: Binary) -> Any:
        """Each image is loaded once, and stays."""
        if binary.image not in self._functions:
            self.driver.check_can_load(binary)
            module = self.driver("cuModuleLoadData", binary.image)
            function = self.driver("cuModuleGetFunction", module, binary.name.encode())
            if binary.shared > _DEFAULT_SHARED:
                most = self.driver.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self.driver("cuFuncSetAttribute", function, most, binary.shared)
            self._functions[binary.image] = function
        return self._functions[binary.image]

    def side_stream(self) -> Any:
        """Where this GPU does its parts of programs that were called on another."""
        if self._side_stream is None:
            self._side_stream = self.driver("cuStreamCreate", self.driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self._side_stream

    def enable_peer_access(self, other: "Device") -> None:
        """Let this GPU reach the other's memory if it can. Otherwise copies between them pass through the host."""
        api = self.driver.api
        if not self.driver("cuDeviceCanAccessPeer", self._handle, other._handle):
            return
        access = api.CUmemAccessDesc()
        access.location.type, access.location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._ordinal
        access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with self:
            # Either fails harmlessly: access may be on already, or a GPU may have all the peers that it can.
            api.cuCtxEnablePeerAccess(other.context, 0)
            api.cuMemPoolSetAccess(other._pool, [access], 1)

    @contextmanager
    def memory(self, size: int, stream: Any) -> Iterator[int]:
        """The address of a block that lasts until the stream has done what is queued on it meanwhile."""
        if not size:
            yield 0
            return
        block = self.driver("cuMemAllocFromPoolAsync", size, self._pool, stream)
        try:
            yield int(block)
        finally:
            self.driver.api.cuMemFreeAsync(block, stream)


_devices: dict[tuple[Any, int], Device] = {}
_opening = threading.Lock()


def open_device(driver: Driver, ordinal: int) -> Device:
    """The process's one `Device` for a GPU."""
    with _opening:
        if (driver.api, ordinal) not in _devices:
            _devices[driver.api, ordinal] = Device(driver, ordinal)
        return _devices[driver.api, ordinal]
