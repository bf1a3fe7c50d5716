"""The order of samples is the library's choice. This reads it, and checks that it is fair."""

from collections.abc import Sequence

import numpy as np

from gradoracle.cases import Facts, IntArray
from gradoracle.cases.accumulation import Epochs, LoaderCase, TokenCase
from gradoracle.oracle.expected import BadWitness

Epoch = list[list[IntArray]]
"""For each batch, the samples of each rank."""


def witnessed_epochs(
    case: LoaderCase | TokenCase, facts: Facts, lengths: Sequence[int], padded: bool = True
) -> list[Epoch]:
    """The witnesses `samples/epoch<e>/batch<b>`, for epochs of the given numbers of batches."""
    names = [[f"samples/epoch{e}/batch{b}" for b in range(n)] for e, n in enumerate(lengths)]
    wanted = {name for epoch in names for name in epoch}
    for rank, seen in enumerate(facts.witnesses):
        got = {name for name in seen if name.startswith("samples/")}
        if got != wanted:
            problem = f"rank {rank} ran {len(got)} batches; expected {list(lengths)} by epoch"
            raise BadWitness("samples", problem)
    epochs = [
        [[seen[name].astype(np.int64) for seen in facts.witnesses] for name in epoch]
        for epoch in names
    ]
    for number, epoch in enumerate(epochs):
        if flaw := unfairness(case, epoch, padded):
            order = [[own.tolist() for own in batch] for batch in epoch]
            raise BadWitness("samples", f"epoch {number} {flaw}: {order}")
    return epochs


def unfairness(case: Epochs, epoch: Epoch, padded: bool) -> str | None:
    """What is wrong with an epoch's batches, if anything."""
    full_size = case.batch_size * case.world_size
    full_batches = epoch[: case.sample_count // full_size]
    if any(len(own) != case.batch_size for batch in full_batches for own in batch):
        return "has a batch of the wrong size"
    drawn = [int(sample) for batch in epoch for own in batch for sample in own]
    distinct = set(drawn)
    if not distinct <= set(range(case.sample_count)):
        return "has a sample that does not exist"
    if len(distinct) < min(len(epoch) * full_size, case.sample_count):
        return "leaves out a sample"
    before_last = drawn[: len(full_batches) * full_size]
    if len(set(before_last)) < len(before_last) or len(drawn) > len(epoch) * full_size:
        return "repeats a sample other than to fill its last batch"
    if not padded and len(distinct) < len(drawn):
        return "repeats a sample although padding is off"
    return None
