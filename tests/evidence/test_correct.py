"""A sample of the false-alarm benchmark: correct code passes in any style."""

from random import Random

import numpy as np
import pytest
from in_process import bench_cases

from benchmarks.cells import cells_of
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.machine import STYLES, Machine

CELLS = [cell for property_id in IMPLEMENTATIONS for cell in cells_of(property_id, [3])]


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.subject.cell.id)
def test_correct_code_passes_and_most_cases_are_evidence(cell):
    random = Random(cell.subject.cell.id)
    cases = bench_cases(cell, min(max(cell.quick_budget, 6), 16))
    verdicts = [cell.verdict(case, style=random.choice(STYLES)) for case in cases]
    assert [mismatch for verdict in verdicts for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in verdicts) <= len(cases) / 3


def test_the_styles_really_round_differently():
    values = np.random.default_rng(0).normal(size=10_000)
    sums = {float(Machine("float32", style).sum(values)) for style in STYLES if not style.wider}
    assert len(sums) == 4
    assert list(sums) == pytest.approx([values.sum()] * 4, rel=1e-4)
