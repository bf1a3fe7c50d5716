"""Faults of a library that counts microbatches to find the end of a window."""

from collections.abc import Collection

import numpy as np

from gradoracle.cases import Facts
from gradoracle.cases.accumulation import AccumulationCase, LoaderCase
from gradoracle.cases.window import Place
from gradoracle.oracle.accumulation.expect import expect_accumulation, expect_loader
from gradoracle.oracle.expected import Outputs, Within
from gradoracle.oracle.faults import Fault, alone_and_together
from gradoracle.oracle.rounding import Rounding

COUNT_NOT_RESTARTED = Fault(
    "count not restarted",
    "after K changed, windows end where the count of all microbatches so far is a multiple of it",
).on("count-change")
_EPOCH_END_MISSED = Fault(
    "epoch end missed",
    "the end of the epoch went unnoticed, so its short last window was not applied",
)


def counted_ends(case: AccumulationCase) -> list[Place]:
    """Where windows end if only resuming restarts the count. A short one's end is marked."""
    ends, count = [], 0
    for step, window in enumerate(case.places()):
        size = case.microbatches_in(step)
        for place in window:
            count += 1
            if place == window[-1] if len(window) < size else count % size == 0:
                ends.append(place)
                count *= "resuming" not in case.work_at(place, before_update=False)
    return ends


def window_ends(case: AccumulationCase, faults: Collection[Fault]) -> list[Place]:
    miscounts = COUNT_NOT_RESTARTED in faults
    return counted_ends(case) if miscounts else [window[-1] for window in case.places()]


def expect_as_counted(
    case: AccumulationCase, rounding: Rounding, facts: Facts, ends: Collection[Place]
) -> Outputs:
    """Where the engine sees no end of a window, it has no synced gradient to show."""
    nothing = {
        f"synced/step{step}/micro{len(window) - 1}/p{index}": Within(np.zeros(shape))
        for step, window in enumerate(case.windows)
        for index, shape in enumerate(case.shapes)
    }
    return {**nothing, **expect_accumulation(case, rounding, facts, ends)}


def _loader(
    case: LoaderCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    ends, count, sees_end = [], 0, True
    for number, window in enumerate(case.places()):
        for epoch, batch in window:
            sees_end = sees_end if batch else _EPOCH_END_MISSED not in faults
            ends_epoch = sees_end and case.sync_at_epoch_end and batch == case.batches_per_epoch - 1
            count = 0 if ends_epoch else count + 1
            if count % case.microbatches_in(number) == 0:
                ends.append((epoch, batch))
                count *= COUNT_NOT_RESTARTED in faults
                # Fresh objects know of no inner loader that was left before.
                if "resuming" in case.work_at((epoch, batch), before_update=False):
                    sees_end |= bool(case.inner_loop and case.inner_loop.after_batch <= batch)
    return expect_loader(case, rounding, facts, ends)


LOADER_SUSPECTS = alone_and_together(_loader, _EPOCH_END_MISSED, COUNT_NOT_RESTARTED)
