"""What a run's ending and the scoreboard say of the faults on record."""

import io
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from report_samples import MARKUP, cell, finding, report, result, stored_case, with_text_everywhere
from rich.console import Console

from gradoracle import CouldNotCheck
from gradoracle.cases.files import read_json
from gradoracle.reports.model import KnownDeviation, WrongQuantity
from gradoracle.reports.scoreboard import Scoreboard, Survey
from gradoracle.reports.terminal import print_summary

WEIGHT = WrongQuantity(output="weight", requirement="ACC-1", serious=True, message="m")


def entry(name, **fields):
    return KnownDeviation(
        summary=f"{name} happens.", cause="Why.", workaround="Avoid it.", **fields
    )


def known(name, *, cases=10, serious=True, version="1.0", level="core", family="clipping", **more):
    found = finding(deviation=name, cases=cases, wrong=(WEIGHT,) * serious, **more)
    place = cell(backend=name.partition("-")[0], variant=name, family=family)
    return result("known", found, at=place, backend_version=version, level=level)


def with_entries(*results, **special):
    names = {found.deviation for each in results for found in each.findings if found.known}
    entries = {name: entry(name, **special.get(name.replace("-", "_"), {})) for name in names}
    return report(*results).model_copy(update={"deviations": entries})


def ending(whole, **options):
    console = Console(file=io.StringIO(), width=100)
    print_summary(console, whole, Path(), **options)
    return console.file.getvalue()


MANY = with_entries(
    known("a-rare", cases=1),
    known("a-common", cases=19),
    known("a-usual", cases=9),
    known("b-tiled", cases=20, family="tiling"),
    known("c-reading", cases=20, serious=False),
    known("d-loud", cases=20, signature="run: raises ValueError"),
    known("e-range", cases=20, level="range"),
)


def test_a_run_ends_with_the_silent_faults_that_matter_most_and_counts_the_rest():
    text = ending(MANY)
    shown = [line.split()[0] for line in text.splitlines() if line.endswith(" happens.")]
    assert shown == ["a-common", "a-usual", "b-tiled", "c-reading"]
    assert text.count("Workaround: Avoid it.") == 4
    assert "3 more known faults (1 silent)" in text


def test_the_whole_list_is_one_flag_away():
    text = ending(MANY, verbose=True)
    assert all(f"{name} happens." in text for name in MANY.deviations)
    assert "more known" not in text


def test_known_faults_make_room_for_a_new_failure():
    text = ending(with_entries(*MANY.results, result("fail", finding())))
    assert "happens." not in text
    assert "7 known faults (5 silent)" in text


def surveyed(folder, *reports):
    for number, each in enumerate(reports):
        each.write(folder / str(number) / "report.json")
    return Survey.of([folder / str(number) for number in range(len(reports))]).write(folder)


def without_it(other, version, status="pass", *findings):
    changed = {"status": status, "findings": findings, "backend_version": version}
    return other.model_copy(update=changed)


def test_the_scoreboard_tells_having_from_lacking_from_untried(tmp_path):
    old = known("a-old", version="1.9")
    new = known("a-new", version="1.10", counterexample=stored_case(tmp_path / "1"))
    board = surveyed(
        tmp_path,
        with_entries(old, known("a-loud", signature="run: crashes")),
        with_entries(without_it(old, "1.10"), new),
        with_entries(without_it(old, "2.0", "fail", finding()), without_it(new, "2.0")),
    )
    header, rows = board.table("a")
    assert header == ["a", "1.9", "1.10", "2.0"]
    assert rows == [
        ["a-new", "–", "yes", "no"],
        ["a-old", "yes", "no", "–"],
        ["clipping/by-value, a-a-old: grad: factor", "no", "no", "yes"],
    ]
    assert (
        board.count("a") == "2 distinct silent faults, and 1 kind of silent failure with no entry"
    )
    assert read_json(tmp_path / "scoreboard.json", Scoreboard, "scoreboard") == board
    page = (tmp_path / "scoreboard.md").read_text()
    assert all(part in page for part in ("**Cause:** Why", "gradoracle replay", '"gradients"'))


def test_a_fault_counts_once_under_its_library_and_its_present_name(tmp_path):
    renamed = with_entries(known("b-now"), b_now={"aliases": ("b-then",), "library": "toy"})
    board = surveyed(tmp_path, with_entries(known("b-then", version="0.1")), renamed)
    assert {library: list(rows) for library, rows in board.libraries.items()} == {"toy": ["b-now"]}


def test_text_stays_text_on_the_scoreboard(tmp_path):
    surveyed(tmp_path, with_text_everywhere(MARKUP))
    html = MarkdownIt().enable("table").render((tmp_path / "scoreboard.md").read_text())
    assert "&lt;script&gt;" in html
    assert not any(tag in html for tag in ("<script", "<img", "<a ", "<strong>bold"))


def test_no_scoreboard_comes_of_reports_that_checked_nothing(tmp_path):
    with pytest.raises(CouldNotCheck, match="none of these reports"):
        surveyed(tmp_path, report(result("not-run")))
