"""A config once it is read: its settings, and the cells that they fix."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from gradoracle.cases import DType, Scalar

STEP, WINDOW, LOADER = "clipping/step", "accumulation/window", "accumulation/loader"
MOST_RANKS = 4
MOST_MICROBATCHES = 8
ANY_MICROBATCHES = (1, 2, 3, 4)
ANY_WORLD_SIZES = (1, 2)

Kind = Literal["assumed", "changed", "not exercised", "ignored"]
Change = Mapping[str, Scalar]
"""New values for some settings, which a user would make as one edit."""


@dataclass(frozen=True)
class Remark:
    """One way in which the check departs from the file."""

    kind: Kind
    setting: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One property on one variant, and all that the config fixes about its cases."""

    property_id: str
    spec: str
    variant: str
    dtype: DType
    zero_stage: int | None = None
    microbatches: tuple[int, ...] = ANY_MICROBATCHES
    loss_scale: float = 1.0
    limit: float | None = None
    """Of the gradient's norm. 0 turns clipping off, and None leaves the limit to each case."""
    overflows: bool = False
    """Whether a loss scaler is there to skip steps."""
    accumulation_dtype: DType | None = None
    communication_dtype: DType | None = None
    sum_over_ranks: bool = False
    options: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    settings: Mapping[str, Scalar]
    """Those that the check can exercise, by their dotted paths."""
    ranks: int | None
    remarks: tuple[Remark, ...]

    @property
    def world_sizes(self) -> tuple[int, ...]:
        return (min(self.ranks, MOST_RANKS),) if self.ranks else ANY_WORLD_SIZES

    @property
    @abstractmethod
    def libraries(self) -> Mapping[str, tuple[str, ...]]:
        """The backends in use, each with the variants whose deviations apply; empty for all."""

    @abstractmethod
    def describe(self) -> str:
        """The main settings, in a few words."""

    @abstractmethod
    def setups(self) -> list[Setup]: ...

    @abstractmethod
    def changes(self) -> Iterator[Change]:
        """Edits that might avoid a fault, the mildest first."""

    def settled_traits(self) -> dict[str, bool]:
        """The traits that the config decides. Any other is up to the user's code or data."""
        return {}

    def scaling_remarks(self) -> Iterator[Remark]:
        """How the settings were fitted to tiny models."""
        if not self.ranks:
            yield Remark("assumed", "ranks", "the file does not say; tried 1 and 2")
        elif self.ranks > MOST_RANKS:
            yield Remark("changed", "ranks", f"{self.ranks} became {MOST_RANKS}")

    def changed(self, change: Change) -> Self:
        return replace(self, settings={**self.settings, **change})

    def spell(self, change: Change) -> str:
        return ", ".join(f"{setting}: {json.dumps(value)}" for setting, value in change.items())
