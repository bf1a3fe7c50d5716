"""Faults of an engine that scales the loss and shards its optimizer. Several can meet in a step."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import TypeVar

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import Microbatch, StepsCase, Window
from gradoracle.cases.window import Place
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import (
    NARROW_SUM,
    NORM_NOT_UNSCALED,
    SCALE_NOT_APPLIED,
    Fault,
    alone_and_together,
    at_most_one_of_each,
)
from gradoracle.oracle.faults.backwards import (
    LATER_LOST,
    LEFTOVER_REDUCED,
    SUMMED_AGAIN,
    is_marked,
    summed_again,
    times,
    with_leftovers,
)
from gradoracle.oracle.faults.counters import COUNT_NOT_RESTARTED, expect_as_counted, window_ends
from gradoracle.oracle.model.step import global_norm
from gradoracle.oracle.rounding import Rounding, map_arrays, wide

Steps = TypeVar("Steps", bound=StepsCase)

_NOT_SCALED = SCALE_NOT_APPLIED.on("loss-scale")
_NEW_SCALE = Fault(
    "unscaled by the next scale", "divided by the loss scale of the step after its own"
).on("loss-scale")
_SCALED_NORM = NORM_NOT_UNSCALED.on("loss-scale")
_STALE_NORM = Fault("stale norm", "the norm was taken before the edit").on("edited")
_IDLE_UNREDUCED, _IDLE_LOST = (
    Fault(
        f"idle parameter {fate}", f"a parameter that the last microbatch leaves out has {what}"
    ).on("used-only-before-last-microbatch|count-change")
    for fate, what in (("unreduced", "one rank's own gradient"), ("lost", "lost its gradient"))
)
_PARTS_REPEATED = Fault(
    "earlier backward repeated", "each backward on a graph added the earlier ones' gradients again"
).on("several-backwards")
_LAST_UNREDUCED = Fault(
    "last microbatch unreduced", "each rank added its own gradient of the window's last microbatch"
).on("float32-accumulation")
_NARROW = NARROW_SUM.on("float32-accumulation")


def _loss_scales(case: StepsCase, facts: Facts) -> list[float]:
    """Before each step, and after the last. The witness `loss_scale/step<n>` is that after one."""
    seen = facts.witnesses[0] if facts.witnesses else {}
    later = (seen.get(f"loss_scale/step{n}", case.loss_scale) for n in range(len(case.windows)))
    return [case.loss_scale, *map(float, later)]


def _owners_own(
    window: Window, facts: Facts, factor: float, where: Callable[[int, int], bool]
) -> Window:
    """`where(position, parameter)`: `factor` times the gradient of the rank that updates each
    element.

    The witness `owner/p<i>` gives those ranks.
    """
    seen = facts.witnesses[0] if facts.witnesses else {}

    def owners_own(microbatch: Microbatch, index: int) -> Array | None:
        by_rank = [gradients[index] for gradients in microbatch]
        used = [own for own in by_rank if own is not None]
        if len(used) < len(by_rank):
            return None
        own = np.choose(np.asarray(seen.get(f"owner/p{index}", 0), int), used)
        return np.asarray(own * factor) if factor else np.zeros(own.shape)

    return tuple(
        tuple(
            tuple(
                owners_own(microbatch, index) if where(position, index) else own
                for index, own in enumerate(gradients)
            )
            for gradients in microbatch
        )
        for position, microbatch in enumerate(window)
    )


def _owners_where_idle(window: Window, facts: Facts, factor: float) -> Window:
    return _owners_own(window, facts, factor, lambda _, index: window[-1][0][index] is None)


def _owners_in_last(window: Window, facts: Facts) -> Window:
    return _owners_own(window, facts, 1, lambda position, _: position == len(window) - 1)


def _as_received(case: Steps, facts: Facts, faults: Collection[Fault]) -> Steps:
    """The case whose right gradients reach the faulty engine's step."""
    windows = list(case.windows)
    for step, scale in enumerate(_loss_scales(case, facts)[:-1]):
        if _NOT_SCALED in faults:
            windows[step] = map_arrays(partial(np.multiply, 1 / scale), windows[step])
        if _LAST_UNREDUCED in faults:
            windows[step] = _owners_in_last(windows[step], facts)
        if _IDLE_LOST in faults:
            windows[step] = _owners_where_idle(windows[step], facts, 0)
        if _IDLE_UNREDUCED in faults:
            summed = case.world_size if "sum-over-ranks" in case.traits else 1
            windows[step] = _owners_where_idle(windows[step], facts, 1 / summed)
    return replace(case, windows=tuple(windows))


