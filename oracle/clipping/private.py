"""What the steps of DP-SGD expect (Abadi et al. 2016, Deep Learning with Differential Privacy)."""

from collections.abc import Sequence

import numpy as np

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.private_steps import Adaptation, Examples, PrivateStepsCase
from gradoracle.oracle.clipping import clip_per_example, example_norms
from gradoracle.oracle.expected import Expected, Outputs, Unjudged, Within
from gradoracle.oracle.model.losses import cross_entropy_gradient
from gradoracle.oracle.model.network import Terms, forward, linear, prefixed
from gradoracle.oracle.model.training import gradient_of
from gradoracle.oracle.rounding import (
    EXACT,
    SPREADS_PER_ELEMENT,
    Rounded,
    Rounding,
    exact,
    size_of,
    spread,
    stored,
    total,
)
from gradoracle.oracle.rounding.orders import norm_by_gram, terms_rounded


def adapted_limit(limit: Array, unclipped_share: float, rule: Adaptation) -> Array:
    """c · exp(−η (b − γ)), within the rule's bounds.

    >>> rule = Adaptation(rate=np.log(4), quantile=0.5, lowest=0.1, highest=3)
    >>> [round(float(adapted_limit(np.array(2.0), share, rule)), 9) for share in (0, 0.5, 1)]
    [3.0, 2.0, 1.0]

    Andrew et al. 2021, Differentially Private Learning with Adaptive Clipping.
    """
    share = stored(np.ones_like(limit) * unclipped_share)
    return np.clip(limit * np.exp(-rule.rate * (share - rule.quantile)), rule.lowest, rule.highest)


class PrivateSteps:
    """The model of a fault overrides one method."""

    def __init__(self, case: PrivateStepsCase, rounding: Rounding, facts: Facts) -> None:
        self.case, self.rounding, self.facts = case, rounding, facts
        terms = self._terms()
        self.gradients = {name: self._gradient(terms[name]) for name in case.network.trained}
        """Each example's, by parameter."""
        self.norms = example_norms(list(self.gradients.values()))
        if "norm-by-gram" in facts.orders:
            self.norms = norm_by_gram(list(map(_as_rows, terms.values())), self.norms)

    @classmethod
    def expect(cls, case: PrivateStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
        return cls(case, rounding, facts).outputs()

    def outputs(self) -> Outputs:
        case, limits = self.case, self.case.limits
        outputs: dict[str, Expected] = {}
        for step, batches in enumerate(case.batches):
            parts = [[self.clipped(part, limits) for part in self.parts(own)] for own in batches]
            for index, name in enumerate(self.gradients):
                sums = [total(np.stack([part[index] for part in own]), 0, "own") for own in parts]
                outputs[f"grad/step{step}/{name}"] = self.reduced(np.stack(sums))
            outputs[f"updates/step{step}"] = Within(1)
            if case.adaptation:
                name = f"limit/step{step}"
                outputs[name], limit = self._adapt(limits[0], batches, case.adaptation)
                # The next step starts from the limit that the ranks really have.
                seen = self.facts.witnesses[0].get(name) if self.facts.witnesses else None
                usable = seen is not None and seen.shape == () and 0 < seen < np.inf
                limits = (float(seen) if usable and seen is not None else limit,)
            limits = tuple(limit * case.limit_decay for limit in limits)
        return outputs

    def token_counts(self, labelled: IntArray) -> Array:
        """By which a mean divides each example's loss."""
        return np.asarray(np.maximum(labelled.sum(-1, keepdims=True), 1.0))

    def parts(self, batch: Examples) -> list[Examples]:
        return self.case.parts(batch)

    def clipped(self, part: Examples, limits: Sequence[float]) -> list[Array]:
        """The sum of these examples' clipped gradients."""
        if not part:
            return [np.zeros_like(each[0]) for each in self.gradients.values()]
        rows, epsilon = np.array(part), self.facts.number("epsilon")
        gradients = [each[rows] for each in self.gradients.values()]
        if not self.case.per_layer:
            return clip_per_example(gradients, limits[0], epsilon, norms=self.norms[rows])
        pairs = zip(gradients, limits, strict=True)
        return [clip_per_example([each], limit, epsilon)[0] for each, limit in pairs]

    def reduced(self, sums: Array) -> Array:
        """From each rank's sum, [W, ...]. A rank may divide before the ranks meet."""
        mean = self.case.reduction == "mean"
        return total(sums / (self.case.expected_batch_size if mean else 1), 0, "communicate")

    def counted(self, batches: Sequence[Examples]) -> list[int]:
        """The examples whose norms move an adaptive limit."""
        return [example for own in batches for example in own]

    def _adapt(
        self, limit: float, batches: Sequence[Examples], rule: Adaptation
    ) -> tuple[Expected, float]:
        room = limit / (self.norms[np.array(self.counted(batches))] + self.facts.number("epsilon"))
        share = float((exact(room) >= 1).mean())
        adapted = adapted_limit(self.rounding.lift(np.array(limit), "limit"), share, rule)
        # Rounding may put a norm that is close to the limit on either side of it.
        margin = SPREADS_PER_ELEMENT * spread(room) if isinstance(room, Rounded) else 0
        undecided = (np.abs(exact(room) - 1) <= margin).any()
        return Unjudged() if undecided else adapted, float(exact(adapted))

    def _terms(self) -> dict[str, Terms]:
        case = self.case
        network = self.rounding.lift(case.network)
        assert network.head is not None
        hidden, backward = forward(network, self.rounding.lift(case.inputs))
        logits, head_backward = linear(network.head, hidden)
        labelled = case.labels != IGNORED_LABEL
        counts = self.token_counts(labelled) if case.reduction == "mean" else 1
        shares = labelled / counts * case.loss_weight
        upstream = cross_entropy_gradient(
            logits, case.labels, shares, case.label_smoothing, case.class_weights
        )
        gradient, head_terms = head_backward(upstream)
        return backward(gradient)[1] | prefixed("head.", head_terms)

    @staticmethod
    def _gradient(terms: Terms) -> Array:
        inputs = None if terms.inputs is None else size_of(terms.inputs)
        size = gradient_of(Terms(size_of(terms.upstream), inputs))
        return terms_rounded(gradient_of(terms), size, "a mean", "undoing that mean", "the clip")


def example_gradients(case: PrivateStepsCase) -> dict[str, Array]:
    """Each example's gradient, by parameter, before clipping."""
    return PrivateSteps(case, EXACT, Facts()).gradients


def _as_rows(terms: Terms) -> tuple[Array, Array, bool]:
    """A bias is a weight on inputs of 1."""
    upstream = exact(terms.upstream)
    inputs = np.ones_like(upstream[..., :1]) if terms.inputs is None else exact(terms.inputs)
    return inputs, upstream, False
