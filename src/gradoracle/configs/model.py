"""A config once it is read: its settings, and the cells that they fix."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from gradoracle.cases import DType, Scalar
from gradoracle.cases.case import option_trait
from gradoracle.errors import BadInput, require_one_of

STEP, WINDOW, LOADER = "clipping/step", "accumulation/window", "accumulation/loader"
MESH = "clipping/mesh"
MOST_RANKS = 4
MOST_MICROBATCHES = 8
ANY_MICROBATCHES = (1, 2, 3, 4)
ANY_RANKS = (1, 2)
AUTO = "auto"
PRECISIONS: dict[str, DType] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Kind = Literal["assumed", "changed", "not exercised", "ignored"]
Change = Mapping[str, Scalar]
"""New values for some settings, which a user would make as one edit."""
Ask = Callable[..., Any]
"""`(library, data, *arguments)`: the answer of that library's reader."""


@dataclass(frozen=True)
class Given:
    """What the command line fixes. It overrides the file."""

    precision: str | None = None
    accumulation: int | None = None
    ranks: int | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            require_one_of("precision", self.precision, PRECISIONS)
        for name, count in (("accumulation", self.accumulation), ("ranks", self.ranks)):
            if count is not None and count < 1:
                raise BadInput(f"--{name} must be at least 1, not {count}")

    def remarks(self) -> Iterator["Remark"]:
        for name, value in vars(self).items():
            if value:
                yield Remark("assumed", name, f"{value}, from --{name}, whatever the file says")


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
    limits: tuple[float | None, ...] = (None,)
    """Of the gradient's norm. 0 turns clipping off, and None leaves the limit to each case."""
    overflows: bool = False
    """Whether a loss scaler is there to skip steps."""
    formats: Mapping[str, Any] = field(default_factory=dict)
    """Fields of an `AccumulationCase`: its dtypes, and whether ranks are summed."""
    options: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    choices: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """Those of the operation that are narrowed."""
    ranks: int | None = None
    """Of the cell, if they are not the config's."""


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    settings: Mapping[str, Scalar]
    """Those that the check can exercise, by their dotted paths."""
    accumulation: Mapping[int, Scalar]
    """For each number of ranks to try, the microbatches in a window, or `AUTO`."""

    def microbatches(self, ranks: int) -> tuple[int, ...]:
        steps = self.settings.get("gradient_accumulation_steps", self.accumulation[ranks])
        return (min(steps, MOST_MICROBATCHES),) if isinstance(steps, int) else ANY_MICROBATCHES

    @property
    def axes(self) -> Mapping[str, int]:
        """The sizes of its tensor and sequence parallelism, where it has them."""
        return {}

    @property
    @abstractmethod
    def libraries(self) -> Mapping[str, tuple[str, ...]]:
        """The backends in use, each with the variants whose deviations apply; empty for all."""

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @abstractmethod
    def describe(self) -> str:
        """The main settings, in a few words."""

    @abstractmethod
    def setups(self, ranks: int) -> list[Setup]: ...

    @abstractmethod
    def changes(self) -> Iterator[Change]:
        """Edits that might avoid a fault, the mildest first."""

    def settled_traits(self) -> dict[str, bool]:
        """The traits that the config decides. Any other is up to the user's code or data."""
        if {*self.accumulation.values()} != {1}:
            return {}
        return dict.fromkeys(("accumulation", "used-only-before-last-microbatch"), False)

    def scaling_remarks(self) -> Iterator[Remark]:
        """How the settings were fitted to tiny models."""
        if len(self.accumulation) > 1:
            tried = " and ".join(map(str, self.accumulation))
            yield Remark("assumed", "ranks", f"not fixed: tried {tried}; --ranks picks a number")
        for ranks, steps in self.accumulation.items():
            if ranks > MOST_RANKS:
                yield Remark("changed", "ranks", f"{ranks} became {MOST_RANKS}")
            if isinstance(steps, int) and steps > MOST_MICROBATCHES:
                yield Remark("changed", "accumulation", f"{steps} became {MOST_MICROBATCHES}")

    def changed(self, change: Change) -> Self:
        return replace(self, settings={**self.settings, **change})

    def spell(self, change: Change) -> str:
        return ", ".join(f"{setting}: {json.dumps(value)}" for setting, value in change.items())


def option_traits(options: Mapping[str, Sequence[Scalar]]) -> dict[str, bool]:
    return {option_trait(name, value): True for name, values in options.items() for value in values}


class Reading(NamedTuple):
    configs: Sequence[Config]
    """One for each precision and stage that the file leaves open."""
    remarks: Sequence[Remark]
