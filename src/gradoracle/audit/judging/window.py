"""One optimizer step, as all ranks together saw it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging.replicas import with_whole_models
from gradoracle.audit.records import Backward, Fault, Snapshot, Step
from gradoracle.cases import FORMATS, Array


@dataclass(frozen=True, eq=False)
class Microbatch:
    rank: int
    position: int
    backward: Backward
    rows: Array
    """Its sketches, one row for each parameter of the step."""
    is_spent: bool


@dataclass
class Outcome:
    """What one check found in one step."""

    summary: str = ""
    faults: list[Fault] = field(default_factory=list)
    unjudged: str | None = None
    left_out: str | None = None
    """Why it did not run, where another check's fault is the reason."""
    ratio: float | None = None
    notes: list[str] = field(default_factory=list)


class Window:
    def __init__(self, steps: Sequence[Step], earlier: "Window | None") -> None:
        self.steps = _without_abandoned(with_whole_models(steps))
        self.first = self.steps[0]
        self.replicas = sum(not step.repeats for step in self.steps)
        self.names = list(self.first.sizes)
        self.microbatches = [
            Microbatch(rank, position, each, self.rows(each), each.number in step.spent)
            for rank, step in enumerate(self.steps)
            for position, each in enumerate(step.backwards)
            if not step.repeats
        ]
        before = earlier.first.gradient if earlier else None
        self.previous = None if before is None else self.rows(before)
        """The gradient of the step before, which a missing `zero_grad` leaves behind."""

    def rows(self, source: Snapshot | Backward) -> Array:
        return sums.table(source.sketches, self.names)

    @property
    def own(self) -> list[Microbatch]:
        return [each for each in self.microbatches if not each.is_spent]

    @cached_property
    def dtype(self) -> str:
        """The least precise format in which gradients were added up."""
        given = [step.gradient.dtype for step in self.steps if step.gradient]
        reduced = [step.reduction_dtype for step in self.steps]
        return sums.coarsest([*given, *reduced, *(m.backward.dtype for m in self.microbatches)])

    @property
    def roundoff(self) -> float:
        # Loss scalers and clipping keep their factors in float32, whatever the gradient's dtype.
        return sums.roundoff(sums.coarsest((self.dtype, "float32")))

    @property
    def precision(self) -> str:
        return sums.coarsest(each.backward.precision for each in self.microbatches)

    @cached_property
    def loss_scale(self) -> float:
        return max((p.loss_scale for m in self.own for p in m.backward.pieces), default=1.0)

    @property
    def usual_scale(self) -> float:
        """What libraries multiply the sum of all backward passes by."""
        return 1 / (self.replicas * self.loss_scale)

    def allowances(self, reach: Array, scale: float) -> Array:
        """How far rounding may move a sum whose terms' norms add up to `reach`, row by row."""
        roundings = max(len(step.backwards) for step in self.steps) + self.replicas + 3
        # Every rounding at its worst, or for many, three times their typical sum.
        count = min(roundings, 3 * math.sqrt(roundings))
        smallest = FORMATS[self.dtype].smallest_subnormal * max(abs(scale) * self.replicas, 1)
        floor = smallest * np.sqrt(list(self.first.sizes.values()))
        return np.asarray(count * (self.roundoff * reach + floor))

    def place_of_edit(self, *, clears: bool, after: int | None = None) -> str | None:
        """The last place that wrote to a gradient, once a backward pass had run."""
        first = self.first.backwards[0].number if self.first.backwards else 0
        edits = [e for e in self.first.edits if e.clears == clears and e.after_backwards > first]
        edits = [edit for edit in edits if after is None or edit.after_backwards == after + 1]
        return edits[-1].where if edits else None

    def label(self, microbatch: Microbatch) -> str:
        where = f"microbatch {microbatch.position}"
        return f"{where} of rank {microbatch.rank}" if self.replicas > 1 else where


def _without_abandoned(steps: Sequence[Step]) -> Sequence[Step]:
    """A script may clear a gradient that is not finite, and go on to the next batch."""
    passes = [each for step in steps for each in step.backwards]
    spoiled = max(
        (each.number for each in passes if not sums.is_finite(each.sketches)), default=None
    )
    if spoiled is None or steps[0].gradient is None:
        return steps
    cleared = (
        e.after_backwards for e in steps[0].edits if e.clears and e.after_backwards > spoiled
    )
    start = min(cleared, default=0)
    return [
        replace(
            step,
            backwards=tuple(each for each in step.backwards if each.number >= start),
            clips=tuple(clip for clip in step.clips if clip.after_backwards > start),
        )
        for step in steps
    ]
