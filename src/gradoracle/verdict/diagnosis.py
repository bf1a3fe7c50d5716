"""Say what a wrong tensor looks like, when the numbers support it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradoracle.cases import Array
from gradoracle.oracle.expected import Suspect
from gradoracle.verdict.allowance import Target
from gradoracle.verdict.mismatch import WRONG_VALUES


@dataclass(frozen=True)
class Likeness:
    kind: str
    looks_like: str | None = None


def likenesses(
    observed: Array,
    target: Target,
    factors: Mapping[str, float],
    suspects: Sequence[tuple[Suspect, Target]],
    underflow: float,
) -> Iterator[Likeness]:
    """Every description that fits `observed`, the most telling first.

    `underflow` is the smallest value of the cell's dtype, where a scaled result may have landed.
    """
    for suspect, predicted in suspects:
        if predicted.accepts(observed):
            yield Likeness(suspect.name, suspect.looks_like)
    if not np.isfinite(observed[np.isfinite(target.value)]).all():
        overflowed = np.isinf(observed).any()
        yield Likeness("not finite", "an overflow" if overflowed else None)
        return

    def is_multiple(factor: float) -> bool:
        allowance = target.allowance * abs(factor) + underflow
        # The fault's own multiplication may round a result that was otherwise exact.
        allowance = allowance + np.abs(target.value * factor) * 2.0**-22
        return Target(target.value * factor, allowance).accepts(observed)

    if not observed.any():
        yield Likeness("zeros", "all zeros: the result was lost, or it underflowed")
    for name, value in factors.items():
        if value not in (0, 1):
            if is_multiple(value):
                yield Likeness(f"times {name}", f"the right result × {value:.6g}, which is {name}")
            if is_multiple(1 / value):
                yield Likeness(f"over {name}", f"the right result ÷ {value:.6g}, which is {name}")
    if observed.ndim == 2 and target.accepts(observed.T.reshape(observed.shape)):
        yield Likeness("transposed", "the right values, transposed")

    factor = _best_factor(observed, target.value)
    fits = bool(factor) and is_multiple(factor)
    # Any one number is a multiple of another, so that alone is no evidence of a factor.
    telling = np.unique(np.abs(target.value[np.abs(target.value) > 8 * target.allowance])).size > 1
    if fits and telling:
        yield Likeness("factor", f"the right result × {factor:.6g}")
    yield Likeness(WRONG_VALUES)
    if fits and not telling:
        yield Likeness("factor")


def _best_factor(observed: Array, expected: Array) -> float:
    scale = np.abs(expected).max(initial=0)
    if not 0 < scale < np.inf:
        return 0.0
    unit = expected / scale
    return float((observed / scale * unit).sum() / (unit * unit).sum())
