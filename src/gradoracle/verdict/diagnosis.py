"""Say what a wrong tensor looks like, when the numbers support it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from gradoracle.cases import FORMATS, Array, Case, Format
from gradoracle.oracle.expected import Suspect
from gradoracle.verdict.allowance import Target
from gradoracle.verdict.mismatch import WRONG_VALUES

_CLEAR_OF_NOISE = 8
"""An expected value is informative if it is this many allowances from zero."""


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    """Part of a signature. Known deviations name it, so it never changes."""
    looks_like: str | None = None


def diagnoses(
    observed: Array,
    target: Target,
    case: Case,
    fitting: Sequence[tuple[Suspect, Target]] = (),
    on_each_rank: Sequence[Array] = (),
) -> Iterator[Diagnosis]:
    """Every description that fits `observed`, the most telling first.

    `fitting` are the suspects whose prediction it matches. `on_each_rank` is given where all ranks
    should hold one value.
    """
    if not observed.any():
        # First, because many faults predict zeros on some case.
        yield Diagnosis("zeros", "all zeros: the result was lost, or it underflowed")
    # A model that predicts the right value fits only by its wider allowance, and explains nothing.
    # It still goes last and unspoken, for a result that its fault has put just over the edge.
    idle = [suspect for suspect, predicted in fitting if target.accepts(predicted.value)]
    for suspect, _ in fitting:
        if suspect not in idle:
            yield Diagnosis(suspect.name, suspect.looks_like)
    if not np.isfinite(observed[np.isfinite(target.value)]).all():
        overflowed = np.isinf(observed[np.isfinite(target.value)]).any() and _all_finite(case)
        yield Diagnosis("not finite", "an overflow, or a division by zero" if overflowed else None)
    else:
        yield from _finite_diagnoses(observed, target, case, on_each_rank)
    yield from (Diagnosis(suspect.name) for suspect in idle)


def _finite_diagnoses(
    observed: Array, target: Target, case: Case, on_each_rank: Sequence[Array]
) -> Iterator[Diagnosis]:
    held = FORMATS[case.dtype]

    def is_multiple(factor: float) -> bool:
        # A scaled result may have landed among the subnormals.
        allowance = target.allowance * abs(factor) + held.smallest_subnormal
        # The fault's own multiplication may round a result that was otherwise exact.
        allowance = allowance + np.abs(target.value * factor) * 2.0**-22
        return Target(target.value * factor, allowance).accepts(observed)

    factors = {name: value for name, value in case.factors().items() if value not in (0, 1)}
    accounted = False
    for name, value in factors.items():
        for kind, sign, factor in (("times", "×", value), ("over", "÷", 1 / value)):
            if is_multiple(factor) and not target.accepts(target.value * factor):
                accounted = True
                names = " and ".join(other for other in factors if factors[other] == value)
                words = f"the right result {sign} {value:.6g}, which is {names}"
                yield Diagnosis(f"{kind} {name}", words)
    undone = zip(_transposes(observed), _transposes(target.value), strict=True)
    if any(target.accepts(seen) and not target.accepts(right) for seen, right in undone):
        yield Diagnosis("transposed", "the right values, transposed")
    if _never_reduced(target, on_each_rank):
        words = "this rank's own part: it was never reduced across ranks"
        yield Diagnosis("never reduced", words)

    factor = _best_factor(observed, target.value)
    fits = bool(factor) and is_multiple(factor)
    # Any one number is a multiple of another, so that alone is no evidence of a factor.
    telling = _are_distinct(target)
    if fits and telling:
        named = next((words for value, words in _products(factors) if is_multiple(value)), None)
        roundings = (float(f"{factor:.{digits}g}") for digits in range(2, 7))
        # Where only the error's norm is too large, 1 fits each element.
        shown = next((short for short in roundings if short != 1 and is_multiple(short)), factor)
        times = named or f"{shown:.9g}"
        unsaid = accounted or times == "1"  # Errors of either sign can average out.
        yield Diagnosis("factor", None if unsaid else f"the right result × {times}")
    yield Diagnosis(WRONG_VALUES, _pattern(observed, target, held))
    if fits and not telling:
        yield Diagnosis("factor")


def looks_like(found: Sequence[Diagnosis]) -> str | None:
    """Every account that fits, since the numbers cannot tell them apart."""
    return "; or ".join(dict.fromkeys(each.looks_like for each in found if each.looks_like)) or None


def _all_finite(part: object) -> bool:
    """Whether no tensor of a case holds an infinity that the backend may only have passed on."""
    if isinstance(part, np.ndarray):
        return bool(np.isfinite(part).all())
    if is_dataclass(part):
        return all(_all_finite(getattr(part, field.name)) for field in fields(part))
    return not isinstance(part, tuple | list) or all(map(_all_finite, part))


def _transposes(observed: Array) -> Iterator[Array]:
    """What was meant, if the last two axes were swapped and the result read in the old shape."""
    if observed.ndim >= 2:
        swapped = observed.swapaxes(-1, -2)
        yield swapped.reshape(observed.shape)
        yield observed.reshape(swapped.shape).swapaxes(-1, -2)


def _never_reduced(target: Target, on_each_rank: Sequence[Array]) -> bool:
    """Whether the ranks hold different values, whose mean or sum is the right one."""
    if len(on_each_rank) < 2 or any(map(target.accepts, on_each_rank)):
        return False
    if all(np.array_equal(on_each_rank[0], other) for other in on_each_rank[1:]):
        return False
    total = np.sum(on_each_rank, axis=0)
    return target.accepts(total) or target.accepts(total / len(on_each_rank))


def _informative(target: Target) -> NDArray[np.bool_]:
    return np.abs(target.value) > _CLEAR_OF_NOISE * target.allowance


def _are_distinct(target: Target) -> bool:
    """Whether the sizes of two expected values differ by more than rounding could."""
    informative = _informative(target)
    sizes, allowances = np.abs(target.value[informative]), target.allowance[informative]
    return bool(sizes.size) and bool((sizes - allowances).max() > (sizes + allowances).min())


def _products(factors: Mapping[str, float]) -> Iterator[tuple[float, str]]:
    """The products and quotients of two named factors."""
    for (first, a), (second, b) in combinations(factors.items(), 2):
        for value, formula in (
            (a * b, f"{first} × {second}"),
            (a / b, f"{first} ÷ {second}"),
            (b / a, f"{second} ÷ {first}"),
            (1 / (a * b), f"1 ÷ ({first} × {second})"),
        ):
            yield value, f"{value:.6g}, which is {formula}"


def _pattern(observed: Array, target: Target, held: Format) -> str | None:
    """What all the wrong elements have in common."""
    wrong = target.ratios(observed) > 1
    if not wrong.any():
        return None
    if (np.abs(observed[wrong]) == held.largest).all():
        return f"an overflow, clamped to the largest {held.name}"
    if not observed[wrong].any() and (_informative(target) & ~wrong).any():
        return f"a part was lost: {wrong.sum()} of {wrong.size} elements are zero, the rest right"
    return None


def _best_factor(observed: Array, expected: Array) -> float:
    scale = np.abs(expected).max(initial=0)
    if not 0 < scale < np.inf:
        return 0.0
    unit = expected / scale
    return float((observed / scale * unit).sum() / (unit * unit).sum())
