"""A stand-in for libcuda, which the real cuda-bindings calls. It runs kernels in Triton's interpreter.

It shows that the calls are well formed and well ordered. It cannot show that a GPU accepts them.
"""

import ctypes
import gc
import inspect
import struct
import subprocess
import traceback
from collections import defaultdict
from ctypes import c_char_p, c_int, c_uint64

import numpy as np
import pytest

from kernelyard.backends.triton import driver
from kernelyard.backends.triton.binary import Binary
from kernelyard.backends.triton.interpreter import Interpreter

SHIM = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function) { *function = find(name); return 0; }
"""
NO_DEVICE, NOT_READY, CONTEXT, POOL, MEMORY = 100, 600, 200, 300, 2**25


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class FakeCuda:
    """A stream does its work only when it is synchronised, so a missing wait gives a wrong result.

    A GPU's context and pool are CONTEXT and POOL plus its ordinal, and its kernels may touch only its own memory.
    A parameter is 64 bits wide unless its annotation says otherwise. Each kernel and copy takes a millisecond.
    """

    def __init__(self, interpreter):
        self.interpreter, self.memory = interpreter, interpreter.memory(MEMORY)
        self.memory[:] = 0xFF
        self.base, self.used, self.capability, self.failing = self.memory.ctypes.data, 0, 90, {}
        self.log, self.faults, self.contexts, self.live = [], [], [], set()
        self.binaries, self.objects, self.opted_in, self.constants = {}, {}, {}, {}
        self.queues, self.captures = defaultdict(list), {}
        self.gpus, self.linked, self.peers, self.launched = 1, True, set(), []
        self.owners, self.homes, self.records, self.version = {}, {}, {}, 13000
        self.clock = 0

    @property
    def gpu(self):
        return self.contexts[-1] - CONTEXT if self.contexts else 0

    def owner(self, address):
        return self.owners[max(start for start in self.owners if start <= address)]

    def allocate(self, size):
        address, self.used = self.base + self.used, self.used + -(-size // 256) * 256 + 256
        assert self.used < MEMORY
        self.owners[address] = self.gpu
        return address

    def array(self, shape, dtype, skew=0):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.memory[self.allocate(size) - self.base + skew :][:size].view(dtype).reshape(shape)

    def synchronise(self, stream):
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def _new(self, out, thing):
        assert self.contexts
        self.objects[handle := 1000 + len(self.objects)] = thing
        self.homes[handle] = self.gpu
        put(out, handle)

    def _queue(self, stream, work):
        assert self.contexts
        assert not stream or self.homes.get(stream, 0) == self.gpu
        stream = stream or -self.gpu  # each GPU has a default stream of its own
        self.captures.get(stream, self.queues[stream]).append(work)

    def _copy(self, to, source, size, stream, *on_device):
        assert all(self.base <= address <= self.base + self.used - size for address in on_device)
        self._queue(stream, lambda: self._tick(ctypes.memmove(to, source, size)))

    def _tick(self, done):
        self.clock += 1

    def cuInit(self, flags: c_int):
        assert flags == 0

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuDeviceGet(self, out, ordinal: c_int):
        put(out, ordinal, c_int)

    def cuDeviceGetCount(self, out):
        put(out, self.gpus, c_int)

    def cuDeviceCanAccessPeer(self, out, device: c_int, other: c_int):
        put(out, self.linked and device != other, c_int)

    def cuCtxEnablePeerAccess(self, other, flags: c_int):
        assert self.linked
        again = (pair := (self.gpu, other - CONTEXT)) in self.peers
        self.peers.add(pair)
        return 704 * again

    def cuMemPoolSetAccess(self, pool, access, count):
        assert (list((c_int * 3).from_address(access)), count) == ([1, self.gpu, 3], 1)
        assert (self.gpu, pool - POOL) in self.peers

    def cuStreamCreate(self, out, flags: c_int):
        self._new(out, "stream")

    def cuEventCreate(self, out, flags: c_int):
        self._new(out, "untimed event" if flags & 2 else "event")

    def cuEventDestroy(self, event):
        self.objects[event] = None

    def cuEventRecord(self, event, stream):
        assert self.homes[event] == self.gpu
        self.records[event] = stream, (reached := [])
        self._queue(stream, lambda: reached.append(self.clock))

    def cuEventElapsedTime(self, out, start, end):
        (_, started), (_, ended) = self.records[start], self.records[end]
        assert self.objects[start] == self.objects[end] == "event"
        if not (started and ended):
            return NOT_READY
        return put(out, ended[-1] - started[-1], ctypes.c_float)

    def cuStreamWaitEvent(self, stream, event, flags: c_int):
        """The other stream gets only as far as the event."""
        other, reached = self.records.get(event, (None, [True]))

        def wait():
            while not reached:
                self.queues[other].pop(0)()

        self._queue(stream, wait)

    def cuMemcpyPeerAsync(self, to, to_context, source, source_context, size, stream):
        for address, context in ((to, to_context), (source, source_context)):
            assert self.owner(address) == self.owner(address + size - 1) == context - CONTEXT
        self._copy(to, source, size, stream, to, source)

    def cuDeviceGetAttribute(self, out, attribute: c_int, device: c_int):
        put(out, {13: 1_980_000, 16: 132, 75: self.capability // 10, 76: self.capability % 10}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        put(out, CONTEXT + device)

    def cuCtxGetCurrent(self, out):
        put(out, self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, out):
        put(out, self.gpu, c_int)

    def cuCtxPushCurrent(self, context):
        assert 0 <= context - CONTEXT < self.gpus
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    def cuCtxSynchronize(self):
        assert not self.captures
        for stream in list(self.queues):
            self.synchronise(stream)

    def cuMemPoolCreate(self, out, properties):
        assert list((c_int * 4).from_address(properties)) == [1, 0, 1, self.gpu]  # pinned, unshared, on it
        put(out, POOL + self.gpu)

    def cuMemPoolSetAttribute(self, pool, attribute: c_int, value):
        assert (pool, attribute) == (POOL + self.gpu, 4)
        assert c_uint64.from_address(value).value > 0

    def cuMemAlloc(self, out, size):
        assert size
        put(out, address := self.allocate(size))
        self.constants[address] = size

    def cuMemFree(self, address):
        assert not self.captures
        ctypes.memset(address, 0xFF, self.constants.pop(address))

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        assert pool == POOL + self.gpu
        self.live.add(address := self.allocate(size))
        put(out, address)

    def cuMemFreeAsync(self, address, stream):
        self.live.remove(address)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self._copy(to, ctypes.string_at(source, size), size, stream, to)

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._copy(to, source, size, stream, source)

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(to, source, size, stream, to, source)

    def cuStreamSynchronize(self, stream):
        self.synchronise(stream or -self.gpu)

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.captures, c_int)

    def cuGraphCreate(self, out, flags: c_int):
        self._new(out, [])

    def _kernel_node(self, node):
        *launch, at, extra, kernel, context = struct.unpack("Q7I4Q", ctypes.string_at(node, 72))
        assert kernel == context == 0
        self.cuLaunchKernel(*launch, stream := object(), at, extra)
        return self.queues.pop(stream)[0]

    def cuGraphAddKernelNode(self, out, graph, after, count, node):
        self._add_node(out, graph, after, count, self._kernel_node(node))

    def cuGraphAddEventRecordNode(self, out, graph, after, count, event):
        self._add_node(out, graph, after, count, lambda: self.records.update({event: (None, [self.clock])}))

    def _add_node(self, out, graph, after, count, work):
        """The graph must be a chain. A node's handle is its place."""
        nodes = self.objects[graph]
        assert [c_uint64.from_address(after + 8 * n).value for n in range(count)] == [len(nodes)] * bool(nodes)
        nodes.append(work)
        put(out, len(nodes))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, list(self.objects[graph]))

    def cuGraphExecKernelNodeSetParams(self, instance, place, node):
        self.objects[instance][place - 1] = self._kernel_node(node)

    def cuGraphDestroy(self, graph):
        assert not self.captures
        self.objects[graph] = None

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, instance, stream):
        assert stream not in self.captures
        for work in self.objects[instance]:
            self._queue(stream, work)

    def cuModuleLoadData(self, out, image):
        self._new(out, image)

    def cuModuleGetFunction(self, out, module, name: c_char_p):
        binary = self.binaries[name.decode()]
        assert ctypes.string_at(self.objects[module], len(binary.image)) == binary.image
        assert name + b"\0" in binary.image
        self._new(out, binary)

    def cuFuncSetAttribute(self, function, attribute: c_int, value: c_int):
        assert attribute == 8
        self.opted_in[function] = value

    def cuLaunchKernel(
        self, function, x: c_int, y: c_int, z: c_int, bx: c_int, by: c_int, bz: c_int, shared: c_int, stream, at, extra
    ):
        binary = self.objects[function]
        assert (x > 0, y, z, bx, by, bz, shared, extra) == (True, 1, 1, binary.threads, 1, 1, binary.shared, 0)
        assert shared <= self.opted_in.get(function, 48 * 1024)
        *cells, first_hidden, second_hidden = (c_uint64 * (len(binary.signature) + 2)).from_address(at)
        assert ctypes.string_at(first_hidden, 8) == ctypes.string_at(second_hidden, 8) == bytes(8)
        words = []
        for cell, kind in zip(cells, binary.signature.values(), strict=True):
            size = 8 if kind[0] == "*" else int(kind.lstrip("fpiu")) // 8
            words.append(
                (int.from_bytes(ctypes.string_at(cell, size), "little") - self.base * (kind[0] == "*")) % 2**64
            )
        pointers = [word for word, kind in zip(words, binary.signature.values(), strict=True) if kind[0] == "*"]
        assert {self.homes[function], *(self.owner(self.base + it) for it in pointers if it < MEMORY)} == {self.gpu}
        self.launched.append(self.gpu)
        self._queue(stream, lambda: self._tick(self.interpreter.run([(binary, x, words)])))


