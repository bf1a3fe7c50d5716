"""Rare results of real libraries that are right, or that a known fault explains."""

import json
from pathlib import Path

import numpy as np
import pytest
from in_process import judge_of

from benchmarks.fault_scripts import built_in_deviations
from gradoracle.cases import Observation
from gradoracle.cases.arrays import numpy_dtype
from gradoracle.cases.counterexample import Counterexample
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.stored import stored_case
from gradoracle.engine.trial import Trial

RUNS = sorted(Path(__file__).with_name("rare").glob("*.json"))


def read(arrays, change):
    def array(dtype, shape, values):
        return change(np.array(values, dtype=float).reshape(shape)).astype(numpy_dtype(dtype))

    return {name: each and array(*each) for name, each in arrays.items()}


def trial_of(path, change=np.asarray, without_order=None, witnessed=np.asarray):
    run = json.loads(path.read_bytes())
    run["facts"]["orders"] = [each for each in run["facts"]["orders"] if each != without_order]
    stored = Counterexample.model_validate(run["stored"])
    case, cell = stored_case(stored, path), stored.cell
    seen = [Observation(read(out, change), read(given, witnessed)) for out, given in run["ranks"]]
    verdict = judge_of(cell.property_id, cell.dtype, **run["facts"])(case, seen)
    entries = [each.entry for each in built_in_deviations() if each.entry.selects(cell)]
    return Trial.judged(case, verdict, all_properties()[cell.property_id], entries)


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_recorded_run_raises_no_alarm_until_it_is_spoiled(path):
    assert not trial_of(path).unexcused
    assert trial_of(path, lambda values: values * 3).unexcused


@pytest.mark.parametrize("order", ["flash-attention", "parts-clipped", "predivided"])
def test_an_order_explains_a_run_that_comes_close_to_its_allowance(order):
    path = RUNS[0].with_name(f"{order}.json")
    assert trial_of(path, without_order=order).verdict.worst_ratio > 0.8
    assert trial_of(path).verdict.worst_ratio < 0.5


def test_parts_that_cancel_widen_the_update_of_their_own_parameter_alone():
    path = RUNS[0].with_name("parts-clipped.json")
    plain = trial_of(path).verdict
    cancelling = trial_of(path, witnessed=lambda sizes: 1e4 * sizes).verdict
    wider = {
        name.replace("update/", "part_sizes/")
        for name, each in cancelling.expected.items()
        if name.startswith("update/")
        and each.targets[0].allowance.sum() > 2 * plain.expected[name].targets[0].allowance.sum()
    }
    assert wider == set(plain.observations[0].witnesses)
