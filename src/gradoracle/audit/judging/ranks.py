"""Whether the ranks hold the same gradient, and the same weights after the step."""

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging.fit import Rows
from gradoracle.audit.judging.flow import free_fit
from gradoracle.audit.judging.window import Outcome, Window
from gradoracle.audit.records import Fault, Snapshot, listed
from gradoracle.cases import Array


def judge(window: Window) -> Outcome:
    outcome = Outcome(f"{len(window.steps)} ranks agree")
    gradients = [step.gradient for step in window.steps if step.gradient]
    weights = [step.weights for step in window.steps if step.weights]
    if len(gradients) < len(window.steps):
        title = "some ranks skip the step, and others take it"
        outcome.faults.append(
            Fault(signature="ranks: skip differs", title=title, where=window.first.where)
        )
    elif (differ := _differences(window, gradients) > 4 * window.roundoff).any():
        outcome.faults.append(_gradients_differ(window, gradients, differ))
    elif (
        weights
        and (differ := _differences(window, weights) > 4 * sums.roundoff(weights[0].dtype)).any()
    ):
        names = [name for name, wrong in zip(window.names, differ, strict=True) if wrong]
        outcome.faults.append(
            Fault(
                signature="ranks: weights differ",
                title=f"the ranks have the same gradient, and different weights in {listed(names)}",
                rows=(("difference", f"{_differences(window, weights).max():.2%}"),),
                looks_like="initial weights that were never broadcast, or unequal settings",
                where=window.first.where,
                layer=names[0],
            )
        )
    pair = [rank for rank, step in enumerate(window.steps) if not step.repeats][:2]
    own = [[m.rows for m in window.microbatches if m.rank == rank] for rank in pair]
    if len(pair) == 2 and np.array_equal(own[0], own[1]):
        question = "compute the same gradient: are they fed the same data?"
        outcome.notes.append(f"ranks 0 and {pair[1]} {question}")
    return outcome


def _differences(window: Window, snapshots: list[Snapshot]) -> Array:
    """For each parameter, the largest difference from rank 0, over the largest norm."""
    tables = np.array([window.rows(snapshot) for snapshot in snapshots])
    largest = sums.row_norms(tables).max(0)
    return np.asarray(sums.row_norms(tables - tables[0]).max(0) / np.where(largest, largest, 1))


def _only_within_replicas(window: Window, gradients: list[Snapshot]) -> bool:
    """Whether copies of a parameter differ although the first ranks of all replicas agree."""
    firsts = [g for g, step in zip(gradients, window.steps, strict=True) if not step.repeats]
    is_explained = any(each.backward.comparison.faults for each in window.microbatches)
    agree = (_differences(window, firsts) <= 4 * window.roundoff).all()
    return bool(agree) and not is_explained


def _gradients_differ(window: Window, gradients: list[Snapshot], differ: Rows) -> Fault:
    found = free_fit(window, window.rows(gradients[0]), differ)
    others = [(at, m) for at, m in enumerate(window.microbatches) if m.rank and m.rows.any()]
    missing = [each for at, each in others if found.is_zero(at)]
    title = f"the ranks hold different gradients for {differ.sum()} of {len(differ)} parameters"
    rows = [("difference", f"up to {_differences(window, gradients).max():.2%}")]
    signature, looks_like = "ranks: gradients differ", "a factor or clip that differs by rank"
    where = window.place_of_edit(clears=False) or window.first.where
    if found.holds and missing:
        signature, where = "ranks: not reduced", missing[0].backward.where
        rows.append(("rank 0 lacks", listed([window.label(each) for each in missing])))
        looks_like = "a last backward pass under no_sync()"
        if len(missing) == len(others):
            looks_like = "a forward pass that goes around DDP's wrapper, or no_sync() throughout"
        if not differ.all():
            looks_like = "parameters that were added or unfrozen after the model was wrapped"
    elif _only_within_replicas(window, gradients):
        signature = "ranks: not reduced"
        looks_like = (
            "a parameter that each rank of a replica uses on its own shard or stage, and whose "
            "gradient is never summed over them"
        )
    return Fault(
        signature=signature,
        title=title,
        rows=tuple(rows),
        looks_like=looks_like,
        where=where,
        layer=window.names[int(np.argmax(differ))],
    )
