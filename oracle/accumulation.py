"""Gradient accumulation: what each rank holds after each backward, and when weights change.

K is the number of microbatches in a window and W the number of ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.accumulation import AccumulationCase, LoaderCase, rate_multiplier
from gradoracle.oracle.expected import Expected, Outputs, PerRank, Suspect, Within
from gradoracle.oracle.rounding import EXACT, Rounding, is_power_of_two, quantum_of
from gradoracle.oracle.sampling import witnessed_epochs
from gradoracle.oracle.training import (
    Accumulator,
    Parameters,
    descend,
    multiplied,
    scale_not_applied,
    unreduced,
)


@dataclass(frozen=True, kw_only=True)
class Backward:
    """One backward pass on all ranks, and what follows it."""

    gradients: Array
    """[W, P], before the division."""
    divisor: float
    syncs: bool
    updates: bool


@dataclass(frozen=True)
class State:
    """After one backward pass and the update, if any, that follows it."""

    held: Array
    """The gradient before the update: [P] after a sync, and otherwise [W, P]."""
    weights: Array
    multiplier: float
    """Of the learning rates, for the next update."""


def run_schedule(
    schedule: Sequence[Backward],
    rates: Array | float = 1.0,
    scheduler_steps: int = 0,
    rounding: Rounding = EXACT,
    loss_scale: float = 1.0,
    roles: tuple[str, str] = ("gradient", "communicate"),
) -> list[State]:
    """Train with SGD from zero weights. The scheduler takes `scheduler_steps` at each update.

    >>> first = Backward(gradients=np.array([[2.0], [4.0]]), divisor=2, syncs=False, updates=False)
    >>> states = run_schedule([first, replace(first, syncs=True, updates=True)])
    >>> states[0].held.tolist(), states[1].held.tolist(), states[1].weights.tolist()
    ([[1.0], [2.0]], [3.0], [-3.0])
    """
    weights = rounding.lift(np.zeros(schedule[0].gradients.shape[-1]))
    states, updates = [], 0
    window: Accumulator | None = None
    for backward in schedule:
        window = window or Accumulator(rounding, backward.divisor, loss_scale, *roles)
        window.add(backward.gradients)
        held = window.sync() if backward.syncs else window.held()
        if backward.updates:
            multiplier = rate_multiplier(updates * scheduler_steps)
            weights = descend(weights, held, rates * multiplier, rounding)
            window, updates = None, updates + 1
        states.append(State(held, weights, rate_multiplier(updates * scheduler_steps)))
    return states


def expect_accumulation(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    parameters = Parameters(case.shapes)
    # A sum over ranks is the mean of W times each gradient.
    weight = case.world_size if case.sum_over_ranks else 1
    places, schedule = [], []
    for step, window in enumerate(case.windows):
        for position, microbatch in enumerate(window):
            places.append(f"step{step}/micro{position}")
            backward = Backward(
                gradients=parameters.stack(microbatch),
                divisor=_divisor(case.microbatches, len(window), facts) / weight,
                syncs=case.syncs(position, len(window)),
                updates=position == len(window) - 1,
            )
            schedule.append(backward)
    communicate = case.communication_dtype or "communicate"
    gradient: str = case.accumulation_dtype or "gradient"
    if case.communication_dtype and facts.conventions["accumulates_in"] == "communication":
        gradient = communicate
    rates = parameters.spread([case.learning_rates[group] for group in case.groups])
    roles = (gradient, communicate)
    scheduler_steps = _scheduler_steps(case.scheduled, case.world_size, facts)
    exact = not case.scheduled and _is_exact(schedule, case.learning_rates, roles, rounding)
    states = run_schedule(
        schedule, rates, scheduler_steps, EXACT if exact else rounding, case.loss_scale, roles
    )
    outputs: dict[str, Expected] = {}
    for place, backward, state in zip(places, schedule, states, strict=True):
        outputs |= _outputs(place, backward, state, parameters, exact=exact, held=case.inspect)
    return outputs


def expect_loader(case: LoaderCase, rounding: Rounding, facts: Facts) -> Outputs:
    lengths = [case.batches_per_epoch] * case.epochs
    if case.abandon_after is not None:
        lengths[0] = case.abandon_after + 1
    epochs = witnessed_epochs(case, facts, lengths, padded=case.even_batches)
    windows: list[list[tuple[str, Array]]] = [[]]
    for number, epoch in enumerate(epochs):
        for position, batches in enumerate(epoch):
            gradients = np.array([case.samples[batch].sum(0) for batch in batches])
            windows[-1].append((f"epoch{number}/batch{position}", gradients))
            ends_epoch = case.sync_at_epoch_end and position == case.batches_per_epoch - 1
            if ends_epoch or len(windows[-1]) == case.microbatches:
                windows.append([])
    places, schedule = [], []
    for window in windows:
        for count, (place, gradients) in enumerate(window, 1):
            # The last window in the list is the one that training leaves unfinished.
            finished = window is not windows[-1]
            updates = finished and count == len(window)
            length = len(window) if finished else case.microbatches
            backward = Backward(
                gradients=gradients,
                divisor=_divisor(case.microbatches, length, facts),
                syncs=updates or case.sync_each_batch,
                updates=updates,
            )
            places.append(place)
            schedule.append(backward)
    steps = _scheduler_steps(case.scheduled, case.world_size, facts)
    exact = not case.scheduled and _is_exact(schedule, [1.0], ("gradient", "communicate"), rounding)
    states = run_schedule(schedule, 1.0, steps, EXACT if exact else rounding)
    parameters = Parameters([case.samples.shape[1:]])
    outputs: dict[str, Expected] = {}
    for place, backward, state in zip(places, schedule, states, strict=True):
        outputs[f"updates/{place}"] = Within(backward.updates)
        named = _outputs(place, backward, state, parameters, exact=exact, held=True)
        # A loop cannot know beforehand which backward syncs, so both go by one name.
        outputs |= {_as_held(name): expected for name, expected in named.items()}
    return outputs


def _outputs(
    place: str, backward: Backward, state: State, parameters: Parameters, *, exact: bool, held: bool
) -> dict[str, Expected]:
    def split(quantity: str, vector: Array) -> dict[str, Array | Within]:
        parts = parameters.split(f"{quantity}/{place}", vector)
        return {name: Within(part) if exact else part for name, part in parts.items()}

    outputs: dict[str, Expected] = {}
    if held and backward.syncs:
        outputs |= split("synced", state.held)
    elif held:
        ranks = [split("local", own) for own in np.moveaxis(state.held, -2, 0)]
        outputs |= {name: PerRank([rank[name] for rank in ranks]) for name in ranks[0]}
    return outputs | split("weight", state.weights) | {f"lr/{place}": Within(state.multiplier)}


def _as_held(name: str) -> str:
    quantity, _, place = name.partition("/")
    return f"held/{place}" if quantity in ("local", "synced") else name


def _divisor(microbatches: int, length: int, facts: Facts) -> int:
    return microbatches if facts.conventions["short_window"] == "divided-by-k" else length


def _scheduler_steps(scheduled: bool, world_size: int, facts: Facts) -> int:
    per_rank = facts.conventions["scheduler_steps"] == "one-per-rank"
    return scheduled * (world_size if per_rank else 1)


def _is_exact(
    schedule: Sequence[Backward], rates: Sequence[float], roles: Sequence[str], rounding: Rounding
) -> bool:
    """Whether every factor is a power of two, and every partial sum fits every format."""
    ranks = len(schedule[0].gradients)
    divisors = [backward.divisor for backward in schedule]
    if not all(map(is_power_of_two, [ranks, *divisors, *rates])):
        return False
    gradients = np.array([backward.gradients for backward in schedule])
    quantum = quantum_of(gradients) / (max(divisors) * ranks) * min(rates)
    size = np.abs(gradients).sum((0, 1)) / (min(divisors) * ranks) * max(rates)
    return rounding.holds_exactly(size, quantum, "store", *roles)


def _reweighted(name: str, looks_like: str, position: int, times: float) -> Suspect:
    def predict(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
        if case.microbatches == 1:
            return {}
        windows = [list(window) for window in case.windows]
        for window in windows:
            window[position] = multiplied(window[position], times)
        changed = replace(case, windows=tuple(map(tuple, windows)))
        return expect_accumulation(changed, rounding, facts)

    return Suspect(name, looks_like, predict)


def _predict_narrow_sum(case: AccumulationCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.accumulation_dtype:
        return {}
    return expect_accumulation(replace(case, accumulation_dtype=None), rounding, facts)


def _predict_missed_epoch_end(case: LoaderCase, rounding: Rounding, facts: Facts) -> Outputs:
    return expect_loader(replace(case, sync_at_epoch_end=False), rounding, facts)


LOADER_SUSPECTS = (
    Suspect(
        "epoch end missed",
        "the end of the epoch went unnoticed, so its short last window was not applied",
        _predict_missed_epoch_end,
    ),
)
WINDOW_SUSPECTS = (
    scale_not_applied(expect_accumulation),
    unreduced(expect_accumulation),
    Suspect("narrow sum", "accumulated in the model's dtype, not as asked", _predict_narrow_sum),
    _reweighted("first microbatch dropped", "the window's first microbatch was dropped", 0, 0),
    _reweighted("last microbatch dropped", "the window's last microbatch was dropped", -1, 0),
    _reweighted("first microbatch repeated", "the window's first microbatch counts twice", 0, 2),
    _reweighted("last microbatch repeated", "the window's last microbatch counts twice", -1, 2),
)
