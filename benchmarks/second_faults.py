"""Plant a second fault under each built-in known deviation, and count how many are caught.

The real library runs, with its own fault. The second one then spoils only the outputs that the
entry excuses. Exits 1 if one is missed under an entry that has no blind spot.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.deviation_page import built_in_bugs, is_current
from benchmarks.fault_scripts import built_in_deviations
from benchmarks.tables import print_table, share
from gradoracle.cases import Array, Case, Observation
from gradoracle.engine.generation import Generator
from gradoracle.engine.plan import load_backend, runnable_cells
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.trial import NoEvidence, Ranks, RunnableCell, Trial, TrialRunner
from gradoracle.errors import CouldNotCheck
from gradoracle.names import DEFAULT_TIMEOUT
from gradoracle.ranks.messages import RankFailure
from gradoracle.ranks.pool import RankPool
from gradoracle.verdict.deviations import Deviation, Entry
from gradoracle.verdict.judge import Verdict
from gradoracle.verdict.mismatch import WHOLE_RUN

Outcome = list[Observation] | RankFailure
Plant = Callable[[Array, Array], Array]
"""From the observed and the right value to what the second fault leaves."""


def _without_largest(observed: Array, right: Array) -> Array:
    sizes = np.abs(np.nan_to_num(observed, posinf=0, neginf=0))
    return np.where(np.arange(sizes.size).reshape(sizes.shape) == sizes.argmax(), 0, observed)


PLANTS: dict[str, Plant] = {
    "× 3": lambda observed, right: observed * 3,
    "× 1.25": lambda observed, right: observed * 1.25,
    "sign flipped": lambda observed, right: -observed,
    "an element lost": _without_largest,
    "a stale gradient added": lambda observed, right: observed + 0.75 * right,
    "overwritten": lambda observed, right: -5 * right,
}
ANOTHER_ERROR = "another error of the same type"


@dataclass(frozen=True)
class _Replayed:
    """Stands in for the ranks, with an outcome that is already there."""

    outcome: Outcome

    def run(self, spec: str, variant: int, world_size: int, case: Case) -> Outcome:
        return self.outcome

    def restart(self) -> None:
        pass


def second_faults(
    runnable: RunnableCell,
    ranks: Ranks,
    entry: Entry,
    entries: Sequence[Entry],
    cases: Sequence[Case],
) -> dict[str, list[bool]]:
    """For each fault that could be planted under `entry`, whether each case then fails."""
    found: dict[str, list[bool]] = {}
    for case in cases:
        outcome = ranks.run(runnable.spec, runnable.variant_index, runnable.cell.world_size, case)
        first = TrialRunner(runnable, _Replayed(outcome), entries)(case)
        excused = {mismatch.output for own, mismatch in first.excused if own == entry}
        if first.unexcused or not excused:
            continue
        if not (first.rank_failure or first.verdict.expected):
            # A bad witness ends the verdict, so only another bad one could show.
            other = tuple(replace(m, message="a second fault") for m in first.verdict.mismatches)
            second = Trial.judged(case, Verdict(other), runnable.prop, entries)
            found.setdefault(ANOTHER_ERROR, []).append(bool(second.unexcused))
            continue
        for name, spoiled, changed in _planted(outcome, first, excused):
            try:
                second = TrialRunner(runnable, _Replayed(spoiled), entries)(case)
            except NoEvidence:
                # Where the adapter raises in place of a hang, another message ends in an error.
                found.setdefault(name, []).append(True)
                continue
            # Two faults that cancel leave nothing to catch.
            if changed & {mismatch.output for mismatch in second.verdict.mismatches}:
                found.setdefault(name, []).append(bool(second.unexcused))
    return found


def _planted(
    outcome: Outcome, first: Trial, excused: set[str]
) -> Iterator[tuple[str, Outcome, set[str]]]:
    """Each fault's name, the outcome with it, and the outputs that it changed."""
    if isinstance(outcome, RankFailure):
        yield ANOTHER_ERROR, replace(outcome, message="a second fault"), excused
        return
    for name, plant in PLANTS.items():
        with np.errstate(all="ignore"):
            changes = [
                dict(_spoiled(plant, seen, n, first, excused)) for n, seen in enumerate(outcome)
            ]
        if any(changes):
            pairs = zip(outcome, changes, strict=True)
            spoiled = [replace(seen, outputs={**seen.outputs, **new}) for seen, new in pairs]
            yield name, spoiled, set().union(*changes)


