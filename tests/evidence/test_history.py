"""The benchmark of earlier releases tells a missed fault from a search that broke."""

import pytest
from report_samples import finding, report, result

from benchmarks import history
from gradoracle.errors import CouldNotCheck

FOUND = finding()
FAULT = history.PastFault("acme-1.0", "", "", FOUND.signature)


def answer_to(folder, cell):
    (folder / "report.json").write_text(report(cell).model_dump_json(by_alias=True))
    return history.answer(FAULT, folder, timeout=1)


def test_only_a_search_that_ran_can_miss(tmp_path):
    assert history.answer(FAULT, tmp_path, timeout=1).status == 3
    assert answer_to(tmp_path, result()) == history.Answer(1, "NOT FOUND")
    broken = result("error").model_copy(update={"reason": "the adapter raises"})
    assert answer_to(tmp_path, broken) == history.Answer(3, "NOT CHECKED: the adapter raises")


@pytest.mark.parametrize(
    ("today", "status"), [(result(), 0), (result("fail", FOUND), 1), (None, 3)]
)
def test_a_fault_is_gone_only_if_its_replay_says_so(tmp_path, monkeypatch, today, status):
    def replay(*arguments):
        if today is None:
            raise CouldNotCheck("refused")
        return today

    monkeypatch.setattr(history, "replay", replay)
    assert answer_to(tmp_path, result("fail", FOUND)).status == status


def test_a_lasting_fault_with_the_same_signature_hides_no_fixed_one(tmp_path, monkeypatch):
    replays = iter([result("fail", FOUND), result()])
    monkeypatch.setattr(history, "replay", lambda *arguments: next(replays))
    assert answer_to(tmp_path, result("fail", FOUND, FOUND)).today == "passes"
