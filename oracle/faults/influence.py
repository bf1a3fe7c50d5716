"""Faults in influence scores."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_influence import InfluenceCase
from gradoracle.oracle.expected import Outputs, Unjudged
from gradoracle.oracle.faults import PADDING_IGNORED, Fault, alone_and_together
from gradoracle.oracle.faults.examples import with_zero_padding
from gradoracle.oracle.kfac.influence import Module, Preconditioner, expect_influence, module_scores
from gradoracle.oracle.rounding import Rounding

_PADDING = PADDING_IGNORED.on("padding-not-zeros")
_LAST_CALL = Fault("last call only", "from only the last call of a module that is called again").on(
    "shared-module"
)
_CARRIED = (
    Fault("earlier batches added", "each batch's scores were added to those of the batches before")
    .on("per-module")
    .on("gradient-hook")
)


def _carried(scores: Array, case: InfluenceCase) -> Array | Unjudged:
    """A running total over the batches of a partition, which keeps the shape of its first one."""
    size, steps = case.batch_size, int(str(case.options.get("query_batches", 1)))
    partitions = min(int(str(case.options.get("data_partitions", 1))), case.examples)
    blocks = []
    for part in np.array_split(range(case.examples), partitions):
        rows, starts = range(0, len(scores), size * steps), range(part[0], part[-1] + 1, size)
        totals: list[Array] = []
        for row, start in product(rows, starts):
            new = scores[row : row + size * steps, start : min(start + size, part[-1] + 1)]
            if totals and any(
                n not in (1, m) for n, m in zip(new.shape, totals[0].shape, strict=True)
            ):
                return Unjudged()
            totals.append(totals[-1] + new if totals else new)
        by_row = (totals[i : i + len(starts)] for i in range(0, len(totals), len(starts)))
        blocks.append(np.concatenate([np.concatenate(each, 1) for each in by_row]))
    return np.concatenate(blocks, 1)


def _faulty(
    case: InfluenceCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    def scores_of(module: Module, solve: Preconditioner) -> Array | Unjudged:
        drops = _LAST_CALL in faults and case.score != "self" and case.gradient_factor == 1
        last = replace(module, calls=module.calls[-1:]) if drops else module
        scores = module_scores(module, solve, last if case.summed_queries else module, last)
        carries = _CARRIED in faults and case.score == "pairwise" and not case.summed_examples
        return _carried(scores, case) if carries and not isinstance(scores, Unjudged) else scores

    if _PADDING in faults:
        modules = tuple(tuple(map(with_zero_padding, calls)) for calls in case.modules)
        case = replace(case, modules=modules)
    return expect_influence(case, rounding, facts, scores_of)


INFLUENCE_SUSPECTS = alone_and_together(_faulty, _PADDING, _LAST_CALL, _CARRIED)
