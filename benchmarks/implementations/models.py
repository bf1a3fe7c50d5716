"""A trainer of an embedding and a head, with the witnesses that a model's twins would give.

The oracle knows nothing of a model or its objective, so one serves for every task: each item is a
token of its sample, from which a class is predicted.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.implementations.accumulation import batches_of
from benchmarks.implementations.training import Window, descend
from benchmarks.machine import Machine, Style
from gradoracle.cases import FORMATS, Array, IntArray, Observation
from gradoracle.cases.accumulation import rate_multiplier
from gradoracle.cases.model_steps import CLASSES, LEARNING_RATE, SamplesCase

_WIDTH = 4
_ROUNDED_RUNS = 6
_PARAMETERS = {"embedding": slice(None, -CLASSES), "head": slice(-CLASSES, None)}
"""The rows of each in one table of weights."""


def steps(case: SamplesCase, machine: Machine) -> list[Observation]:
    random, ranks = np.random.default_rng(case.seed), range(case.world_size)
    weights = machine.store(random.normal(size=(case.vocabulary + CLASSES, _WIDTH)))
    outputs: dict[str, Any] = {}
    witnesses = [_named("start", weights) for _ in ranks]
    for update, window in enumerate(_windows(case, machine)):
        total = Window(machine, weights.shape, case.world_size)
        for number, batch in enumerate(window):
            place, parts = f"update{update}/batch{number}", []
            for rank, own in enumerate(batch):
                witnesses[rank] |= {f"samples/{place}": own} | _twins(case, weights, own, place)
                parts.append(_backward(case, machine, weights, window, number, rank))
            total.add(parts, 1, 1)
        total.sync()
        gradient = total.held[0].copy()
        if machine.has("the embedding's gradient is 1% high"):
            gradient[_PARAMETERS["embedding"]] *= 1.01
        if case.limit:
            norm = machine.store(np.sqrt(machine.sum(gradient.ravel() ** 2)))
            factor = machine.temporary(machine.divide(case.limit, norm + 1e-6))
            gradient = machine.store(gradient * np.minimum(factor, 1))
            outputs[f"norm/update{update}"] = norm
        rate = LEARNING_RATE * rate_multiplier(update * case.scheduled)
        weights = descend(machine, weights, gradient, rate)
        outputs |= _named(f"gradient/update{update}", gradient)
        outputs |= _named(f"weight/update{update}", weights)
    return [Observation(outputs, seen) for seen in witnesses]


def _windows(case: SamplesCase, machine: Machine) -> Iterator[list[list[IntArray]]]:
    batches = list(batches_of(case, machine, padded=True))
    for _ in range(case.epochs):
        for start in range(0, len(batches), case.microbatches):
            yield batches[start : start + case.microbatches]


def _backward(
    case: SamplesCase, machine: Machine, weights: Array, window: Any, number: int, rank: int
) -> Array:
    counts = np.array([[case.items[own].sum() for own in batch] for batch in window])
    if case.mean_over == "microbatch":
        by_k = machine.has("a short window's own means are divided by K")
        length = case.microbatches if by_k else len(window)
        divisor = counts[number, rank] * (1 if machine.has("own means are added up") else length)
    elif case.mean_over == "rank" or machine.has("items are counted on one rank"):
        divisor = counts[:, rank].sum()
    else:
        divisor = counts.sum() / case.world_size
    shares = 1 if machine.has("the auxiliary term is not divided") else len(window)
    scales = (1 / divisor if divisor else 0, case.auxiliary / shares)
    return _gradient(case, machine, weights, window[number][rank], *scales)


def _gradient(
    case: SamplesCase, machine: Machine, weights: Array, own: IntArray, items: float, aux: float
) -> Array:
    """Of `items` times the summed cross-entropy, plus `aux` times half the mean squared logit."""
    tokens = np.concatenate([np.resize(case.tokens[n], case.items[n]) for n in own])
    if not len(tokens):
        return np.zeros(weights.shape)
    hidden, head = weights[tokens], weights[_PARAMETERS["head"]]
    logits = machine.store(machine.matmul(hidden, head.T))
    powers = machine.register(np.exp(logits - logits.max(1, keepdims=True)))
    softmax = machine.temporary(machine.divide(powers, machine.sum(powers)[:, None]))
    errors = (softmax - np.eye(CLASSES)[tokens % CLASSES]) * machine.temporary(items)
    upstream = machine.store(errors + logits * machine.temporary(aux / len(tokens)))
    by_token = machine.store(machine.matmul(upstream, head))
    parts = machine.matmul(np.eye(case.vocabulary)[tokens].T, by_token)
    return machine.store(np.concatenate([parts, machine.matmul(upstream.T, hidden)]))


def _twins(case: SamplesCase, weights: Array, own: IntArray, place: str) -> dict[str, Array]:
    found, plain = {}, Machine(case.dtype, Style())
    for term, unit in [("items", (1, 0)), ("auxiliary", (0, 1))][: 1 + bool(case.auxiliary)]:
        random = np.random.default_rng(case.seed)
        runs = [_gradient(case, replace(plain, dtype="float64"), weights, own, *unit)]
        for run in range(_ROUNDED_RUNS):
            moves = FORMATS[case.dtype].roundoff * random.uniform(-1, 1, weights.shape) * (run > 0)
            scale = 1 + run / _ROUNDED_RUNS
            moved, scales = plain.store(weights * (1 + moves)), np.multiply(unit, scale)
            runs.append(_gradient(case, plain, moved, own, *scales) / scale)
        found[f"{term}/{place}"] = np.reshape(runs, (len(runs), -1))
    return found


def _named(prefix: str, table: Array) -> dict[str, Any]:
    return {f"{prefix}/{name}": table[rows] for name, rows in _PARAMETERS.items()}
