"""Faults in the steps of DP-SGD."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.private_steps import Examples, PrivateStepsCase
from gradoracle.oracle.clipping.private import PrivateSteps
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault, alone_and_together
from gradoracle.oracle.model.step import clip_factor
from gradoracle.oracle.rounding import Rounding

_ALL_TOKENS = Fault(
    "ignored labels counted", "a mean over all of an example's tokens, not over the labelled ones"
).on("mean-over-some-tokens")
_FIRST_LIMIT = Fault(
    "limit not scheduled", "clipped to the first step's limit, although a scheduler has changed it"
).on("scheduled-limit")
_AVERAGED = Fault("averaged over ranks", "a summed loss's gradient divided by the number of ranks")
_LAST_PART_TWICE = Fault(
    "last physical batch twice", "twice the last physical batch, in place of the sum of them all"
).on("physical-batches")
_LAST_PART_ADAPTS = Fault(
    "adapted to the last physical batch", "the limit follows the last physical batch's norms alone"
).on("physical-batches")
_BATCH_LOSS = Fault(
    "batch loss clipped", "the whole batch's gradient times the sum of its examples' clip factors"
)


class _Faulty(PrivateSteps):
    def __init__(
        self, case: PrivateStepsCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
    ) -> None:
        self._faults = faults
        changed = replace(case, limit_decay=1.0) if _FIRST_LIMIT in faults else case
        super().__init__(changed, rounding, facts)

    def token_counts(self, labelled: IntArray) -> Array:
        return super().token_counts(labelled | (_ALL_TOKENS in self._faults))

    def parts(self, batch: Examples) -> list[Examples]:
        parts = super().parts(batch)
        return parts[-1:] * 2 if _LAST_PART_TWICE in self._faults and len(parts) > 1 else parts

    def clipped(self, part: Examples, limits: Sequence[float]) -> list[Array]:
        if _BATCH_LOSS not in self._faults or not part:
            return super().clipped(part, limits)
        case, rows, share = self.case, np.array(part), 1.0
        norms = self.norms[rows]
        if case.reduction == "mean":
            # torch's mean over the batch divides by the class weights of the labels that count.
            labels = case.labels[rows][case.labels[rows] != IGNORED_LABEL]
            weight = len(labels) if case.class_weights is None else case.class_weights[labels].sum()
            share = 1 / (float(weight) or 1)
            norms = norms * (share * len(part))
        factor = clip_factor(norms, limits[0], self.facts.number("epsilon")).sum()
        return [(each[rows] * share * factor).sum(0) for each in self.gradients.values()]

    def reduced(self, sums: Array) -> Array:
        averaged = _AVERAGED in self._faults and self.case.reduction == "sum"
        return super().reduced(sums / len(sums) if averaged else sums)

    def counted(self, batches: Sequence[Examples]) -> list[int]:
        if _LAST_PART_ADAPTS in self._faults:
            batches = [self.case.parts(own)[-1] for own in batches]
        return super().counted(batches)


def _predict(
    case: PrivateStepsCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    return _Faulty(case, rounding, facts, faults).outputs()


PRIVATE_SUSPECTS = (
    *alone_and_together(_predict, _ALL_TOKENS, _FIRST_LIMIT, _AVERAGED),
    *alone_and_together(_predict, _LAST_PART_TWICE),
    *alone_and_together(_predict, _LAST_PART_ADAPTS),
    *alone_and_together(_predict, _BATCH_LOSS),
)
