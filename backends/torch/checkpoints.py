"""Checkpoints of a loop: one file, one for each rank, or a distributed checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from gradoracle.backends.kit.loop import Loop
from gradoracle.backends.kit.window import members


class Replicated(Loop):
    def save(self, folder: Path) -> None:
        for optimizer in members(self.optimizer):
            if hasattr(optimizer, "consolidate_state_dict"):
                optimizer.consolidate_state_dict()
        if self.context.rank == self._writer():
            states = [each.state_dict() for each in self._stateful()]
            torch.save(states, folder / f"rank{self._writer()}.pt")

    def load(self, folder: Path) -> None:
        states = torch.load(
            folder / f"rank{self._writer()}.pt", self.context.device, weights_only=True
        )
        for each, state in zip(self._stateful(), states, strict=True):
            each.load_state_dict(state)

    def _writer(self) -> int:
        return 0

    def _stateful(self) -> list[Any]:
        return [self.model, *members(self.optimizer), *members(self.scheduler)]


class RankByRank(Replicated):
    def _writer(self) -> int:
        return self.context.rank


class Sharded(Loop):
    def save(self, folder: Path) -> None:
        checkpoint.save(self._state(), checkpoint_id=folder)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        state = self._state()
        checkpoint.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        set_model_state_dict(self.model, state["model"])
        for number, (optimizer, scheduler) in enumerate(self._pairs()):
            set_optimizer_state_dict(self.model, optimizer, state[f"optimizer{number}"])
            scheduler.load_state_dict(state[f"scheduler{number}"])

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"model": get_model_state_dict(self.model)}
        for number, (optimizer, scheduler) in enumerate(self._pairs()):
            state[f"optimizer{number}"] = get_optimizer_state_dict(self.model, optimizer)
            state[f"scheduler{number}"] = scheduler.state_dict()
        return state

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(members(self.optimizer), members(self.scheduler), strict=True)
