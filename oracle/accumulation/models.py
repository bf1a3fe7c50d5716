"""However samples are split over microbatches and ranks, the gradient is that of the full batch.

A gradient is linear in its loss. So the oracle needs no formula for the model: it adds up the
witnessed float64 gradient of each microbatch's summed loss, and does the dividing itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts, IntArray, Shape
from gradoracle.cases.accumulation import rate_multiplier
from gradoracle.cases.model_steps import LEARNING_RATE, SamplesCase
from gradoracle.oracle.accumulation.sampling import Epoch, unfairness
from gradoracle.oracle.expected import (
    BadWitness,
    Expected,
    Outputs,
    Unjudged,
    Unspecified,
    Within,
    witness,
)
from gradoracle.oracle.model.step import Parameters, Training, clip_factor, global_norm
from gradoracle.oracle.rounding import (
    SPREADS_PER_ELEMENT,
    SPREADS_PER_NORM,
    Rounding,
    exact,
    spread,
)
from gradoracle.oracle.rounding.noise import RUNS, SHARED_RUNS

_CLIP_EPSILON = 1e-6

Window = list[list[IntArray]]
"""For each microbatch, the samples of each rank."""


@dataclass(frozen=True)
class Divisors:
    """What each rank divides a microbatch's terms by, before the ranks are averaged."""

    items: Array
    """[K, W], for the sum of its items' losses."""
    auxiliary: float


def counts(window: Window, per_sample: IntArray) -> Array:
    """[K, W]."""
    return np.array([[per_sample[own].sum() for own in batch] for batch in window], float)


def divisors(case: SamplesCase, window: Window, items: IntArray, length: int) -> Divisors:
    """For samples of so many items each, in a window that counts as `length` microbatches."""
    each = counts(window, items)
    totals = {"window": each.sum(0).mean(), "rank": each.sum(0), "microbatch": each * length}
    if together := case.counted_together:
        spans_windows = together > len(window)
        sums = items.sum() if spans_windows else each.reshape(-1, together * each.shape[1]).sum(1)
        shares = np.repeat(sums, min(together, len(window))) * len(window) / together
        totals["window"] = shares[:, None] / case.world_size
    return Divisors(np.broadcast_to(totals[case.mean_over], each.shape), length)


def right_divisors(case: SamplesCase, window: Window, facts: Facts) -> Divisors:
    by_k = facts.conventions["short_window"] == "divided-by-k"
    return divisors(case, window, case.items, case.microbatches if by_k else len(window))


def expect_model_steps(case: SamplesCase, rounding: Rounding, facts: Facts) -> Outputs:
    outputs: dict[str, Expected] = {}
    for update, window in enumerate(witnessed_windows(case, facts)):
        divided_by = right_divisors(case, window, facts)
        outputs |= expect_gradient(case, rounding, facts, update, divided_by)
        before = f"weight/update{update - 1}" if update else "start"
        outputs |= expect_weights(case, rounding, facts, update, before)
    return outputs


def expect_gradient(
    case: SamplesCase, rounding: Rounding, facts: Facts, update: int, divided_by: Divisors
) -> dict[str, Expected]:
    shapes, step = _shapes(facts), f"update{update}"
    parameters, random = Parameters(list(shapes.values())), np.random.default_rng(case.seed)
    training = Training(rounding, ())
    for batch, row in enumerate(divided_by.items):
        place = f"{step}/batch{batch}"
        terms = _measured(facts, f"items/{place}", parameters.size, rounding, random)
        gradients = terms / row[:, None]
        if case.auxiliary:
            terms = _measured(facts, f"auxiliary/{place}", parameters.size, rounding, random)
            gradients = gradients + terms * (case.auxiliary / divided_by.auxiliary)
        training.backward(gradients)
    gradient = training.sync()
    norm = global_norm([gradient])
    if case.limit:
        gradient = gradient * clip_factor(norm, case.limit, _CLIP_EPSILON)
    names = [*(f"gradient/{step}/{name}" for name in shapes), f"norm/{step}"]
    if not np.isfinite(spread(gradient)).all():
        # The mean over no items has no value. Otherwise the reference itself overflowed.
        return dict.fromkeys(names, Unjudged() if divided_by.items.all() else Unspecified())
    tensors = _pooled(list(parameters.split("", gradient).values()))
    is_shown = case.limit or names[-1] in facts.witnesses[0]
    return dict(zip(names, [*tensors, norm if is_shown else Unspecified()], strict=True))


def expect_weights(
    case: SamplesCase, rounding: Rounding, facts: Facts, update: int, before: str
) -> dict[str, Expected]:
    """From the observed gradient, so that a wrong one is reported once."""
    shapes, seen = _shapes(facts), facts.witnesses[0]
    given = _flat(seen, before, shapes), _flat(seen, f"gradient/update{update}", shapes)
    names = [f"weight/update{update}/{name}" for name in shapes]
    if not np.isfinite(given).all():
        return dict.fromkeys(names, Unspecified())
    weights, gradient = rounding.lift(given, case.weight_dtype)
    moved = weights - gradient * (LEARNING_RATE * rate_multiplier(update * case.scheduled))
    return dict(
        zip(names, Parameters(list(shapes.values())).split("", moved).values(), strict=True)
    )


