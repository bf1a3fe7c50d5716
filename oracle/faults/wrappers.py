"""Faults of a trainer, or of a wrapper of a loop, that clears, syncs and resumes for its user."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import FORMATS, Facts
from gradoracle.cases.accumulation import AccumulationCase, rate_multiplier
from gradoracle.cases.training import Window
from gradoracle.cases.window import Place
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.expected import Expected, Oracle, Outputs, Within
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.rounding import Rounding, exact, map_arrays

_CLEARED = Fault(
    "cleared by evaluation", "an evaluation threw away what the window had accumulated"
).on("evaluation-in-window")
_FORGOTTEN = Fault("count forgotten", "after resuming, K is 1 until it is next set").on("resuming")
_NARROWED = Fault("weights narrowed", "resuming rounded the weights to float32").on("resuming")

_NAME = "step{}/micro{}"


def _place_of(output: str) -> str:
    return "/".join(output.split("/")[1:3])


def _without(case: AccumulationCase, lost: Collection[Place]) -> AccumulationCase:
    windows = tuple(
        tuple(
            map_arrays(np.zeros_like, microbatch) if (step, position) in lost else microbatch
            for position, microbatch in enumerate(window)
        )
        for step, window in enumerate(case.windows)
    )
    return replace(case, windows=windows)


def _cleared_by_evaluation(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    outputs: dict[str, Expected] = {}
    lost: set[Place] = set()
    current = expect_accumulation(case, rounding, facts)
    for window in case.places():
        for place in window:
            own = _NAME.format(*place)
            outputs |= {name: each for name, each in current.items() if _place_of(name) == own}
            if "evaluation" in case.work_at(place, before_update=False) and place != window[-1]:
                lost |= {each for each in window if each <= place}
                current = expect_accumulation(_without(case, lost), rounding, facts)
    return outputs


@Fault("last backward unsynced", "the run's last backward was not reduced, so no update has it")
def _last_unsynced(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    return expect_accumulation(_without(case, case.places()[-1][-1:]), rounding, facts)


def _resumed_after(case: AccumulationCase) -> int:
    """The window."""
    return next(each.place[0] for each in case.interruptions if each.work == "resuming")


def _count_forgotten(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    first, change = _resumed_after(case) + 1, case.count_change
    end = change.window if change and change.window >= first else len(case.windows)
    windows: list[Window] = []
    moved: dict[Place, Place] = {}
    for step, window in enumerate(case.windows):
        # Every window here is divided by 1, so each microbatch carries its own divisor.
        count = 1 if first <= step < end else case.microbatches_in(step)
        for position, microbatch in enumerate(window):
            if position % count == 0:
                windows.append(())
            moved[step, position] = len(windows) - 1, position % count
            windows[-1] += (map_arrays(partial(np.multiply, 1 / count), microbatch),)
    changes: dict[str, Any] = {"microbatches": 1, "count_change": None, "interruptions": ()}
    outputs = expect_accumulation(replace(case, windows=tuple(windows), **changes), rounding, facts)
    renamed = {
        name.replace(_NAME.format(*new), _NAME.format(*old)): each
        for old, new in moved.items()
        for name, each in outputs.items()
        if _NAME.format(*new) == _place_of(name)
    }
    unsynced = {n.replace("synced/", "local/"): e for n, e in renamed.items() if "synced/" in n}
    return renamed | unsynced


@Fault("schedule restarted", "after resuming, the scheduler counts its steps from 0").on("resuming")
def _schedule_restarted(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.scheduled:
        return {}
    first = _resumed_after(case) + 1
    # The optimizer brings the rate of its first step with it.
    rates = [rate_multiplier(n - first if n > first else n) for n in range(len(case.windows) + 1)]
    windows = tuple(
        map_arrays(partial(np.multiply, rate), window)
        for window, rate in zip(case.windows, rates, strict=False)
    )
    expected = expect_accumulation(replace(case, windows=windows, scheduled=False), rounding, facts)
    outputs = {name: each for name, each in expected.items() if name.startswith("weight/")}
    for window in case.places():
        for place in window:
            rate = rates[place[0] + (place == window[-1])]
            outputs[f"lr/{_NAME.format(*place)}"] = Within(rate)
    return outputs


def _narrowed(
    case: AccumulationCase, rounding: Rounding, facts: Facts, before: Oracle = expect_accumulation
) -> Outputs:
    if case.dtype != "float64":
        return {}
    outputs: dict[str, Any] = dict(before(case, rounding, facts))
    for name, each in outputs.items():
        if name.startswith("weight/") and isinstance(each, Within):
            outputs[name] = rounding.lift(np.asarray(each.value))
    places, last = case.places(), _resumed_after(case)
    for index in range(len(case.shapes)):
        saved = exact(outputs[f"weight/{_NAME.format(*places[last][-1])}/p{index}"])
        for place in (place for window in places[last + 1 :] for place in window):
            name = f"weight/{_NAME.format(*place)}/p{index}"
            outputs[name] = outputs[name] + (FORMATS["float32"].round(saved) - saved)
    return outputs


WRAPPER_WINDOW_SUSPECTS = (
    _last_unsynced,
    _schedule_restarted,
    _CLEARED(_cleared_by_evaluation),
    _FORGOTTEN(_count_forgotten),
    _NARROWED(_narrowed),
    (_CLEARED & _NARROWED)(partial(_narrowed, before=_cleared_by_evaluation)),
    (_FORGOTTEN & _NARROWED)(partial(_narrowed, before=_count_forgotten)),
)
