"""Faults of a training step: in accumulating, reducing and clipping."""

from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase, TokenCase
from gradoracle.cases.clipping import ClippedStepsCase, NormClipCase
from gradoracle.oracle.accumulation.tokens import expect_token_mean, token_divisors
from gradoracle.oracle.expected import Outputs, Suspect
from gradoracle.oracle.faults import MEAN_OF_MEANS, UNSHIFTED_COUNT, Fault
from gradoracle.oracle.faults.backwards import LOST_BACKWARD_SUSPECTS
from gradoracle.oracle.faults.engines import ENGINE_STEP_SUSPECTS, ENGINE_WINDOW_SUSPECTS
from gradoracle.oracle.faults.largest_norm import LARGEST_NORM_SUSPECTS
from gradoracle.oracle.faults.ranges import SHARDED_NORM_SUSPECTS
from gradoracle.oracle.faults.reducers import (
    EXTRA_FORWARD_SUSPECTS,
    UNREDUCED_SUSPECTS,
    expect_changed,
)
from gradoracle.oracle.faults.replicas import DEFERRED_SUSPECTS
from gradoracle.oracle.faults.wrappers import WRAPPER_WINDOW_SUSPECTS
from gradoracle.oracle.model.step import clip_factor, global_norm
from gradoracle.oracle.rounding import Rounding, map_arrays


@Fault("edit lost", "the gradient as it was before the edit")
def _edit_lost(case: ClippedStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.edit:
        return {}
    return expect_changed(case, rounding, facts, edit=replace(case.edit, parameters=()))


@Fault("squares for powers", "the tensors' p-norms were squared, not raised to p, before the root")
def _squares_for_powers(case: NormClipCase, rounding: Rounding, facts: Facts) -> Outputs:
    if case.norm_type in (2, np.inf):
        return {}
    gradients = rounding.lift(tuple(case.present.values()))
    norms = np.stack([global_norm([each], case.norm_type) for each in gradients])
    norm = (norms**2).sum() ** (1 / case.norm_type)
    factor = clip_factor(norm, case.max_norm, facts.number("epsilon"))
    pairs = zip(case.present, gradients, strict=True)
    return {"norm": norm} | {f"grad/p{index}": each * factor for index, each in pairs}


def _miscounted(position: int, times: int) -> Suspect:
    which, fate = ("first", "last")[position], "repeated" if times else "dropped"
    words = "counts twice" if times else "was dropped"

    @Fault(f"{which} microbatch {fate}", f"the window's {which} microbatch {words}")
    def predict(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
        windows = [list(window) for window in case.windows]
        for window in windows:
            window[position] = map_arrays(lambda gradient: gradient * times, window[position])
        changed = tuple(map(tuple, windows))
        return (
            expect_changed(case, rounding, facts, windows=changed) if case.microbatches > 1 else {}
        )

    return predict


def _unshifted(case: TokenCase, targets: Array, labels: Array) -> Array:
    return token_divisors(case, labels, labels)


NORM_SUSPECTS = (_squares_for_powers,)
CLIPPED_STEP_SUSPECTS = (
    *ENGINE_STEP_SUSPECTS,
    *SHARDED_NORM_SUSPECTS,
    *LARGEST_NORM_SUSPECTS,
    _edit_lost,
    Fault("unclipped", "the result without clipping")(partial(expect_changed, clip="none")),
    *UNREDUCED_SUSPECTS,
)
WINDOW_SUSPECTS = (
    *ENGINE_WINDOW_SUSPECTS,
    *LOST_BACKWARD_SUSPECTS,
    *DEFERRED_SUSPECTS,
    *WRAPPER_WINDOW_SUSPECTS,
    *UNREDUCED_SUSPECTS,
    *EXTRA_FORWARD_SUSPECTS,
    *(_miscounted(position, times) for times in (0, 2) for position in (0, -1)),
)
TOKEN_SUSPECTS = (
    UNSHIFTED_COUNT(partial(expect_token_mean, divisors=_unshifted)),
    # The two differ in a short window.
    MEAN_OF_MEANS(partial(expect_token_mean, divisors=lambda case, n, _: n * len(n))),
    MEAN_OF_MEANS(partial(expect_token_mean, divisors=lambda case, n, _: n * case.microbatches)),
)
