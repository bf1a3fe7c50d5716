"""The planted faults. A fault's name switches it on in the implementations."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    FACTOR = "wrong constant factor"
    DENOMINATOR = "wrong data-dependent denominator"
    AXIS = "wrong axis, index or pairing"
    LOST = "lost contribution"
    STALE = "stale or aliased state"
    SYNC = "missed synchronization"
    FORMULA = "wrong norm or clip formula"
    ORDER = "stage skipped or misordered"
    PRECISION = "low-precision reduction"


@dataclass(frozen=True)
class Fault:
    property_id: str
    """Only this property's cells get the chance to catch it."""
    name: str
    kind: Kind
    subtle: str = ""
    """The two conditions that it needs at once, or its width."""

    @property
    def family(self) -> str:
        return self.property_id.partition("/")[0]


_Row = tuple[str, Kind] | tuple[str, Kind, str]

_ROWS: dict[str, list[_Row]] = {
    "projection/per-example": [
        ("a mean is not undone", Kind.FACTOR),
        ("examples are mispaired", Kind.AXIS),
        ("a square weight is not transposed", Kind.AXIS, "square, and stored transposed"),
    ],
    "projection/sketch": [
        ("the bias is the first column", Kind.AXIS),
        ("the last position is lost", Kind.LOST),
        ("a sketch is 64 roundoffs high", Kind.FACTOR, "64 roundoffs"),
    ],
    "projection/matrices": [
        ("rows have unit length", Kind.FORMULA),
        ("the seed is cut to 32 bits", Kind.STALE, "two seeds, equal in their low bits"),
    ],
    "normalization/sketch": [
        ("epsilon is inside the root", Kind.FORMULA),
        ("each head has its own mean of rows", Kind.DENOMINATOR, "Adafactor, and heads"),
        ("square moments are transposed", Kind.AXIS, "Adam, and a square weight"),
    ],
    "normalization/adam": [
        ("parameters share a step count", Kind.STALE),
        ("summed over ranks", Kind.FACTOR),
        ("AdamW's decay is coupled", Kind.ORDER, "AdamW, and weight decay"),
    ],
    "normalization/adafactor": [("the update is not clipped", Kind.ORDER)],
    "normalization/muon": [("Muon's scale swaps the axes", Kind.AXIS)],
    "tiling/mlp": [
        ("a ragged last tile is dropped", Kind.LOST),
        ("tiles get their neighbours' gradients", Kind.AXIS),
        ("the backward is 64 roundoffs high", Kind.FACTOR, "64 roundoffs"),
    ],
    "tiling/dropout": [("another dropout mask is used", Kind.STALE)],
    "tiling/mlp-step": [
        ("not reduced after an empty tile", Kind.SYNC, "an empty tile, and several ranks"),
        ("the loss is not scaled", Kind.FACTOR),
    ],
    "tiling/loss": [("a mean of tile means", Kind.DENOMINATOR, "a mean, and unequal tiles")],
    "tiling/long-loss": [
        ("tile losses are summed in the dtype", Kind.PRECISION, "16 bits, and many tiles")
    ],
    "clipping/global-norm": [
        ("epsilon is 1e-8", Kind.FORMULA, "a small norm, over the limit"),
        ("the factor is not clamped to 1", Kind.FORMULA),
        ("the norm leaves out a fourth tensor", Kind.LOST),
        ("the factor is 32 roundoffs high", Kind.FACTOR, "32 roundoffs"),
        ("bfloat16 norms are summed in bfloat16", Kind.PRECISION, "bfloat16, and a long tensor"),
    ],
    "clipping/step": [
        ("clipped before unscaling", Kind.ORDER, "a loss scale, and clipping by norm"),
        ("only the rank that overflows skips", Kind.SYNC, "an overflow, and several ranks"),
    ],
    "clipping/edited-step": [("the norm is taken before the edit", Kind.STALE)],
    "kfac/first-step": [
        ("A is 0.1% high", Kind.FACTOR),
        ("eigen damping is factored", Kind.FORMULA),
    ],
    "kfac/steps": [
        ("eval passes count", Kind.ORDER),
        ("factors are rank 0's alone", Kind.SYNC),
        ("G keeps the loss scale", Kind.FACTOR),
        ("the damping is never stale", Kind.STALE, "stale inverses, and a damping that moves"),
        ("a resume keeps the old inverses", Kind.STALE, "a resume, and stale inverses"),
        ("the KL clip's rate is not squared", Kind.FORMULA, "an active clip, and a rate not 1"),
    ],
    "accumulation/window": [
        ("the first of three is dropped", Kind.LOST),
        ("summed over ranks", Kind.FACTOR),
        ("an idle parameter is not synced", Kind.SYNC, "unused in the last pass, and two ranks"),
        ("float32 accumulation is ignored", Kind.PRECISION, "16 bits, and float32 asked for"),
        ("the average over ranks is 48 roundoffs high", Kind.FACTOR, "48 roundoffs"),
    ],
    "accumulation/loader": [("a short last window is not applied", Kind.LOST)],
    "accumulation/token-mean": [
        ("a mean of microbatch means", Kind.DENOMINATOR, "accumulation, and unequal counts"),
        ("the first label is counted", Kind.DENOMINATOR),
    ],
}

FAULTS = tuple(Fault(property_id, *row) for property_id, rows in _ROWS.items() for row in rows)
