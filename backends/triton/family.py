"""The `cuda` and `hip` targets, as the registry has them."""

from dataclasses import replace

from kernelyard.backends.api import Family, Probe
from kernelyard.backends.costs import GPU
from kernelyard.backends.triton import bundling, toolchain
from kernelyard.backends.triton.arrays import GpuArray
from kernelyard.backends.triton.backend import for_cuda, for_hip
from kernelyard.backends.triton.driver import present_capability
from kernelyard.backends.triton.targets import INTERPRETER, for_capability

_NO_TRITON = "for GPU targets, in kernelyard's checkout, run: pip install '.[gpu]'"
_NO_GPU = "to run kernels on one, install NVIDIA's driver and the gpu extra; cuda:90 builds without"
_MACHINE = replace(GPU, widest_attention=256)

CUDA = Family(
    for_cuda,
    _MACHINE,
    bundling=bundling,
    on_host=lambda architecture: architecture == INTERPRETER,
    device_array=GpuArray,
    profiler="kernelyard.backends.triton.profiler:GpuProfiler",
    for_device=for_capability,
    probes=(
        Probe("triton", lambda *_: toolchain.identity(), "missing", _NO_TRITON),
        Probe("gpu", lambda *_: f"cuda:{present_capability()}", "missing", _NO_GPU),
    ),
)
HIP = Family(for_hip, _MACHINE, bundling=bundling, on_host=lambda architecture: False)
