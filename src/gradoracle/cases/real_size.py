"""Cases at the sizes of real models, stored as a small pattern and the sizes that it fills.

An output is reported in the pattern's shape, behind an axis of two: the least and the greatest of
all the elements that are copies of each. docs/operations/real-sizes.md has the operations.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, counted
from gradoracle.cases.clipping import CLIP_BY_NORM, norm_of
from gradoracle.cases.facts import Operation
from gradoracle.cases.formats import FORMATS
from gradoracle.cases.normalization import ADAM_STEPS
from gradoracle.cases.normalization_steps import AdamCase
from gradoracle.cases.tiling import LOSS_OPTIONS, TILED_LOSS, LossCase
from gradoracle.cases.training import STEP_FORMATS

MOST_ELEMENTS = 2**32
"""In one tensor."""


@dataclass(frozen=True, kw_only=True)
class Axis:
    """How a pattern fills an axis: its first `period` entries in turn, and each other one once."""

    size: int
    """The large tensor's length."""
    period: int
    """Position i holds the entry i mod `period`, unless it is one of `places`."""
    places: tuple[int, ...] = ()
    """Where each entry after the first `period` stands."""

    def __post_init__(self) -> None:
        if self.period < 1 or not self.period <= self.size <= MOST_ELEMENTS:
            raise ValueError(f"an axis needs 1 <= period <= size <= {MOST_ELEMENTS:,}, not {self}")
        inside = {place for place in self.places if 0 <= place < self.size}
        if len(inside) < len(self.places) or self.copies.min() < 1:
            raise ValueError(f"places must differ, and leave each entry a copy, in {self}")

    @property
    def entries(self) -> int:
        return self.period + len(self.places)

    @property
    def copies(self) -> Array:
        """How often each entry of the pattern occurs."""
        turns = self.size // self.period + (np.arange(self.period) < self.size % self.period)
        taken = np.bincount(np.array(self.places, int) % self.period, minlength=self.period)
        return np.concatenate([turns - taken, np.ones(len(self.places))])


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatedCase(Case):
    large_counts: ClassVar = ("size", "places")
    most_elements: ClassVar = MOST_ELEMENTS

    @property
    @abstractmethod
    def tensor_sizes(self) -> list[int]:
        """The elements of each large tensor that the case stands for."""

    def trait_table(self) -> dict[str, bool]:
        largest = max(self.tensor_sizes)
        return {f"over-2^{power}-elements": largest > 2**power for power in (20, 24, 31)}

    def _require_fit(self, lengths: tuple[int, ...], axes: tuple[Axis, ...]) -> None:
        if lengths != (entries := tuple(axis.entries for axis in axes)) or not axes:
            raise ValueError(f"the pattern has the lengths {lengths}, but its axes need {entries}")
        if max(self.tensor_sizes) > MOST_ELEMENTS:
            raise ValueError(f"a tensor would have more than {MOST_ELEMENTS:,} elements")


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatedLossCase(RepeatedCase):
    """One pass through a head and its loss. A label names one of the rows that occur once."""

    pattern: LossCase
    """Its `tiles` are those of the large sequence."""
    tokens: Axis
    """Of the hidden states, the labels and a per-token upstream gradient."""
    width: Axis
    """Of the hidden states and the head's weight."""
    classes: Axis
    """Of the head and the class weights."""

    def __post_init__(self) -> None:
        pattern = self.pattern
        others = {"earlier-block", "accumulation", "mask", "other-term", "second-backward"}
        others |= {"frozen-input", "frozen-weight", "token-scaling", "ignored-class"}
        if pattern.inputs.ndim != 4 or pattern.ranks > 1 or others & pattern.traits:
            raise ValueError(f"the pattern is one sequence, with no {', '.join(sorted(others))}")
        lengths = (*pattern.inputs.shape[2:], len(pattern.head.weight))
        self._require_fit(lengths, (self.tokens, self.width, self.classes))
        counted_labels = pattern.labels[pattern.labels != pattern.ignore_index]
        if not counted_labels.size or counted_labels.min() < self.classes.period:
            raise ValueError("some token must count, and a label must name a row with a place")

    @property
    def tensor_sizes(self) -> list[int]:
        """The hidden states, the head and the logits."""
        tokens, width, classes = self.tokens.size, self.width.size, self.classes.size
        return [tokens * width, classes * width, tokens * classes]

    def factors(self) -> dict[str, float]:
        return self.pattern.factors()

    def describe(self) -> str:
        pattern = self.pattern
        parts = [
            f"{self.tokens.size:,} tokens in {counted(pattern.tiles, 'tile')}",
            f"width {self.width.size:,}, {self.classes.size:,} classes",
            "per-token loss" if pattern.reduction == "none" else f"{pattern.reduction} loss",
            *[f"loss scale {pattern.loss_scale:g}"] * (pattern.loss_scale != 1),
        ]
        return ", ".join(parts + pattern.describe_options())

    def trait_table(self) -> dict[str, bool]:
        own = self.pattern.trait_table()
        kept = ["several-tiles", "loss-scale", "scaled-upstream", "bias", "mean", "per-token-loss"]
        kept += ["ignored-label", "class-weights", "label-smoothing", "softcap", "z-loss"]
        classes, weights = self.classes.size, self.pattern.class_weights
        return (
            super().trait_table()
            | {name: own[name] for name in kept}
            | {
                "over-2^15-classes": classes > 2**15,
                "over-128000-classes": classes > 128_000,
                "one-class-past-a-block": (classes - 1).bit_count() == 1,
                "class-weights-overflow": weights is not None
                and bool(weights @ self.classes.copies > FORMATS[self.dtype].largest),
                "saved-by-the-scale": self._is_saved_by_the_scale(),
                "over-2^15-width": self.width.size > 2**15,
            }
        )

    def _is_saved_by_the_scale(self) -> bool:
        """Whether, in a plain mean, some class's gradient underflows unless the loss is scaled."""
        pattern = self.pattern
        if pattern.reduction != "mean" or pattern.label_smoothing or pattern.softcap:
            return False
        logits = (pattern.inputs[0, 0] * self.width.copies) @ pattern.head.weight.T
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        least = (odds.T / (odds @ self.classes.copies)).max(-1).min() / self.tokens.size
        smallest = FORMATS[self.dtype].smallest_subnormal
        return bool(2 * least < smallest < least * pattern.loss_scale / 16)


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatedClipCase(RepeatedCase):
    gradients: tuple[Array, ...]
    """For each parameter, a vector: [ranks, microbatches, the entries of its axis]."""
    axes: tuple[Axis, ...]
    """One for each parameter."""
    max_norm: float
    """The limit c."""
    norm_type: float = 2.0
    """p."""

    def __post_init__(self) -> None:
        if len({g.shape[:-1] for g in self.gradients}) != 1 or self.gradients[0].ndim != 3:
            raise ValueError("all gradients need the same two axes, ranks and microbatches, first")
        self._require_fit(tuple(gradient.shape[-1] for gradient in self.gradients), self.axes)

    @property
    def tensor_sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    @property
    def world_size(self) -> int:
        return len(self.gradients[0])

    @property
    def microbatches(self) -> int:
        return int(self.gradients[0].shape[1])

    @property
    def norm(self) -> float:
        """Of the averaged gradient."""
        pairs = zip(self.gradients, self.axes, strict=True)
        weighted = (g.mean((0, 1)) * axis.copies ** (1 / self.norm_type) for g, axis in pairs)
        return norm_of(weighted, self.norm_type)

    def factors(self) -> dict[str, float]:
        return {
            "the number of ranks": self.world_size,
            "the number of microbatches": self.microbatches,
        }

    def describe(self) -> str:
        clip = f"{self.norm_type:g}-norm clipped to {self.max_norm:.4g}"
        batches = [f"{self.microbatches} microbatches"] * (self.microbatches > 1)
        return ", ".join([_describe_vectors(self.axes, "gradient"), *batches, clip])

    def trait_table(self) -> dict[str, bool]:
        return super().trait_table() | {
            "several-tensors": len(self.axes) > 1,
            "accumulation": self.microbatches > 1,
            "under-limit": self.norm < self.max_norm,
            "1-norm": self.norm_type == 1,
            "inf-norm": self.norm_type == math.inf,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatedAdamCase(RepeatedCase):
    pattern: AdamCase
    """The steps, on the entries of each axis."""
    axes: tuple[Axis, ...]
    """One for each parameter, which is a vector."""

    def __post_init__(self) -> None:
        shapes = (parameter.initial.shape for parameter in self.pattern.parameters)
        self._require_fit(sum(shapes, ()), self.axes)

    @property
    def tensor_sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    @property
    def world_size(self) -> int:
        return self.pattern.ranks

    def factors(self) -> dict[str, float]:
        return self.pattern.factors()

    def describe(self) -> str:
        name = self.pattern.describe().partition(" on ")[0]
        return f"{name} on {_describe_vectors(self.axes, 'parameter')}"

    def trait_table(self) -> dict[str, bool]:
        own = self.pattern.trait_table()
        kept = ("several-parameters", "weight-decay", "decoupled", "amsgrad")
        return super().trait_table() | {name: own[name] for name in kept}


def _describe_vectors(axes: tuple[Axis, ...], noun: str) -> str:
    sizes = " and ".join(f"{axis.size:,}" for axis in axes)
    return f"{counted(len(axes), noun)} of {sizes} elements"


REPEATED_LOSS = Operation(
    name="repeated_loss",
    case_type=RepeatedLossCase,
    choices={
        "reduction": ("mean", "mean", "mean", "sum", "none"),
        "scaled_vocabulary": ("any", "small"),
    },
    extras=LOSS_OPTIONS,
    formats=TILED_LOSS.formats,
    orders={"sides-apart": TILED_LOSS.orders["sides-apart"]},
)
REPEATED_CLIP = replace(CLIP_BY_NORM, name="repeated_clip", case_type=RepeatedClipCase, extras={})
REPEATED_STEP = replace(REPEATED_CLIP, name="repeated_step", formats=STEP_FORMATS)
REPEATED_ADAM = replace(
    ADAM_STEPS,
    name="repeated_adam",
    case_type=RepeatedAdamCase,
    choices={name: ADAM_STEPS.choices[name] for name in ("decoupled", "amsgrad", "maximize")},
)

OPERATIONS = (REPEATED_LOSS, REPEATED_CLIP, REPEATED_STEP, REPEATED_ADAM)
