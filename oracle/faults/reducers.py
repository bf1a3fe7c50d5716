"""Faults of a wrapper that reduces gradients in hooks, and gathers weights for each pass."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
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
from gradoracle.oracle.rounding import Rounding, map_arrays

_SYNC_MISSED = Fault(
    "sync missed after an idle forward", "the backward after a forward with none was not reduced"
).on("idle-forward")
_STALE = Fault(
    "stale weights", "the weights from before the update, which an extra forward left gathered"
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


def _syncs_from(case: AccumulationCase, step: int, position: int, missed: Collection[Place]) -> int:
    length = len(case.windows[step])
    return sum(case.syncs(n, length) and (step, n) not in missed for n in range(position, length))


def _after_idle_forwards(case: AccumulationCase) -> set[Place]:
    idle = {each.place for each in case.interruptions if each.work == "idle_forward"}
    places = (place for window in case.places() for place in window)
    return {place for before, place in pairwise(places) if before in idle}


def _each_alone(case: StepsCase, rounding: Rounding, facts: Facts, *, divided: str) -> Outputs:
    """Each rank trains on its own gradients, divided by W `never`, `once`, `at each sync` or
    `at each sync that acts`."""
    if case.world_size == 1 or (divided == "at each sync" and "early-sync" not in case.traits):
        return {}

    def own(step: int, position: int, rank: int) -> Microbatch:
        times = int(divided != "never")
        if divided.startswith("at each sync") and isinstance(case, AccumulationCase):
            missed = _after_idle_forwards(case) if divided.endswith("acts") else ()
            times = _syncs_from(case, step, position, missed)
        return _everywhere(case.windows[step][position], rank, 1 / case.world_size**times)

    return _by_rank(case, rounding, facts, own)


def _sync_missed(
    case: AccumulationCase, rounding: Rounding, facts: Facts, *, keeps: str
) -> Outputs:
    """Of a gradient that no sync reaches, a rank keeps `nothing`, `its own` or `the first's`."""
    missed = _after_idle_forwards(case)

    def own(step: int, position: int, rank: int) -> Microbatch:
        microbatch = case.windows[step][position]
        if _syncs_from(case, step, position, missed):
            return microbatch
        return _everywhere(microbatch, rank if keeps == "its own" else 0, keeps != "nothing")

    return _by_rank(case, rounding, facts, own)


def _stale(case: AccumulationCase, rounding: Rounding, facts: Facts, *, trained: Oracle) -> Outputs:
    outputs, stale = trained(case, rounding, facts), {}
    places = [place for window in case.places() for place in window] if outputs else []
    for before, place in pairwise([None, *places]):
        if place and {"evaluation", "idle_forward"} & {*case.work_at(place, before_update=True)}:
            for index, shape in enumerate(case.shapes):
                name = f"weight/step{{}}/micro{{}}/p{index}".format
                stale[name(*place)] = outputs[name(*before)] if before else Within(np.zeros(shape))
    return stale


_ALONE = [(UNREDUCED, partial(_each_alone, divided=n)) for n in ("never", "once", "at each sync")]
_MISSED = [
    *(
        (_SYNC_MISSED, partial(_sync_missed, keeps=n))
        for n in ("nothing", "its own", "the first's")
    ),
    (UNREDUCED & _SYNC_MISSED, partial(_each_alone, divided="at each sync that acts")),
]

UNREDUCED_SUSPECTS = tuple(fault(model) for fault, model in _ALONE)
EXTRA_FORWARD_SUSPECTS = (
    _STALE(partial(_stale, trained=expect_accumulation)),
    *(fault(model) for fault, model in _MISSED),
    *((fault & _STALE)(partial(_stale, trained=model)) for fault, model in (*_ALONE, *_MISSED)),
)
