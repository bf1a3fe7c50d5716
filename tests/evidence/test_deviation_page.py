"""The list of known deviations is current, and each silent core fault has a script of its own."""

import ast
import re

import pytest
from markdown_it import MarkdownIt

from benchmarks import fault_scripts
from benchmarks.deviation_page import (
    PAGE,
    SILENT,
    built_in_bugs,
    is_current,
    kind_of,
    prose,
    render_page,
)
from benchmarks.fault_scripts import ROOT, all_scripts, built_in_deviations, read_script, run


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render_page(), (
        "run python -m benchmarks.deviation_page"
    )


def test_the_pages_links_lead_to_files():
    targets = re.findall(r"\]\(([^#<)]+)\)", PAGE.read_text(encoding="utf-8"))
    assert targets
    assert [target for target in targets if not (PAGE.parent / target).is_file()] == []


def test_text_stays_text():
    rendered = MarkdownIt().renderInline(prose("a*b* | <i> and `x * _y_`, [z](w)"))
    assert rendered == "a*b* | &lt;i&gt; and <code>x * _y_</code>, [z](w)"


def test_every_counterexample_holds_its_error():
    assert [d.entry.id for d in built_in_deviations() if not d.counterexample.message] == []


def test_every_silent_bug_has_a_script_in_its_librarys_folder():
    bugs = built_in_bugs()
    for script in all_scripts():
        assert bugs[script.deviation][0].entry.library == script.path.parent.name.replace("_", "-")
    shown = {script.deviation for script in all_scripts()}
    assert [
        name for name, bug in bugs.items() if kind_of(bug) == SILENT and name not in shown
    ] == []


def test_the_readme_counts_distinct_bugs():
    kinds = [kind_of(bug) for bug in built_in_bugs().values() if is_current(bug)]
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    stated = re.search(r"(\d+) distinct bugs.*?(\d+)\D*silent", readme)
    assert (int(stated[1]), int(stated[2])) == (len(kinds), kinds.count(SILENT))


def test_scripts_import_only_their_library_and_torch_and_end_in_an_assertion():
    for script in all_scripts():
        library = script.path.parent.name.removesuffix("_pytorch")
        # Liger's scripts turn on Triton's interpreter through the environment.
        own = {"liger_kernel", "os"} if library == "liger" else {library}
        own = {"galore": {"galore_torch"}, "kronfluence": {library, "tempfile"}}.get(library, own)
        own |= {"datasets", "tokenizers", "transformers"} if library == "trl" else set()
        assert script.imports <= {*own, "torch"}, script.name
        assert isinstance(script.tree.body[-1], ast.Assert), script.name


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("assert 1 == 2", True),
        ("assert 1 == 1", False),
        ("assert 1 / 0", False),
        ("assert 1 == 2\nassert 1 == 2", False),
        ("def library():\n    assert 1 == 2\nassert library()", False),
    ],
)
def test_only_a_scripts_own_last_assertion_shows_a_fault(source, shown, tmp_path):
    path = tmp_path / "fault.py"
    path.write_text(source + "\n")
    assert run(read_script(path))[0] is shown


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [("assert True", 1, "may be fixed"), ("import absent_lib\nassert True", 0, "needs absent_lib")],
)
def test_a_fix_fails_the_check_and_an_absent_library_is_named(
    source, status, said, tmp_path, monkeypatch, capsys
):
    path = tmp_path / "fault.py"
    path.write_text(source + "\n")
    monkeypatch.setattr("sys.argv", ["fault_scripts", str(path)])
    assert fault_scripts.main() == status
    assert said in capsys.readouterr().out
