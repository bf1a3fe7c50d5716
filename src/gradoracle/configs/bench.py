"""Run a config's cells on real ranks."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from gradoracle.backends.deepspeed.settings import CONFIG_VARIANT
from gradoracle.cases import Case
from gradoracle.configs.cases import cases_for, refit
from gradoracle.configs.model import MOST_RANKS, Config, Setup
from gradoracle.engine.generation import Generator
from gradoracle.engine.plan import load_backend, runnable_cells
from gradoracle.engine.results import searched_result
from gradoracle.engine.search import Budget, Search
from gradoracle.engine.selection import Selection
from gradoracle.engine.standing import Reproductions
from gradoracle.engine.trial import RunnableCell, TrialRunner
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.pool import RankPool
from gradoracle.reports.model import Result
from gradoracle.verdict.deviations import Deviation

CASES_PER_CELL = 16
_SHRINK_SECONDS = 5.0


class Bench:
    def __init__(self, selection: Selection, ranks: RankPool, versions: Mapping[str, str]) -> None:
        self._selection = selection
        self._ranks = ranks
        self._versions = versions
        self._cases = selection.examples or CASES_PER_CELL
        self._reproductions = Reproductions(ranks, lambda size: True)
        self.deviations = selection.deviations()
        self.failures: list[tuple[str, int, Case]] = []
        """The property, world size and case of each finding so far."""

    def cells(self, config: Config) -> Iterator[tuple[Setup, RunnableCell]]:
        for ranks in config.accumulation:
            for setup in config.setups(ranks):
                yield setup, self._runnable(setup, setup.ranks or min(ranks, MOST_RANKS))

    def check(self, runnable: RunnableCell, out: Path) -> Result:
        started = time.perf_counter()
        seconds = _SHRINK_SECONDS / (1 + len(self.failures)) ** 2
        budget = Budget(self._cases, self._selection.examples is None, seconds)
        cell = runnable.cell
        # The faults of DeepSpeed's own engine variant show under a config too.
        twin = replace(cell, backend="deepspeed", variant="engine")
        cells = (cell, twin) if cell.variant == CONFIG_VARIANT else (cell,)
        known = {d.entry: d for d in self.deviations if any(map(d.entry.selects, cells))}
        trials = TrialRunner(runnable, self._ranks, [*known], lambda entry: self.has(known[entry]))
        search = Search(runnable, trials, budget)
        try:
            search.explore(self._selection.seed)
        except CouldNotCheck as error:
            search.tally.errors.append(str(error))
        tally = search.tally
        self.failures += [(cell.property_id, cell.world_size, g.case) for g in tally.groups]
        result = searched_result(runnable, tally, time.perf_counter() - started, out)
        if result.status == "unsupported":
            # The other cells alone do not vouch for the config.
            return result.model_copy(update={"status": "error"})
        if not result.findings:
            return result
        # Here a known deviation only names a failure. It is still this config's gradient.
        findings = tuple(f.model_copy(update={"known": False}) for f in result.findings)
        return result.model_copy(update={"status": "fail", "findings": findings})

    def has(self, deviation: Deviation) -> bool:
        """Whether the installed release has a known fault. Another than its own must show it."""
        spec, stored = deviation.entry.backend, deviation.counterexample
        if not deviation.may_hold_on(self._versions[spec]):
            return False
        if self._versions[spec] == stored.backend_version:
            return True
        backend = load_backend(spec, self._ranks)
        beside = next(runnable_cells(spec, backend, 1, self._selection.device))
        shown = self._reproductions.shows(deviation, beside)
        return deviation.entry.covers_version(backend.version) if shown is None else shown

    def passes(self, config: Config) -> bool:
        """Whether the cases that failed so far pass under a config, and new ones as well."""
        cells = list(self.cells(config))
        earlier = ((runnable, self._refitted(setup, runnable)) for setup, runnable in cells)
        drawn = ((runnable, self._drawn(runnable)) for _, runnable in cells)
        evidence = False
        for runnable, cases in chain(earlier, drawn):
            for trial in map(TrialRunner(runnable, self._ranks), cases):
                if trial.unexcused or trial.refusal is not None:
                    return False
                evidence |= not trial.verdict.weak
        return evidence

    def _refitted(self, setup: Setup, runnable: RunnableCell) -> Sequence[Case]:
        own = (setup.property_id, runnable.cell.world_size)
        cases = (refit(case, setup) for name, size, case in self.failures if (name, size) == own)
        return [case for case in cases if case]

    def _drawn(self, runnable: RunnableCell) -> Iterator[Case]:
        cell, prop = runnable.cell, runnable.prop
        strategy = prop.cases(prop.space(runnable.variant, cell.dtype, cell.world_size))
        generator = Generator(strategy, f"{self._selection.seed}/{cell.id}", self._cases)
        return (drawn.case for drawn in islice(generator, self._cases))

    def _runnable(self, setup: Setup, size: int) -> RunnableCell:
        backend = load_backend(setup.spec, self._ranks)
        wanted = (setup.property_id, setup.variant, setup.dtype, setup.zero_stage)
        runnable = next(
            found
            for found in runnable_cells(setup.spec, backend, size, self._selection.device)
            for cell in [found.cell]
            if (cell.property_id, cell.variant, cell.dtype, cell.zero_stage) == wanted
        )
        absent = runnable.variant.unsupported
        if reason := absent.get(setup.dtype) or absent.get(runnable.cell.device):
            raise CouldNotCheck(reason)
        # Shrinking resets each option to the variant's first value, which must be the config's.
        variants = list(backend.variants)
        variants[runnable.variant_index] = replace(runnable.variant, options=setup.options)
        return replace(
            runnable,
            prop=replace(runnable.prop, cases=partial(cases_for, setup)),
            backend=replace(backend, variants=tuple(variants)),
        )
