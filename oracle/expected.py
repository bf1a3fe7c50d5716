"""What an oracle says about each output of a case."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import Array, Facts, Shape
from gradoracle.oracle.rounding import (
    EXACT,
    SPREADS_PER_ELEMENT,
    SPREADS_PER_NORM,
    Rounding,
    is_exact,
)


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
class Unjudged(Unspecified):
    """The specification covers this output, but no allowance can be derived. Reports count it."""


@dataclass(frozen=True)
class PerRank:
    """Ranks hold different values. Without this wrapper they must agree bit for bit."""

    values: Sequence[Array | Within | Unspecified]


@dataclass(frozen=True)
class OnRanks:
    """Only these ranks hold the value, and they must agree bit for bit."""

    ranks: Collection[int]
    value: Array | Within


@dataclass(frozen=True)
class ByRow:
    """The error norm of each row is judged too. That of the tensor hides rows of small values."""

    values: Array


Expected = Array | ByRow | Within | Unspecified | PerRank | OnRanks
"""An array is lifted, and its allowance comes from the spread of its runs."""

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


def witness(facts: Facts, name: str, shape: Shape | None = None, quantity: str = "") -> Array:
    """What rank 0 reported under a name. It must be finite, and of the shape if one is given."""
    seen = facts.witnesses[0].get(name) if facts.witnesses else None
    if seen is None:
        raise BadWitness(quantity or name, f"the adapter gave no witness {name}")
    if shape is not None and seen.shape != shape:
        raise BadWitness(quantity or name, f"{name} has shape {seen.shape}, not {shape}")
    if shape is not None and not np.isfinite(seen).all():
        raise BadWitness(quantity or name, f"{name} is not finite")
    return seen


def within_noise(value: Array, noise: Array) -> Within | Unjudged:
    """What is allowed of a value whose perturbed runs have the spread `noise`."""
    if not np.isfinite(noise).all():
        return Unjudged()
    norm = float(np.hypot.reduce(noise.ravel(), initial=0))
    return Within(value, SPREADS_PER_ELEMENT * noise, SPREADS_PER_NORM * norm)


def exact_if_proved(
    outputs: Callable[[Rounding], Outputs],
    rounding: Rounding,
    proof: Callable[[Rounding], object] | None = None,
    *,
    any_grouping: bool = False,
) -> Outputs:
    """The outputs, with no allowance if they, or the formula `proof`, are proved exact."""

    def pinned(expected: Any) -> Any:
        if isinstance(expected, PerRank):
            return PerRank(list(map(pinned, expected.values)))
        return expected if isinstance(expected, Within | Unspecified) else Within(expected)

    if not is_exact(proof or outputs, rounding, any_grouping=any_grouping):
        return outputs(rounding)
    return {name: pinned(expected) for name, expected in outputs(EXACT).items()}
