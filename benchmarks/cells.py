"""Put an implementation through a property's own search and verdict, in this process."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import get_context
from typing import TypeVar

import numpy as np
import torch
from hypothesis.configuration import set_hypothesis_home_dir

from benchmarks.implementations import IMPLEMENTATIONS, MODES
from benchmarks.machine import Machine, Style
from gradoracle.backends.loading import Loaded
from gradoracle.cases import Case, Observation, Variant
from gradoracle.conformance.properties import Property, all_properties
from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.search import Budget, Search
from gradoracle.engine.trial import Ranks, RunnableCell, Trial, TrialRunner
from gradoracle.verdict.judge import Judge, Verdict

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_FLASH = "flash-attention"


@dataclass(frozen=True)
class BenchCell:
    property_id: str
    """A key of `IMPLEMENTATIONS`."""
    dtype: str
    world_size: int = 1

    @property
    def family(self) -> str:
        return self.property_id.partition("/")[0]

    @property
    def subject(self) -> RunnableCell:
        return _subject(self)

    @property
    def judge(self) -> Judge:
        return self.judge_of(Style())

    def judge_of(self, style: Style) -> Judge:
        prop, variant = self.subject.prop, self.subject.variant
        # The fused styles call torch's flash kernel, which a real adapter declares too.
        if style.fused and _FLASH in prop.operation.orders:
            variant = replace(variant, orders=(*variant.orders, _FLASH))
        return prop.judge(variant, self.subject.cell.dtype)

    @property
    def quick_budget(self) -> int:
        subject = self.subject
        # The false-alarm benchmark also asks for plain replicas on more ranks than `quick` has.
        ranks = self.world_size if subject.variant.has_mesh else 1
        return PROFILES["quick"].cases_for(subject.variant, subject.prop, ranks)

    def observe(
        self, case: Case, fault: str | None = None, style: Style | None = None
    ) -> list[Observation]:
        machine = Machine(self.dtype, style or Style(), fault, self.property_id.endswith(" tf32"))
        with np.errstate(all="ignore"):
            return IMPLEMENTATIONS[self.property_id].run(case, machine)

    def verdict(self, case: Case, fault: str | None = None, style: Style | None = None) -> Verdict:
        return self.judge_of(style or Style())(case, self.observe(case, fault, style))

    def quick_trials(self, seed: int) -> list[Trial]:
        """The cases of the quick profile, on correct code. Until one fails, all code gets these."""
        examine = _Recording(self.subject, self)
        search = Search(self.subject, examine, Budget(self.quick_budget, True, 0))
        search.explore(seed)
        for group in search.tally.groups:
            problem = f"{group.mismatch.output} {group.mismatch.message} on {group.case.describe()}"
            raise AssertionError(f"{self} fails with no fault: {problem}")
        return examine.trials

    def run(self, spec: str, variant: int, world_size: int, case: Case) -> list[Observation]:
        """With `restart`, it stands in for a pool of ranks."""
        return self.observe(case)

    def restart(self) -> None:
        pass


def cells_of(property_id: str, world_sizes: Iterable[int] | None = None) -> Iterator[BenchCell]:
    quick, (prop, variant) = PROFILES["quick"], _declared(property_id)
    further = [size for size, belongs in quick.only_for.items() if belongs(variant, prop)]
    sizes = world_sizes or (*quick.world_sizes, *further)
    for world_size in sizes if IMPLEMENTATIONS[property_id].distributed else (1,):
        for dtype in prop.dtypes if variant.runs_on(world_size) else ():
            if dtype in variant.dtypes:
                yield BenchCell(property_id, dtype, world_size)


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(cores, get_context("fork"), _settle, (scratch,)) as pool,
    ):
        try:
            yield from pool.map(work, items)
        finally:
            pool.shutdown(cancel_futures=True)


@cache
def _declared(key: str) -> tuple[Property, Variant]:
    property_id, _, mode = key.partition(" ")
    implementation, prop = IMPLEMENTATIONS[key], all_properties()[property_id]
    return prop, Variant(
        name="bench" if mode in ("", "autocast") else mode,
        operation=prop.operation.name,
        max_ranks=None,
        limits=implementation.limits,
        cost=implementation.cost,
        **MODES.get(mode, {}),
        **implementation.facts,
    )


@cache
def _subject(cell: BenchCell) -> RunnableCell:
    prop, variant = _declared(cell.property_id)
    every = runnable_cells("", Loaded("bench", "0", (variant,)), cell.world_size, "cpu")
    return next(s for s in every if s.prop is prop and s.cell.dtype == cell.dtype)


def _settle(scratch: str) -> None:
    torch.set_num_threads(1)
    set_hypothesis_home_dir(scratch)


class _Recording(TrialRunner):
    def __init__(self, subject: RunnableCell, ranks: Ranks) -> None:
        super().__init__(subject, ranks)
        self.trials: list[Trial] = []

    def __call__(self, case: Case, *, fresh: bool = False, then: Case | None = None) -> Trial:
        self.trials.append(super().__call__(case, fresh=fresh, then=then))
        return self.trials[-1]
