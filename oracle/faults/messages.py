"""A fault of an interleaved pipeline on two ranks, where each rank's neighbours are one rank.

An activation and a gradient that leave in one batch arrive in each other's place.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.mesh.passes import Passes, Way
from gradoracle.oracle.mesh.steps import Step, steps_of
from gradoracle.oracle.rounding import Rounding, cast, exact

_RANKS = 2
_Message = tuple[Way, int, int]
"""Its direction, the stage that it leaves or returns to, and its microbatch."""


def _sent_together(case: MeshStepsCase) -> Iterator[tuple[_Message, _Message]]:
    """After its warm-up, a rank sends the results of one forward and one backward at a time.

    Narayanan et al. 2021, Efficient Large-Scale Language Model Training on GPU Clusters, 2.2.2.
    """
    count, chunks = case.microbatches, case.stages // _RANKS
    group = count if count % _RANKS or case.options.get("one_round") else _RANKS
    order = [
        (chunk, first + offset)
        for first in range(0, count, group)
        for chunk in range(chunks)
        for offset in range(group)
    ]
    for rank in range(_RANKS):
        warm_up = 2 * (_RANKS - 1 - rank) + (chunks - 1) * group
        for (chunk, going), (from_end, returning) in zip(order[warm_up:], order, strict=False):
            ahead, behind = chunk * _RANKS + rank, (chunks - 1 - from_end) * _RANKS + rank - 1
            if ahead < case.stages - 1 and behind >= 0:
                yield ("forward", ahead, going), ("backward", behind, returning)


@dataclass(frozen=True)
class _Swapped(Step):
    @cached_property
    def passes(self) -> Passes:
        """Each run takes the swapped messages from the one before, until none changes."""
        case = self.case
        pairs = list(_sent_together(case))
        instead = dict(pairs) | {second: first for first, second in pairs}
        # A mean over all tokens is divided last, so its gradients travel undivided.
        late = case.divisors[self.index].mean() * case.passes_averaged
        undivided = late if case.reduction == "token-mean" else 1
        sent: dict[_Message, Array] = {}
        changed = True

        def link(way: Way, stage: int, values: Array) -> Array:
            nonlocal changed
            unit, arrived = undivided if way == "backward" else 1, []
            for microbatch in range(case.microbatches):
                message, own = (way, stage, microbatch), values[:, microbatch]
                if message in instead:
                    before, sent[message] = sent.get(message), cast(own * unit, "store")
                    changed |= before is None or (exact(before) != exact(sent[message])).any()
                    own = sent.get(instead[message], own) / unit
                arrived.append(own)
            return np.stack(arrived, 1)

        for _ in range(len(instead) + 2):
            changed = False
            passes = Passes(case, self.index, self.weights, self.rounding, self.facts, link)
            if not changed:
                break
        return passes


def _swapped(case: MeshStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    steps = steps_of(case, rounding, facts) if case.mesh.pipeline == _RANKS else ()
    swapped = (_Swapped(case, rounding, facts, step.index, step.weights) for step in steps)
    return {name: each for step in swapped for name, each in step.outputs().items()}


MESSAGE_SUSPECTS = (
    Fault("messages swapped", "an activation and a gradient arrived in each other's place")
    .on("virtual-stages")
    .on("sends=batched|sends=batched-freed")(_swapped),
)
