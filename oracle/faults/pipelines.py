"""Faults of a pipeline schedule: passes whose gradients are lost, divided again or not reduced.

Which passes they hit depends on the order of the schedule's work, so they read it from a witness.
"""

from collections.abc import Collection

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.mesh_steps import MeshStepsCase, Work
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault, alone_and_together
from gradoracle.oracle.faults.meshes import each_step, on_each_rank
from gradoracle.oracle.mesh.steps import Step
from gradoracle.oracle.rounding import Rounding, total

DIVIDED_AGAIN = Fault(
    "divided again",
    "what a gradient already held was divided by the number of microbatches once more",
).on("scale_grads=true")
LOST_AFTER_FROZEN_STAGE = Fault(
    "lost after a frozen stage",
    "a deferred weight pass added nothing, on a stage whose input needs no gradient",
).on("frozen-stage")
LOST_WHEN_RESHARDED = (
    Fault("lost when resharded", "a deferred weight pass added nothing if it followed a forward")
    .on("reshard_after_forward=true")
    .on("shard_each_module=true")
)
CLEARED_BY_EVALUATION = (
    Fault("cleared by evaluation", "an evaluation cleared what earlier calls had accumulated")
    .on("several-calls")
    .on("evaluates_first=true")
)
PARTLY_REDUCED = Fault(
    "partly reduced", "the replicas hold different gradients, of which only the mean is right"
).on("virtual-stages")


def _shares(step: Step, name: str, stage: int, faults: Collection[Fault]) -> Array:
    """What each of one stage's passes counts for in a parameter's gradient."""
    case, output = step.case, f"work/step{step.index}"
    in_a_call, shares = case.microbatches // case.calls, np.ones(case.microbatches)
    rank = next(r for r in range(case.world_size) if stage in case.stages_of(r))
    work = step.facts.witnesses[rank].get(output, np.zeros((0, 3))).reshape(-1, 3).astype(int)
    # Copies of a tied table are one tensor only where no wrapper holds them.
    sharing = case.stages_with(name) if case.mesh.pipeline == case.world_size else {stage}
    first_trained = min(min(case.stages_with(each)) for each in case.trained)
    after_frozen = LOST_AFTER_FROZEN_STAGE in faults and stage == first_trained
    reshards = LOST_WHEN_RESHARDED in faults and case.network.unit_of(name) is not None
    done, latest = np.zeros(case.microbatches, dtype=bool), None
    for kind, own_stage, microbatch in work:
        if kind == Work.DIVISION:
            shares[done] /= in_a_call if own_stage in sharing and DIVIDED_AGAIN in faults else 1
        elif own_stage == stage and microbatch in range(case.microbatches):
            is_lost = after_frozen or (reshards and latest == Work.FORWARD)
            # The first stage has no input to differentiate, and so never splits a backward.
            shares[microbatch] *= not (kind == Work.INPUT_PASS and stage > 0 and is_lost)
            done[microbatch] |= kind in (Work.WHOLE_BACKWARD, Work.WEIGHT_PASS)
            latest = latest if kind == Work.WEIGHT_PASS else kind
    if DIVIDED_AGAIN in faults and Work.DIVISION in work[:, 0]:
        shares *= in_a_call  # One division is right.
    if CLEARED_BY_EVALUATION in faults:
        shares[:-in_a_call] = 0
    return shares


def _gradient(step: Step, name: str, faults: Collection[Fault]) -> Array:
    last = step.case.stages - 1
    tied = len(step.passes.uses[name]) > 1
    stages = (0, last) if tied else step.case.stages_with(name)
    parts = [
        step.passes.gradient(name, uses=slice(use, use + 1), shares=_shares(step, name, at, faults))
        for use, at in enumerate(stages)
    ]
    return total(np.stack(parts), 0, "own")


def _apart_from_mean(step: Step, name: str, rank: int) -> Array | float:
    """How far a rank's observed gradient lies from the mean of its replicas'."""
    output, shape = f"gradient/step{step.index}/{name}", step.weights[name].shape
    peers = step.case.mesh.peers(rank, "data")
    seen = [step.facts.witnesses[peer].get(output, np.zeros(shape)) for peer in peers]
    if any(each.shape != shape for each in seen):
        return 0.0
    return np.asarray(seen[peers.index(rank)] - np.mean(seen, 0))


def _model(
    case: MeshStepsCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    def outputs(step: Step) -> Outputs:
        gradients = {name: _gradient(step, name, faults) for name in case.trained}
        if PARTLY_REDUCED not in faults:
            return step.held("gradient", gradients)
        return on_each_rank(
            [
                step.held(
                    "gradient", {n: gradients[n] + _apart_from_mean(step, n, rank) for n in own}
                )
                for rank, own in enumerate(map(case.held_by, range(case.world_size)))
            ]
        )

    has_work = any(name.startswith("work/") for seen in facts.witnesses for name in seen)
    applies = has_work and (case.mesh.data > 1 or PARTLY_REDUCED not in faults)
    return each_step(outputs)(case, rounding, facts) if applies else {}


PIPELINE_SUSPECTS = alone_and_together(
    _model,
    DIVIDED_AGAIN,
    LOST_AFTER_FROZEN_STAGE,
    LOST_WHEN_RESHARDED,
    CLEARED_BY_EVALUATION,
    PARTLY_REDUCED,
)