def witnessed_windows(case: SamplesCase, facts: Facts) -> list[Window]:
    """The witnesses `samples/update<u>/batch<b>`. The library chooses them, but must be fair."""

    def batches(seen: Mapping[str, Array], update: int) -> list[IntArray]:
        names = takewhile(seen.__contains__, (f"samples/update{update}/batch{b}" for b in count()))
        return [seen[name].astype(np.int64).ravel() for name in names]

    by_rank = [
        list(takewhile(bool, (batches(seen, u) for u in count()))) for seen in facts.witnesses
    ]
    lengths = [list(map(len, windows)) for windows in by_rank]
    expected = case.window_lengths * case.epochs
    if case.is_regrouped:
        whole, rest = divmod(sum(lengths[0]) // case.epochs, case.microbatches)
        expected = ([case.microbatches] * whole + [rest] * (rest > 0)) * case.epochs
    for rank, own in enumerate(lengths):
        if own != expected or not own:
            problem = f"rank {rank} made updates from {own} microbatches; expected {expected}"
            raise BadWitness("samples", problem)
    windows = [list(map(list, zip(*w, strict=True))) for w in zip(*by_rank, strict=True)]
    for number, epoch in enumerate(_epochs(windows, case.epochs)):
        if flaw := _omission(case, epoch) if case.is_regrouped else unfairness(case, epoch, True):
            order = [[own.tolist() for own in batch] for batch in epoch]
            raise BadWitness("samples", f"epoch {number} {flaw}: {order}")
    return windows


def _epochs(windows: list[Window], epochs: int) -> Iterator[Epoch]:
    each = len(windows) // epochs
    for start in range(0, len(windows), each):
        yield [batch for window in windows[start : start + each] for batch in window]


def _omission(case: SamplesCase, epoch: Epoch) -> str | None:
    drawn = {int(sample) for batch in epoch for own in batch for sample in own}
    return None if drawn == set(range(case.sample_count)) else "does not hold exactly the samples"


def _shapes(facts: Facts) -> dict[str, Shape]:
    starts = {n: v.shape for n, v in facts.witnesses[0].items() if n.startswith("start/")}
    if not starts:
        raise BadWitness("gradient", "the adapter gave no witness start/NAME of any parameter")
    return {name.removeprefix("start/"): shape for name, shape in starts.items()}


def _flat(seen: Mapping[str, Array], prefix: str, shapes: Mapping[str, Shape]) -> Array:
    """With zeros for a tensor that is absent, or of another shape."""
    found = ((seen.get(f"{prefix}/{name}"), shape) for name, shape in shapes.items())
    tensors = (v if v is not None and v.shape == shape else np.zeros(shape) for v, shape in found)
    return np.concatenate([tensor.ravel() for tensor in tensors])


def _measured(
    facts: Facts, name: str, size: int, rounding: Rounding, random: np.random.Generator
) -> Array:
    """Each rank's float64 gradient [W, P], whose runs carry the errors that the model showed."""
    shape = witness(facts, name, quantity="gradient").shape
    given = [seen[name] for seen in facts.witnesses if name in seen and seen[name].shape == shape]
    if len(given) < len(facts.witnesses) or shape[1:] != (size,) or shape[0] < 2:
        raise BadWitness("gradient", f"{name} must be [1 + runs, {size}] on every rank")
    runs = np.stack(given).swapaxes(1, 2)
    errors = (runs[..., 1:] - runs[..., :1])[..., np.arange(RUNS) % (shape[0] - 1)]
    # Microbatches' errors add up as if independent in most runs, and as they came in the others.
    signs = random.choice([-1.0, 1.0], (len(given), 1, RUNS))
    signs[..., 0], signs[..., -SHARED_RUNS:] = 0, 1
    lifted: Any = rounding.lift(runs[..., 0])
    return lifted.with_runs(runs[..., :1] + errors * signs)  # type: ignore[no-any-return]


def _pooled(tensors: list[Array]) -> Iterator[Within]:
    """A few runs say little of one element's noise, so it is never taken to be below the usual.

    That is its tensor's root mean square, or the median of those if more.
    """
    spreads = [spread(tensor) for tensor in tensors]
    usual = [float(np.sqrt(np.mean(np.square(each)))) for each in spreads]
    for tensor, own, typical in zip(tensors, spreads, usual, strict=True):
        typical = max(typical, float(np.median(usual)))
        allowance = SPREADS_PER_ELEMENT * np.maximum(own, typical)
        yield Within(exact(tensor), allowance, SPREADS_PER_NORM * typical * np.sqrt(own.size))
