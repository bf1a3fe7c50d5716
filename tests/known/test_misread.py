"""Rare cases that an adapter can easily run or read wrongly. They run on the real library."""

from pathlib import Path

import pytest

from benchmarks.fault_scripts import built_in_deviations
from gradoracle.backends.library import library
from gradoracle.cases.counterexample import Counterexample
from gradoracle.engine.replay import find_cell
from gradoracle.engine.stored import stored_case
from gradoracle.engine.trial import TrialRunner
from gradoracle.ranks.pool import RankPool

CASES = sorted(Path(__file__).with_name("misread").glob("*.json"))


@pytest.fixture(scope="module")
def ranks():
    with RankPool("cpu", timeout=300) as pool:
        yield pool


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_library_is_not_blamed(ranks, path):
    stored = Counterexample.read(path)
    cell = stored.cell
    if library(cell.backend).version != stored.backend_version:
        pytest.skip(f"needs {cell.backend} {stored.backend_version}")
    entries = [each.entry for each in built_in_deviations() if each.entry.selects(cell)]
    run_trial = TrialRunner(find_cell(stored, [cell.backend], ranks), ranks, entries)
    trial = run_trial(stored_case(stored, path))
    assert trial.verdict.expected
    assert not trial.unexcused
