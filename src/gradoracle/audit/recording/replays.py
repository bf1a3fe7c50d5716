"""A backward pass's float64 twin, and replays in its own precision that measure the noise."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradoracle.audit import sums
from gradoracle.audit.recording.together import Together
from gradoracle.audit.records import Sketches
from gradoracle.audit.tape.nodes import Node
from gradoracle.audit.tape.replay import Graph, Replayed, replay
from gradoracle.cases import Array

MARGIN = 4.0
"""An error may be this many times the largest that a replay showed."""
FURTHER_REPLAYS = 8


class Replays:
    def __init__(
        self, graph: Graph, names: Mapping[Node, str], precision: str, together: Together
    ) -> None:
        self._graph, self._names, self._together = graph, names, together
        self.order = together.names(names.values())
        self.roundoff = sums.roundoff(precision)
        self.twin = self._replayed(exact=True)
        self.exact = self.rows(self.twin)
        self.runs = [self._replayed(exact=False)]
        self.tables = [self.rows(self.runs[0])]
        self._rescaled: list[Array] = []
        # A fused function may take its upstream gradient for granted.
        self._may_scale = not any(node.custom for node in graph.nodes)

    def rows(self, run: Replayed) -> Array:
        sketches: Sketches = {}
        for node, sketch in run.sketches.items():
            sums.add_to(sketches, {self._names[node]: sketch})
        return sums.table(self._together.of_replay(sketches), self.order)

    def _replayed(self, **how: Any) -> Replayed:
        run = replay(self._graph, **how)
        run.losses = self._together.agreed(run.losses)
        return run

    def rescaled(self, loss_scale: float) -> Array:
        return self.rows(replay(self._graph, exact=False, loss_scale=loss_scale))

    def again(self) -> Array:
        number = len(self.runs)
        generator = torch.Generator(self._graph.upstream[0].device).manual_seed(number)

        def jitter(weight: torch.Tensor) -> torch.Tensor:
            moves = torch.empty(weight.shape, device=generator.device)
            moves = moves.uniform_(-2, 2, generator=generator).to(weight.device)
            return torch.addcmul(weight, weight, moves.to(weight.dtype), value=self.roundoff)

        scale = _odd_scale(number) if self._may_scale else 1.0
        self.runs.append(self._replayed(exact=False, loss_scale=scale, jitter=jitter))
        self.tables.append(self.rows(self.runs[-1]))
        return self.tables[-1]

    def with_the_same_forward(self) -> Iterator[list[Array]]:
        """More and more replays in which only the backward pass rounds another way."""
        for number in range(1, FURTHER_REPLAYS + 1):
            if number > len(self._rescaled):
                self._rescaled.append(self.rescaled(_odd_scale(number)))
            yield self._rescaled[:number]

    def allowances(self) -> Array:
        errors = np.nan_to_num([sums.row_norms(t - self.exact) for t in self.tables], posinf=0)
        floor = self.roundoff * sums.row_norms(self.exact)
        return np.asarray(MARGIN * np.maximum(errors.max(0), floor))

    def follows(self, losses: list[torch.Tensor]) -> bool:
        """Whether the tape gives the loss that the script had."""
        for position, (loss, exact) in enumerate(zip(losses, self.twin.losses, strict=True)):
            noise = max(float((run.losses[position] - exact).norm()) for run in self.runs)
            if float((loss - exact).norm()) > MARGIN * (noise + self.roundoff * exact.norm()):
                return False
        return True


def _odd_scale(number: int) -> float:
    """Between ½ and 1, so that nothing new overflows, and never the same twice."""
    return float(0.5 ** (number * 0.618 % 1))
