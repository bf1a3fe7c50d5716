"""Search one cell: run its cases, group the failures, and shrink one of each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gradoracle.cases import Case
from gradoracle.cases.real_size import MOST_ELEMENTS
from gradoracle.engine.generation import Drawn, Generator
from gradoracle.engine.other_facts import keep
from gradoracle.engine.seriousness import any_serious
from gradoracle.engine.shrinking import shrink
from gradoracle.engine.tally import FailureGroup, Tally
from gradoracle.engine.trial import NoEvidence, RunnableCell, Trial, TrialRunner
from gradoracle.names import REAL_SIZE
from gradoracle.strategies import Space
from gradoracle.verdict.deviations import Deviation, Entry
from gradoracle.verdict.mismatch import VAGUE_KINDS, WRONG_VALUES, Mismatch

_MOST_GROUPS_PER_SIGNATURE = 5
_MOST_SHRINKS = 9
_MOST_HANGS = 3
_MOST_ERRORS = 10
# Weak and refused cases are replaced, up to this multiple of the budget.
_MOST_ATTEMPTS = 4
_LEAST_ATTEMPTS = 20


@dataclass(frozen=True)
class Budget:
    cases: int
    cover_traits: bool
    """Go on past `cases` while the next one has a trait that none before it had."""
    shrink_seconds: float
    elements: int = Space.elements


class Search:
    def __init__(self, runnable: RunnableCell, run_trial: TrialRunner, budget: Budget) -> None:
        self._runnable = runnable
        self._run_trial = run_trial
        self._budget = budget
        self._shrinks = 0
        self._hangs = 0
        self.tally = Tally()

    def replay(self, deviations: Sequence[Deviation]) -> None:
        """Run the stored counterexamples of this cell. A stale entry excuses nothing here."""
        for deviation in deviations:
            if deviation.counterexample.cell != self._runnable.cell:
                continue
            case_type = self._runnable.prop.operation.case_type
            case = deviation.counterexample.load_case(case_type, deviation.counterexample_path)
            if not (trial := self._attempt(case)):
                continue
            # A lost rank must not pass for a fix.
            telling = self._attempt(case, fresh=True) if trial.lost_a_rank else trial
            if telling and _is_mended(deviation.entry, telling):
                self.tally.stale.append(deviation.entry.id)
                self._run_trial.entries.remove(deviation.entry)
            self._record(trial, None)

    def replay_case(self, case: Case) -> bool:
        """Whether a case from elsewhere, such as a baseline, passes. It counts as if drawn."""
        if not (trial := self._attempt(case)):
            return False
        self._record(trial, None)
        return trial.refusal is None and not trial.verdict.mismatches

    def explore(self, seed: int, *, until: Callable[[Tally], bool] = lambda _: False) -> None:
        runnable, budget, tally = self._runnable, self._budget, self.tally
        space = runnable.prop.space(runnable.variant, runnable.cell.dtype, runnable.cell.world_size)
        strategy = runnable.prop.cases(replace(space, elements=budget.elements))
        generator = Generator(strategy, f"{seed}/{runnable.cell.id}", budget.cases)
        if REAL_SIZE in runnable.prop.name and budget.elements < MOST_ELEMENTS:
            tally.notes.add(
                f"tensors had at most {budget.elements:,} elements; larger ones, such as those "
                "with offsets past 2³¹, were left out and need an accelerator"
            )
        wanted = tally.cases - tally.weak + budget.cases
        most_attempts = max(_MOST_ATTEMPTS * budget.cases, _LEAST_ATTEMPTS)
        for attempt, drawn in enumerate(generator):
            tally.plain_traits = generator.plain_traits
            enough = tally.cases - tally.weak >= wanted and not tally.lost_to_refusals()
            spent = enough or attempt >= most_attempts
            if spent and not (budget.cover_traits and drawn.new_trait):
                return
            goes_on = tally.cases - tally.weak + 1 < wanted
            if trial := self._attempt(drawn.case, then=drawn.following if goes_on else None):
                self._record(trial, drawn)
            if until(tally) or len(tally.errors) >= _MOST_ERRORS:
                return
            if self._hangs >= _MOST_HANGS:
                tally.notes.add(f"the search stopped after {_MOST_HANGS} hangs")
                return

    def _attempt(
        self, case: Case, *, fresh: bool = False, then: Case | None = None
    ) -> Trial | None:
        """An adapter's slip on one case must not hide a library's fault on another."""
        try:
            return self._run_trial(case, fresh=fresh, then=then)
        except NoEvidence as error:
            self.tally.errors.append(str(error))
            return None

    def _record(self, trial: Trial, drawn: Drawn | None) -> None:
        if trial.rank_failure and trial.rank_failure.kind == "hangs":
            self._hangs += 1
        if trial.unexcused:
            self._record_failure(trial, drawn)
        firsts = {entry.id: mismatch for entry, mismatch in reversed(trial.excused)}
        for name, mismatch in firsts.items():
            if group := next((g for g in self.tally.groups if g.deviation == name), None):
                group.cases += 1
            else:
                self.tally.groups.append(
                    FailureGroup(mismatch.signature, trial.case, mismatch, name)
                )
        self.tally.count(trial)

    def _record_failure(self, trial: Trial, drawn: Drawn | None) -> None:
        first = trial.unexcused[0]
        if group := self._group_for(trial.case, first, trial.unexcused):
            group.cases += 1
            group.extent.add(trial.case, trial.unexcused)
            keep(group.samples, trial)
            return
        again = self._attempt(trial.case, fresh=True) or Trial(trial.case)
        repeats = again.showing(first.signature) is not None
        if trial.rank_failure and not (repeats or again.lost_a_rank):
            # A loaded machine can kill or starve a rank; that says nothing about the library.
            self.tally.errors.append(
                f"rank {first.rank} {first.message}, but not again on fresh ranks"
            )
            return
        group = FailureGroup(
            first.signature, trial.case, first, repeats=repeats or bool(trial.rank_failure)
        )
        group.spoiled = trial.unexcused
        keep(group.samples, trial, shown=True)
        hangs = trial.rank_failure is not None and trial.rank_failure.kind == "hangs"
        if drawn and repeats and not hangs and self._shrinks < _MOST_SHRINKS:
            self._shrink(group, drawn)
        if twin := self._group_for(group.case, group.mismatch, group.spoiled):
            twin.cases += 1
            keep(twin.samples, trial)
        else:
            self.tally.groups.append(group)
        (twin or group).extent.add(group.case, group.spoiled)
        (twin or group).extent.add(trial.case, trial.unexcused)

    def _group_for(
        self, case: Case, mismatch: Mismatch, spoiled: Sequence[Mismatch]
    ) -> FailureGroup | None:
        """The group that explains a failure.

        Two faults can share a signature. So a failure that lacks a trait of the group's
        smallest case starts a group of its own, while there is room. So does one of the two if
        only the other fits a model.
        """
        groups = [group for group in self.tally.groups if not group.deviation]
        # A wrong result must not disappear into a group that shows only a wrong reading.
        if any_serious(self._runnable.prop, spoiled):
            groups = [group for group in groups if any_serious(self._runnable.prop, group.spoiled)]
        for group in groups:
            telling = group.case.traits - self.tally.plain_traits
            # One fault can look like zeros in one case and like a factor in the next. Such a
            # failure joins a group of the same quantity if it has all of that group's traits.
            vague = mismatch.kinds[0] in VAGUE_KINDS and WRONG_VALUES in group.mismatch.kinds
            alike = group.signature in mismatch.signatures or (
                vague and bool(telling) and mismatch.quantity == group.mismatch.quantity
            )
            alike &= self._has_model(mismatch) == self._has_model(group.mismatch)
            if alike and telling <= case.traits:
                return group
        same = [group for group in groups if group.signature == mismatch.signature]
        if same and (len(same) >= _MOST_GROUPS_PER_SIGNATURE or not same[0].shrunk):
            return same[0]
        # With no shrinks left, one group takes the rest, so that a further fault is still shown.
        spent = self._shrinks >= _MOST_SHRINKS
        return next((group for group in same if spent and not group.shrunk), None)

    def _has_model(self, mismatch: Mismatch) -> bool:
        return any(each.name in mismatch.kinds for each in self._runnable.prop.suspects)

    def _shrink(self, group: FailureGroup, drawn: Drawn) -> None:
        def fails(case: Case) -> bool:
            trial, prop = self._attempt(case) or Trial(case), self._runnable.prop
            if any_serious(prop, group.spoiled) and not any_serious(prop, trial.unexcused):
                return False
            shown = trial.showing(group.signature)
            if shown is None:
                return False
            # If only the smaller case fits a model, that is another fault or a coincidence.
            if self._has_model(shown) and not self._has_model(group.mismatch):
                return False
            # A case can be too small to support the diagnosis, which is worth more than its size.
            return bool(shown.looks_like or not group.mismatch.looks_like)

        self._shrinks += 1
        plain = {name: values[0] for name, values in self._runnable.variant.options.items()}
        seconds = self._budget.shrink_seconds / self._shrinks
        smallest = shrink(drawn.case, drawn.pool, plain, fails, seconds)
        # On fresh ranks, as `replay` will run it.
        trial = self._attempt(smallest, fresh=True) or Trial(smallest)
        if shown := trial.showing(group.signature):
            group.case, group.mismatch, group.shrunk = smallest, shown, True
            group.spoiled = trial.unexcused
            keep(group.samples, trial, shown=True)


def _is_mended(entry: Entry, trial: Trial) -> bool:
    shown = any(each is entry for each, _ in trial.excused)
    return not (shown or entry.intermittent) and trial.refusal is None
