"""How each ONNX op is written in the vocabulary."""

# Importing these fills the table.
from kernelyard.orchestrator.importers.onnx_model.rules import (
    control,
    convolutions,
    elementwise,
    layout,
    lookups,
    pools,
    products,
    quantisation,
    reductions,
    resize,
    slices,
)

__all__ = [
    "control",
    "convolutions",
    "elementwise",
    "layout",
    "lookups",
    "pools",
    "products",
    "quantisation",
    "reductions",
    "resize",
    "slices",
]
