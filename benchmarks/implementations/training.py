"""One parameter's gradient over a window of microbatches and ranks, and its SGD update.

The other split reduces each microbatch at once, as ZeRO-2 does, and divides after the sum.
"""

from collections.abc import Sequence

import numpy as np

from benchmarks.machine import Machine
from gradoracle.cases import Array, Shape


class Window:
    def __init__(
        self,
        machine: Machine,
        shape: Shape,
        ranks: int,
        *,
        accumulate_in: str | None = None,
        communicate_in: str | None = None,
        sees_local: bool = False,
    ) -> None:
        self.machine = machine
        self.held = [np.zeros(shape) for _ in range(ranks)]
        self._accumulator = machine.holding(accumulate_in)
        self._wire = machine.holding(communicate_in)
        self._reduces_first = machine.style.other_split and not sees_local
        if machine.has("float32 accumulation is ignored"):
            self._accumulator = machine
        if machine.has("float32 is accumulated in bfloat16"):
            self._accumulator = machine.holding("bfloat16")

    def add(self, by_rank: Sequence[Array | None], scale: float, divisor: float) -> None:
        machine = self.machine
        factor = machine.temporary(machine.divide(scale, divisor))
        new = [
            np.zeros(old.shape) if gradient is None else machine.store(gradient * factor)
            for old, gradient in zip(self.held, by_rank, strict=True)
        ]
        if self._reduces_first:
            new = self._averaged(new)
        self.held = [self._accumulator.store(a + b) for a, b in zip(self.held, new, strict=True)]

    def sync(self) -> None:
        if not self._reduces_first:
            self.held = [self._accumulator.store(own) for own in self._averaged(self.held)]

    def _averaged(self, by_rank: list[Array]) -> list[Array]:
        machine, wire, ranks = self.machine, self._wire, len(by_rank)
        if machine.has("never reduced"):
            return by_rank
        if (
            machine.has("a tensor smaller than the world is not reduced")
            and by_rank[0].size < ranks
        ):
            return by_rank
        if machine.style.other_split and wire.dtype != "float16":
            mean = wire.store(wire.divide(wire.combine(map(wire.store, by_rank)), ranks))
        else:
            mean = wire.combine(wire.store(wire.divide(own, ranks)) for own in by_rank)
        if machine.has("summed over ranks"):
            mean = mean * ranks
        if machine.has("the odd element of a long tensor is not reduced") and mean.size > 16:
            whole = np.arange(mean.size).reshape(mean.shape) < mean.size // ranks * ranks
            return [np.where(whole, mean, own) for own in by_rank]
        if ranks > 1:
            mean = mean * machine.drift("the average over ranks is 48 roundoffs high", 48)
        return [mean] * ranks


def descend(machine: Machine, weight: Array, gradient: Array, rate: float) -> Array:
    return machine.store(weight - machine.temporary(gradient * machine.register(rate)))
