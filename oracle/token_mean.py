"""A language model's loss is the mean over all labelled tokens of a window, on all ranks.

Only the head's gradient is judged. It follows from the witnessed hidden states h and logits z,
so the oracle needs to know nothing about the model beneath.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL, TokenCase, rate_multiplier
from gradoracle.oracle.expected import Expected, Outputs, Suspect, Unspecified, Within
from gradoracle.oracle.rounding import EXACT, Rounding
from gradoracle.oracle.sampling import witnessed_epochs
from gradoracle.oracle.training import Accumulator, descend

Divisors = Callable[[TokenCase, Array, Array], Array]
"""From each microbatch's and rank's count of targets and of all labels, [K, W], to its divisor."""


def head_gradient(
    hidden: Array,
    logits: Array,
    labels: IntArray,
    label_smoothing: float = 0.0,
    rounding: Rounding = EXACT,
) -> Array:
    """Σₜ (softmax(zₜ) − yₜ) hₜᵀ over the labelled rows t of `hidden` [T, H] and `logits` [T, V].

    yₜ is one-hot, mixed with the uniform distribution by `label_smoothing`.
    """
    kept = labels != IGNORED_LABEL
    classes = logits.shape[-1]
    shifted = rounding.rounded(rounding.lift(logits - logits.max(-1, keepdims=True)), "loss")
    total = rounding.sum(rounding.rounded(np.exp(shifted), "loss"), -1, "loss")
    log_softmax = rounding.rounded(shifted - np.log(total)[..., None], "loss")
    wanted = np.eye(classes)[labels * kept] * (1 - label_smoothing) + label_smoothing / classes
    target = rounding.rounded(rounding.lift(wanted), "loss")
    if label_smoothing:
        # Smoothing is built from log-probabilities, which are a stored tensor like any other.
        log_softmax, target = rounding.stored(log_softmax), rounding.stored(target)
    error = (rounding.rounded(np.exp(log_softmax), "loss") - target) * kept[:, None]
    return rounding.matmul(rounding.stored(error).swapaxes(-1, -2), rounding.lift(hidden))


def _token_divisors(case: TokenCase, targets: Array, labels: Array) -> Array:
    per_rank = targets.sum(0)
    totals = per_rank.mean(keepdims=True) if case.average_across_ranks else per_rank
    return np.broadcast_to(totals, targets.shape)


def expect_token_mean(
    case: TokenCase, rounding: Rounding, facts: Facts, divisors: Divisors = _token_divisors
) -> Outputs:
    epochs = witnessed_epochs(case, facts, [case.batches_per_epoch] * case.epochs)
    windows = [
        [(f"epoch{number}/batch{b}", epoch[b]) for b in range(len(epoch))][start:][
            : case.microbatches
        ]
        for number, epoch in enumerate(epochs)
        for start in range(0, len(epoch), case.microbatches)
    ]
    outputs: dict[str, Expected] = {"updates": Within(len(windows))}
    weights: Array = np.zeros(1)
    defined = True
    for update, window in enumerate(windows):
        labelled = [[case.labels[own] != IGNORED_LABEL for own in batch] for _, batch in window]
        targets = np.array([[own[:, 1:].sum() for own in batch] for batch in labelled], float)
        labels = np.array([[own.sum() for own in batch] for batch in labelled], float)
        divided_by = divisors(case, targets, labels)
        # The mean over no tokens has no value, and nor has anything computed from it.
        defined = defined and bool(divided_by.all())
        multiplier = rate_multiplier(update * case.scheduled)
        outputs[f"lr/update{update}"] = Within(multiplier)
        if not defined:
            outputs[f"gradient/update{update}"] = outputs[f"weight/update{update}"] = Unspecified()
            continue
        held = Accumulator(rounding, 1)
        for (place, batch), row in zip(window, divided_by, strict=True):
            ranks = zip(facts.witnesses, batch, row, strict=True)
            parts = [
                _microbatch_gradient(
                    case, seen[f"hidden/{place}"], seen[f"logits/{place}"], own, rounding
                )
                / divisor
                for seen, own, divisor in ranks
            ]
            held.add(rounding.stored(np.stack(parts, axis=-2)), lifted=True)
        gradient = rounding.reshape(held.sync(), case.vocabulary, -1)
        weights = descend(weights, gradient, multiplier, rounding)
        outputs[f"gradient/update{update}"] = gradient
        outputs[f"weight/update{update}"] = weights
    return outputs


def _microbatch_gradient(
    case: TokenCase, hidden: Array, logits: Array, samples: IntArray, rounding: Rounding
) -> Array:
    rows = [values[:, :-1].reshape(-1, values.shape[-1]) for values in (hidden, logits)]
    labels = case.labels[samples, 1:].ravel()
    return rounding.flat(head_gradient(rows[0], rows[1], labels, case.label_smoothing, rounding))


def _mean_of_means(case: TokenCase, targets: Array, labels: Array) -> Array:
    return targets * len(targets)


def _mean_of_k_means(case: TokenCase, targets: Array, labels: Array) -> Array:
    return targets * case.microbatches


def _unshifted(case: TokenCase, targets: Array, labels: Array) -> Array:
    return _token_divisors(case, labels, labels)


SUSPECTS = (
    Suspect(
        "unshifted count",
        "divided by a count that includes each sequence's first label, which is never a target",
        partial(expect_token_mean, divisors=_unshifted),
    ),
    *(
        Suspect(
            "mean of means",
            "a mean of microbatch means, not a mean over tokens",
            partial(expect_token_mean, divisors=divisors),
        )
        # The two differ in a short window.
        for divisors in (_mean_of_means, _mean_of_k_means)
    ),
)
