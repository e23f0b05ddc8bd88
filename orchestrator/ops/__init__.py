"""The one op library, which every front end writes.

A bare name is MindSpore's op, with MindSpore's inputs and attributes. The rest are called `math.*` and `nn.*`, so that
a new one can clash neither with an op in a description nor with a user's expander.
"""

# Importing these fills the table.
from kernelyard.orchestrator.ops import (
    activations,
    attention,
    basic,
    bits,
    convolutions,
    fourier,
    indexing,
    integers,
    interpolation,
    losses,
    maths,
    matrices,
    normalisation,
    pooling,
    quantisation,
    recurrent,
    reductions,
    regions,
    sampling,
    sorting,
    training,
)

__all__ = [
    "activations",
    "attention",
    "basic",
    "bits",
    "convolutions",
    "fourier",
    "indexing",
    "integers",
    "interpolation",
    "losses",
    "maths",
    "matrices",
    "normalisation",
    "pooling",
    "quantisation",
    "recurrent",
    "reductions",
    "regions",
    "sampling",
    "sorting",
    "training",
]
