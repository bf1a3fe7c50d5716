"""What wrong weights look like."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradoracle.audit.judging.terms import Reading, Term
from gradoracle.audit.judging.window import Window
from gradoracle.cases import Array


class Likeness(NamedTuple):
    name: str
    title: str
    words: str


UNEQUAL = "the microbatches are weighted unequally"


def likeness(window: Window, term: Term, reading: Reading, objective: str) -> Likeness | None:
    weights, counts = reading.weights, reading.counts
    within = 2 * float(term.tolerances.max())

    def is_even(values: Array) -> bool:
        return bool(np.abs(values - values.mean()).max() <= within * abs(values.mean()))

    def named(factor: float) -> Likeness | None:
        title = f"the gradient of {term.name} is × {factor:.4g}"
        for value, name, words in _factors(window, term, reading, factor):
            if abs(value - 1) > within and abs(factor / value - 1) <= within:
                return Likeness(name, title, words)
        return None

    if is_even(weights):
        return named(float(weights.mean()))
    if objective != "mean":
        return None
    ranks = np.array([entry.microbatch.rank for entry in term.entries])
    of_rank = np.array([counts[ranks == rank].sum() for rank in ranks])
    positions = np.array([piece.positions for piece in term.pieces])
    total = float(weights @ counts / counts.sum())
    if is_even(weights * counts):
        words = "a mean of microbatch means, not a mean over targets"
        found = Likeness("mean of means", UNEQUAL, words)
        if len(set(ranks)) == len(ranks):
            found = found._replace(words="a mean of the ranks' means, not a mean over targets")
    elif is_even(weights * of_rank):
        words = "each rank divides by its own count of targets, and not by that of all ranks"
        found = Likeness("mean of rank means", "the ranks are weighted unequally", words)
    elif is_even(weights * positions):
        return Likeness("padding counted", UNEQUAL, _PADDING)
    else:
        return None
    also = named(total) if abs(total - 1) > within else None
    return also._replace(words=f"{also.words}; also {found.words}") if also else found


_PADDING = "a mean over all positions, with the masked ones counted"


def _factors(
    window: Window, term: Term, reading: Reading, factor: float
) -> Iterator[tuple[float, str, str]]:
    ranks = window.replicas
    local = len(term.entries) / ranks
    targets = float(reading.counts.sum())
    for scale in {window.loss_scale, window.first.loss_scale}:
        yield scale, "loss scale", f"a loss scale of {scale:g} that is never divided out"
        yield (
            1 / scale,
            "loss scale",
            f"a loss scale of {scale:g} that is divided out once too often",
        )
    if term.main is not None and term.is_statistic:
        for value, what in (
            (local, "microbatches"),
            (ranks, "ranks"),
            (local * ranks, "microbatches and ranks"),
        ):
            yield value, "auxiliary term", f"a term that is summed over the {what}, not averaged"
    by_ranks = [
        (ranks, "summed over ranks", f"a sum over the {ranks} ranks, not their mean"),
        (
            1 / ranks,
            "divided twice by ranks",
            f"a second division by the {ranks} ranks, whose gradients are already averaged",
        ),
    ]
    by_microbatches = [
        (
            local,
            "summed over microbatches",
            f"a loss that is not divided by the {local:g} microbatches",
        ),
        (
            1 / local,
            "divided twice by microbatches",
            f"a second division by the {local:g} microbatches",
        ),
    ]
    # With as many ranks as microbatches, the reduction's own factor tells which it is.
    is_in_reduction = not np.isclose(term.scales[0], window.usual_scale, rtol=0.1)
    for value, name, words in (
        by_ranks + by_microbatches if is_in_reduction else by_microbatches + by_ranks
    ):
        yield (
            value,
            name,
            words
            + (", or the same with the ranks" if local == ranks and not is_in_reduction else ""),
        )
    yield local * ranks, "summed over microbatches", "a sum over microbatches and ranks, not a mean"
    if not reading.by_target:
        return
    for divisor in (1, ranks, local, local * ranks):
        yield targets / divisor, "sum", "a sum over targets. If that is meant, pass --objective sum"
    if term.pieces[0].kind == "kl_div":
        words = "a mean over classes too. KLDivLoss needs reduction='batchmean'"
        yield targets / sum(piece.positions for piece in term.pieces), "constant factor", words
    sequences = sum(piece.sequences for piece in term.pieces)
    positions = sum(piece.positions for piece in term.pieces)
    unshifted = "a count of labels that includes each sequence's first, which is no target"
    yield targets / (targets + sequences), "unshifted count", unshifted
    yield targets / positions, "padding counted", _PADDING
    if sequences:
        for divisor in (1, ranks, local, local * ranks):
            words = "a sum over each sequence's targets, divided by the number of sequences"
            yield targets / sequences * local * ranks / divisor, "sum", words
    if factor > 0 and (assumed := round(local / factor)) and assumed <= 64 * local:
        name = "short window" if assumed > local else "wrong divisor"
        yield local / assumed, name, f"a division by {assumed}, where the step has {local:g}"
    if factor > 0 and 0 < (extra := round(targets / factor - targets)) < sequences:
        yield targets / (targets + extra), "unshifted count", unshifted
