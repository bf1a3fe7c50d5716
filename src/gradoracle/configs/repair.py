"""The smallest change of settings under which a config passes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice

from gradoracle.configs.model import Change, Config
from gradoracle.errors import CouldNotCheck

MOST_TRIES = 120


@dataclass(frozen=True)
class Repair:
    changes: tuple[Change, ...]
    """Empty if none was found."""
    tried: int


def find_repair(config: Config, passes: Callable[[Config], bool]) -> Repair:
    """Try each single edit, the mildest first, and then pairs."""
    tried = 0
    for changes in islice(_candidates(config), MOST_TRIES):
        tried += 1
        # A change that cannot be checked is no repair, and must not take the verdict away.
        with suppress(CouldNotCheck):
            if passes(reduce(Config.changed, changes, config)):
                return Repair(changes, tried)
    return Repair((), tried)


def _candidates(config: Config) -> Iterator[tuple[Change, ...]]:
    singles = list(config.changes())
    yield from ((change,) for change in singles)
    for count, second in enumerate(singles):
        yield from ((first, second) for first in singles[:count] if not first.keys() & second)
