"""Run one case in one cell, and judge it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from gradoracle.backends.loading import Loaded
from gradoracle.cases import Case, Cell, Observation, Variant, quantity_of
from gradoracle.cases.case import option_trait
from gradoracle.conformance.essentials import ESSENTIAL_TRAITS
from gradoracle.conformance.properties import Property
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.messages import RankFailure
from gradoracle.ranks.pool import RankPool
from gradoracle.verdict.deviations import Entry, excusing
from gradoracle.verdict.judge import Verdict
from gradoracle.verdict.mismatch import WHOLE_RUN, Mismatch

_MOST_REFUSALS_JUDGED = 20


class NoEvidence(CouldNotCheck):
    """The adapter or the machine failed on one case. Other cases may still run."""


@dataclass(frozen=True)
class RunnableCell:
    """A cell, with all that is needed to run it."""

    cell: Cell
    prop: Property
    spec: str
    backend: Loaded
    variant_index: int

    @property
    def variant(self) -> Variant:
        return self.backend.variants[self.variant_index].on(self.cell.device)


@dataclass(frozen=True)
class Trial:
    case: Case
    verdict: Verdict = field(default_factory=Verdict)
    unexcused: tuple[Mismatch, ...] = ()
    excused: tuple[tuple[Entry, Mismatch], ...] = ()
    refusal: str | None = None
    rank_failure: RankFailure | None = None
    notes: tuple[str, ...] = ()
    bears_on: frozenset[str] = frozenset()
    """The requirements that the case tests, or would have, such as `CLIP-1 on over-limit`."""

    @classmethod
    def judged(
        cls,
        case: Case,
        verdict: Verdict,
        prop: Property,
        entries: Sequence[Entry],
        in_force: Callable[[Entry], bool] = lambda entry: True,
    ) -> Self:
        unexcused, excused = [], []
        for mismatch in verdict.mismatches:
            requirement = prop.requirement(mismatch.quantity)
            fitting = excusing(entries, mismatch, requirement, case.traits, in_force)
            excused += [(entry, mismatch) for entry in fitting]
            if not fitting:
                unexcused.append(mismatch)
        return cls(case, verdict, tuple(unexcused), tuple(excused))

    @property
    def symptoms(self) -> set[object]:
        """All that sets it apart from a pass."""
        where = self.rank_failure and self.rank_failure.where
        wrong = {(each.signature, where, None) for each in self.unexcused}
        known = {(each.signature, where, entry.id) for entry, each in self.excused}
        return {*wrong, *known, *filter(None, [self.refusal])}

    @property
    def lost_a_rank(self) -> bool:
        """In a way that no entry explains. A loaded machine can do that to any case."""
        return bool(self.rank_failure and self.unexcused)

    def showing(self, signature: str) -> Mismatch | None:
        return next((m for m in self.unexcused if signature in m.signatures), None)


class Ranks(Protocol):
    """What runs a case: a `RankPool`, or the caller's own process."""

    def run(
        self, spec: str, variant: int, world_size: int, case: Case
    ) -> list[Observation] | RankFailure: ...

    def restart(self) -> None: ...


