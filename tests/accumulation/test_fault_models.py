"""Each model of a fault in a window names the update that its library gave, and no other."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.fault_scripts import built_in_deviations
from gradoracle.cases import Observation, Variant
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.conformance.properties import all_properties

STORED = {each.counterexample_path.stem: each.counterexample for each in built_in_deviations()}
# A rank keeps its share of the first backward for the parameter that the other one updates.
LEFTOVERS = [{"leftover/0/p1": np.full(4, 0.25)}, {"leftover/0/p0": np.full(4, 0.5)}]


def kinds(name, output, value, witnesses):
    stored = STORED[name]
    case = stored.load_case(AccumulationCase, Path())
    prop = all_properties()["accumulation/window"]
    judge = prop.judge(Variant(name="any", operation=prop.operation.name), case.dtype)
    weight = np.full(case.shapes[int(output[-1])], value)
    seen = [Observation({output: weight}, own) for own in witnesses]
    return {k for each in judge(case, seen).mismatches if each.output == output for k in each.kinds}


@pytest.mark.parametrize(
    ("name", "output", "right", "wrong"),
    [
        ("boundary-sums-again", "weight/step0/micro0/p0", -3, -4.5),
        ("stage1-accumulator-not-cleared", "weight/step0/micro0/p0", -1.5, -1.75),
        ("second-tensor-backward-lost", "weight/step0/micro0/p0", -1.5, -0.75),
        ("hsdp-deferred-all-reduce-silent", "weight/step0/micro1/p1", -1, -1.5),
        ("hsdp-deferred-idle-module", "weight/step0/micro1/p0", -0.5, 0),
        ("fsdp1-one-element", "weight/step0/micro1/p0", -1, -0.75),
        ("fsdp1-idle-forward", "weight/step1/micro0/p0", -7, -1.5),
    ],
)
def test_a_model_fits_its_own_result_alone(name, output, right, wrong):
    model = STORED[name].signature.partition(": ")[2]
    assert not kinds(name, output, right, LEFTOVERS)
    assert model in kinds(name, output, wrong, LEFTOVERS)
    assert model not in kinds(name, output, wrong + 0.125, LEFTOVERS)
