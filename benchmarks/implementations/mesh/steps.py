"""Training steps on a mesh. The other split reduces each microbatch's gradient at once."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from benchmarks.implementations.mesh.clipping import clipped
from benchmarks.implementations.mesh.layers import TENSOR, Layers
from benchmarks.implementations.mesh.passes import Pass
from benchmarks.implementations.mesh.shards import Parameter, leaves, values_of
from benchmarks.implementations.mesh.wires import Wires
from benchmarks.implementations.training import descend
from benchmarks.machine import Machine
from gradoracle.cases import Array, Observation
from gradoracle.cases.mesh_network import Attention
from gradoracle.cases.mesh_steps import MeshStepsCase

Shards = dict[int, Array]
"""Of one parameter, by the ranks that hold it."""


def steps(case: MeshStepsCase, machine: Machine) -> list[Observation]:
    training = _Training(case, machine)
    for step in range(case.steps):
        training.take(step)
    return list(map(Observation, training.outputs, training.witnesses))


def _parameter(case: MeshStepsCase, name: str, values: Array) -> Parameter:
    unit, axis = case.network.unit_of(name), case.network.split_axis(name)
    if axis is not None and unit and isinstance(unit.body, Attention):
        return Parameter(values, axis, values.shape[axis] // unit.body.key_heads)
    return Parameter(values, axis)


class _Training:
    def __init__(self, case: MeshStepsCase, machine: Machine) -> None:
        self.case, self.machine, self.wires = case, machine, Wires(case.mesh, machine)
        self.ranks = range(case.world_size)
        self.parameters = {
            name: _parameter(case, name, values)
            for name, values in values_of(case.network.layers).items()
        }
        self.weights = {
            name: {r: each.shard(self.wires, r) for r in self.ranks if self._holds(r, name)}
            for name, each in self.parameters.items()
        }
        self.outputs: list[dict[str, Any]] = [{} for _ in self.ranks]
        self.witnesses: list[dict[str, Any]] = [{} for _ in self.ranks]
        self._earlier: dict[str, Shards] = {}

    def take(self, step: int) -> None:
        case, machine = self.case, self.machine
        gradients = self._gradients(step)
        self._report(f"gradient/step{step}", gradients)
        skipping = self._skipping(gradients)
        for rank in self.ranks if case.overflow else ():
            self.outputs[rank][f"skipped/step{step}"] = np.asarray(rank in skipping)
        if case.clip != "none":
            gradients, norms = clipped(case, self.wires, gradients)
            for rank, norm in norms.items():
                self.outputs[rank][f"norm/step{step}"] = norm
            self._report(f"clipped/step{step}", gradients)
        updates = {}
        for name, shards in gradients.items():
            old = self.weights[name]
            new = {r: descend(machine, old[r], g, case.rate_of(name)) for r, g in shards.items()}
            new |= {rank: old[rank] for rank in skipping if rank in old}
            self.weights[name], updates[name] = new, {r: old[r] - new[r] for r in new}
        self._report(f"update/step{step}", updates)

    def _skipping(self, gradients: dict[str, Shards]) -> set[int]:
        """The ranks that hear of an overflow."""
        mesh = self.case.mesh
        own = {
            r for each in gradients.values() for r, g in each.items() if not np.isfinite(g).all()
        }
        deaf = "pipeline" if self.machine.has("only the stage that overflows skips") else None
        axes = [axis for axis in mesh.sizes if axis != deaf]
        return {peer for rank in own if self.case.overflow for peer in mesh.peers(rank, *axes)}

    def _holds(self, rank: int, name: str) -> bool:
        case = self.case
        expert_ranks = (None, case.mesh.place(rank)["expert"])
        on_stage = case.stages_with(name).intersection(case.stages_of(rank))
        return bool(on_stage) and case.expert_rank_of(name) in expert_ranks

    def _gradients(self, step: int) -> dict[str, Shards]:
        case, machine = self.case, self.machine
        passes = self._passes(step)
        gradients = {}
        for name in case.trained:
            own = [each[name] for each in passes]
            if machine.has("a second call divides the first one's gradient again"):
                count = case.microbatches // case.calls
                own[:-count] = [{r: g / count for r, g in each.items()} for each in own[:-count]]
            for rank in own[0]:
                own[0][rank] += np.inf if self._overflows(step, rank, name) else 0
            if self._loses_last_microbatch(name):
                own[-1] = {rank: 0 * gradient for rank, gradient in own[-1].items()}
            if machine.style.other_split:
                own = [self._reduced(name, each) for each in own]
            total = {rank: machine.combine(each[rank] for each in own) for rank in own[0]}
            total = total if machine.style.other_split else self._reduced(name, total)
            gradients[name] = {r: machine.store(g / case.loss_scale) for r, g in total.items()}
            is_idle = ".expert" in name and not any(each.any() for each in total.values())
            if is_idle and machine.has("an idle expert keeps the last step's gradient"):
                gradients[name] = self._earlier.get(name, gradients[name])
        self._earlier = gradients
        return gradients

    def _overflows(self, step: int, rank: int, name: str) -> bool:
        """Whole heads may leave the case's rank with nothing, and then its peers overflow."""
        empty = [r for r in self.case.mesh.peers(rank, "tensor") if not self.weights[name][r].size]
        return any(self.case.overflows(step, each, name) for each in (rank, *empty))

    def _loses_last_microbatch(self, name: str) -> bool:
        case, has = self.case, self.machine.has
        if case.stages - 1 in case.stages_with(name):
            return False
        short_round = case.microbatches % case.mesh.pipeline > 0
        return has("the last microbatch never comes back through the pipeline") or (
            short_round and has("a short round of microbatches loses its last one")
        )

    def _passes(self, step: int) -> list[dict[str, Shards]]:
        """Each microbatch's gradients, as its backward pass leaves them on each rank."""
        case, found = self.case, []
        seen: dict[tuple[int, str], list[Any]] = defaultdict(list)
        some_tokens = case.sequence_parallel and not case.network.split_vocabulary
        for microbatch in range(case.microbatches):
            weights = {
                rank: leaves(
                    {name: shards[rank] for name, shards in self.weights.items() if rank in shards},
                    case.dtype,
                    case.trained,
                )
                for rank in self.ranks
            }
            one = Pass(case, Layers(self.wires, weights, case.sequence_parallel), step, microbatch)
            losses = one.losses()
            count = 1 if case.reduction == "sum" else case.microbatches
            torch.autograd.backward([each * case.loss_scale / count for each in losses.values()])
            whole = self.wires.exchange(losses, TENSOR * some_tokens, self.wires.all_reduce)
            for rank, loss in whole.items():
                seen[rank, f"loss/step{step}"].append(loss.detach().numpy())
            for unit, chosen in one.routing.items():
                for rank, mask in chosen.items():
                    seen[rank, f"routing/step{step}/{unit}"].append(mask.double().numpy())
            found.append(
                {
                    name: {
                        rank: self.parameters[name].gradient(self.wires, weights[rank][name])
                        for rank in self.weights[name]
                    }
                    for name in case.trained
                }
            )
        for (rank, name), values in seen.items():
            held = self.outputs if name.startswith("loss") else self.witnesses
            held[rank][name] = np.stack(values)
        return found

    def _reduced(self, name: str, shards: Shards) -> Shards:
        """Summed over the ranks that saw other tokens or uses, and divided by the replicas."""
        case, mesh, machine = self.case, self.case.mesh, self.machine
        sees_some_tokens = case.sequence_parallel and self.parameters[name].axis is None
        if ".norm." in name and machine.has("a norm's gain is not reduced over its tokens' ranks"):
            sees_some_tokens = False
        axes = ["sequence", *["tensor"] * sees_some_tokens, "shard", "data", "expert", "pipeline"]
        divisor = mesh.replicas * self._wrong_divisor(name)
        if not machine.style.fused:
            shards = {r: machine.store(machine.divide(g, divisor)) for r, g in shards.items()}
        for axis in axes:
            if not self._skips(name, axis):
                groups = self.wires.groups(shards, axis)
                totals = [machine.combine(shards[rank] for rank in group) for group in groups]
                shards = {r: each for g, each in zip(groups, totals, strict=True) for r in g}
        if machine.style.fused:
            shards = {r: machine.store(machine.divide(g, divisor)) for r, g in shards.items()}
        return shards

    def _skips(self, name: str, axis: str) -> bool:
        has = self.machine.has
        return (
            has(f"not reduced over {axis}")
            or (axis == "pipeline" and has("tied weights are not summed"))
            or (axis == "data" and ".expert" in name and has("experts are not reduced over data"))
        )

    def _wrong_divisor(self, name: str) -> float:
        mesh, is_expert = self.case.mesh, ".expert" in name
        across = len(self.wires.groups(self.weights[name], "pipeline")[0])
        return {
            "averaged over sequence": mesh.sequence,
            "divided by the stages' ranks too": mesh.pipeline,
            "summed over shard": 1 / mesh.shard,
            "experts are divided by their own replicas only": 1 / mesh.expert if is_expert else 1,
            "tied weights are summed twice": 1 / across,
        }.get(self.machine.fault or "", 1)

    def _report(self, prefix: str, tensors: dict[str, Shards]) -> None:
        for name, shards in tensors.items():
            for rank in shards:
                whole = self.parameters[name].gathered(self.wires, shards, rank)
                self.outputs[rank][f"{prefix}/{name}"] = whole
