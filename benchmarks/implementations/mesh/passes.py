"""One microbatch through the stages of a network, on every rank."""

from dataclasses import dataclass, field

import torch

from benchmarks.implementations.mesh.layers import TENSOR, Layers, leaf
from benchmarks.implementations.mesh.loss import label_weight, token_losses
from benchmarks.implementations.mesh.units import attended, normalized, routed, widened
from benchmarks.implementations.mesh.wires import ByRank, Wires
from gradoracle.cases.mesh_network import Attention, Experts, Unit
from gradoracle.cases.mesh_steps import MeshStepsCase


@dataclass
class Pass:
    case: MeshStepsCase
    layers: Layers
    step: int
    microbatch: int
    routing: dict[str, ByRank] = field(default_factory=dict)

    @property
    def wires(self) -> Wires:
        return self.layers.wires

    def losses(self) -> ByRank:
        """On the last stage's ranks: the part of the pass's loss that their own tokens make."""
        case, network, ranks = self.case, self.case.network, self._ranks_of(0)
        if network.embedding:
            ids = {rank: self._own(torch.tensor(case.token_ids), rank, False) for rank in ranks}
            x = self.layers.look_up("embedding", network.embedding, ids, network.split_vocabulary)
        else:
            x = {
                r: self._own(leaf(case.inputs, case.dtype), r, case.sequence_parallel)
                for r in ranks
            }
        for index, unit in enumerate(network.blocks):
            x = self._unit(f"block{index}", unit, self._sent(x, unit.stage))
        return self._loss(self._sent(x, case.stages - 1))

    def _ranks_of(self, stage: int) -> list[int]:
        return [r for r in range(self.case.world_size) if stage in self.case.stages_of(r)]

    def _own(self, data: torch.Tensor, rank: int, along_tensor: bool) -> torch.Tensor:
        own = data[self.step, self.case.mesh.replica_of(rank), self.microbatch]
        own = own[:, self.case.tokens_of(rank)]
        return own[:, self.wires.part(own.shape[1], rank, *TENSOR * along_tensor)]

    def _sent(self, x: ByRank, stage: int) -> ByRank:
        return dict(zip(self._ranks_of(stage), (x[rank] for rank in sorted(x)), strict=True))

    def _unit(self, name: str, unit: Unit, x: ByRank) -> ByRank:
        layers, body = self.layers, unit.body
        y = normalized(layers, f"{name}.norm", unit.norm, x) if unit.norm else x
        if isinstance(body, Experts):
            y, self.routing[name] = routed(layers, f"{name}.", body, y)
        elif isinstance(body, Attention):
            y = attended(layers, f"{name}.", body, y, unit.split)
        else:
            y = layers.block(f"{name}.", body, y, unit.split)
        return {rank: x[rank] + y[rank] for rank in x} if unit.residual else y

    def _loss(self, x: ByRank) -> ByRank:
        case, network, split = self.case, self.case.network, self.case.network.split_vocabulary
        head = "embedding" if network.tied else "head"
        logits = self.layers.linear(head, self.layers.enter(x) if split else x)
        wide = {rank: widened(each) for rank, each in logits.items()}
        every, some = torch.tensor(case.labels), case.sequence_parallel and not split
        labels = {rank: self._own(every, rank, some) for rank in x}
        each = token_losses(self.wires, case, wide, labels, network.classes, TENSOR * split)
        return {
            rank: each[rank].sum() / self._divisor(every, labels[rank], rank) * case.loss_weight
            for rank in x
        }

    def _divisor(self, every: torch.Tensor, own: torch.Tensor, rank: int) -> float:
        case, mesh = self.case, self.case.mesh
        if case.reduction == "sum":
            return 1
        if case.reduction == "token-mean":
            return label_weight(case, every[self.step]) / mesh.replicas / case.microbatches
        if self.layers.has("each part of a sequence takes its own mean"):
            return (label_weight(case, own) or 1) * mesh.sequence
        return label_weight(case, every[self.step, mesh.replica_of(rank), self.microbatch])
