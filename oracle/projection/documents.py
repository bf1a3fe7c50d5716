"""The gradient of each document's own loss at its logits, from the witnessed logits."""

import numpy as np

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.projection_sketches import TransformerCase
from gradoracle.oracle.expected import witness
from gradoracle.oracle.model.losses import cross_entropy_gradient, one_hot
from gradoracle.oracle.rounding import Rounding, cast


def log_odds_gradient(logits: Array, labels: IntArray) -> Array:
    """Of log((1 − p) / p), where p is the label's probability.

    >>> log_odds_gradient(np.zeros((1, 3)), np.array([0]))
    array([[-1. ,  0.5,  0.5]])

    Park et al. 2023, TRAK: Attributing Model Behavior at Scale.
    """
    own = one_hot(labels, logits.shape[-1])
    others = np.exp(logits - logits.max(-1, keepdims=True)) * (1 - own)
    gradient: Array = others / others.sum(-1, keepdims=True) - own
    return gradient


def loss_gradient(case: TransformerCase, rounding: Rounding, facts: Facts) -> Array:
    """[documents, longest, vocabulary]. Position s predicts label s + 1."""
    assert case.loss is not None
    shape = (len(case.documents), max(map(len, case.documents)))
    logits = rounding.lift(witness(facts, "logits", (*shape, case.vocabulary), "captured"))
    targets = np.full(shape, IGNORED_LABEL)
    for row, labels in zip(targets, case.labels, strict=True):
        row[: len(labels) - 1] = labels[1:]
    shares: Array = (targets != IGNORED_LABEL) * np.array(case.loss.weights or (1.0,))[:, None]
    if case.loss.reduction == "mean":
        shares = shares / (targets != IGNORED_LABEL).sum(1, keepdims=True)
    if case.loss.function == "cross-entropy":
        return cross_entropy_gradient(logits, targets, shares, case.loss.label_smoothing)
    return cast(log_odds_gradient(cast(logits, "loss"), targets), "store") * shares[..., None]
