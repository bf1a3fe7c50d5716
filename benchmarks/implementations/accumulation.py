"""Accumulation over given windows, over a dataloader, and over a language model's tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.implementations.training import Window, descend
from benchmarks.machine import Machine
from gradoracle.cases import Array, IntArray, Observation
from gradoracle.cases.accumulation import (
    IGNORED_LABEL,
    AccumulationCase,
    Epochs,
    LoaderCase,
    TokenCase,
    rate_multiplier,
)

_HIDDEN_WIDTH = 4


class _Record:
    """What each rank has seen."""

    def __init__(self, ranks: int) -> None:
        self.outputs: list[dict[str, Any]] = [{} for _ in range(ranks)]
        self.witnesses: list[dict[str, Any]] = [{} for _ in range(ranks)]

    def show(self, name: str, by_rank: list[Array] | float) -> None:
        for rank, outputs in enumerate(self.outputs):
            outputs[name] = np.asarray(by_rank[rank] if isinstance(by_rank, list) else by_rank)

    def witness(self, name: str, by_rank: list[Any]) -> None:
        for witnesses, value in zip(self.witnesses, by_rank, strict=True):
            witnesses[name] = value

    def observations(self) -> list[Observation]:
        return list(map(Observation, self.outputs, self.witnesses))


def windows(case: AccumulationCase, machine: Machine) -> list[Observation]:
    ranks, record = case.world_size, _Record(case.world_size)
    for index, shape in enumerate(case.shapes):
        weights = [np.zeros(shape)] * ranks
        for step, window in enumerate(case.windows):
            divisor = case.microbatches_in(step) / (ranks if case.sum_over_ranks else 1)
            total = Window(
                machine,
                shape,
                ranks,
                accumulate_in=case.accumulation_dtype,
                communicate_in=case.communication_dtype,
                sees_local=case.inspect,
            )
            for position, microbatch in enumerate(window):
                place, last = f"step{step}/micro{position}", position == len(window) - 1
                by_rank = [own[index] for own in microbatch]
                if machine.has("a sixth microbatch repeats the fifth") and position == 5:
                    by_rank = [own[index] for own in window[4]]
                if not (
                    machine.has("the first of three is dropped") and position == 0 < len(window) - 2
                ):
                    for share in case.shares:
                        total.add(by_rank, case.loss_scale, divisor / share)
                idle = by_rank[0] is None and machine.has("an idle parameter is not synced")
                if (syncs := case.syncs(position, len(window))) and not idle:
                    total.sync()
                held = [own / case.loss_scale for own in total.held]
                if case.inspect:
                    record.show(f"{'synced' if syncs else 'local'}/{place}/p{index}", held)
                if last:
                    rate = case.learning_rates[case.groups[index]]
                    follows = case.groups[index] < 2 or not machine.has(
                        "a third group is not scheduled"
                    )
                    rate *= rate_multiplier(step * case.scheduled * follows)
                    weights = _descended(machine, weights, held, rate)
                record.show(f"weight/{place}/p{index}", weights)
                record.show(f"lr/{place}", rate_multiplier((step + last) * case.scheduled))
    return record.observations()


def loader(case: LoaderCase, machine: Machine) -> list[Observation]:
    ranks, shape, record = case.world_size, case.samples.shape[1:], _Record(case.world_size)
    weights, updates, seen = [np.zeros(shape)] * ranks, 0, 0
    total = Window(machine, shape, ranks, sees_local=True)
    for epoch in range(case.epochs):
        for position, batch in enumerate(batches_of(case, machine, padded=case.even_batches)):
            place, seen = f"epoch{epoch}/batch{position}", seen + 1
            record.witness(f"samples/{place}", batch)
            count = case.microbatches_in(updates)
            total.add([case.samples[own].sum(0) for own in batch], 1, count)
            ends = case.sync_at_epoch_end and position == case.batches_per_epoch - 1
            if machine.has("a short last window is not applied"):
                ends = False
            update = ends or seen == count
            if update or case.sync_each_batch:
                total.sync()
            record.show(f"held/{place}/p0", total.held)
            if update:
                rate = rate_multiplier(updates * case.scheduled)
                weights = _descended(machine, weights, total.held, rate)
                carried = machine.has("the count of batches carries into the next epoch")
                updates, seen = updates + 1, seen % count * carried
                total = Window(machine, shape, ranks, sees_local=True)
            record.show(f"updates/{place}", update)
            record.show(f"weight/{place}/p0", weights)
            record.show(f"lr/{place}", rate_multiplier(updates * case.scheduled))
            if epoch == 0 and position == case.abandon_after:
                break
    return record.observations()


def token_mean(case: TokenCase, machine: Machine) -> list[Observation]:
    """A table of embeddings under a linear head."""
    ranks, record = case.world_size, _Record(case.world_size)
    shape = (case.vocabulary, _HIDDEN_WIDTH)
    table = machine.store(np.random.default_rng(0).normal(size=(case.tokens.max() + 1, shape[1])))
    weights, updates = [np.zeros(shape)] * ranks, 0
    for epoch in range(case.epochs):
        batches = list(enumerate(batches_of(case, machine, padded=True)))
        for start in range(0, len(batches), case.microbatches):
            window = batches[start : start + case.microbatches]
            divisors = _token_divisors(case, machine, [batch for _, batch in window])
            total = Window(machine, shape, ranks)
            for (position, batch), row in zip(window, divisors, strict=True):
                hidden = [table[case.tokens[own]] for own in batch]
                logits = [machine.store(h @ w.T) for h, w in zip(hidden, weights, strict=True)]
                place = f"epoch{epoch}/batch{position}"
                record.witness(f"samples/{place}", batch)
                record.witness(f"hidden/{place}", hidden)
                record.witness(f"logits/{place}", logits)
                parts = zip(hidden, logits, batch, row, strict=True)
                total.add([_head_gradient(case, machine, *part) for part in parts], 1, 1)
            total.sync()
            rate = rate_multiplier(updates * case.scheduled)
            weights = _descended(machine, weights, total.held, rate)
            record.show(f"gradient/update{updates}", total.held)
            record.show(f"weight/update{updates}", weights)
            record.show(f"lr/update{updates}", rate)
            updates += 1
    record.show("updates", updates)
    return record.observations()


def _descended(
    machine: Machine, weights: list[Array], gradients: list[Array], rate: float
) -> list[Array]:
    return [descend(machine, w, g, rate) for w, g in zip(weights, gradients, strict=True)]


def batches_of(case: Epochs, machine: Machine, *, padded: bool) -> Iterator[list[IntArray]]:
    size = case.batch_size * case.world_size
    for start in range(0, case.batches_per_epoch * size, size):
        samples = np.arange(start, start + size)
        samples = samples % case.sample_count if padded else samples[samples < case.sample_count]
        if machine.style.other_split:
            yield [samples[rank :: case.world_size] for rank in range(case.world_size)]
        else:
            yield np.array_split(samples, case.world_size)


def _token_divisors(case: TokenCase, machine: Machine, window: list[list[IntArray]]) -> Array:
    first = 0 if machine.has("the first label is counted") else 1
    counts = np.array(
        [[(case.labels[own, first:] != IGNORED_LABEL).sum() for own in batch] for batch in window]
    )
    if machine.has("a mean of microbatch means"):
        return np.asarray(np.maximum(counts, 1.0) * len(window))
    totals = counts.sum(0)
    if machine.has("a microbatch with no targets counts one"):
        totals = np.maximum(counts, 1).sum(0)
    return np.broadcast_to(totals.mean() if case.average_across_ranks else totals, counts.shape)


def _head_gradient(
    case: TokenCase, machine: Machine, hidden: Array, logits: Array, own: IntArray, divisor: float
) -> Array:
    labels = case.labels[own, 1:].ravel()
    kept = labels != IGNORED_LABEL
    hidden, logits = (x[:, :-1].reshape(len(labels), -1)[kept] for x in (hidden, logits))
    exponentials = machine.register(np.exp(logits - logits.max(-1, keepdims=True)))
    softmax = machine.register(machine.divide(exponentials, machine.sum(exponentials)[:, None]))
    smoothing = case.label_smoothing
    wanted = np.eye(case.vocabulary)[labels[kept]] * (1 - smoothing) + smoothing / case.vocabulary
    error = machine.temporary(machine.divide(machine.register(softmax - wanted), divisor))
    return machine.store(machine.matmul(error.T, hidden))
