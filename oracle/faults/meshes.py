"""Faults of training steps on a mesh: a part that a sum misses, or counts more than once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.mesh import AXES, REPLICA_AXES, shard_of
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.expected import (
    OnRanks,
    Oracle,
    Outputs,
    PerRank,
    Suspect,
    Unspecified,
    Within,
)
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.mesh.steps import Step, steps_of
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import Rounding, total

NORM_OF_ONE_SHARD = Fault(
    "norm of one shard", "the norm of this rank's shards: the other ranks' parts were left out"
)
NORM_OF_ONE_STAGE = Fault(
    "norm of one stage", "the norm of this rank's pipeline stages: the others were left out"
)
COUNTED_PER_SHARD = Fault(
    "replicated counted per shard",
    "a norm that counts a replicated or tied parameter once for each rank that holds it",
)
ROUNDED_APART = Fault(
    "copies rounded apart",
    "right on each rank, but each copy was summed over its replicas in another order",
)
_SHARDING_AXES = ("shard", "expert", "tensor")


def each_step(model: Callable[[Step], Outputs]) -> Oracle:
    """An oracle from what a fault does to one step."""

    def predict(case: MeshStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
        steps = (step for step in steps_of(case, rounding, facts) if not step.is_skipped)
        return {name: each for step in steps for name, each in model(step).items()}

    return predict


def on_each_rank(by_rank: Sequence[Outputs]) -> Outputs:
    """From the outputs as each rank has them."""

    def own(outputs: Outputs, name: str) -> Any:
        found = outputs.get(name, Unspecified())
        return found.value if isinstance(found, OnRanks) else found

    names = dict.fromkeys(name for outputs in by_rank for name in outputs)
    return {name: PerRank([own(outputs, name) for outputs in by_rank]) for name in names}


def part_held(case: MeshStepsCase, name: str, rank: int, axes: Sequence[str]) -> Array:
    """A mask of what a rank has of a parameter, if the other axes' parts are put together."""
    mesh, place = case.mesh, case.mesh.place(rank)
    mask = np.zeros(case.trained[name].shape)
    others = [axis for axis in mesh.sizes if axis not in axes]
    if not set(mesh.peers(rank, *others)) & set(case.holders[name]):
        return mask
    part = mask
    for axis, along in (("tensor", case.network.split_axis(name)), ("shard", 0)):
        if axis in axes and along is not None:
            own = shard_of(part.shape[along], mesh.sizes[axis], place[axis])
            part = part[*[slice(None)] * along, own]
    part[...] = 1
    return mask


def _norm_of_own_part(
    step: Step, axes: Sequence[str], shared: bool = False, whole: str | None = None
) -> Outputs:
    """With `shared`, each rank along `tensor` takes its share of a replicated parameter's norm.

    `whole` names a split parameter of whose gradient each of those ranks has a full copy.
    """
    case, ranks = step.case, range(step.case.world_size)
    if case.clip != "norm" or any(case.mesh.sizes[axis] == 1 for axis in axes):
        return {}
    if (gradients := step.staged("gradient", lambda: step.gradients)) is None:
        return {}
    if whole and not (whole in gradients and case.network.split_axis(whole) is not None):
        return {}
    cut = {name: [a for a in axes if (name, a) != (whole, "tensor")] for name in gradients}
    parts = [{name: part_held(case, name, rank, cut[name]) for name in cut} for rank in ranks]
    share = case.mesh.tensor ** (-1 / case.norm_type) if shared else 1
    counted = {
        n: g * share if case.network.split_axis(n) is None else g for n, g in gradients.items()
    }
    norms = [step.norm({n: g * own[n] for n, g in counted.items()}) for own in parts]
    factors = list(map(step.factor, norms))

    def clipped(name: str, rank: int) -> Array:
        """The whole tensor is gathered from shards that each had their own factor."""
        split = ["tensor"] * (case.network.split_axis(name) is not None)
        peers = case.mesh.peers(rank, *{"shard", *split} & set(cut[name]))
        return total(np.stack([gradients[name] * parts[r][name] * factors[r] for r in peers]))

    return on_each_rank(
        [
            {f"norm/step{step.index}": norms[rank]}
            | step.from_clipped({name: clipped(name, rank) for name in case.held_by(rank)})
            for rank in ranks
        ]
    )


def _counted_per_shard(step: Step, axis: str) -> Outputs:
    case = step.case
    if case.clip != "norm" or case.mesh.sizes[axis] == 1:
        return {}

    def norm_of(gradients: Tensors) -> Array:
        return step.norm(
            {
                f"{name} on {rank}": gradient * part_held(case, name, rank, [axis])
                for rank in case.mesh.peers(0, axis)
                for name, gradient in gradients.items()
            }
        )

    return step.from_gradients(norm_of=norm_of)


