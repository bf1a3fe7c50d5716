"""Faults of hybrid sharding that scatters every gradient, and puts off the sum over replicas."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gradoracle.cases import Array, Facts, Shape
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.window import Place
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.faults.backwards import with_gradients
from gradoracle.oracle.rounding import Rounding

_REPLICAS = 2
_MISALIGNED = Fault(
    "added by position", "earlier gradients went to the parameters that the last microbatch uses"
).on("shard_each_module=false")
_HELD_BACK = Fault(
    "held back", "a module's gradient waited for the next sync in which that module ran"
).on("shard_each_module=true")


def _length(shape: Shape, shards: int) -> int:
    """Of one shard. Rows are padded until the shards divide them."""
    return -(-shape[0] // shards) * math.prod(shape[1:])


def _flat(gradients: Sequence[Array], shards: int) -> Array:
    """[shard, element]."""
    padded = (np.pad(g.ravel(), (0, _length(g.shape, shards) * shards - g.size)) for g in gradients)
    return np.hstack([each.reshape(shards, -1) for each in padded])


def _read_as(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Nothing if the lengths do not fit, for then the library raises."""
    ends = np.cumsum([_length(shape, len(flat)) for shape in shapes])
    if flat.shape[1] not in (1, ends[-1]):
        return []
    parts = np.hsplit(np.broadcast_to(flat, (len(flat), ends[-1])), ends[:-1])
    return [p.ravel()[: math.prod(s)].reshape(s) for p, s in zip(parts, shapes, strict=True)]


def _deferred(case: AccumulationCase, rounding: Rounding, facts: Facts, *, apart: bool) -> Outputs:
    """Each module adds up flat buffers of the gradients that a pass gave it."""
    shards, everything = max(case.world_size // _REPLICAS, 1), range(len(case.shapes))
    moved: dict[tuple[Place, int, int], Array] = {}

    def deliver(source: Place, sync: Place, module: Sequence[int]) -> None:
        used = [index for index in module if case.windows[sync[0]][sync[1]][0][index] is not None]
        length = len(case.windows[sync[0]])
        late = source[0] < sync[0] or any(case.syncs(n, length) for n in range(source[1], sync[1]))
        place = sync if late else source
        factor = case.microbatches_in(sync[0]) / case.microbatches_in(source[0])
        for rank, own in enumerate(case.windows[source[0]][source[1]]):
            flat = _flat([g for index in module if (g := own[index]) is not None], shards)
            arrived = _read_as(flat * factor, [case.shapes[index] for index in used])
            for index, gradient in zip(used, arrived, strict=False):
                moved[place, rank, index] = moved.get((place, rank, index), 0) + gradient

    for module in [[index] for index in everything] if apart else [list(everything)]:
        waiting: list[Place] = []
        for step, window in enumerate(case.windows):
            for position, microbatch in enumerate(window):
                if any(microbatch[0][index] is not None for index in module):
                    waiting.append((step, position))
                    while waiting and case.syncs(position, len(window)):
                        deliver(waiting.pop(), (step, position), module)
                if "resuming" in case.work_at((step, position), before_update=False):
                    waiting.clear()
    changed = with_gradients(case, lambda *at: moved.get(at[:3], np.zeros_like(at[3])))
    return expect_accumulation(changed, rounding, facts)


DEFERRED_SUSPECTS = tuple(
    fault.on("defers=all-reduce").on("unused-parameter")(partial(_deferred, apart=apart))
    for fault, apart in ((_MISALIGNED, False), (_HELD_BACK, True))
)
