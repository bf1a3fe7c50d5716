"""Each token's part of the loss, with every option, and its gradient at the logits."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from gradoracle.cases import Array, IntArray
from gradoracle.oracle.model.losses import cross_entropy
from gradoracle.oracle.model.network import activate
from gradoracle.oracle.rounding import total_of_copies, wide


class LossOptions(Protocol):
    @property
    def class_weights(self) -> Array | None: ...
    @property
    def label_smoothing(self) -> float: ...
    @property
    def softcap(self) -> float | None: ...
    @property
    def z_loss(self) -> float: ...
    @property
    def token_scaling(self) -> bool: ...


class Shares(NamedTuple):
    """What a reduction multiplies each token's terms by; 0 where it does not count."""

    weighted: Array
    """For the cross-entropy. A mean divides by the sum of the labels' class weights."""
    plain: Array
    """For the z-loss. A mean divides by the number of tokens."""


def token_terms(
    logits: Array, labels: IntArray, case: LossOptions, shares: Shares, copies: Array | None = None
) -> tuple[Array, Array, Array]:
    """−Σ qᶜ log softmax(z)ᶜ + ζ (log Σ exp z)², and two sides whose difference is its gradient.

    The target is qᶜ = wᶜ ((1 − α) [c = label] + α / V), for class weights w and the smoothing α
    (Szegedy et al. 2016). ζ weighs the z-loss (Chowdhery et al. 2023, PaLM). A soft cap c first
    turns z into c · tanh(z / c) (Gemma Team 2024). Token scaling multiplies everything by the
    label's probability, as a constant. `copies` says how many classes each logit stands for.
    """
    factor: Any = None
    if case.softcap:
        squashed, factor = activate("tanh", logits / case.softcap)
        logits = squashed * case.softcap
    surprise, softmax, one_hot = cross_entropy(logits, labels, copies)
    classes = np.ones(logits.shape[-1]) if copies is None else copies
    class_weights = np.ones(len(classes)) if case.class_weights is None else case.class_weights

    on_label = shares.weighted * class_weights[labels] * (1 - case.label_smoothing)
    loss = wide(surprise) * on_label
    # Each side is weighted on its own, so its error stays where the two cancel.
    label = np.where(one_hot > 0, np.ones_like(softmax), 0)
    p, y = (side * on_label[..., None] for side in (softmax, label))

    if case.label_smoothing or case.z_loss:
        log_total = wide(logits[*np.indices(labels.shape), labels]) + surprise
    if case.label_smoothing:
        on_all = shares.weighted[..., None] * class_weights * case.label_smoothing / classes.sum()
        mass = on_all @ classes
        loss = loss + (log_total * mass - total_of_copies(wide(logits) * on_all, classes))
        p, y = p + softmax * mass[..., None], y + on_all
    if case.z_loss:
        loss = loss + log_total**2 * (shares.plain * case.z_loss)
        p = p + softmax * (log_total * (2 * shares.plain * case.z_loss))[..., None]
    if case.token_scaling:
        probability = np.exp(-surprise)
        loss = loss * probability
        factor = probability[..., None] if factor is None else factor * probability[..., None]
    return (loss, p, y) if factor is None else (loss, p * factor, y * factor)
