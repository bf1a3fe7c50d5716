"""Faults of an engine that scales the loss and shards its optimizer. Several can meet in a step."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import TypeVar

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import Microbatch, StepsCase, Window
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Outputs, Within
from gradoracle.oracle.faults import (
    NARROW_SUM,
    NORM_NOT_UNSCALED,
    SCALE_NOT_APPLIED,
    Fault,
    alone_and_together,
    at_most_one_of_each,
)
from gradoracle.oracle.faults.counters import COUNT_NOT_RESTARTED, counted_ends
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


def _windows(
    case: AccumulationCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    if _NARROW in faults:
        case = replace(case, accumulation_dtype=None)
    if _PARTS_REPEATED in faults:
        windows = map_arrays(partial(np.multiply, sum(accumulate(case.shares))), case.windows)
        # The repeats come from the parameter's own gradient, which is a narrow sum.
        case = replace(case, windows=windows, accumulation_dtype=None)
    if COUNT_NOT_RESTARTED not in faults:
        return expect_accumulation(_as_received(case, facts, faults), rounding, facts)
    ends, places = counted_ends(case), [place for window in case.places() for place in window]
    cuts = sorted({0, len(places), *(places.index(end) + 1 for end in ends)})
    flat = tuple(case.all_microbatches())
    counted = tuple(flat[start:stop] for start, stop in pairwise(cuts))
    received = _as_received(replace(case, windows=counted, interruptions=()), facts, faults)
    each = received.all_microbatches()
    windows = tuple(tuple(islice(each, len(window))) for window in case.windows)
    # Where the engine sees no end, it has no synced gradient to show.
    nothing = {
        f"synced/step{step}/micro{len(window) - 1}/p{index}": Within(np.zeros(shape))
        for step, window in enumerate(windows)
        for index, shape in enumerate(case.shapes)
    }
    return {**nothing, **expect_accumulation(replace(case, windows=windows), rounding, facts, ends)}


ENGINE_STEP_SUSPECTS = (
    *alone_and_together(_clipped_steps, _NOT_SCALED, _NEW_SCALE, _SCALED_NORM),
    *alone_and_together(_clipped_steps, _STALE_NORM, _IDLE_LOST, _NEW_SCALE),
    *alone_and_together(_clipped_steps, _IDLE_UNREDUCED, _NEW_SCALE),
)
ENGINE_WINDOW_SUSPECTS = (
    *alone_and_together(_windows, _NOT_SCALED, COUNT_NOT_RESTARTED),
    *at_most_one_of_each(
        _windows,
        (_NARROW,),
        (_IDLE_LOST, _IDLE_UNREDUCED, _LAST_UNREDUCED),
        (_PARTS_REPEATED,),
        (COUNT_NOT_RESTARTED,),
    ),
)
