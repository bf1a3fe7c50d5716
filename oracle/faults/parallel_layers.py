"""Faults of layers and losses that are split along `tensor`, and of experts beside them."""

from collections.abc import Collection

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.mesh import shard_of
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.oracle.expected import Outputs, PerRank, Within
from gradoracle.oracle.faults import Fault, alone_and_together
from gradoracle.oracle.faults.meshes import each_step, on_each_rank, part_held
from gradoracle.oracle.mesh.pieces import expect_parallel_loss
from gradoracle.oracle.mesh.steps import Step
from gradoracle.oracle.model.losses import one_hot
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import Rounding, cast, chained, exact, total

_LOCAL_SMOOTHING = Fault(
    "local smoothing",
    "label smoothing that takes one rank's classes for the whole vocabulary",
    frozenset({"label-smoothing"}),
)
_LOG_OF_ZERO = Fault(
    "log of zero",
    "a smoothed loss from the logarithms of probabilities, one of which underflowed",
    frozenset({"label-smoothing"}),
)


def _smoothed(
    case: ParallelLossCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    classes, ranks = case.logits.shape[1], case.mesh.tensor
    parts = ranks if _LOCAL_SMOOTHING in faults else 1
    each = classes // parts
    is_plain = case.reduction == "none" and case.class_weights is None and case.labels.min() >= 0
    if not is_plain or classes % parts or each < 2:
        return {}
    share = case.label_smoothing
    share *= each / (each - 1) if facts.conventions["smoothing"] == "other-classes" else 1
    logits, target = cast(rounding.lift(case.logits), "loss"), one_hot(case.labels, classes)
    shifted = logits - case.logits.max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    vanishes = (np.exp(exact(logs)) < FORMATS["float32"].lost_below) & (_LOG_OF_ZERO in faults)

    def loss(rank: int) -> Array:
        own = shard_of(classes, parts, rank % parts)
        value = (logs * target).sum(1) * (share - 1) - logs[:, own].sum(1) * (share / each)
        value = chained(value, np.ones(len(target)), ranks + 1, "loss")
        return value + np.where(vanishes[:, own].any(1), np.inf, 0)

    slopes = np.exp(logs) - target * (1 - share) - share / each
    return {
        "loss": PerRank(list(map(loss, range(case.world_size)))),
        "logits_grad": cast(slopes * case.upstream[:, None], "store"),
    }


@Fault("rounded to bfloat16", "the right gradient, after a stop in bfloat16")
def _rounded_to_bfloat16(case: ParallelLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    right = expect_parallel_loss(case, rounding, facts)["logits_grad"]
    return {"logits_grad": cast(cast(right, "bfloat16"), "store")}


@Fault("frozen layer's bias lost", "no gradient for a bias whose layer's weight is frozen")
def _bias_lost(case: ParallelLayerCase, rounding: Rounding, facts: Facts) -> Outputs:
    return {
        f"grad/{name}": Within(np.zeros(values.shape))
        for name, values in case.trained.items()
        if name.replace("bias", "weight") not in case.trained
    }


def _first_shard_of_weights(step: Step) -> Outputs:
    case = step.case
    if case.clip != "norm" or case.mesh.tensor == 1:
        return {}

    def counted(name: str) -> Array | float:
        first = case.holders[name][0]
        return part_held(case, name, first, ["tensor"]) if name.endswith("weight") else 1.0

    def norm_of(gradients: Tensors) -> Array:
        return step.norm({name: each * counted(name) for name, each in gradients.items()})

    return step.from_gradients(norm_of=norm_of)


def _experts_of_own_tokens(step: Step) -> Outputs:
    case, mesh = step.case, step.case.mesh
    experts = [name for name in case.trained if ".expert" in name]

    def outputs(rank: int) -> Outputs:
        own = shard_of(case.tokens, mesh.tensor, mesh.place(rank)["tensor"])
        return step.held("gradient", {n: step.passes.gradient(n, tokens=own) for n in experts})

    ranks = range(case.world_size) if case.sequence_parallel else ()
    return on_each_rank(list(map(outputs, ranks)))


def _experts_biases(step: Step) -> list[str]:
    """Those of their row-parallel layers."""
    return [name for name in step.case.trained if ".expert" in name and name.endswith("down.bias")]


def _experts_biases_summed_again(step: Step) -> Outputs:
    ranks = step.case.mesh.tensor
    return step.held("gradient", {n: step.gradients[n] * ranks for n in _experts_biases(step)})


def _norm_without_experts_biases(step: Step) -> Outputs:
    """Only the first rank along `tensor` counts them."""
    case, mesh, ranks = step.case, step.case.mesh, range(step.case.world_size)
    missed = _experts_biases(step)
    if case.clip != "norm" or mesh.tensor == 1 or not missed:
        return {}
    if (gradients := step.staged("gradient", lambda: step.gradients)) is None:
        return {}
    short = step.norm({name: each for name, each in gradients.items() if name not in missed})
    norms = [short if mesh.place(rank)["tensor"] else step.norm(gradients) for rank in ranks]

    def clipped(name: str, rank: int) -> Array:
        if ".expert" in name or case.network.split_axis(name) is None:
            return gradients[name] * step.factor(norms[rank])
        shards = (
            gradients[name] * part_held(case, name, peer, ["tensor"]) * step.factor(norms[peer])
            for peer in mesh.peers(rank, "tensor")
        )
        return total(np.stack(list(shards)))

    return on_each_rank(
        [
            {f"norm/step{step.index}": norms[rank]}
            | step.from_clipped({name: clipped(name, rank) for name in case.held_by(rank)})
            for rank in ranks
        ]
    )


LOSS_SUSPECTS = (
    *alone_and_together(_smoothed, _LOCAL_SMOOTHING, _LOG_OF_ZERO),
    _rounded_to_bfloat16,
)
LAYER_SUSPECTS = (_bias_lost,)
STEP_SUSPECTS = (
    Fault("weights' first shard", "a norm that counts only the first shard of each split weight")(
        each_step(_first_shard_of_weights)
    ),
    Fault("experts unreduced", "an expert's gradient from the tokens of one rank along `tensor`")(
        each_step(_experts_of_own_tokens)
    ),
    Fault("experts' biases summed again", "an expert's bias, summed over `tensor` once too often")(
        each_step(_experts_biases_summed_again)
    ),
    Fault("experts' biases missed", "a norm without the biases of the experts' last layers")(
        each_step(_norm_without_experts_biases)
    ),
)
