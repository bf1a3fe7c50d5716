"""Which known deviations are in force, on the release that is installed.

A user's entry is in force for the versions that it names. A built-in one is in force wherever its
own counterexample reproduces, so it holds on releases that nobody has tried, and lapses with a fix.
Past an upper bound of its versions the fault is known to be fixed, and fails the run if it is back.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.trial import Ranks, RunnableCell, TrialRunner
from gradoracle.errors import CouldNotCheck
from gradoracle.reports.model import Result
from gradoracle.verdict.deviations import Deviation, Entry


class Reproductions:
    """Runs a built-in entry's counterexample when it is first asked about, once in a process."""

    def __init__(self, ranks: Ranks, can_start: Callable[[int], bool]) -> None:
        """`can_start` tells whether there are devices for so many ranks."""
        self._ranks = ranks
        self._can_start = can_start
        self._outcomes: dict[tuple[str, Entry], bool | None] = {}

    def shows(self, deviation: Deviation, beside: RunnableCell) -> bool | None:
        """Whether the backend of `beside` has the fault. None if its case cannot tell here."""
        key = beside.spec, deviation.entry
        if key not in self._outcomes:
            self._outcomes[key] = self._replay(deviation, beside)
        return self._outcomes[key]

    def _replay(self, deviation: Deviation, beside: RunnableCell) -> bool | None:
        stored = deviation.counterexample
        cell = replace(stored.cell, device=beside.cell.device)
        candidates = runnable_cells(beside.spec, beside.backend, cell.world_size, cell.device)
        home = next((found for found in candidates if found.cell == cell), None)
        if home is None or {cell.dtype, cell.device} & set(home.variant.unsupported):
            return None
        if not self._can_start(cell.world_size):
            return None
        case = stored.load_case(home.prop.operation.case_type, deviation.counterexample_path)
        run = TrialRunner(home, self._ranks, [deviation.entry])
        try:
            trial = run(case)
            if trial.lost_a_rank:
                # That must not pass for a fix.
                trial = run(case, fresh=True)
        except CouldNotCheck:
            return None
        if trial.refusal is not None:
            return None
        shown = any(
            deviation.entry.has_part_in(each, home.prop.requirement(each.quantity), case.traits)
            for each in trial.verdict.mismatches
        )
        return None if deviation.entry.intermittent and not shown else shown


class Standing:
    """The known deviations of one cell."""

    def __init__(
        self, runnable: RunnableCell, deviations: Sequence[Deviation], reproductions: Reproductions
    ) -> None:
        self._runnable = runnable
        self._reproductions = reproductions
        self._version = runnable.backend.version
        selected = [each for each in deviations if each.entry.selects(runnable.cell)]
        self.candidates = [each for each in selected if each.may_hold_on(self._version)]
        self._expired = [
            each.entry
            for each in selected
            if not (each.built_in or each.may_hold_on(self._version))
            and set(each.entry.requirements) & set(runnable.prop.requires.values())
        ]
        self._absent: set[Entry] = set()

    def in_force(self, entry: Entry) -> bool:
        """Asked only when an entry would excuse something, so a clean cell pays nothing."""
        deviation = next(each for each in self.candidates if each.entry is entry)
        if not deviation.built_in:
            return True
        shown = self._reproductions.shows(deviation, self._runnable)
        if shown is False:
            self._absent.add(entry)
        return entry.covers_version(self._version) if shown is None else shown

    def recorded_in(self, result: Result, kept: Sequence[Entry]) -> Result:
        """`kept` are the candidates less those that the cell's own replays found mended."""
        absent = [each.entry for each in self.candidates if each.entry not in kept]
        absent += self._absent
        # Outside its versions nobody expected the fault, so there is nothing to warn about.
        stale = [entry for entry in absent if entry.covers_version(self._version)]
        return result.model_copy(
            update={
                "deviations_in_force": _ids([entry for entry in kept if entry not in absent]),
                "stale_deviations": _ids(stale),
                "absent_deviations": _ids([entry for entry in absent if entry not in stale]),
                "expired_deviations": {entry.id: entry.versions for entry in self._expired},
            }
        )


def _ids(entries: Sequence[Entry]) -> tuple[str, ...]:
    return tuple(sorted({entry.id for entry in entries}))
