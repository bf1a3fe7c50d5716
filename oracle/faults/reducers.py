"""Faults of a wrapper that reduces gradients in hooks, and gathers weights for each pass."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from gradoracle.cases import Facts
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import Microbatch, StepsCase
from gradoracle.cases.window import Place
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Oracle, Outputs, PerRank, Within
from gradoracle.oracle.faults import UNREDUCED, Fault
from gradoracle.oracle.faults.backwards import with_gradients
from gradoracle.oracle.faults.flat_shards import as_applied
from gradoracle.oracle.rounding import Rounding, map_arrays

_SYNC_MISSED = Fault(
    "sync missed after an idle forward", "the backward after a forward with none was not reduced"
).on("idle-forward")
_SCALAR_DIVIDED = Fault(
    "divided at each sync", "a lone element's reduced gradient was averaged again, with padding"
).on("early-sync")
_STALE = Fault(
    "stale weights", "the weights from before the update, which an extra forward left gathered"
).on("evaluation-before-update|idle-forward-before-update")
_NOT_CLEARED = Fault(
    "kept after an extra forward", "the gradient of the step before was applied again"
).on("evaluation-before-update|idle-forward-before-update")


def expect_changed(case: StepsCase, rounding: Rounding, facts: Facts, **changes: Any) -> Outputs:
    """What another case expects."""
    changed: Any = replace(case, **changes)
    expect = expect_clipped_steps if isinstance(case, ClippedStepsCase) else expect_accumulation
    return expect(changed, rounding, facts)


def _by_rank(
    case: StepsCase, rounding: Rounding, facts: Facts, own: Callable[[int, int, int], Microbatch]
) -> Outputs:
    """Each rank trains on `own(step, position, rank)`."""
    by_rank: dict[str, list[Any]] = defaultdict(list)
    for rank in range(case.world_size):
        windows = tuple(
            tuple(own(step, position, rank) for position in range(len(window)))
            for step, window in enumerate(case.windows)
        )
        for name, each in expect_changed(case, rounding, facts, windows=windows).items():
            by_rank[name].append(each.values[rank] if isinstance(each, PerRank) else each)
    return {name: PerRank(values) for name, values in by_rank.items()}


def _everywhere(microbatch: Microbatch, rank: int, factor: float) -> Microbatch:
    return (map_arrays(lambda each: each * factor, microbatch[rank]),) * len(microbatch)


def _each_alone(
    case: StepsCase, rounding: Rounding, facts: Facts, *, divided: str, skip_together: bool = False
) -> Outputs:
    """Each rank trains on its own gradients, divided by W `never`, `once` or `at each sync`.

    A sharded scaler makes them `skip_together`, since it tells all ranks of one's overflow.
    """
    skipped = [
        skip_together and isinstance(case, ClippedStepsCase) and case.overflows(window)
        for window in case.windows
    ]
    if case.world_size == 1 or (skip_together and not any(skipped)):
        return {}
    if divided == "at each sync" and "early-sync" not in case.traits:
        return {}

    def own(step: int, position: int, rank: int) -> Microbatch:
        if skipped[step]:
            return case.windows[step][position]
        times, length = int(divided != "never"), len(case.windows[step])
        if divided == "at each sync" and isinstance(case, AccumulationCase):
            times = sum(case.syncs(n, length) for n in range(position, length))
        return _everywhere(case.windows[step][position], rank, 1 / case.world_size**times)

    return _by_rank(case, rounding, facts, own)


def _flat(
    case: AccumulationCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    if "sharding_strategy" not in case.options:
        return {}
    ranks = as_applied(case, misses=_SYNC_MISSED in faults, across_nodes=UNREDUCED not in faults)
    return _by_rank(case, rounding, facts, lambda step, at, rank: ranks[rank].windows[step][at])


def _leaves_gathered(case: AccumulationCase, place: Place) -> bool:
    return bool({"evaluation", "idle_forward"} & {*case.work_at(place, before_update=True)})


def _stale(case: AccumulationCase, rounding: Rounding, facts: Facts, *, trained: Oracle) -> Outputs:
    """Gathered weights may stay until a backward syncs. A checkpoint has them too."""
    places = [place for window in case.places() for place in window]
    shown: dict[Place, Place | None] = {}
    lost = len(case.windows)
    for before, place in pairwise([None, *places]):
        assert place is not None
        if before in shown and not case.syncs(place[1], len(case.windows[place[0]])):
            shown[place] = shown[before]
        elif _leaves_gathered(case, place):
            shown[place] = before
        if place in shown and "resuming" in case.work_at(place, before_update=False):
            lost = place[0]
    shown = {place: place for place in places if place[0] > lost} | shown
    windows = tuple(
        map_arrays(np.zeros_like, window) if step == lost else window
        for step, window in enumerate(case.windows)
    )
    outputs = trained(replace(case, windows=windows), rounding, facts)
    name = "weight/step{}/micro{}/p{}".format
    return {
        name(*place, index): outputs[name(*seen, index)] if seen else Within(np.zeros(shape))
        for place, seen in shown.items()
        for index, shape in enumerate(case.shapes)
        if outputs
    }


def _not_cleared(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    """While the weights are gathered, the model's `zero_grad` misses the gradient's shard."""
    for step, places in enumerate(case.places()[:-1]):
        resumes = "resuming" in case.work_at(places[-1], before_update=False)
        if _leaves_gathered(case, places[-1]) and not resumes:
            case = _carried_over(case, step)
    return expect_accumulation(case, rounding, facts)


def _carried_over(case: AccumulationCase, step: int) -> AccumulationCase:
    """The next step's first microbatch also has this step's gradient."""
    share = case.microbatches_in(step + 1) / case.microbatches_in(step) / case.world_size
    passes = [own for microbatch in case.windows[step] for own in microbatch]
    kept = [share * sum(g for g in each if g is not None) for each in zip(*passes, strict=True)]
    first = (step + 1, 0)
    return with_gradients(case, lambda place, _, n, own: own + kept[n] if place == first else own)


_ALONE = [(UNREDUCED, partial(_each_alone, divided=n)) for n in ("never", "once", "at each sync")]
_MISSED = [
    (reduce(operator.and_, faults), partial(_flat, faults=faults))
    for faults in ((_SYNC_MISSED,), (UNREDUCED, _SYNC_MISSED), (_SCALAR_DIVIDED,))
]

UNREDUCED_SUSPECTS = (
    *(fault(model) for fault, model in _ALONE),
    UNREDUCED(partial(_each_alone, divided="once", skip_together=True)),
)
EXTRA_FORWARD_SUSPECTS = (
    _STALE(partial(_stale, trained=expect_accumulation)),
    _NOT_CLEARED(_not_cleared),
    (_NOT_CLEARED & _STALE)(partial(_stale, trained=_not_cleared)),
    *(fault(model) for fault, model in _MISSED),
    *((fault & _STALE)(partial(_stale, trained=model)) for fault, model in (*_ALONE, *_MISSED)),
)
