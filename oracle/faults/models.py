"""Faults in what a trainer divides the terms of a loss by."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from gradoracle.cases import Facts
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import SamplesCase
from gradoracle.oracle.accumulation.models import (
    Divisors,
    Window,
    counts,
    divisors,
    expect_gradient,
    expect_weights,
    right_divisors,
    witnessed_windows,
)
from gradoracle.oracle.expected import Expected, Outputs, Suspect
from gradoracle.oracle.faults import MEAN_OF_MEANS, UNSHIFTED_COUNT, Fault
from gradoracle.oracle.rounding import Rounding

_Change = Callable[[SamplesCase, Window, Divisors], Divisors]

_SHIFTED_COUNT = Fault(
    "shifted count", "divided by a count that leaves out each sequence's first label, a target"
)
_SUM_OF_MEANS = Fault("sum of means", "the microbatches' mean losses were added up, not averaged")
_SHORT_WINDOW = Fault("short window over K", "a short last window was divided by K")
_DIVIDED_TWICE = Fault("divided twice", "a loss that was already divided was divided by K again")
_AUXILIARY_SUMMED = Fault(
    "auxiliary term summed", "the auxiliary loss counts in full for every microbatch"
).on("auxiliary-term")
_AUXILIARY_LOST = Fault("auxiliary term lost", "the result without the auxiliary loss").on(
    "auxiliary-term"
)


def _recounted(case: SamplesCase, window: Window, right: Divisors, *, start: int) -> Divisors:
    labels = (case.labels[:, start:] != IGNORED_LABEL).sum(1)
    return replace(right, items=divisors(case, window, labels, len(window)).items)


def _means(case: SamplesCase, window: Window, right: Divisors, *, over: Any) -> Divisors:
    """Each microbatch's own loss, divided by `over(case, window)`."""
    # Autograd gives a mean over nothing the gradient zero.
    own = np.maximum(counts(window, case.items), 1)
    return Divisors(own * over(case, window), over(case, window))


def _short_over_k(case: SamplesCase, window: Window, right: Divisors) -> Divisors:
    is_short = len(window) < case.microbatches
    return _means(case, window, right, over=lambda *_: case.microbatches) if is_short else right


def _auxiliary(case: SamplesCase, window: Window, right: Divisors, *, over: Any) -> Divisors:
    return replace(right, auxiliary=over(case))


def _again(case: SamplesCase, window: Window, right: Divisors) -> Divisors:
    return Divisors(right.items * case.microbatches, right.auxiliary * case.microbatches)


_OF_ITEMS: list[tuple[Fault, _Change]] = [
    (UNSHIFTED_COUNT, partial(_recounted, start=0)),
    (_SHIFTED_COUNT, partial(_recounted, start=1)),
    (MEAN_OF_MEANS, partial(_means, over=lambda case, window: len(window))),
    (_SHORT_WINDOW, _short_over_k),
    # A trainer that averages tokens across ranks also undoes the average of their gradients.
    (_SUM_OF_MEANS, partial(_means, over=lambda case, window: 1)),
    (_SUM_OF_MEANS, partial(_means, over=lambda case, window: 1 / case.world_size)),
]
_OF_AUXILIARY: list[tuple[Fault, _Change]] = [
    (_AUXILIARY_SUMMED, partial(_auxiliary, over=lambda case: 1)),
    (_AUXILIARY_SUMMED, partial(_auxiliary, over=lambda case: 1 / case.world_size)),
    (_AUXILIARY_LOST, partial(_auxiliary, over=lambda case: np.inf)),
]


def _predict(
    case: SamplesCase, rounding: Rounding, facts: Facts, changes: list[_Change]
) -> Outputs:
    outputs: dict[str, Expected] = {}
    for update, window in enumerate(witnessed_windows(case, facts)):
        steps = [right_divisors(case, window, facts)]
        for change in changes:
            steps.append(change(case, window, steps[-1]))
        # A fault that changes nothing in this window explains nothing.
        if all(
            (a.items != b.items).any() or a.auxiliary != b.auxiliary for a, b in pairwise(steps)
        ):
            outputs |= expect_gradient(case, rounding, facts, update, steps[-1])
    return outputs


@Fault("not restored", "the update of a new model's weight: the checkpoint's was not loaded").on(
    "resumed"
)
def _not_restored(case: SamplesCase, rounding: Rounding, facts: Facts) -> Outputs:
    return expect_weights(case, rounding, facts, 1, "start")


@Fault("padding in auxiliary term", "the auxiliary loss counts padding as tokens").on(
    "auxiliary-term"
)
def _padding_counted(case: SamplesCase, rounding: Rounding, facts: Facts) -> Outputs:
    swapped = [
        {
            **seen,
            **{n.removeprefix("padded_"): v for n, v in seen.items() if n.startswith("padded_")},
        }
        for seen in facts.witnesses
    ]
    return _predict(case, rounding, replace(facts, witnesses=swapped), [])


def _suspects() -> Iterator[Suspect]:
    again = [(_DIVIDED_TWICE, _again)]
    for fault, change in _OF_ITEMS + _OF_AUXILIARY + again:
        yield fault(partial(_predict, changes=[change]))
    pairs = [*product(_OF_ITEMS, _OF_AUXILIARY), *product(_OF_AUXILIARY, again)]
    for (first, one), (second, other) in pairs:
        yield (first & second)(partial(_predict, changes=[one, other]))


MODEL_SUSPECTS = (*_suspects(), _not_restored, _padding_counted)