def _spoiled(
    plant: Plant, seen: Observation, rank: int, first: Trial, excused: set[str]
) -> Iterator[tuple[str, Any]]:
    """The outputs that the fault changes, and in which it would be caught if it were alone."""
    # An output that should not exist has no right value to spoil.
    for name in excused & set(first.verdict.expected):
        target, held = first.verdict.expected[name].targets[rank], seen.outputs.get(name)
        if target is None or target.accepts(np.asarray(plant(target.value, target.value))):
            continue
        held = np.zeros(target.value.shape) if held is None else held
        before = held.astype(np.float64)
        # A result of the wrong shape gets as many of the right values as it has room for.
        after = np.asarray(plant(before, np.resize(target.value, before.shape))).astype(held.dtype)
        if not np.array_equal(after.astype(np.float64), before, equal_nan=True):
            yield name, after


def _under(deviation: Deviation, ranks: RankPool, seed: int) -> dict[str, list[bool]]:
    """In the cell of the counterexample, on the cases that the quick profile's budget gives it."""
    stored, entry = deviation.counterexample, deviation.entry
    cell = stored.cell
    backend = load_backend(cell.backend, ranks)
    cells = runnable_cells(cell.backend, backend, cell.world_size, cell.device)
    runnable = next(each for each in cells if each.cell == cell)
    prop, variant = runnable.prop, runnable.variant
    cases = [stored.load_case(prop.operation.case_type, deviation.counterexample_path)]
    if not all(signature.startswith(f"{WHOLE_RUN}: ") for signature in entry.signatures):
        budget = PROFILES["quick"].cases_for(variant, prop, cell.world_size)
        strategy = prop.cases(prop.space(variant, cell.dtype, cell.world_size))
        drawn = islice(Generator(strategy, f"{seed}/{cell.id}", budget), budget)
        cases += [each.case for each in drawn if entry.is_triggered_by(each.case.traits)]
    entries = [each.entry for each in built_in_deviations() if each.entry.selects(cell)]
    return second_faults(runnable, ranks, entry, entries, cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help="parts of entries' ids; default: all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows: list[list[object]] = []
    totals: dict[bool, list[list[bool]]] = {False: [], True: []}
    with RankPool("cpu", timeout=DEFAULT_TIMEOUT) as ranks:
        for name, bug in built_in_bugs().items():
            if not (is_current(bug) and any(part in name for part in options.ids or [""])):
                continue
            try:
                planted = [p for each in bug for p in _under(each, ranks, options.seed).items()]
            except CouldNotCheck as error:
                rows.append([name, "", "not run", "", error])
                continue
            blind, faults = bool(bug[0].entry.blind_spots), [cases for _, cases in planted]
            totals[blind] += faults
            missed = ", ".join(dict.fromkeys(plant for plant, cases in planted if not any(cases)))
            note = missed if faults else "none could be planted"
            rows.append([name, "yes" * blind, *_counts(faults), note])
    print_table("By entry", ["Entry", "Blind spot", "Caught", "Cases that fail", "Missed"], rows)
    summary = [["with a blind spot" if b else "exact", *_counts(own)] for b, own in totals.items()]
    print_table("Second faults", ["Entries", "Caught", "Cases that fail"], summary)
    return int(not totals[False] or not all(map(any, totals[False])))


def _counts(faults: Sequence[Sequence[bool]]) -> list[str]:
    failing = share(sum(map(sum, faults)), sum(map(len, faults)))
    return [f"{sum(map(any, faults))} of {len(faults)}", failing]


if __name__ == "__main__":
    sys.exit(main())
