"""Faults of an engine that gets several backward calls for one microbatch."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, product
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.window import Place
from gradoracle.oracle.expected import Outputs, PerRank, Suspect
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.faults.counters import COUNT_NOT_RESTARTED, expect_as_counted, window_ends
from gradoracle.oracle.rounding import Rounding

_Changed = AccumulationCase | None

SUMMED_AGAIN = (
    Fault("summed again", "each backward at the boundary summed all earlier ones over ranks again")
    .on("several-backwards|physical-batches")
    .on("sum-over-ranks")
)
LEFTOVER_REDUCED = (
    Fault("leftover reduced", "what a reduction left in a rank's accumulator was reduced again")
    .on("several-backwards")
    .on("float32-accumulation")
)
LATER_LOST = (
    Fault("later backward lost", "a second backward on one graph never reached the update")
    .on("several-backwards")
    .on("loop=tensor_backward|loop=bare_backward")
)


def with_gradients(
    case: AccumulationCase, change: Callable[[Place, int, int, Array], Array]
) -> AccumulationCase:
    """Each gradient is `change(place, rank, parameter, gradient)`. One that is unused is zero."""
    zeros = [np.zeros(shape) for shape in case.shapes]
    windows = tuple(
        tuple(
            tuple(
                tuple(
                    change((step, position), rank, index, zeros[index] if own is None else own)
                    for index, own in enumerate(gradients)
                )
                for rank, gradients in enumerate(microbatch)
            )
            for position, microbatch in enumerate(window)
        )
        for step, window in enumerate(case.windows)
    )
    return replace(case, windows=windows)


def times(case: AccumulationCase, factor: Callable[[Place], float]) -> AccumulationCase:
    return with_gradients(case, lambda place, _, __, gradient: gradient * factor(place))


def is_marked(case: AccumulationCase, step: int) -> bool:
    """The engine cannot count to the end of a short window, so its last backward is marked."""
    return len(case.windows[step]) < case.microbatches_in(step)


def summed_again(
    case: AccumulationCase, ends: Sequence[Place], added: Sequence[float]
) -> AccumulationCase:
    """`added` is what each backward call adds, as a share of its microbatch's gradient."""
    repeats = [case.world_size**later for later in reversed(range(len(added)))]

    def factor(place: Place) -> float:
        end = next((each for each in ends if each >= place), None)
        if end is None or is_marked(case, end[0]):
            return 1
        return float(np.average(repeats, weights=added)) if place == end else repeats[0]

    return times(case, factor)


def with_leftovers(case: AccumulationCase, facts: Facts, *, idle_too: bool) -> AccumulationCase:
    """What stays in an accumulator depends on the buckets, so it is read from a witness.

    `leftover/<n>/p<i>` is its sum before the later backward calls of the run's n-th microbatch.
    """
    places = [place for window in case.places() for place in window]

    def change(place: Place, rank: int, index: int, gradient: Array) -> Array:
        seen = facts.witnesses[rank] if rank < len(facts.witnesses) else {}
        is_idle = case.windows[place[0]][place[1]][rank][index] is None
        left = seen.get(f"leftover/{places.index(place)}/p{index}")
        if left is None or left.shape != gradient.shape or (is_idle and not idle_too):
            return gradient
        return np.asarray(gradient + left * case.microbatches_in(place[0]))

    return with_gradients(case, change)


def _first_of_each_engine(case: AccumulationCase) -> list[Place]:
    resumed = (each.place[0] + 1 for each in case.interruptions if each.work == "resuming")
    return [(step, 0) for step in (0, *resumed)]


def _first_alone(case: AccumulationCase, _: Sequence[Place], calls: tuple[int, ...]) -> _Changed:
    """After a second backward the engine ends no other. The updates have only so many `calls` of
    the first microbatch of each engine: those that a boundary or a full bucket had reduced."""
    firsts = _first_of_each_engine(case)
    if any(calls[len(firsts) :]) or (2 in calls and len(case.shares) > 2):
        return None
    kept = {place: sum(case.shares[:n]) for place, n in zip(firsts, calls, strict=False)}
    return times(case, lambda place: kept.get(place, 0))


def _all_but_first(case: AccumulationCase, _: Sequence[Place]) -> _Changed:
    firsts = _first_of_each_engine(case)
    return times(case, lambda place: 1 - case.shares[0] * (place in firsts))


def _up_to_boundary(case: AccumulationCase, ends: Sequence[Place]) -> _Changed:
    """Without hooks on the parameters, the first backward of each microbatch is still ended."""
    return times(case, lambda place: case.shares[0] if place in ends else 1)


def _past_boundary(case: AccumulationCase, ends: Sequence[Place]) -> _Changed:
    return times(case, lambda place: (1 - case.shares[0]) * (place in ends))


def _read_by_rank(
    case: AccumulationCase,
    rounding: Rounding,
    facts: Facts,
    ends: Sequence[Place],
    *,
    scattered: bool = False,
) -> Outputs:
    """A getter returns what is still on a parameter: the rank's own sum. If a full bucket
    `scattered` it, that is the rank's share of the mean, except in the rank's own partition."""
    seen = facts.witnesses[0] if facts.witnesses else {}
    divisor = 1 if case.sum_over_ranks else case.world_size

    def as_held(holder: int, _: Place, rank: int, index: int, gradient: Array) -> Array:
        is_reduced = scattered & (np.asarray(seen.get(f"owner/p{index}", 0)) == holder)
        return np.asarray(
            gradient * (is_reduced | (rank == holder)) / (divisor if scattered else 1)
        )

    summed = replace(case, sum_over_ranks=True)
    ranks: list[Any] = [
        expect_as_counted(with_gradients(summed, partial(as_held, rank)), rounding, facts, ends)
        for rank in range(case.world_size)
    ]
    names = (name for name in ranks[0] if name.startswith("synced/"))
    return {name: PerRank([own[name] for own in ranks]) for name in names}


def _lost(
    change: Callable[[AccumulationCase, Sequence[Place]], _Changed], expect: Callable[..., Outputs]
) -> tuple[Suspect, ...]:
    def model(
        case: AccumulationCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
    ) -> Outputs:
        ends = window_ends(case, faults)
        changed = change(replace(case, accumulation_dtype=None), ends)
        return expect(changed, rounding, facts, ends) if changed else {}

    return tuple(
        reduce(operator.and_, faults)(partial(model, faults=faults))
        for faults in ((LATER_LOST,), (LATER_LOST, COUNT_NOT_RESTARTED))
    )


LOST_BACKWARD_SUSPECTS = (
    *chain.from_iterable(
        _lost(partial(_first_alone, calls=calls), expect_as_counted)
        for calls in product(range(3), repeat=2)
    ),
    *_lost(lambda case, _: case, _read_by_rank),
    *_lost(_all_but_first, _read_by_rank),
    *_lost(_all_but_first, partial(_read_by_rank, scattered=True)),
    *_lost(_up_to_boundary, expect_as_counted),
    *_lost(_past_boundary, _read_by_rank),
)
