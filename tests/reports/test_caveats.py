"""Nothing widens an allowance or leaves a verdict unseen."""

import pytest
from hypothesis import find
from report_samples import finding, report, result

from gradoracle import cases_for
from gradoracle.backends.loading import Loaded, operations
from gradoracle.cases import Variant
from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.results import searched_result
from gradoracle.engine.tally import Tally
from gradoracle.engine.trial import Trial
from gradoracle.ranks.transport import Transport
from gradoracle.reports.folder import write_folder
from gradoracle.reports.gate import compare
from gradoracle.reports.merge import merge
from gradoracle.verdict.judge import Verdict

GRAM = {"conventions": {"example_norm": "gram"}}


def orders(*names):
    return {"orders": dict.fromkeys(names, "in words")}


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (orders(), orders("one-triangle"), 1),
        (orders("one-triangle"), orders("one-triangle"), 0),
        (orders("one-triangle"), orders(), 0),
        ({}, orders("one-triangle", "sides-apart", "upstream-last"), 0),
        ({}, orders("norm-by-gram"), 1),
        ({}, orders("invented-later"), 1),
        (GRAM, orders("norm-by-gram"), 0),
        ({}, GRAM, 1),
        (orders(), {}, 0),
    ],
)
def test_an_added_order_trips_the_gate(before, after, status):
    assert compare(report(result(**before)), report(result(**after))).exit_status == status


def test_a_merged_cell_keeps_the_orders_of_every_part():
    parts = [report(result(**orders()), seed=0), report(result(**orders("a")), seed=1)]
    assert list(merge(parts).results[0].orders) == ["a"]


@pytest.mark.parametrize(
    ("facts", "shown"),
    [
        (orders("one-triangle"), "one-triangle widens the allowances"),
        ({"refused_cases": {"no 3-D input": 4}}, "no 3-D input (4 cases in 1 cell)"),
        ({"unjudged_outputs": {"inverse": 3}}, "derived for inverse (3 outputs in 1 cell)"),
    ],
)
def test_every_format_shows_a_caveat(command, tmp_path, facts, shown):
    report(result(**facts)).write(tmp_path / "in.json")
    assert shown in command("report", tmp_path / "in.json", "-v", "--out", tmp_path / "out")[1]
    for name in ("report.html", "report.md", "junit.xml"):
        assert shown in (tmp_path / "out" / name).read_text(encoding="utf-8").replace("\\", "")


def test_a_result_holds_declared_orders_and_counts_dropped_outputs(tmp_path):
    operation = next(each for each in operations().values() if each.orders)
    order, words = next(iter(operation.orders.items()))
    variant = Variant(name="v", operation=operation.name, orders=(order,))
    runnable = next(runnable_cells("toy", Loaded("toy", "1", (variant,)), 1, "cpu"))
    case, tally = find(cases_for("clip_by_value"), lambda case: True), Tally()
    tally.count(Trial(case, Verdict(unjudged=("grad/p0", "grad/p1", "norm"))))
    found = searched_result(runnable, tally, 0, tmp_path)
    assert (found.orders, found.unjudged_outputs) == ({order: words}, {"grad": 2, "norm": 1})


def refusing(cases, refused, reason="no", **fields):
    return result(cases=cases, refused_cases={reason: refused} if refused else {}, **fields)


SOME_EMPTY = {"traits_reached": {"empty-tensor": 3}}
ALL_EMPTY = {"traits_refused": ("empty-tensor",)}


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (refusing(60, 0), refusing(60, 1), 1),
        (refusing(60, 2), refusing(60, 4), 0),
        (refusing(60, 2), refusing(60, 40), 1),
        (refusing(60, 40), refusing(60, 2), 0),
        (refusing(60, 2), refusing(60, 2, "in other words"), 0),
        (
            refusing(60, 2, **SOME_EMPTY),
            refusing(60, 5, "new", **ALL_EMPTY),
            1,
        ),
        (refusing(60, 2, **ALL_EMPTY), refusing(60, 2, **ALL_EMPTY), 0),
    ],
)
def test_coverage_that_is_lost_to_refusals_trips_the_gate(before, after, status):
    changed = after.model_copy(update={"code_digest": "other"})
    assert compare(report(before), report(changed)).exit_status == status


def test_a_rare_refusal_that_another_seed_meets_is_no_change():
    assert not compare(report(refusing(60, 0)), report(refusing(60, 1), seed=1)).changes


def test_every_format_names_a_shared_transport(command, tmp_path):
    transport = Transport.sharing(None).describe()
    failed = result("fail", finding(), transport=transport, share_device=True)
    write_folder(report(failed), tmp_path)
    printed = command("report", tmp_path, "--out", tmp_path)[1]
    texts = [(tmp_path / name).read_text() for name in ("report.html", "report.md", "junit.xml")]
    for text in (printed, *texts):
        assert "gloo, with ranks that share a device" in text
        assert "a.json --share-device" in text
