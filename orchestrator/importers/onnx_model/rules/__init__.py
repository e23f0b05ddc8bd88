"""How each ONNX op is written in the vocabulary."""

# Importing these fills the table.
from kernelyard.orchestrator.importers.onnx_model.rules import (
    convolutions,
    elementwise,
    layout,
    lookups,
    pools,
    products,
    reductions,
    slices,
)
from kernelyard.orchestrator.importers.onnx_model.table import RULES

__all__ = ["RULES"]
