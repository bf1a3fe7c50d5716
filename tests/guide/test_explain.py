"""`explain`, and the pages that are written from the same source."""

import subprocess
import sys

import pytest

from benchmarks.operation_tables import current_page, file_of
from gradoracle.backends.loading import operations
from gradoracle.conformance.properties import all_properties
from gradoracle.conformance.reference import pages
from gradoracle.conformance.requirements import all_requirements
from gradoracle.explaining.command import explain
from gradoracle.explaining.fields import fields_of
from gradoracle.explaining.operations import open_sections


def flat(text):
    return " ".join(text.split())


def test_every_requirement_has_its_sentence_and_formula():
    for name, requirement in all_requirements().items():
        text = flat(explain(name.lower()))
        assert flat(requirement.sentence.replace("`", "")) in text
        assert (requirement.formula or "") in text


@pytest.mark.parametrize("name", operations())
def test_an_operation_is_described_in_full(name):
    """A new operation, field, choice or convention needs its words."""
    operation, words = operations()[name], explain(name).split()
    (page,) = (each for each in pages() if name in each.operations)
    fields = fields_of(operation.case_type)
    assert [field.name for field in fields if not field.meaning] == []
    assert [row[0] for s in open_sections([name], page) for row in s.rows if not row[-1]] == []
    open_points = (operation.choices, operation.extras, operation.conventions, operation.orders)
    assert {*(f.name for f in fields), *(n for each in open_points for n in each)} <= set(words)

    described = page.operations[name]
    returned = (n for each in (*described.outputs, *described.witnesses) for n in each.split(", "))
    properties = (prop for prop in all_properties().values() if prop.operation.name == name)
    judged = {quantity for prop in properties for quantity in (*prop.evidence, *prop.keeps_dtype)}
    assert judged <= {each.partition("/")[0] for each in returned}


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)
def test_the_page_is_current(page):
    text = file_of(page).read_text(encoding="utf-8")
    assert text == current_page(page), "run python -m benchmarks.operation_tables"


@pytest.mark.parametrize(
    ("name", "status", "expected"),
    [
        ("opacus-padding-index-ignored", 0, "workaround Multiply the layer's output by a mask"),
        ("projection-padding-index-ignored", 0, "opacus-padding-index-ignored, formerly"),
        ("projection-padding-index-ignored", 0, "torch-expanded-weights-padding-index, formerly"),
        ("TILE-8", 0, "is retired"),
        ("clipping/by-value[torch-utils, float32, 1 rank]", 0, "Its case is ValueClipCase"),
        ("tiled-los", 2, "did you mean tiled_loss"),
        ("opacus-padding-index", 2, "did you mean opacus-padding-index-ignored"),
        ("\x1b[2J", 2, "'\\x1b[2J' is no requirement"),
    ],
)
def test_names_old_and_misspelt(name, status, expected, gradoracle):
    ended, text = gradoracle("explain", name)
    assert (ended, expected in flat(text)) == (status, True)


def test_neither_command_imports_torch():
    code = (
        "import sys; from gradoracle.explaining.command import explain; "
        "from gradoracle.templates import new_adapter; import gradoracle.cli; "
        "[explain(name) for name in (None, 'CLIP-1', 'adam_steps', 'TILE-8')]; "
        "new_adapter('adam_steps'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
