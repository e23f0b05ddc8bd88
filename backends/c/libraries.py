"""The fixed C that kernels need when they run. Each library is compiled, cached and loaded by itself."""

from collections.abc import Callable

import xxhash

from kernelyard.backends.api import Library
from kernelyard.backends.loops.kernel import Nest
from kernelyard.lazy import NamedTuple

RUNTIME, PRODUCTS = Library("ky_runtime"), Library("ky_products")
STANDALONE, EMBEDDED = Library("ky_standalone"), Library("ky_embedded")
"""A standalone library's functions, which run on any CPU of a family, and its runtime for one target."""


class Recipe(NamedTuple):
    """The files in `native` that make a library, as one translation unit, and roughly the seconds that they take."""

    files: tuple[str, ...]
    seconds: float
    runs: Callable[[Nest], object] | None = None
    """Whether the library runs a nest, in place of the runtime. If it can, its name is that of a `ky_routine`."""


def _matrices(dtype: str) -> dict[Library, Recipe]:
    def runs(nest: Nest) -> object:
        return nest.product and (nest.product.op, nest.product.dtype) == ("MatMul", dtype)

    return {Library(f"ky_matrices_{dtype}"): Recipe((f"matrices_{dtype}.h", "matrices.c"), 1.2, runs)}


# A nest goes to the first row that runs it.
RECIPES = {
    Library("ky_convolutions"): Recipe(("convolutions.c",), 1.5, lambda it: it.product and it.product.op == "Conv2D"),
    Library("ky_filter_gradients"): Recipe(
        ("filter_gradients.c",), 0.7, lambda it: it.product and it.product.op == "FilterGradient"
    ),
    Library("ky_integers"): Recipe(("integers.c",), 0.8, lambda it: it.product and it.product.dtype == "uint8"),
    Library("ky_blocks"): Recipe(("blocks.c",), 0.7, lambda nest: nest.product and nest.product.op == "BlockMatMul"),
    Library("ky_attend"): Recipe(("attention.c",), 1.0, lambda nest: nest.product and nest.product.op == "Attention"),
    Library("ky_attend_backward"): Recipe(
        ("attention_gradients.c",), 0.9, lambda nest: nest.product and nest.product.op == "AttentionGrad"
    ),
    Library("ky_top_places"): Recipe(("top_places.c",), 0.2, lambda it: it.product and it.product.op == "TopPlaces"),
    Library("ky_true_places"): Recipe(("true_places.c",), 0.1, lambda it: it.product and it.product.op == "TruePlaces"),
    Library("ky_suppression"): Recipe(
        ("suppression.c",), 0.3, lambda it: it.product and it.product.op == "Suppression"
    ),
    **_matrices("float32"),
    **_matrices("float16"),
    **_matrices("bfloat16"),
    PRODUCTS: Recipe(("matrices_codes.h", "matrices.c"), 0.7, lambda nest: nest.product),
    RUNTIME: Recipe(("python.c", "mindspore.c", "profile.c"), 0.7),
    STANDALONE: Recipe(("standalone.c",), 0.3),
    EMBEDDED: Recipe(("embedded.c",), 0.6),
}


def routine_for(nest: Nest) -> Library | None:
    """The library that runs a nest, unless the runtime does."""
    return next((library for library, it in RECIPES.items() if it.runs and it.runs(nest)), None)


def is_routine(unit: str) -> bool:
    """By its name alone, since a bundle brings the libraries of the release that wrote it."""
    return unit.startswith("ky_") and unit not in (RUNTIME.name, STANDALONE.name, EMBEDDED.name)


def routine_number(name: str) -> int:
    """What a nest and a plan both know a routine by. It is never 0."""
    return xxhash.xxh32_intdigest(name.encode()) | 1
