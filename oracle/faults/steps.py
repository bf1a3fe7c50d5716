"""Faults of a training step: in accumulating, reducing and clipping."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase, LoaderCase, TokenCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import Microbatch, StepsCase, Window
from gradoracle.oracle.accumulation.expect import expect_accumulation, expect_loader
from gradoracle.oracle.accumulation.tokens import expect_token_mean, token_divisors
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Outputs, PerRank, Suspect
from gradoracle.oracle.faults import MEAN_OF_MEANS, UNREDUCED, UNSHIFTED_COUNT, Fault
from gradoracle.oracle.faults.engines import ENGINE_STEP_SUSPECTS, ENGINE_WINDOW_SUSPECTS
from gradoracle.oracle.faults.ranges import SHARDED_NORM_SUSPECTS
from gradoracle.oracle.faults.wrappers import WRAPPER_WINDOW_SUSPECTS
from gradoracle.oracle.rounding import Rounding, map_arrays


def _expect(case: StepsCase, rounding: Rounding, facts: Facts, **changes: Any) -> Outputs:
    """What another case expects."""
    changed: Any = replace(case, **changes)
    expect = expect_clipped_steps if isinstance(case, ClippedStepsCase) else expect_accumulation
    return expect(changed, rounding, facts)


def _each_alone(case: StepsCase, rounding: Rounding, facts: Facts, *, divided: str) -> Outputs:
    """Each rank trains on its own gradients, divided by W `never`, `once` or `at each sync`."""
    if case.world_size == 1 or (divided == "at each sync" and "early-sync" not in case.traits):
        return {}

    def own(window: Window, position: int, rank: int) -> Microbatch:
        times = int(divided != "never")
        if divided == "at each sync" and isinstance(case, AccumulationCase):
            times = sum(case.syncs(later, len(window)) for later in range(position, len(window)))
        gradients = map_arrays(lambda each: each / case.world_size**times, window[position][rank])
        return (gradients,) * case.world_size

    by_rank: dict[str, list[Any]] = defaultdict(list)
    for rank in range(case.world_size):
        windows = tuple(tuple(own(w, n, rank) for n in range(len(w))) for w in case.windows)
        for name, each in _expect(case, rounding, facts, windows=windows).items():
            by_rank[name].append(each.values[rank] if isinstance(each, PerRank) else each)
    return {name: PerRank(values) for name, values in by_rank.items()}


@Fault("edit lost", "the gradient as it was before the edit")
def _edit_lost(case: ClippedStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.edit:
        return {}
    return _expect(case, rounding, facts, edit=replace(case.edit, parameters=()))


def _miscounted(position: int, times: int) -> Suspect:
    which, fate = ("first", "last")[position], "repeated" if times else "dropped"
    words = "counts twice" if times else "was dropped"

    @Fault(f"{which} microbatch {fate}", f"the window's {which} microbatch {words}")
    def predict(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
        windows = [list(window) for window in case.windows]
        for window in windows:
            window[position] = map_arrays(lambda gradient: gradient * times, window[position])
        changed = tuple(map(tuple, windows))
        return _expect(case, rounding, facts, windows=changed) if case.microbatches > 1 else {}

    return predict


@Fault(
    "epoch end missed",
    "the end of the epoch went unnoticed, so its short last window was not applied",
)
def _epoch_end_missed(case: LoaderCase, rounding: Rounding, facts: Facts) -> Outputs:
    return expect_loader(replace(case, sync_at_epoch_end=False), rounding, facts)


def _unshifted(case: TokenCase, targets: Array, labels: Array) -> Array:
    return token_divisors(case, labels, labels)


_UNREDUCED = tuple(
    UNREDUCED(partial(_each_alone, divided=each)) for each in ("never", "once", "at each sync")
)

CLIPPED_STEP_SUSPECTS = (
    *ENGINE_STEP_SUSPECTS,
    *SHARDED_NORM_SUSPECTS,
    _edit_lost,
    Fault("unclipped", "the result without clipping")(partial(_expect, clip="none")),
    *_UNREDUCED,
)
WINDOW_SUSPECTS = (
    *ENGINE_WINDOW_SUSPECTS,
    *WRAPPER_WINDOW_SUSPECTS,
    *_UNREDUCED,
    *(_miscounted(position, times) for times in (0, 2) for position in (0, -1)),
)
LOADER_SUSPECTS = (_epoch_end_missed,)
TOKEN_SUSPECTS = (
    UNSHIFTED_COUNT(partial(expect_token_mean, divisors=_unshifted)),
    # The two differ in a short window.
    MEAN_OF_MEANS(partial(expect_token_mean, divisors=lambda case, n, _: n * len(n))),
    MEAN_OF_MEANS(partial(expect_token_mean, divisors=lambda case, n, _: n * case.microbatches)),
)
