"""What an oracle says about each output of a case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from gradoracle.cases import Array, Facts
from gradoracle.oracle.rounding import Rounding


@dataclass(frozen=True)
class Within:
    """A value, not lifted, with an allowance that the oracle derives itself.

    The default is for counts, flags and results that are proved exact.
    """

    value: ArrayLike
    allowance: ArrayLike = 0.0
    norm_allowance: float | None = None
    """For the 2-norm of the whole tensor's error."""


@dataclass(frozen=True)
class Unspecified:
    """The specification allows anything here, or nothing."""


@dataclass(frozen=True)
class PerRank:
    """Ranks hold different values. Without this wrapper they must agree bit for bit."""

    values: Sequence[Array | Within | Unspecified]


Expected = Array | Within | Unspecified | PerRank
"""A plain array is lifted, and its allowance comes from the spread of its runs."""

Outputs = Mapping[str, Expected]
"""In causal order, because a failure is reported at the first wrong one."""

Oracle = Callable[[Any, Rounding, Facts], Outputs]


@dataclass(frozen=True)
class Suspect:
    """A model of one fault. A wrong output that matches it gets `name` as its signature."""

    name: str
    looks_like: str
    predict: Oracle
    """It may leave out outputs, or all of them where the fault does not apply."""


class BadWitness(Exception):
    """Raised by an oracle when a witness breaks a requirement of its own."""

    def __init__(self, quantity: str, problem: str) -> None:
        super().__init__(problem)
        self.quantity = quantity
