"""Files in schema 1 open whole. Never regenerate `schema1/`: it stands for what users have kept."""

import json
import tomllib
from pathlib import Path

import pytest

from gradoracle.cases.counterexample import Counterexample
from gradoracle.conformance.properties import all_properties
from gradoracle.reports.model import Report
from gradoracle.verdict.deviations import read_deviations

STORED = Path(__file__).with_name("schema1")


def assert_holds(now, stored):
    """Later releases may add fields, but may not lose or change one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    else:
        assert now == stored


def test_a_report_opens_renders_and_gates(command, tmp_path):
    path = STORED / "report.json"
    now = Report.read(path).model_dump(mode="json", by_alias=True)
    assert_holds(now, json.loads(path.read_bytes()))
    assert command("report", STORED, "--out", tmp_path)[0] == 1
    assert command("gate", STORED, tmp_path)[0] == 0


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.json")), ids=lambda path: path.stem)
def test_a_counterexample_opens(path):
    stored = Counterexample.read(path)
    case = stored.load_case(all_properties()[stored.cell.property_id].operation.case_type, path)
    assert_holds(case.to_json(), json.loads(path.read_bytes())["case"])


def test_a_deviation_file_opens():
    path = STORED / "suggested-deviations.toml"
    now = [deviation.entry.model_dump(mode="json") for deviation in read_deviations([path])]
    assert_holds(now, tomllib.loads(path.read_text(encoding="utf-8"))["deviation"])
