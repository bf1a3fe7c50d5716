"""From an oracle's perturbed runs to the error that each output may have."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gradoracle.cases import Array, Case, Facts, Format
from gradoracle.oracle.expected import (
    ByRow,
    OnRanks,
    Oracle,
    Outputs,
    PerRank,
    Unjudged,
    Unspecified,
    Within,
    within_noise,
)
from gradoracle.oracle.rounding import (
    SPREADS_PER_ELEMENT,
    SPREADS_PER_NORM,
    Perturbed,
    Rounded,
    exact,
    spread,
)

# Float64 cannot resolve moves of its own roundoff, so they are magnified and scaled back.
_FLOAT64_GAIN = 1024.0
# Beside a coarser format nothing can be scaled back, so the moves are kept just resolvable.
_MIXED_FLOAT64_GAIN = 4.0
# In a float64 cell the oracle rounds as much as the backend does.
_BOTH_SIDES_ROUND = 2.0


class Unbounded(ValueError):
    """Rounding can move a result so far that it has no allowance."""


@dataclass(frozen=True)
class Target:
    """The right value of one output, and how far from it a correct result may lie."""

    value: Array
    allowance: Array
    norm_allowance: float | None = None
    row_allowances: Array | None = None
    """For the 2-norm of the error along the last axis."""

    def ratios(self, observed: Array) -> Array:
        """Error ÷ allowance for each element."""
        with np.errstate(all="ignore"):
            ratios = np.abs(observed - self.value) / self.allowance
        agrees = (observed == self.value) | (np.isnan(observed) & np.isnan(self.value))
        return np.where(agrees, 0.0, np.where(np.isnan(ratios), np.inf, ratios))

    def ratio(self, observed: Array) -> float:
        """Error ÷ allowance of the worst element, or of a row or the whole tensor if more."""
        worst = float(self.ratios(observed).max(initial=0))
        if self.row_allowances is not None and 0 < worst < np.inf:
            errors = np.hypot.reduce(observed - self.value, axis=-1, initial=0)
            wrong = errors > 0
            worst = float((errors[wrong] / self.row_allowances[wrong]).max(initial=worst))
        if self.norm_allowance and 0 < worst < np.inf:
            finite = np.isfinite(self.value)
            return max(worst, _norm(observed[finite] - self.value[finite]) / self.norm_allowance)
        return worst

    def accepts(self, observed: Array) -> bool:
        return observed.shape == self.value.shape and self.ratio(observed) <= 1


@dataclass(frozen=True)
class Expectation:
    """One output's target on each rank; None where anything is allowed."""

    targets: tuple[Target | None, ...]
    replicated: bool
    unjudged: bool = False


def expectations(
    oracle: Oracle, case: Case, facts: Facts, formats: Mapping[str, Format], world_size: int
) -> dict[str, Expectation]:
    """Evaluate an oracle under the rounding model. The result depends on its arguments alone."""

    def evaluate(gain: float) -> tuple[Outputs, Perturbed]:
        rounding = Perturbed(formats, int(case.digest[:16], 16), gain)
        with np.errstate(all="ignore"):
            return oracle(case, rounding, facts), rounding

    scale = 1.0
    outputs, rounding = evaluate(_FLOAT64_GAIN)
    if rounding.formats_used == {"float64"}:
        scale = _BOTH_SIDES_ROUND / _FLOAT64_GAIN
    elif "float64" in rounding.formats_used:
        outputs, rounding = evaluate(_MIXED_FLOAT64_GAIN)
    least_spread = min(held.roundoff for held in formats.values()) / 2

    def target(expected: object) -> Target | None:
        if isinstance(expected, Unspecified):
            return None
        if isinstance(expected, ByRow) and (whole := target(expected.values)):
            rows = np.hypot.reduce(whole.allowance, axis=-1, initial=0)
            return replace(whole, row_allowances=rows * SPREADS_PER_NORM / SPREADS_PER_ELEMENT)
        if isinstance(expected, Within):
            value = np.asarray(expected.value, dtype=np.float64)
            allowance = np.zeros(value.shape) + np.asarray(expected.allowance)
            return Target(value, allowance, expected.norm_allowance)
        if not isinstance(expected, Rounded):
            raise ValueError("the oracle returns an array that it did not lift")
        value = exact(expected)
        with np.errstate(all="ignore"):
            noise = np.maximum(spread(expected) * scale, np.abs(value) * least_spread)
        allowed = within_noise(value, np.where(np.isfinite(value), noise, 0))
        if isinstance(allowed, Unjudged):
            raise Unbounded("a perturbed run of the oracle is not finite where the exact one is")
        return Target(value, np.asarray(allowed.allowance), allowed.norm_allowance)

    # Oracles repeat an array for as long as it must not change, so each is measured once.
    measured: dict[int, Expectation] = {}
    for expected in outputs.values():
        if id(expected) in measured:
            continue
        if isinstance(expected, PerRank):
            measured[id(expected)] = Expectation(tuple(map(target, expected.values)), False)
        elif isinstance(expected, OnRanks):
            held = target(expected.value)
            targets = (held if rank in expected.ranks else None for rank in range(world_size))
            measured[id(expected)] = Expectation(tuple(targets), True)
        else:
            measured[id(expected)] = Expectation(
                (target(expected),) * world_size, True, isinstance(expected, Unjudged)
            )
    return {name: measured[id(expected)] for name, expected in outputs.items()}


def _norm(values: Array) -> float:
    return float(np.hypot.reduce(values.ravel(), initial=0))
