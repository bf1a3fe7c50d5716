"""The built-in entries: exact, and still known by the ids that release 0.1 gave them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from report_samples import finding, report, result

from benchmarks.deviation_page import built_in_bugs
from benchmarks.fault_scripts import built_in_deviations
from gradoracle.cases import Observation, Variant
from gradoracle.cases.former_names import RETIRED_DEVIATIONS
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.trial import Trial
from gradoracle.reports.gate import compare
from gradoracle.reports.model import KnownDeviation
from gradoracle.verdict.mismatch import OPEN_KINDS, WHOLE_RUN

FORMER_IDS = (Path(__file__).parent / "schema1" / "built-in-ids.txt").read_text().split()
BUGS = {name: bug[0].entry for name, bug in built_in_bugs().items()}
CURRENT = {old: name for name, entry in BUGS.items() for old in (name, *entry.aliases)}


def meeting(name, **fields):
    """A report whose one cell meets a known deviation."""
    cell = result("known", finding(deviation=name), deviations_in_force=(name,))
    words = (
        {name: KnownDeviation.model_validate(BUGS[name], from_attributes=True)}
        if name in BUGS
        else {}
    )
    return report(cell.model_copy(update=fields)).model_copy(update={"deviations": words})


def test_at_most_eight_have_a_blind_spot():
    assert len([name for name, entry in BUGS.items() if entry.blind_spots]) <= 8


def test_a_signature_names_a_model_that_exists():
    models = {suspect.name for prop in all_properties().values() for suspect in prop.suspects}
    kinds = {
        kind
        for deviation in built_in_deviations()
        for quantity, _, kind in (each.rpartition(": ") for each in deviation.entry.signatures)
        if quantity != WHOLE_RUN and not kind.startswith(("times ", "over "))
    }
    assert kinds - models - {*OPEN_KINDS, "zeros", "missing", "unexpected", "transposed"} == set()


def test_a_baseline_with_a_former_id_passes_the_gate_unchanged():
    for old in FORMER_IDS:
        after = report(result()) if old in RETIRED_DEVIATIONS else meeting(CURRENT[old])
        assert compare(meeting(old), after).changes == (), old


@pytest.mark.parametrize(("variant", "status"), [("ew", 0), ("hooks", 1)])
def test_an_entry_that_was_split_is_followed_by_its_variant(variant, status):
    before = meeting("projection-padding-index-ignored", variant=variant)
    after = meeting("torch-expanded-weights-padding-index", variant=variant)
    assert compare(before, after).exit_status == status


def test_the_half_that_a_baseline_missed_by_chance_is_not_new():
    former = "projection-padding-index-ignored"
    (met,) = meeting(former, variant="hooks", id="hooks").results
    missed = result().model_copy(update={"variant": "ew", "deviations_in_force": (former,)})
    after = meeting("torch-expanded-weights-padding-index", variant="ew")
    sibling = meeting(CURRENT[former], variant="hooks", id="hooks")
    both = {"results": after.results + sibling.results, "deviations": sibling.deviations}
    assert compare(report(missed, met), after.model_copy(update=both)).exit_status == 0
    assert compare(report(missed), after).exit_status == 1


def test_a_loss_scale_that_grows_in_the_first_step_is_on_record():
    """As in DeepSpeed 0.16.2. The pinned release waits for the second step."""
    (deviation,) = built_in_bugs()["deepspeed-growing-loss-scale-halves-a-step"]
    prop = all_properties()["clipping/step"]
    stored = deviation.counterexample.load_case(prop.operation.case_type, Path())
    case = replace(stored, windows=stored.windows[:1])
    variant = Variant(name="engine", operation=prop.operation.name, unobserved={"grad": "hidden"})
    outputs = {"skipped/step0": 0, "norm/step0": 1, "weight/step0/p0": [-0.5]}
    seen = Observation(
        {name: np.array(value) for name, value in outputs.items()},
        {"loss_scale/step0": np.array(2 * case.loss_scale)},
    )
    verdict = prop.judge(variant, "float16")(case, [seen])
    trial = Trial.judged(case, verdict, prop, [deviation.entry])
    assert trial.excused
    assert not trial.unexcused
