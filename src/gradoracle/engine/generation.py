"""Which cases a cell runs. Hypothesis does the drawing.

A case costs far less to draw than to run. So a cell draws more than it needs, and
starts with those that add the most traits and pairs of traits.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from random import Random
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy, integers, lists

from gradoracle.cases import Case

# After its first ten cases, a run of Hypothesis mostly yields near-copies of earlier ones. Many
# short runs give far more independent cases for the same cost.
_POOL_SIZE = 10
_DRAWN_PER_CASE = 3
_FEWEST_POOLS = 5
_MOST_POOLS = 16
_MOST_ROUNDS_WITHOUT_NEWS = 2


def keep_no_caches() -> None:
    """Hypothesis would leave them in the user's working folder."""
    set_hypothesis_home_dir(os.devnull)


def warm_up() -> None:
    """Hypothesis reads the source of the user's modules before its first random draw."""
    numbers: Any = lists(integers(), min_size=_POOL_SIZE)
    Pool(numbers, 0).draw()


@dataclass(frozen=True)
class Pool:
    """One reproducible run of Hypothesis's generator."""

    strategy: SearchStrategy[Case]
    seed: int

    def draw(self) -> list[Case]:
        drawn: list[Case] = []

        def keep(case: Case) -> bool:
            drawn.append(case)
            return False

        self.find(keep)
        return drawn

    def find(self, condition: Callable[[Case], bool]) -> None:
        """Draw the pool again. Once a case meets the condition, Hypothesis shrinks it."""
        # Every setting is explicit, because CI=true makes Hypothesis load another profile.
        explicit = settings(
            max_examples=_POOL_SIZE,
            backend="hypothesis",
            database=None,
            deadline=None,
            derandomize=False,
            phases=(Phase.generate, Phase.shrink),
            print_blob=False,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        with suppress(NoSuchExample):
            find(self.strategy, condition, settings=explicit, random=Random(self.seed))


@dataclass(frozen=True)
class Drawn:
    case: Case
    pool: Pool
    new_trait: bool
    """Whether it has a trait, or lacks one, unlike every case before it."""
    following: Case | None = None
    """The next case, unless that has yet to be drawn."""


class Generator:
    """Yields distinct cases without end, unless the strategy runs out of them."""

    def __init__(self, strategy: SearchStrategy[Case], seed: str, budget: int) -> None:
        self._strategy = strategy
        self._seed = seed
        self._budget = budget
        self.plain_traits: frozenset[str] = frozenset()
        """The traits of the simplest case, which therefore tell nothing about a failure."""

    def __iter__(self) -> Iterator[Drawn]:
        wanted = _DRAWN_PER_CASE * self._budget // _POOL_SIZE
        pools_per_round = min(max(wanted, _FEWEST_POOLS), _MOST_POOLS)
        pools = map(self._pool, count())
        seen: set[str] = set()
        coverage = _Coverage()
        barren = 0
        while barren < _MOST_ROUNDS_WITHOUT_NEWS:
            fresh: dict[Case, Pool] = {}
            for pool in islice(pools, pools_per_round):
                for case in pool.draw():
                    if not seen:
                        self.plain_traits = case.traits  # Hypothesis starts with the simplest.
                    if case.digest not in seen:
                        seen.add(case.digest)
                        fresh[case] = pool
            barren = 0 if fresh else barren + 1
            ordered = chain(coverage.best_first(list(fresh)), [(None, False)])
            for (best, new_trait), (following, _) in pairwise(ordered):
                assert best is not None
                yield Drawn(best, fresh[best], new_trait, following)

    def _pool(self, number: int) -> Pool:
        seed = hashlib.sha256(f"{self._seed}/{number}".encode()).digest()
        return Pool(self._strategy, int.from_bytes(seed[:8]))


class _Coverage:
    """Counts how often each trait, each absence of one, and each pair of those has been run."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self._runs = np.zeros((0, 0))
        """The cases that had both of two features. The diagonal counts each by itself."""

    def best_first(self, cases: list[Case]) -> Iterator[tuple[Case, bool]]:
        columns = self._columns
        features = [[columns.setdefault(f, len(columns)) for f in _features(c)] for c in cases]
        has = np.zeros((len(cases), len(columns)))
        for row, own in enumerate(features):
            has[row, own] = 1
        runs = self._runs = np.pad(self._runs, (0, len(columns) - len(self._runs)))
        waiting = np.ones(len(cases), dtype=bool)
        for _ in cases:
            # An unseen trait outweighs all pairs. What has been run fades, but never to nothing,
            # so that rare pairs keep being favoured.
            new_traits = has @ (runs.diagonal() == 0)
            worth = np.triu(np.square(np.square(1 / (1 + runs))))
            scores = ((has @ worth) * has).sum(1)
            leading = waiting & (new_traits == new_traits[waiting].max())
            # Rounded, so that the order of the sums does not decide a tie.
            best = int(np.argmax(np.where(leading, scores.astype(np.float32), -1)))
            waiting[best] = False
            yield cases[best], bool(new_traits[best])
            runs += np.outer(has[best], has[best])


def _features(case: Case) -> list[str]:
    absent = [f"!{name}" for name, holds in case.trait_table().items() if not holds]
    return sorted([*case.traits, *absent])
