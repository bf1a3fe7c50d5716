"""Faults of an engine on a mesh, which scales the loss and clips in its step, and of its layers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.mesh_network import Experts
from gradoracle.cases.mesh_pieces import ParallelLayerCase
from gradoracle.cases.network import Block
from gradoracle.oracle.expected import Outputs, PerRank, Suspect
from gradoracle.oracle.faults import NORM_NOT_UNSCALED, SCALE_NOT_APPLIED, Fault
from gradoracle.oracle.faults.meshes import COUNTED_PER_SHARD, each_step, unreduced_over
from gradoracle.oracle.mesh.pieces import layer_outputs
from gradoracle.oracle.mesh.steps import Step
from gradoracle.oracle.model.network import block
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import Rounding, total

Counted = Callable[[Step, str, Array], list[Array]]
"""The parts of one parameter's gradient that enter a norm."""


def _seen(step: Step, name: str) -> Array | None:
    """A witness of rank 0."""
    return step.facts.witnesses[0].get(name) if step.facts.witnesses else None


def _loss_scale(step: Step) -> float:
    """The witness `loss_scale/step<n>` is the scale in that step, which an overflow may lower."""
    seen = _seen(step, f"loss_scale/step{step.index}")
    return step.case.loss_scale if seen is None else float(seen)


def _all(step: Step, name: str, gradient: Array) -> list[Array]:
    return [gradient]


def _on_first_stage(step: Step, name: str, gradient: Array) -> list[Array]:
    return [gradient] * (0 in step.case.holders[name])


def _on_each_stage(step: Step, name: str, gradient: Array) -> list[Array]:
    places = {step.case.mesh.place(rank)["pipeline"] for rank in step.case.holders[name]}
    return [gradient] * len(places)


def _of_no_expert(step: Step, name: str, gradient: Array) -> list[Array]:
    return [gradient] * (step.case.expert_rank_of(name) is None)


def _in_first_shard(step: Step, name: str, gradient: Array) -> list[Array]:
    """The witness `shard/<name>` is the shape of that shard."""
    shape = _seen(step, f"shard/{name}")
    return [gradient if shape is None else gradient[*(slice(int(size)) for size in shape)]]


_NORMS: dict[Fault, tuple[str, Counted]] = {
    Fault("norm of the first stage", "the norm of the first rank's pipeline stages alone"): (
        "pipeline",
        _on_first_stage,
    ),
    COUNTED_PER_SHARD: ("pipeline", _on_each_stage),
    Fault("norm without experts", "a norm that leaves out the experts"): ("expert", _of_no_expert),
    Fault("norm of the first shard", "the norm of what the first tensor-parallel rank holds"): (
        "tensor",
        _in_first_shard,
    ),
}


def _wrong_norm(step: Step, axis: str | None, counted: Counted, scaled: bool) -> Outputs:
    """With `scaled`, the reported norm keeps the loss scale, but that which clips does not."""
    if step.case.clip != "norm" or (axis and step.case.mesh.sizes[axis] == 1):
        return {}

    def norm_of(gradients: Tensors) -> Array:
        parts = [part for name, each in gradients.items() for part in counted(step, name, each)]
        nothing = next(iter(gradients.values())) * 0
        return step.norm({str(index): part for index, part in enumerate([*parts, nothing])})

    outputs = step.from_gradients(norm_of=norm_of)
    if scaled and (gradients := step.staged("gradient", lambda: step.gradients)):
        outputs[f"norm/step{step.index}"] = norm_of(gradients) * _loss_scale(step)
    return outputs


def _scale_not_applied(step: Step) -> Outputs:
    plain = replace(step, case=replace(step.case, loss_scale=1.0))
    return step.held("gradient", {n: g / _loss_scale(step) for n, g in plain.gradients.items()})


def _experts_mixed(step: Step) -> Outputs:
    """Each expert gets the sum over those that have its place on the other ranks."""
    case = step.case
    if case.mesh.expert == 1:
        return {}

    def gradient(name: str) -> Array:
        unit = case.network.unit_of(name)
        if not (unit and isinstance(unit.body, Experts)) or case.expert_rank_of(name) is None:
            return step.gradients[name]
        block, expert, rest = name.split(".", 2)
        count = len(unit.body.experts)
        on_a_rank = count // case.mesh.expert
        alike = range(int(expert.removeprefix("expert")) % on_a_rank, count, on_a_rank)
        parts = [step.gradients[f"{block}.expert{index}.{rest}"] for index in alike]
        return total(np.stack(parts), role="communicate")

    return step.held("gradient", {name: gradient(name) for name in case.trained})


def _suspects() -> Iterator[Suspect]:
    scaled_norm = NORM_NOT_UNSCALED.on("loss-scale")
    yield scaled_norm(each_step(partial(_wrong_norm, axis=None, counted=_all, scaled=True)))
    for fault, (axis, counted) in _NORMS.items():
        model = partial(_wrong_norm, axis=axis, counted=counted)
        yield fault(each_step(partial(model, scaled=False)))
        yield (fault & scaled_norm)(each_step(partial(model, scaled=True)))
    yield SCALE_NOT_APPLIED.on("loss-scale")(each_step(_scale_not_applied))
    mixed = Fault("experts mixed", "the sum of the gradients of different ranks' experts")
    yield mixed(each_step(_experts_mixed))


MESH_ENGINE_SUSPECTS = tuple(_suspects())


def _input_gradient_unreduced(
    case: ParallelLayerCase, rounding: Rounding, facts: Facts, *, reduced: str | None
) -> Outputs:
    """The first ranks have one row or hidden unit more, where the ranks do not divide them.

    In a gated block, the part that goes through the layer `reduced` may be right.
    """
    layer = case.layer
    if reduced and not (isinstance(layer, Block) and layer.gate):
        return {}
    if case.style not in ("column", "block") or not case.has_input_gradient:
        return {}

    def own(rows: IntArray) -> Array:
        mask = np.isin(range(case.shared_size), rows)
        if isinstance(layer, Block):
            part = replace(layer, down=replace(layer.down, weight=layer.down.weight * mask))
            gradient = layer_outputs(replace(case, layer=part), rounding)["input_grad"]
            return gradient + _through(case, rounding, reduced, ~mask) if reduced else gradient
        return layer_outputs(replace(case, upstream=case.upstream * mask), rounding)["input_grad"]

    shards = np.array_split(np.arange(case.shared_size), case.mesh.tensor)
    return {"input_grad": PerRank(list(map(own, shards)))}


def _through(case: ParallelLayerCase, rounding: Rounding, name: str, rows: Any) -> Array:
    """The part of a block's input gradient that comes through some rows of one layer."""
    dense = replace(getattr(case.layer, name), frozen=False)
    layers: Any = replace(case.layer, **{name: dense})
    backward = block(rounding.lift(layers), rounding.lift(case.inputs))[1]  # type: ignore[arg-type]
    terms = backward(rounding.lift(case.upstream))[1][f"{name}.weight"]
    return terms.upstream @ rounding.lift(dense.weight * rows[:, None])  # type: ignore[no-any-return]


PARALLEL_LAYER_SUSPECTS = tuple(
    unreduced_over("tensor")(partial(_input_gradient_unreduced, reduced=name))
    for name in (None, "up", "gate")
)
