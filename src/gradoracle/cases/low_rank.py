"""Gradients that are projected on their own leading singular vectors, as in GaLore."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradoracle.cases.arrays import Array, Shape
from gradoracle.cases.case import Case, Scalar, counted
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdafactorGroup,
    AdamCase,
    AdamGroup,
    OptimizerCase,
    Parameter,
)
from gradoracle.cases.optimizers import ADAFACTOR_STEPS, ADAM_STEPS, STEP_CHOICES

Side = Literal["shorter", "longer", "left", "right", "both"]


@dataclass(frozen=True, kw_only=True)
class Projection:
    rank: int
    """r. No more vectors are kept than the shorter side is long."""
    side: Side = "shorter"
    """Whose singular vectors are taken. A square's right side counts as the shorter."""
    scale: float = 1.0
    """s, which multiplies what is projected back."""
    interval: int = 200
    """The basis is taken anew in each step whose number, from 0, is a multiple of this."""

    def __post_init__(self) -> None:
        if min(self.rank, self.interval) < 1:
            raise ValueError("a projection's rank and interval must be at least 1")

    def sides(self, shape: Shape) -> tuple[str, ...]:
        """`left`, `right` or both, for a gradient of this shape."""
        shorter, longer = ("right", "left") if shape[0] >= shape[1] else ("left", "right")
        named = {"shorter": (shorter,), "longer": (longer,), "both": ("left", "right")}
        return named.get(self.side, (self.side,))


def projection_traits(runs: Iterable[tuple[Projection, list[Array]]]) -> dict[str, bool]:
    """Each run is a projection and the gradients that it gets."""
    tables = [_traits(projection, gradients) for projection, gradients in runs if gradients]
    return {name: any(table[name] for table in tables) for name in next(iter(tables), ())}


def _traits(projection: Projection, gradients: list[Array]) -> dict[str, bool]:
    (rows, columns), rank, side = gradients[0].shape, projection.rank, projection.side
    shorter = min(rows, columns)
    shape = {"tall": rows > columns, "wide": rows < columns, "square": rows == columns > 1}
    return {
        **{f"{name}-side": side == name for name in ("longer", "left", "right")},
        "both-sides": side == "both",
        **{f"{name}-gradient": holds for name, holds in shape.items()},
        "single-row-or-column": shorter == 1 < max(rows, columns),
        "truncated": rank < shorter,
        "several-vectors": min(rank, shorter) > 1,
        "rank-over-shorter-side": rank > shorter,
        # Then a projected gradient's shape no longer tells which side was projected.
        "projected-to-square": rank >= shorter < max(rows, columns)
        and projection.sides((rows, columns)) == (("left",) if rows > columns else ("right",)),
        "rank-deficient": any(np.linalg.matrix_rank(g) < min(rank, shorter) for g in gradients),
        "scaled": projection.scale != 1,
        "basis-kept": len(gradients) > 1 and projection.interval > 1,
        "basis-refreshed": len(gradients) > projection.interval,
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankCase(Case):
    gradients: tuple[Array, ...]
    """One matrix for each step, all of one shape."""
    projection: Projection
    """The projector's settings."""
    first_step: int = 0
    """The number of the first step. A basis is taken then, whatever that number is."""
    layout: str = "contiguous"
    """How the tensors are to be stored: `contiguous`, `transposed` or `strided`."""

    def __post_init__(self) -> None:
        shapes = {gradient.shape for gradient in self.gradients}
        if len(shapes) != 1 or self.gradients[0].ndim != 2 or not self.gradients[0].size:
            raise ValueError("the gradients must be matrices of one shape, and not empty")

    def describe(self) -> str:
        gradients = f"{counted(len(self.gradients), 'gradient')} {list(self.gradients[0].shape)}"
        return f"{gradients}, rank {self.projection.rank}, side: {self.projection.side}"

    def trait_table(self) -> dict[str, bool]:
        return projection_traits([(self.projection, list(self.gradients))]) | {
            "late-start": self.first_step > 0,
            "non-contiguous": self.layout != "contiguous",
        }

    def factors(self) -> dict[str, float]:
        return {"the scale": self.projection.scale}


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankStepsCase(OptimizerCase):
    projections: tuple[Projection | None, ...]
    """One for each group; None if its gradients are not projected."""

    def __post_init__(self) -> None:
        if len(self.projections) != len(self.groups):
            raise ValueError("each group needs one entry in `projections`")
        if any(self.projection_of(p) and p.initial.ndim != 2 for p in self.parameters):
            raise ValueError("only matrices can be in a group that is projected")

    def projection_of(self, parameter: Parameter) -> Projection | None:
        return self.projections[parameter.group]

    def describe(self) -> str:
        settings = (f"rank {each.rank}, side: {each.side}" for each in self.projections if each)
        return "; ".join([super().describe(), *settings])

    def trait_table(self) -> dict[str, bool]:
        runs = [
            (projection, [by_rank[0] for by_rank in p.gradients if by_rank is not None])
            for p in self.parameters
            if (projection := self.projection_of(p))
        ]
        traits = super().trait_table() | projection_traits(runs)
        kept = {name: holds for name, holds in traits.items() if name not in _NEVER_DRAWN}
        return kept | {"unprojected-group": None in self.projections}


_NEVER_DRAWN = ("decoupled", "amsgrad", "maximize", "matrix")


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankAdamCase(LowRankStepsCase, AdamCase):
    groups: tuple[AdamGroup, ...]
    bias_correction: bool = True
    """Without it, m̂ is m and v̂ is v."""

    def trait_table(self) -> dict[str, bool]:
        return super().trait_table() | {"no-bias-correction": not self.bias_correction}


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankAdafactorCase(LowRankStepsCase, AdafactorCase):
    groups: tuple[AdafactorGroup, ...]


_SIDES: dict[str, tuple[Scalar, ...]] = {"side": ("shorter", "longer", "left", "right", "both")}
_DECOMPOSE = {"decompose": "float32"}

LOW_RANK_PROJECTION = Operation(
    name="low_rank_projection", case_type=LowRankCase, choices=_SIDES, formats=_DECOMPOSE
)
LOW_RANK_ADAM = Operation(
    name="low_rank_adam",
    case_type=LowRankAdamCase,
    choices={**STEP_CHOICES, **_SIDES},
    extras={"bias_correction": (True, True, False)},
    conventions={**ADAM_STEPS.conventions, "decay_place": Convention(("before", "after"))},
    formats={**ADAM_STEPS.formats, **_DECOMPOSE},
)
LOW_RANK_ADAFACTOR = replace(
    ADAFACTOR_STEPS,
    name="low_rank_adafactor",
    case_type=LowRankAdafactorCase,
    choices={**STEP_CHOICES, **_SIDES},
    formats={**ADAFACTOR_STEPS.formats, **_DECOMPOSE},
)

OPERATIONS = (LOW_RANK_PROJECTION, LOW_RANK_ADAM, LOW_RANK_ADAFACTOR)
