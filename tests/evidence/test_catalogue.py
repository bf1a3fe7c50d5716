"""The catalogue of faults is as broad as the docs say, and one seed of `quick` catches it."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

from benchmarks.catalogue import FAULTS
from benchmarks.cells import BenchCell, cells_of
from benchmarks.planted import Kind
from benchmarks.tolerances import RULES, rejecting
from gradoracle.cases import Observation
from gradoracle.cases.clipping import NormClipCase
from gradoracle.names import FAMILIES


def test_the_catalogue_is_broad_and_half_subtle():
    by_family = Counter(fault.family for fault in FAULTS)
    assert len(set(FAULTS)) >= 60
    assert min(by_family[family] for family in FAMILIES) >= 8
    assert {fault.kind for fault in FAULTS} == set(Kind)
    assert sum(bool(fault.subtle) for fault in FAULTS) >= len(FAULTS) / 2


@cache
def quick_cases(cell):
    return [trial.case for trial in cell.quick_trials(seed=0)]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.property_id}: {fault.name}")
def test_the_quick_profile_catches(fault):
    cells = reversed(list(cells_of(fault.property_id)))
    assert any(cell.verdict(c, fault.name).mismatches for cell in cells for c in quick_cases(cell))


@pytest.mark.parametrize(("factor", "rules"), [(1, 0), (1 + 1e-6, 1), (1.001, 2), (1.1, 3)])
def test_each_fixed_tolerance_rejects_from_its_own_width(factor, rules):
    case = NormClipCase(dtype="float32", gradients=(np.array([3.0, 4.0]),), max_norm=100)
    seen = [Observation({"norm": np.float32(5), "grad/p0": np.float32([3, 4] * np.array(factor))})]
    verdict = BenchCell("clipping/global-norm", "float32").judge(case, seen)
    assert rejecting(verdict, seen, "float32") == set(RULES[:rules])
