"""One process's share of a run: it plans the cells, and checks those that it is handed."""

import gc
import time
import traceback
from collections import Counter

from gradoracle.cases.real_size import MOST_ELEMENTS
from gradoracle.engine.baseline import baseline_cases
from gradoracle.engine.generation import keep_no_caches
from gradoracle.engine.plan import Planned, plan
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.results import searched_result, transport_fields
from gradoracle.engine.search import Budget, Search
from gradoracle.engine.selection import Selection
from gradoracle.engine.sharding import share_of
from gradoracle.engine.standing import Reproductions, Standing
from gradoracle.engine.trial import RunnableCell, TrialRunner
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.group import NotRun
from gradoracle.ranks.launcher import Launcher
from gradoracle.ranks.peers import Peers
from gradoracle.ranks.pool import RankPool
from gradoracle.reports.model import Result, Shard

# One fault usually fails many cells of a variant. The first few get the full time to shrink.
_FULLY_SHRUNK_CELLS = 2
_LATER_SHARE = 0.2


class Runner:
    def __init__(
        self,
        selection: Selection,
        name: str = "main",
        peers: Peers | None = None,
        host: Launcher | None = None,
    ) -> None:
        self.selection = selection
        self._deviations = selection.deviations()
        self._baseline = baseline_cases(selection.baseline)
        self._code_digest: str | None = None
        self.hardware: dict[str, str] = {}
        self.shard: Shard | None = None
        self._planned: list[Planned] | None = None
        log = selection.out / "logs" / f"{name}.log"
        self._ranks = RankPool(
            selection.device,
            log,
            selection.timeout,
            peers,
            share_device=selection.share_device,
            launcher=host,
        )
        self._most_ranks = peers.launch.world_size if peers else None
        self._reproductions = Reproductions(self._ranks, self._can_start)
        self._failed_cells: Counter[tuple[str, ...]] = Counter()
        keep_no_caches()

    def plan(self) -> list[Planned]:
        if self._planned is None:
            self._planned = self._plan()
            gc.freeze()  # Or each collection would walk all that was imported.
        return self._planned

    def _plan(self) -> list[Planned]:
        planned = plan(self.selection, self._ranks)
        if self.selection.shard:
            index, count = self.selection.part
            planned, self.shard = share_of(planned, index, count, lambda c: self._budget(c).cases)
        if any(isinstance(item, RunnableCell) for item in planned):
            self._code_digest = self._ranks.code_digest()
            if self.selection.device != "cpu" and (name := self._ranks.device_name()):
                self.hardware["device_name"] = name
        return planned

    def check(self, item: Planned) -> Result:
        if isinstance(item, Result):
            return item
        started = time.perf_counter()
        cell = item.cell
        standing = Standing(item, self._deviations, self._reproductions)
        entries = [deviation.entry for deviation in standing.candidates]
        run_trial = TrialRunner(item, self._ranks, entries, standing.in_force)
        search = Search(item, run_trial, self._budget(item))
        replayed = {}
        try:
            search.replay(standing.candidates)
            for name, case in self._baseline[cell.id].items():
                replayed[name] = search.replay_case(case)
            search.explore(self.selection.seed)
        except NotRun as reason:
            search.tally.not_run = str(reason)
        except CouldNotCheck as error:
            search.tally.errors.append(str(error))
        except Exception as error:
            # What was found before the harness broke is still reported.
            search.tally.errors.append(f"gradoracle broke: {type(error).__name__}: {error}")
            search.tally.notes.add(traceback.format_exc())
        seconds = time.perf_counter() - started
        result = searched_result(item, search.tally, seconds, self.selection.out)
        self._failed_cells[_siblings(item)] += result.status == "fail"
        history: dict[str, object] = {"replayed": replayed, "code_digest": self._code_digest}
        history |= transport_fields(item, self._ranks)
        return standing.recorded_in(result, run_trial.entries).model_copy(update=history)

    def close(self) -> None:
        self._ranks.close()

    def _can_start(self, world_size: int) -> bool:
        if self.selection.device != "cpu":
            return world_size <= self._ranks.device_count()
        return world_size <= (self._most_ranks or world_size)

    def _budget(self, runnable: RunnableCell) -> Budget:
        profile, examples = PROFILES[self.selection.profile], self.selection.examples
        cases = profile.cases_for(runnable.variant, runnable.prop, runnable.cell.world_size)
        early = self._failed_cells[_siblings(runnable)] < _FULLY_SHRUNK_CELLS
        seconds = profile.shrink_seconds * (1 if early else _LATER_SHARE)
        elements = profile.cpu_elements if self.selection.device == "cpu" else MOST_ELEMENTS
        return Budget(examples or cases, examples is None, seconds, elements)


def _siblings(runnable: RunnableCell) -> tuple[str, ...]:
    return runnable.cell.property_id, runnable.cell.backend, runnable.cell.variant
