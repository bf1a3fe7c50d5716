"""What the training steps of a network expect, however it is laid out over ranks.

Each stage starts from what the ranks observed at the one before, where they report it. So the
rounding of 16-bit passes stays out of the allowance of the sums, the norm and the update.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.network_steps import NetworkStepsCase
from gradoracle.oracle.expected import Expected, Outputs, PerRank, Unjudged, Unspecified, Within
from gradoracle.oracle.model.layers import weight_gradient
from gradoracle.oracle.model.losses import cross_entropy
from gradoracle.oracle.model.network import Terms, forward, linear, prefixed
from gradoracle.oracle.model.step import average_over_ranks, clip_factor, global_norm
from gradoracle.oracle.rounding import (
    EXACT,
    Rounding,
    cast,
    exact,
    map_arrays,
    size_of,
    total,
    unrounded,
)

Tensors = dict[str, Array]
"""By the name of a trained parameter."""
Clip = Callable[[NetworkStepsCase, Tensors, float, Facts], tuple[Tensors, Array | None]]
"""From the averaged gradients and the loss scale that they carry, to the clipped and the norm."""


def passes(
    case: NetworkStepsCase, step: int, weights: Tensors, scale: float, rounding: Rounding = EXACT
) -> tuple[Array, dict[str, Terms]]:
    """The logits of every pass, and the terms of the gradient of its loss × `scale` ÷ K.

    Autocast rounds the weights and the inputs to the cell's dtype, and takes the loss in float32
    (Micikevicius et al. 2018, Mixed Precision Training).
    """

    def entering(values: Array) -> Array:
        return cast(rounding.lift(values, case.weight_dtype), "store")

    network = case.with_weights({name: cast(each, "store") for name, each in weights.items()})
    network = map_arrays(entering, network)
    assert network.head is not None
    hidden, backward = forward(network, entering(case.inputs[step]))
    logits, head_backward = linear(network.head, hidden)
    labelled = case.labels[step] != IGNORED_LABEL
    _, softmax, one_hot = cross_entropy(cast(logits, "loss"), case.labels[step] * labelled)
    shares = labelled / labelled.sum(-1, keepdims=True)
    upstream = shares[..., None] * (case.loss_weight * scale / case.microbatches)
    gradient, head_terms = head_backward(cast(softmax * upstream - one_hot * upstream, "store"))
    return logits, backward(gradient)[1] | prefixed("head.", head_terms)


def gradient_of(terms: Terms) -> Array:
    if terms.inputs is None:
        return total(terms.upstream, -2)
    return weight_gradient(terms.inputs, terms.upstream)


def unscale_and_clip(
    case: NetworkStepsCase, scaled: Tensors, scale: float, facts: Facts
) -> tuple[Tensors, Array | None]:
    gradients = {name: each / scale for name, each in scaled.items()}
    if case.clip == "value":
        return {name: np.clip(g, -case.limit, case.limit) for name, g in gradients.items()}, None
    if case.clip == "none":
        return gradients, None
    norm = global_norm(list(gradients.values()), case.norm_type)
    factor = clip_factor(norm, case.limit, facts.number("epsilon"))
    return {name: gradient * factor for name, gradient in gradients.items()}, norm


def expect_network_steps(
    case: NetworkStepsCase, rounding: Rounding, facts: Facts, clip: Clip = unscale_and_clip
) -> Outputs:
    run = _Run(case, rounding, facts, clip)
    outputs: dict[str, Expected] = {}
    in_range = True
    for step in range(case.steps):
        own = run.take(step) if in_range else None
        in_range = own is not None
        open_value = Unspecified() if in_range else Unjudged()
        outputs |= {name: (own or {}).get(name, open_value) for name in _names(case, step)}
    return outputs


def _names(case: NetworkStepsCase, step: int) -> list[str]:
    def each(quantity: str) -> list[str]:
        return [f"{quantity}/step{step}/{name}" for name in case.trained]

    read = [*each("gradient") * case.inspect, *[f"norm/step{step}"] * (case.clip == "norm")]
    after = [f"skipped/step{step}", *each("update"), f"scale/step{step}"]
    return [f"logits/step{step}", *each("backward"), *read, *after]


class _Run:
    def __init__(
        self, case: NetworkStepsCase, rounding: Rounding, facts: Facts, clip: Clip
    ) -> None:
        self.case, self.rounding, self.facts, self.clip = case, rounding, facts, clip
        self.weights = {name: self._lift(values) for name, values in case.trained.items()}
        self.scale = case.loss_scale
        self._observed: dict[str, Any] = dict(case.trained)

    def take(self, step: int) -> dict[str, Expected] | None:
        """None if training has gone where correct code may or may not overflow."""
        case, at = self.case, f"step{step}"
        logits, terms = passes(case, step, self.weights, self.scale, self.rounding)
        gradients = {name: gradient_of(terms[name]) for name in case.trained}
        sizes = [size_of(each).sum((0, 1)) for each in gradients.values()]
        sizes += [exact(each) for each in (logits, *(t.upstream for t in terms.values()))]
        if not all((np.abs(each) < FORMATS[case.dtype].largest / 4).all() for each in sizes):
            return None
        outputs: dict[str, Expected] = {f"logits/{at}": self._per_rank(logits)}
        skipped = case.overflow is not None and case.overflow.step == step
        if skipped:
            for name, values in case.trained.items():
                outputs[f"update/{at}/{name}"] = Within(np.zeros(values.shape))
        else:
            outputs |= {f"backward/{at}/{n}": self._per_rank(g) for n, g in gradients.items()}
            outputs |= self._reduce_and_update(at, gradients)
        halves = self.facts.conventions["scale_after_overflow"] == "halved"
        self.scale *= (0.5 if halves else 1) if skipped else (2 if case.growing_scale else 1)
        outputs |= {f"skipped/{at}": Within(skipped), f"scale/{at}": Within(self.scale)}
        self._carry_on(at)
        return outputs

    def _reduce_and_update(self, at: str, own: Tensors) -> dict[str, Expected]:
        case = self.case
        scaled = {name: self._average(f"backward/{at}/{name}", g) for name, g in own.items()}
        clipped, norm = self.clip(case, scaled, self.scale, self.facts)
        outputs: dict[str, Expected] = {} if norm is None else {f"norm/{at}": norm}
        for (name, before), group in zip(dict(self.weights).items(), case.groups, strict=True):
            outputs[f"gradient/{at}/{name}"] = scaled[name] / self.scale
            self.weights[name] = before - clipped[name] * case.learning_rates[group]
            with unrounded():
                outputs[f"update/{at}/{name}"] = before - self.weights[name]
        return outputs

    def _average(self, output: str, own: Array) -> Array:
        case = self.case
        ranks = range(0, case.world_size, case.world_size // case.replicas)
        seen = [self._seen(output, own.shape[1:], rank) for rank in ranks]
        usable = [each for each in seen if each is not None]
        parts = self._lift(np.stack(usable)) if len(usable) == len(seen) else own
        sent = case.communication_dtype or "communicate"
        in_transit = self.facts.conventions["accumulates_in"] == "communication"
        kept = sent if in_transit and case.communication_dtype else "gradient"
        mean = average_over_ranks(cast(parts, case.weight_dtype), kept, sent, case.microbatches)
        return cast(mean, case.weight_dtype)

    def _carry_on(self, at: str) -> None:
        """The next step starts from the weights and the scale that the ranks really have."""
        held = FORMATS[self.case.weight_dtype]
        for name, before in self._observed.items():
            update = self._seen(f"update/{at}/{name}", self.case.trained[name].shape)
            known = before is not None and update is not None
            self._observed[name] = after = held.round(before - update) if known else None
            if after is not None:
                self.weights[name] = self._lift(after)
        if (scale := self._seen(f"scale/{at}", ())) is not None and scale > 0:
            self.scale = float(scale)

    def _seen(self, output: str, shape: tuple[int, ...], rank: int = 0) -> Array | None:
        witnesses = self.facts.witnesses
        seen = witnesses[rank].get(output) if rank < len(witnesses) else None
        return (
            seen if seen is not None and seen.shape == shape and np.isfinite(seen).all() else None
        )

    def _lift(self, values: Array) -> Array:
        return self.rounding.lift(values, self.case.weight_dtype)

    def _per_rank(self, by_replica: Array) -> PerRank:
        return PerRank([by_replica[self.case.replica_of(r)] for r in range(self.case.world_size)])
