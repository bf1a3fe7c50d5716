from itertools import permutations

import pytest
from report_samples import absent, cell, finding, report, result, stored_case

from gradoracle.cases.counterexample import Counterexample
from gradoracle.reports.merge import merge
from gradoracle.reports.model import Report


@pytest.mark.parametrize(
    "statuses",
    [("fail", "pass", "error"), ("error", "known"), ("known", "pass"), ("pass", "not-run")],
)
def test_the_worst_status_wins_in_any_order(statuses):
    reports = [report(result(status), seed=seed) for seed, status in enumerate(statuses)]
    for order in permutations(reports):
        assert [merged.status for merged in merge(order).results] == [statuses[0]]


def test_two_seeds_of_a_cell_add_up():
    first = result("fail", finding(cases=2), traits_reached={"a": 1}, traits_not_reached=("b", "c"))
    second = result("fail", finding(), finding(signature="grad: zeros"), traits_reached={"b": 4})
    (merged,) = merge([report(first), report(second, seed=1)]).results
    assert (merged.cases, merged.runs, merged.traits_not_reached) == (40, (0, 1), ("c",))
    assert [(f.signature, f.cases) for f in merged.findings] == [
        ("grad: factor", 3),
        ("grad: zeros", 1),
    ]


def test_a_report_counts_once_however_often_it_is_given():
    first, second = report(result()), report(result(), seed=1)
    both = merge([first, second])
    assert merge([both, first, both, second]) == both


def test_each_result_keeps_its_own_run():
    merged = merge([report(result(at=cell(world_size=size)), seed=size) for size in (2, 1)])
    assert [[run.seed for run in merged.runs_of(each)] for each in merged.results] == [[1], [2]]


def test_two_versions_of_a_cell_are_not_added_up():
    old, new = result("fail", backend_version="1"), result(backend_version="2")
    (merged,) = merge([report(new), report(old, seed=1)]).results
    assert (merged.status, merged.backend_version, merged.cases) == ("fail", "1", 20)
    assert "pass here, on version 2" in merged.notes[0]


def test_absence_stays_unless_another_machine_ran_those_cells():
    here = report(absent(), absent(device="cuda"))
    merged = merge([here, report(result(), seed=1)])
    assert [(r.device, r.status) for r in merged.results] == [("cuda", "not-run"), ("cpu", "pass")]
    assert merged.exit_status == 0


def test_one_incomplete_part_makes_the_whole_incomplete():
    merged = merge([report(result()), report(seed=1, complete=False)])
    assert (merged.complete, merged.exit_status) == (False, 3)


def test_the_merged_folder_holds_each_part_s_counterexample(command, tmp_path):
    for seed in (1, 2):
        part = tmp_path / f"part{seed}"
        # The same name in both parts, as after someone has renamed them.
        (part / stored_case(part, limit=float(seed))).rename(part / "cases" / "a.json")
        failing = result("fail", finding(), at=cell(world_size=seed))
        report(failing, seed=seed).write(part / "report.json")
    out = tmp_path / "out"
    status, _ = command("report", tmp_path / "part1", tmp_path / "part2/report.json", "--out", out)
    assert status == 1
    findings = [each.findings[0] for each in Report.read(out / "report.json").results]
    assert [Counterexample.read(out / f.counterexample).case["limit"] for f in findings] == [1, 2]
    assert {"junit.xml", "report.html", "report.md"} < {path.name for path in out.iterdir()}


def test_a_report_without_its_cases_renders_with_a_warning(command, tmp_path):
    report(result("known", finding(deviation="D"))).write(tmp_path / "alone.json")
    status, printed = command("report", tmp_path / "alone.json", "--out", tmp_path / "out")
    assert status == 0
    assert "a.json is missing" in printed
