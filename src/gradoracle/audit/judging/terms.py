"""The weight that each microbatch got in each term of the loss, and what it should have been."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging.window import Microbatch
from gradoracle.audit.records import Piece
from gradoracle.cases import Array

_MOST_COEFFICIENTS = 8


@dataclass(frozen=True)
class Entry:
    """A piece, and the factor that it met after backward."""

    microbatch: Microbatch
    piece: Piece
    scale: float
    doubt: float
    """Relative."""


@dataclass(frozen=True)
class Reading:
    """One fair way to understand a term, and the weights that follow. Each should be 1."""

    weights: Array
    counts: Array
    by_target: bool


class Term:
    def __init__(self, entries: list[Entry], earlier: list["Term"], replicas: int) -> None:
        self.entries, self.replicas = entries, replicas
        self.main, self._number = earlier[0] if earlier else None, len(earlier) + 1
        self.pieces = [entry.piece for entry in entries]
        self.scales = np.array([entry.scale for entry in entries])
        self.tolerances = np.array(
            [e.doubt + e.piece.roundoff + 8 * sums.roundoff("float32") for e in entries]
        )

    @property
    def name(self) -> str:
        return f"loss term {self._number}" if self.main else "the loss"

    @property
    def is_statistic(self) -> bool:
        """A penalty, or a figure of a whole microbatch, has no targets to take the mean of."""
        first = self.pieces[0]
        by_target = all(piece.per_target for piece in self.pieces) and self.main is None
        by_target = by_target and not self._is_one_number
        return not first.uses_data or not (first.standard or by_target)

    @property
    def _is_one_number(self) -> bool:
        return all(piece.positions == 1 for piece in self.pieces)

    def holds(self, weights: Array) -> bool:
        return bool((np.abs(weights - 1) <= self.tolerances).all())

    def readings(self, objective: str) -> Iterator[Reading]:
        """The likeliest first."""
        for plain in self._by_shares(objective) if self.is_statistic else ():
            yield from self._over(plain, list(self.pieces[0].outer))
        for plain in self._by_targets(objective):
            yield from self._over(plain, self._own_factors())
            if self.main or all(map(_is_mixed, self.entries)):
                # A coefficient may change with each microbatch, as in mixup or a warm-up.
                own = np.array([math.prod(self._varying(piece)) for piece in self.pieces])
                evened = Reading(plain.weights / own, plain.counts, True)
                yield from self._over(evened, self._own_factors()) if (own != 1).any() else ()

    def _varying(self, piece: Piece) -> list[float]:
        return [f for f in piece.coefficients if f and not all(_has(p, f) for p in self.pieces)]

    def _by_shares(self, objective: str) -> Iterator[Reading]:
        size = len(self.entries)
        shares = np.array([piece.share for piece in self.pieces]) * self.scales
        yield Reading(shares * size, np.ones(size), False)
        if objective.startswith("sum"):
            yield Reading(shares, np.ones(size), False)
        if (counts := self._counts_of_main()) is not None:
            yield Reading(shares * counts.sum() / counts, counts, False)
        if self._is_one_number and (shares > 0).all():
            # With no targets in sight, the script may know better how to split the term.
            yield Reading(np.full(size, shares.sum()), np.ones(size), False)

    def _by_targets(self, objective: str) -> Iterator[Reading]:
        weights = np.array([piece.weight for piece in self.pieces]) * self.scales
        for counted in dict.fromkeys(zip(*(piece.counts for piece in self.pieces), strict=True)):
            counts = np.array(counted)
            yield Reading(weights / self._meant(objective, counts), counts, True)

    def _meant(self, objective: str, counts: Array) -> Array:
        """The factor that each target of a piece should have."""
        sequences = np.array([piece.sequences or 1 for piece in self.pieces])
        meant: dict[str, Array] = {
            "mean": np.full(len(counts), 1 / counts.sum()),
            "sum": np.ones(len(counts)),
            "mean-of-means": 1 / (len(counts) * counts),
            "sum-of-means": 1 / counts,
            "mean-of-sequences": sequences / sequences.sum() / counts,
        }
        return meant[objective]

    def _counts_of_main(self) -> Array | None:
        known = {e.microbatch: e.piece.counts[0] for e in self.main.entries} if self.main else {}
        if all(entry.microbatch in known for entry in self.entries):
            return np.array([known[entry.microbatch] for entry in self.entries])
        return None

    def _own_factors(self) -> list[float]:
        first, size = self.pieces[0], len(self.entries)
        normal = {size, size / self.replicas, self.replicas, *first.counts}
        normal |= {sum(p.counts[0] for p in self.pieces) / n for n in (1, self.replicas)}
        divisors = [d for d in first.divisors if not (first.standard and _is_among(d, normal))]
        beside = first.multipliers if self.main else ()
        return [*first.coefficients, *beside, *(1 / divisor for divisor in divisors)]

    def _over(self, plain: Reading, factors: list[float]) -> Iterator[Reading]:
        for coefficient in self._coefficients(factors):
            yield Reading(plain.weights / coefficient, plain.counts, plain.by_target)

    def _coefficients(self, factors: list[float]) -> Iterator[float]:
        """Products of the factors that only this term has, and that all its pieces share."""
        first, size = self.pieces[0], len(self.entries)
        local = size / self.replicas
        shared = [f for f in factors if f and f != 1 and all(_has(p, f) for p in self.pieces)]
        shared = shared[:_MOST_COEFFICIENTS]
        products = [
            math.prod(chosen)
            for length in range(len(shared), -1, -1)
            for chosen in combinations(shared, length)
        ]
        yield from dict.fromkeys(products)
        if first.hides_divisor and shared:
            yield from (p * by for by in (local, size) for p in products if p != 1)


def with_chunks_joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Sums over parts of one microbatch, all with one factor, are one sum."""
    joined: dict[object, Piece] = {}
    for number, piece in enumerate(pieces):
        is_sum = piece.per_target and math.isclose(piece.weight, piece.share)
        key = (piece.kind, piece.term, piece.share) if is_sum else number
        if earlier := joined.get(key):
            counts = tuple(map(sum, zip(earlier.counts, piece.counts, strict=True)))
            piece = replace(earlier, counts=counts, positions=earlier.positions + piece.positions)
        joined[key] = piece
    return list(joined.values())


def _is_mixed(entry: Entry) -> bool:
    """Whether the coefficients of its microbatch's terms add up to 1."""
    pieces = entry.microbatch.backward.pieces
    total = sum(math.prod(piece.coefficients) for piece in pieces)
    return len(pieces) > 1 and _is_among(total, {1, 1 / len(pieces)})


def _has(piece: Piece, factor: float) -> bool:
    return _is_among(
        factor, {*piece.coefficients, *piece.multipliers, *(1 / d for d in piece.divisors)}
    )


def _is_among(number: float, others: set[float]) -> bool:
    return any(math.isclose(number, other, rel_tol=1e-6) for other in others)
