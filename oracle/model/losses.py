"""Softmax, sigmoid and cross-entropy (Goodfellow, Bengio and Courville 2016, section 6.2)."""

import numpy as np

from gradoracle.cases import Array, IntArray
from gradoracle.oracle.rounding import fused, rounds_also, total_of_copies


def log_softmax(logits: Array, copies: Array | None = None) -> Array:
    """z − log Σ exp z, over the last axis. Each logit may stand for `copies` equal ones."""
    shifted = logits - logits.max(-1, keepdims=True)
    return _less_log_total(shifted, np.exp(shifted), copies)


@rounds_also("the exponential")
@fused
def softmax(logits: Array) -> Array:
    """exp z / Σ exp z over the last axis, in one kernel."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)  # type: ignore[no-any-return]


@fused
def sigmoid(z: Array) -> Array:
    """1 / (1 + exp −z)."""
    return np.exp(-np.logaddexp(0, -z))


def one_hot(labels: IntArray, classes: int) -> Array:
    """A label that is no class gives zeros."""
    return np.equal(labels[..., None], np.arange(classes)).astype(np.float64)


def cross_entropy(
    logits: Array, labels: IntArray, copies: Array | None = None
) -> tuple[Array, Array, Array]:
    """Each token's loss −log softmax(z)[label], and the sides of its gradient, softmax − one-hot.

    >>> cross_entropy(np.zeros((1, 2)), np.array([1]))
    (array([0.69314718]), array([[0.5, 0.5]]), array([[0., 1.]]))
    """
    logarithms = log_softmax(logits, copies)
    losses = -logarithms[*np.indices(labels.shape), labels]
    return losses, np.exp(logarithms), one_hot(labels, logits.shape[-1])


def cross_entropy_gradient(
    logits: Array,
    labels: IntArray,
    upstream: Array,
    smoothing: float = 0.0,
    class_weights: Array | None = None,
) -> Array:
    """(Σ t) softmax(z) − t, where t = w ∘ ((1 − α) one-hot + α / V) times each token's `upstream`.

    >>> cross_entropy_gradient(np.zeros((1, 2)), np.array([0]), np.array([4.0]), 0.5)
    array([[-1.,  1.]])
    """
    classes = logits.shape[-1]
    mixed = one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
    weighted = mixed * upstream[..., None] * (1 if class_weights is None else class_weights)
    target = np.ones_like(logits) * weighted
    gradient: Array = np.exp(log_softmax(logits)) * target.sum(-1, keepdims=True) - target
    return gradient


@fused
def _less_log_total(shifted: Array, exponentials: Array, copies: Array | None) -> Array:
    total = exponentials.sum(-1) if copies is None else total_of_copies(exponentials, copies)
    return shifted - np.log(total[..., None])