class TrialRunner:
    def __init__(
        self,
        runnable: RunnableCell,
        ranks: Ranks,
        entries: Sequence[Entry] = (),
        in_force: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        self._in_force = in_force
        self._runnable = runnable
        self._ranks = ranks
        self._judge = runnable.prop.judge(runnable.variant, runnable.cell.dtype)
        self._refusals = 0
        self._seen_on_clean_ranks: set[object] = set()
        self.entries = list(entries)

    def __call__(self, case: Case, *, fresh: bool = False, then: Case | None = None) -> Trial:
        """`then` is the case that will probably be asked for next."""
        runnable = self._runnable
        # A stored case may come from a release with more settings than this one has.
        for name, value in case.options.items():
            if value not in runnable.variant.options.get(name, (value,)):
                return Trial(case, refusal=f"this variant has no {option_trait(name, value)}")
        if fresh:
            self._ranks.restart()
        pool = self._ranks if isinstance(self._ranks, RankPool) else None
        if pool:
            pool.expect(case)
        after_exception = pool is not None and pool.has_raised
        outcome = self._ranks.run(
            runnable.spec, runnable.variant_index, runnable.cell.world_size, case
        )
        if pool and then and not isinstance(outcome, RankFailure):
            pool.run_ahead(runnable.variant_index, then)
        try:
            trial = self._trial(case, outcome)
        except NoEvidence:
            if after_exception:
                return self(case, fresh=True)
            raise
        # An exception may have spoiled the ranks, so what is news must show on clean ones.
        if after_exception and not trial.symptoms <= self._seen_on_clean_ranks:
            return self(case, fresh=True)
        self._seen_on_clean_ranks |= trial.symptoms
        return trial

    def _trial(self, case: Case, outcome: list[Observation] | RankFailure) -> Trial:
        if not isinstance(outcome, RankFailure):
            notes = tuple(note for observation in outcome for note in observation.notes)
            return self._sorted(case, self._judge(case, outcome), None, notes)
        if outcome.kind == "unsupported":
            return self._refused(case, outcome.message)
        if outcome.kind == "misbehaves":
            raise NoEvidence(f"the adapter is at fault: {outcome.message}")
        trial = self._sorted(case, Verdict((_as_mismatch(outcome),)), outcome, ())
        # An entry that names the exception says that it is the library's.
        if outcome.blame == "library" or trial.excused:
            return trial
        raised = f"{outcome.exception} at {outcome.where}: {outcome.message}"
        if outcome.blame == "refusal":
            return self._refused(case, outcome.message or f"not implemented, at {outcome.where}")
        if outcome.blame == "machine":
            raise NoEvidence(f"this machine ran out of room: {raised}")
        if outcome.blame == "installation":
            raise NoEvidence(f"the library cannot import what it needs: {raised}")
        raise NoEvidence(f"the adapter's own code raises {raised}")

    def _sorted(
        self, case: Case, verdict: Verdict, rank_failure: RankFailure | None, notes: tuple[str, ...]
    ) -> Trial:
        trial = Trial.judged(case, verdict, self._runnable.prop, self.entries, self._in_force)
        bears_on = self._bears_on(case, verdict)
        return replace(trial, rank_failure=rank_failure, notes=notes, bears_on=bears_on)

    def _refused(self, case: Case, reason: str) -> Trial:
        verdict = Verdict()
        self._refusals += 1
        # Without the witnesses, some oracles cannot say which outputs they expect.
        with suppress(KeyError):
            if self._refusals <= _MOST_REFUSALS_JUDGED:
                verdict = self._judge(case, [Observation({})] * self._runnable.cell.world_size)
        reason = reason or "no reason was given"
        return Trial(case, refusal=reason, bears_on=self._bears_on(case, verdict))

    def _bears_on(self, case: Case, verdict: Verdict) -> frozenset[str]:
        prop, unobserved = self._runnable.prop, self._runnable.variant.unobserved
        outputs = (name for name, each in verdict.expected.items() if any(each.targets))
        essential = (
            f"{requirement} on {trait}"
            for quantity, requirement in prop.requires.items()
            for trait in ESSENTIAL_TRAITS.get(requirement, ())
            if trait in case.traits and quantity not in unobserved
        )
        return frozenset([*(prop.requirement(quantity_of(name)) for name in outputs), *essential])


def _as_mismatch(rank_failure: RankFailure) -> Mismatch:
    kind = f"{rank_failure.kind} {rank_failure.exception}".strip()
    return Mismatch(
        output=WHOLE_RUN,
        kinds=(kind,),
        message=f"{kind}: {rank_failure.message}",
        rank=rank_failure.rank,
        traceback=rank_failure.traceback,
    )
