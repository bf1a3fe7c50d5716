"""The ranks that share one batch under tensor parallelism.

They replay a tape together, so each must take the same decisions. They do, because all that a
decision rests on goes through here first.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed import distributed_c10d

from gradoracle.audit import sums
from gradoracle.audit.records import Fault, Sketches, Unjudgeable
from gradoracle.audit.sketch import sketch
from gradoracle.audit.tape import shards
from gradoracle.audit.tape.nodes import Constant, Node, mapped
from gradoracle.cases import Array

T = TypeVar("T")

_ALIKE = 0.05
"""Copies of an activation differ by rounding at most, and other data by about its own size."""
_LEAST_ROUNDING = 1e-4
"""Copies of a float32 gradient may have been added up in different orders."""


class Together:
    """With no group, a rank is alone, and all comes back as it was given."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        groups = {
            tuple(distributed_c10d.get_process_group_ranks(group)): group
            for group in {node.group for node in nodes} - {None}
            if group.size() > 1
        }
        if len(groups) > 1:
            raise Unjudgeable(
                "the forward pass is split over several groups of ranks. Audit a copy of the run "
                "with one tensor-parallel group"
            )
        self.ranks: tuple[int, ...] = next(iter(groups), ())
        self._group = groups.get(self.ranks)
        for node in nodes:
            if node.group is not None:
                node.args, node.kwargs = mapped((node.args, node.kwargs), Constant, _whole)

    def differing_input(self) -> Fault | None:
        own = [(node, values) for node in self._nodes for values in node.replicated]
        of_all = zip(*self._gathered([values for _, values in own]), strict=False)
        for (node, _), copies in zip(own, of_all, strict=False):
            if not _are_alike(copies):
                return Fault(
                    signature="gradient: replicated input differs",
                    title="the ranks of a tensor-parallel group give a layer different inputs",
                    looks_like="data that is dealt out to all ranks and not to the replicas, or "
                    "unsplit layers whose weights or dropout masks differ by rank",
                    where=str(node.site),
                )
        return None

    def require_one_loss(self, losses: Sequence[torch.Tensor]) -> None:
        if self._group and not _are_alike(self._gathered(np.array(list(map(sketch, losses))))):
            raise Unjudgeable(
                "the ranks of a tensor-parallel group start backward from different values. Give "
                "them the same labels, and the whole sequence to the loss or the next stage"
            )

    def agreed(self, losses: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._gathered([loss.cpu() for loss in losses])[0] if self._group else losses

    def names(self, own: Iterable[str]) -> list[str]:
        """In order of use, with the other ranks' shards beside this one's."""
        lists = self._gathered(list(dict.fromkeys(own)))
        placed = sorted(((at, n) for names in lists for at, n in enumerate(names)), key=_place)
        return list(dict.fromkeys(name for _, name in placed))

    def of_replay(self, own: Sketches) -> Sketches:
        return {n: sum(each) / (len(self.ranks) or 1) for n, each in self._by_name(own).items()}  # type: ignore[misc]

    def of_run(self, own: Sketches, dtype: str) -> Sketches:
        """A script may leave each rank a part of a gradient, and add them up before the step."""
        within = max(sums.roundoff(dtype), _LEAST_ROUNDING)
        return {
            name: each[0] if _are_alike(each, within) else np.sum(each, axis=0)
            for name, each in self._by_name(own).items()
        }

    def _by_name(self, own: Sketches) -> dict[str, list[Array]]:
        found: dict[str, list[Array]] = {}
        for sketches in self._gathered(own):
            for name, values in sketches.items():
                found.setdefault(name, []).append(values)
        return found

    def _gathered(self, own: T) -> list[T]:
        if self._group is None:
            return [own]
        of_all: list[Any] = [None] * len(self.ranks)
        distributed_c10d.all_gather_object(of_all, own, self._group)
        return of_all


def _whole(held: Constant) -> Constant:
    return held._replace(tensor=shards.whole(held.tensor))


def _place(pair: tuple[int, str]) -> int:
    return pair[0]


@np.errstate(invalid="ignore", over="ignore")
def _are_alike(copies: Sequence[Array], within: float = _ALIKE) -> bool:
    """An overflow is another check's matter."""
    first = copies[0]
    return not any(sums.size(each - first) > within * sums.size(first) for each in copies[1:])
