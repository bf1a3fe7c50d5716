"""The gradient of a document's own loss, against autograd."""

import numpy as np
import torch
from in_process import cases_of
from torch.nn import functional

from gradoracle.cases import Facts
from gradoracle.oracle.faults.sketches import mean_over_batch
from gradoracle.oracle.projection.documents import loss_gradient
from gradoracle.oracle.rounding import EXACT

PROPERTY = "projection/transformer"
OFFERS = ("judged_loss", "log_odds", "smoothed_loss")


def own_loss(logits, labels, loss):
    if loss.function == "cross-entropy":
        smoothing = loss.label_smoothing
        return functional.cross_entropy(
            logits, labels, reduction=loss.reduction, label_smoothing=smoothing
        )
    rows = labels >= 0
    probabilities = logits[rows].softmax(-1).gather(1, labels[rows, None])
    return getattr(-probabilities.logit(), loss.reduction)()


def test_it_is_that_of_the_document_alone_and_a_mean_over_the_batch_is_not():
    cases = [case for case in cases_of(PROPERTY, 14, "float64", offers=OFFERS) if case.loss]
    reached = set().union(*(case.traits for case in cases))
    assert reached >= {"log-odds", "mean-loss", "label-smoothing", "prompts", "weighted-documents"}
    for case in cases:
        count, longest = len(case.documents), max(map(len, case.documents))
        values = np.random.default_rng(case.seed).normal(size=(count, longest, case.vocabulary))
        logits = torch.tensor(values, requires_grad=True)
        for number, labels in enumerate(case.labels):
            loss = own_loss(logits[number, : len(labels) - 1], torch.tensor(labels[1:]), case.loss)
            (loss * (case.loss.weights[number] if case.loss.weights else 1)).backward()
        facts = Facts(witnesses=[{"logits": values, "batch_sizes": np.full(count, 2.0)}])
        np.testing.assert_allclose(loss_gradient(case, EXACT, facts), logits.grad, atol=1e-12)
        halved = mean_over_batch.predict(case, EXACT, facts)["loss_gradient"]
        np.testing.assert_allclose(halved, logits.grad / 2, atol=1e-12)


def test_an_adapter_that_offers_nothing_gets_no_loss():
    assert {case.loss for case in cases_of(PROPERTY, 10)} == {None}