class Library:
    """A process cannot unload the shim, so between tests it reports that there is no GPU."""

    def __init__(self, folder):
        path = folder / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        subprocess.run(command, input=SHIM, text=True, check=True)
        self.fake, self.interpreter = None, Interpreter()
        self._entries = {name.encode(): self._entry(name) for name in vars(FakeCuda) if name.startswith("cu")}
        self._find = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._entries.get(name), ctypes.c_void_p).value
        )
        ctypes.c_void_p.in_dll(ctypes.CDLL(path), "find").value = ctypes.cast(self._find, ctypes.c_void_p).value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # cuda-bindings keeps the callbacks' addresses for good

    def _entry(self, name):
        def call(*arguments):
            if not (fake := self.fake):
                return NO_DEVICE
            fake.log.append(name)
            try:
                return fake.failing.get(name) or getattr(fake, name)(*arguments) or 0
            except Exception:
                fake.faults.append(traceback.format_exc())
                return 1

        _, *parameters = inspect.signature(getattr(FakeCuda, name)).parameters.values()
        kinds = [c_uint64 if it.annotation is it.empty else it.annotation for it in parameters]
        return ctypes.CFUNCTYPE(c_int, *kinds)(call)


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        library = Library(tmp_path_factory.mktemp("libcuda"))
    else:
        pytest.skip("the real driver is installed")
    yield library
    library.interpreter.close(patience=2)


@pytest.fixture
def cuda(libcuda, monkeypatch):
    """The fake knows the source of each binary that is loaded while it is in use."""
    libcuda.fake = fake = FakeCuda(libcuda.interpreter)
    read = Binary.from_bytes

    def read_and_note(code):
        binary = read(code)
        fake.binaries[binary.name] = binary
        return binary

    monkeypatch.setattr(Binary, "from_bytes", read_and_note)
    monkeypatch.setattr(driver, "_devices", {})
    yield fake
    gc.collect()
    libcuda.fake = None
    assert not fake.faults, fake.faults[0]
    assert not fake.contexts
    assert not fake.live
