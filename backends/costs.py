"""The terms of a cost model: what a kernel asks of a machine, and what a target charges for it."""

from kernelyard.lazy import NamedTuple, dataclass

# Roughly the cycles that a vector takes, where that is far from 1.
COSTS = {"Div": 8, "Sqrt": 10, "Rsqrt": 18, "Reciprocal": 8, "Exp": 16, "Log": 28, "Tanh": 24, "Pow": 120, "gather": 32}
COSTS |= {"Expm1": 18, "Erf": 14, "Sin": 18, "Cos": 18, "Asin": 20, "ACos": 20, "Asinh": 60, "Acosh": 52, "Atan2": 24}
COSTS |= dict.fromkeys(("FloorDiv", "Mod", "FloorMod"), 200) | {"sort": 500}


class Demand(NamedTuple):
    """What a kernel asks of a machine. A unit of `work` is one simple op on one element."""

    launches: float = 0
    nests: float = 0
    bytes: float = 0
    work: float = 0
    multiplications: float = 0


@dataclass(frozen=True)
class Machine:
    """`prices` are seconds for a unit of each demand."""

    prices: Demand
    stitched_rows: int
    """The rows that it takes to keep the machine busy, when each row's reduction and consumers run on one block."""
    blocks: int
    """How many blocks, of `block_points` each, are worth one launch."""
    block_points: int
    scan_lanes: int = 1
    """The columns that a scan or a scatter takes at once. With fewer, its work costs no less."""
    strips: bool = False
    """Whether a chain of convolutions can gain by running a strip of rows at a time, within a core's cache."""
    integer_products: bool = False
    """Whether the target has the primitives `IntegerConv`, `IntegerMatMul` and `BlockMatMul`."""
    filter_gradients: bool = False
    """Whether the target has the primitive `FilterGradient`."""
    places: bool = False
    """Whether the target has the primitives `TopPlaces`, `TruePlaces` and `Suppression`."""
    widest_attention: float = 0
    """The most features in a head of an attention that the target takes whole. Dynamic features count as infinite."""
    attention_gradients: bool = False
    """Whether it takes such an attention's gradients whole too."""

    def seconds(self, demand: Demand) -> float:
        return sum(price * amount for price, amount in zip(self.prices, demand, strict=True))


# From an H100's data sheet (3.35 TB/s, 67 TFLOP/s in float32, 132 multiprocessors), not from measurements.
GPU = Machine(Demand(2e-6, 1e-7, 3e-13, 3e-14, 3e-14), stitched_rows=132, blocks=132 * 16, block_points=1024)
