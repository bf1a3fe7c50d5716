"""Faults of an engine that scales the loss and shards its optimizer. Several can meet in a step."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import Microbatch, StepsCase, Window
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import (
    NARROW_SUM,
    NORM_NOT_UNSCALED,
    SCALE_NOT_APPLIED,
    Fault,
    alone_and_together,
)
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
    ).on("used-only-before-last-microbatch")
    for fate, what in (("unreduced", "one rank's own gradient"), ("lost", "lost its gradient"))
)
_NARROW = NARROW_SUM.on("float32-accumulation")


def _loss_scales(case: StepsCase, facts: Facts) -> list[float]:
    """Before each step, and after the last. The witness `loss_scale/step<n>` is that after one."""
    seen = facts.witnesses[0] if facts.witnesses else {}
    later = (seen.get(f"loss_scale/step{n}", case.loss_scale) for n in range(len(case.windows)))
    return [case.loss_scale, *map(float, later)]


def _owners_where_idle(window: Window, facts: Facts, factor: float) -> Window:
    """An idle parameter gets `factor` times the gradient of the rank that updates each element.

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
                owners_own(microbatch, index) if window[-1][0][index] is None else own
                for index, own in enumerate(gradients)
            )
            for gradients in microbatch
        )
        for microbatch in window
    )


def _as_received(case: Steps, facts: Facts, faults: Collection[Fault]) -> Steps:
    """The case whose right gradients reach the faulty engine's step."""
    windows = list(case.windows)
    for step, scale in enumerate(_loss_scales(case, facts)[:-1]):
        if _NOT_SCALED in faults:
            windows[step] = map_arrays(partial(np.multiply, 1 / scale), windows[step])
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
    return expect_accumulation(_as_received(case, facts, faults), rounding, facts)


ENGINE_STEP_SUSPECTS = (
    *alone_and_together(_clipped_steps, _NOT_SCALED, _NEW_SCALE, _SCALED_NORM),
    *alone_and_together(_clipped_steps, _STALE_NORM, _IDLE_LOST, _NEW_SCALE),
    *alone_and_together(_clipped_steps, _IDLE_UNREDUCED, _NEW_SCALE),
)
ENGINE_WINDOW_SUSPECTS = (
    *alone_and_together(_windows, _NOT_SCALED),
    *alone_and_together(_windows, _NARROW, _IDLE_LOST),
    *alone_and_together(_windows, _NARROW, _IDLE_UNREDUCED),
)