def _unreduced(step: Step, axis: str, divided: bool = False) -> Outputs:
    """With `divided`, each part was divided by the size of the axis, ready for a sum."""
    case, mesh = step.case, step.case.mesh
    applies = {"tensor": case.sequence_parallel, "pipeline": case.network.tied}.get(axis, True)
    if mesh.sizes[axis] == 1 or not applies:
        return {}

    def own(name: str, rank: int) -> Array:
        if axis in REPLICA_AXES and (axis != "expert" or case.expert_rank_of(name) is None):
            others = (each for each in REPLICA_AXES if each != axis)
            replicas = [mesh.replica_of(peer) for peer in mesh.peers(rank, *others)]
            return step.passes.gradient(name, replicas) / (mesh.sizes[axis] if divided else 1)
        if axis == "sequence" or (axis == "tensor" and case.network.split_axis(name) is None):
            tokens = shard_of(case.tokens, mesh.sizes[axis], mesh.place(rank)[axis])
            return step.passes.gradient(name, tokens=tokens)
        if axis == "pipeline" and len(case.stages_with(name) & {*case.stages_of(rank)}) == 1:
            first = 0 in case.stages_of(rank)
            return step.passes.gradient(name, uses=slice(1) if first else slice(-1, None))
        return step.gradients[name]

    def outputs(rank: int) -> Outputs:
        gradients = {name: own(name, rank) for name in case.held_by(rank)}
        updates = step.from_clipped(gradients) if case.clip == "none" else {}
        return step.held("gradient", gradients) | updates

    return on_each_rank(list(map(outputs, range(case.world_size))))


def _rounded_apart(step: Step) -> Outputs:
    """It fits only where data-parallel peers agree. Two of them add up alike in any order."""
    case, ranks = step.case, range(step.case.world_size)

    def peers_agree(name: str) -> bool:
        output = f"gradient/step{step.index}/{name}"
        seen = [each.get(output, np.zeros(0)) for each in step.facts.witnesses]
        return all(np.array_equal(seen[r], seen[case.mesh.peers(r, "data")[0]]) for r in ranks)

    if case.mesh.data < 3:
        return {}
    right = {name: each for name, each in step.gradients.items() if peers_agree(name)}
    held = ({name: right[name] for name in case.held_by(rank) if name in right} for rank in ranks)
    return on_each_rank([step.held("gradient", each) for each in held])


@Fault("overflow of one shard", "only the ranks that hold the shard with the overflow skipped")
def _overflow_of_one_shard(case: MeshStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    overflow = case.overflow
    if overflow is None or case.network.split_axis(overflow.parameter) is None:
        return {}
    aware = case.mesh.peers(overflow.rank, *(axis for axis in AXES if axis != "tensor"))
    skipped = [Within(rank in aware) for rank in range(case.world_size)]
    return {f"skipped/step{overflow.step}": PerRank(skipped)}


def unreduced_over(axis: str) -> Fault:
    return Fault(f"unreduced over {axis}", f"never reduced over the ranks along `{axis}`")


def _suspects() -> Iterator[Suspect]:
    for axes in (*([axis] for axis in _SHARDING_AXES), ["shard", "tensor"]):
        yield NORM_OF_ONE_SHARD(each_step(partial(_norm_of_own_part, axes=axes)))
    along_tensor = partial(_norm_of_own_part, axes=["tensor"])
    yield NORM_OF_ONE_SHARD(each_step(partial(along_tensor, shared=True)))
    # DTensor's backward pass of an embedding gives a replicated gradient.
    yield NORM_OF_ONE_SHARD(each_step(partial(along_tensor, whole="embedding.weight")))
    yield NORM_OF_ONE_STAGE(each_step(partial(_norm_of_own_part, axes=["pipeline"])))
    for axis in ("tensor", "expert", "pipeline", "sequence", "data"):
        yield COUNTED_PER_SHARD(each_step(partial(_counted_per_shard, axis=axis)))
    yield ROUNDED_APART(each_step(_rounded_apart))
    for axis in (*REPLICA_AXES, "sequence", "tensor", "pipeline"):
        for divided in (False, True) if axis in REPLICA_AXES else (False,):
            yield unreduced_over(axis)(each_step(partial(_unreduced, axis=axis, divided=divided)))


MESH_SUSPECTS = (*_suspects(), _overflow_of_one_shard)
