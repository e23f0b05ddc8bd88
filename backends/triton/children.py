"""How Triton is started: always in a child, which keeps its crashes, settings and patches out of the caller."""

import os
import sys
from pathlib import Path

ASSEMBLERS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
"""The only settings of Triton's that reach it. They are in the key."""

_SETTINGS = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "AMDGCN_", "PTXAS_", "DISABLE_", "USE_IR_LOC", "ALLOW_LHS_")


def command(module: str, **settings: str) -> list[str]:
    """Runs one of this package's modules, finding code where this process does."""
    dropped = [name for name in os.environ if name.startswith(_SETTINGS)]
    settings |= {name: str(Path(os.environ[name]).absolute()) for name in ASSEMBLERS if os.environ.get(name)}
    settings |= {"PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path if folder)}
    settings |= {"OPENBLAS_NUM_THREADS": "1"}
    return [
        "env",
        *(f"--unset={name}" for name in dropped),
        *(f"{name}={value}" for name, value in settings.items()),
        *(sys.executable, "-P", "-m", f"{__package__}.{module}"),
    ]