def _clipped_steps(
    case: ClippedStepsCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    scales = _loss_scales(case, facts)
    if _NEW_SCALE in faults and scales == sorted(scales, reverse=True):
        return {}

    def measured(step: int, averaged: Array, edited: Array) -> tuple[Array, Array, Array]:
        divisor = scales[step + (_NEW_SCALE in faults)]
        gradient, stale = (each * (scales[step] / divisor) for each in (edited, averaged))
        norm = global_norm([stale if _STALE_NORM in faults else gradient], case.norm_type)
        return gradient, norm, wide(norm) * divisor if _SCALED_NORM in faults else norm

    return expect_clipped_steps(_as_received(case, facts, faults), rounding, facts, measured)


def _window_by_window(
    case: AccumulationCase, ends: Sequence[Place], facts: Facts, faults: Collection[Fault]
) -> AccumulationCase:
    """`_as_received`, in the windows that the engine sees."""
    places = [place for window in case.places() for place in window]
    cuts = sorted({0, len(places), *(places.index(end) + 1 for end in ends)})
    flat = tuple(case.all_microbatches())
    counted = tuple(flat[start:stop] for start, stop in pairwise(cuts))
    received = _as_received(replace(case, windows=counted, interruptions=()), facts, faults)
    each = received.all_microbatches()
    return replace(case, windows=tuple(tuple(islice(each, len(w))) for w in case.windows))


def _first_calls_alone(
    case: AccumulationCase, ends: Sequence[Place], facts: Facts
) -> AccumulationCase:
    """Only each microbatch's first backward is ended, so a marked last one reduces nothing."""
    windows = list(times(case, lambda _: case.shares[0]).windows)
    if is_marked(case, len(windows) - 1):
        since = ends[-2] if ends[1:] else (-1, 0)
        factor = 1 / case.world_size if case.sum_over_ranks else 1

        def is_unreduced(step: int, position: int, _: int) -> bool:
            return (step, position) > since

        windows = [
            _owners_own(w, facts, factor, partial(is_unreduced, n)) for n, w in enumerate(windows)
        ]
    return replace(case, windows=tuple(windows))


def _windows(
    case: AccumulationCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    ends, added = window_ends(case, faults), case.shares
    if _NARROW in faults:
        case = replace(case, accumulation_dtype=None)
    if _PARTS_REPEATED in faults:
        added = tuple(accumulate(case.shares))
        windows = map_arrays(partial(np.multiply, sum(added)), case.windows)
        # The repeats come from the parameter's own gradient, which is a narrow sum.
        case = replace(case, windows=windows, accumulation_dtype=None)
    case = _window_by_window(case, ends, facts, faults)
    if SUMMED_AGAIN in faults:
        case = summed_again(case, ends, added)
    if LEFTOVER_REDUCED in faults:
        case = with_leftovers(case, facts, idle_too=_IDLE_LOST not in faults)
    if LATER_LOST in faults:
        case = _first_calls_alone(case, ends, facts)
    return expect_as_counted(case, rounding, facts, ends)


ENGINE_STEP_SUSPECTS = (
    *alone_and_together(_clipped_steps, _NOT_SCALED, _NEW_SCALE, _SCALED_NORM),
    *alone_and_together(_clipped_steps, _STALE_NORM, _IDLE_LOST, _NEW_SCALE),
    *alone_and_together(_clipped_steps, _IDLE_UNREDUCED, _NEW_SCALE),
)
ENGINE_WINDOW_SUSPECTS = (
    *at_most_one_of_each(
        _windows, (_NOT_SCALED, _PARTS_REPEATED), (SUMMED_AGAIN,), (COUNT_NOT_RESTARTED,)
    ),
    *alone_and_together(_windows, LEFTOVER_REDUCED, _IDLE_LOST, COUNT_NOT_RESTARTED),
    *alone_and_together(_windows, LATER_LOST, COUNT_NOT_RESTARTED),
    *at_most_one_of_each(
        _windows,
        (_NARROW,),
        (_IDLE_LOST, _IDLE_UNREDUCED, _LAST_UNREDUCED),
        (_PARTS_REPEATED,),
        (COUNT_NOT_RESTARTED,),
    ),
)
