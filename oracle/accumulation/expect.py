"""What a case with prescribed gradients expects, in windows or over a data loader."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradoracle.cases import Facts
from gradoracle.cases.accumulation import AccumulationCase, LoaderCase
from gradoracle.cases.window import Place
from gradoracle.oracle.accumulation import Backward, State, run_schedule
from gradoracle.oracle.accumulation.sampling import witnessed_epochs
from gradoracle.oracle.expected import (
    Expected,
    Outputs,
    PerRank,
    Unspecified,
    Within,
    exact_if_proved,
)
from gradoracle.oracle.model.step import Parameters
from gradoracle.oracle.rounding import Rounding


def expect_accumulation(
    case: AccumulationCase, rounding: Rounding, facts: Facts, ends: Collection[Place] | None = None
) -> Outputs:
    """`ends` stand for the windows' own in the model of a fault."""
    parameters, ranks = Parameters(case.shapes), case.world_size
    schedule = {}
    for step, window in enumerate(case.windows):
        # A sum over ranks is the mean of W times each gradient.
        weight = ranks if case.sum_over_ranks else 1
        for position, microbatch in enumerate(window):
            gradients = parameters.stack(microbatch)
            if case.run_out and step >= case.run_out.window:
                # A rank that holds the others' mean leaves that mean as it is.
                gradients[-1] = 0 if case.run_out.counted else gradients[:-1].mean(0)
            updates = position == len(window) - 1 if ends is None else (step, position) in ends
            schedule[f"step{step}/micro{position}"] = Backward(
                gradients=gradients,
                divisor=_divisor(case.microbatches_in(step), len(window), facts) / weight,
                syncs=updates or position in case.early_syncs,
                updates=updates,
                shares=case.shares,
            )
    communicate = case.communication_dtype or "communicate"
    gradient: str = case.accumulation_dtype or "gradient"
    if case.communication_dtype and facts.conventions["accumulates_in"] == "communication":
        gradient = communicate
    rates = parameters.spread([case.learning_rates[group] for group in case.groups])
    steps = _scheduler_steps(case, facts)

    def outputs(rounding: Rounding) -> Outputs:
        passes, roles = list(schedule.values()), (gradient, communicate)
        states = run_schedule(passes, rates, steps, rounding, case.loss_scale, roles)
        return _outputs(schedule, states, parameters, ("local", "synced") * case.inspect)

    return _without_idle_rank(case, exact_if_proved(outputs, rounding))


def _without_idle_rank(case: AccumulationCase, outputs: Outputs) -> Outputs:
    """A rank that has run out of data sees nothing more until training ends."""
    if not case.run_out:
        return outputs
    idle = {f"step{step}" for step in range(case.run_out.window, len(case.windows))}
    final = "weight/step{}/micro{}/".format(*case.places()[-1][-1])
    changed = dict(outputs)
    for name, each in outputs.items():
        if name.split("/")[1] in idle and not name.startswith(final):
            ranks: Any = each.values if isinstance(each, PerRank) else [each] * case.world_size
            changed[name] = PerRank([*ranks[:-1], Unspecified()])
    return changed


def expect_loader(
    case: LoaderCase, rounding: Rounding, facts: Facts, ends: Collection[Place] | None = None
) -> Outputs:
    epochs = witnessed_epochs(case, facts, case.epoch_lengths, case.even_batches)
    windows, schedule = case.places(), {}
    for number, window in enumerate(windows):
        finished, count = window is not windows[-1], case.microbatches_in(number)
        for epoch, batch in window:
            updates = finished and (epoch, batch) == window[-1]
            updates = updates if ends is None else (epoch, batch) in ends
            schedule[f"epoch{epoch}/batch{batch}"] = Backward(
                gradients=np.array([case.samples[own].sum(0) for own in epochs[epoch][batch]]),
                divisor=_divisor(count, len(window) if finished else count, facts),
                syncs=updates or case.sync_each_batch,
                updates=updates,
            )

    def outputs(rounding: Rounding) -> Outputs:
        states = run_schedule(list(schedule.values()), 1.0, _scheduler_steps(case, facts), rounding)
        # A loop cannot know beforehand which backward syncs, so both go by one name.
        parameters = Parameters([case.samples.shape[1:]])
        return _outputs(schedule, states, parameters, ("held", "held"), with_updates=True)

    return exact_if_proved(outputs, rounding)


def _outputs(
    schedule: Mapping[str, Backward],
    states: list[State],
    parameters: Parameters,
    held_names: tuple[str, ...],
    *,
    with_updates: bool = False,
) -> Outputs:
    """`held_names` names the gradient without a sync and with one, if it is read."""
    outputs: dict[str, Expected] = {}
    for (place, backward), state in zip(schedule.items(), states, strict=True):
        if with_updates:
            outputs[f"updates/{place}"] = Within(backward.updates)
        if held_names and backward.syncs:
            outputs |= parameters.split(f"{held_names[1]}/{place}", state.held)
        elif held_names:
            ranks = [parameters.split(f"{held_names[0]}/{place}", own) for own in state.held]
            outputs |= {name: PerRank([rank[name] for rank in ranks]) for name in ranks[0]}
        outputs |= parameters.split(f"weight/{place}", state.weights)
        outputs[f"lr/{place}"] = Within(state.multiplier)
    return outputs


def _divisor(microbatches: int, length: int, facts: Facts) -> int:
    return microbatches if facts.conventions["short_window"] == "divided-by-k" else length


def _scheduler_steps(case: AccumulationCase | LoaderCase, facts: Facts) -> int:
    per_rank = facts.conventions["scheduler_steps"] == "one-per-rank"
    return case.scheduled * (case.world_size if per_rank else 1)
