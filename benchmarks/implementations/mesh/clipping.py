"""The global norm of gradients that ranks share: each counts what it alone answers for."""

import math

import numpy as np

from benchmarks.implementations.mesh.wires import Wires
from gradoracle.cases import Array
from gradoracle.cases.mesh_steps import MeshStepsCase

Gradients = dict[str, dict[int, Array]]


def clipped(
    case: MeshStepsCase, wires: Wires, gradients: Gradients
) -> tuple[Gradients, dict[int, Array]]:
    """The gradients, and the norm as each rank has it."""
    machine = wires.machine
    norms = _norms(case, wires, gradients) if case.clip == "norm" else {}

    def clip(name: str, rank: int, gradient: Array) -> Array:
        if ".expert" in name and machine.has("experts are not clipped"):
            return gradient
        if case.clip == "value":
            return machine.store(np.clip(gradient, -case.limit, case.limit))
        factor = machine.register(machine.divide(case.limit, norms[rank] + 1e-6))
        return machine.store(gradient * np.minimum(factor, 1))

    return {
        name: {rank: clip(name, rank, gradient) for rank, gradient in shards.items()}
        for name, shards in gradients.items()
    }, norms


def _norms(case: MeshStepsCase, wires: Wires, gradients: Gradients) -> dict[int, Array]:
    machine, p = wires.machine, case.norm_type

    def joined(sizes: Array, p: float) -> Array:
        if p == math.inf:
            return np.asarray(sizes.max(initial=0))
        return machine.register(machine.sum(machine.register(sizes**p)) ** (1 / p))

    norms = {}
    for rank in range(case.world_size):
        own = [_counted(case, wires, name, shards, rank) for name, shards in gradients.items()]
        norms[rank] = joined(np.abs(np.concatenate(own)), p)
    for axis in ("tensor", "shard", "expert", "pipeline"):
        outer = p
        if axis == "pipeline" and p == math.inf and machine.has("the stages' inf-norms are added"):
            outer = 1
        if axis == "tensor" and machine.has("shards' norms are joined as a 2-norm"):
            outer = 2
        if not machine.has(f"the norm is not reduced over {axis}"):
            for group in wires.groups(norms, axis):
                norms |= dict.fromkeys(group, joined(np.array([norms[r] for r in group]), outer))
    if machine.has("the norm is reduced over the replicas too"):
        norms = {rank: norm * case.mesh.data ** (1 / p) for rank, norm in norms.items()}
    return {rank: machine.store(norm) for rank, norm in norms.items()}


def _counted(
    case: MeshStepsCase, wires: Wires, name: str, shards: dict[int, Array], rank: int
) -> Array:
    """The elements of one parameter that this rank puts into the norm."""
    has, place, nothing = wires.machine.has, case.mesh.place(rank), np.zeros(0)
    stages = case.stages_with(name)
    is_copy = {
        "a replicated parameter counts once for each shard": (
            place["tensor"] and case.network.split_axis(name) is None
        ),
        "a dense parameter counts once for each rank of experts": (
            place["expert"] and ".expert" not in name
        ),
        "a tied weight counts twice in the norm": min(stages) not in case.stages_of(rank),
    }
    if rank not in shards or any(copy and not has(fault) for fault, copy in is_copy.items()):
        return nothing
    if has("the norm sees only a rank's first stage") and case.stages_of(rank)[0] not in stages:
        return nothing
    rows = shards[rank][wires.part(len(shards[rank]), rank, "shard")]
    if has("the norm loses an uneven shard's last row"):
        rows = rows[: len(shards[rank]) // case.mesh.shard]
    return rows.ravel()
