"""What an entry excuses, and what reports say where that is more than it predicts."""

import pytest
from known.faulty_runs import DirectCalls, cells, clips_from_above, run
from known.test_standing import entry as entry_file
from rich.console import Console

from gradoracle.reports.folder import write_folder
from gradoracle.reports.model import KnownDeviation
from gradoracle.reports.terminal import print_summary
from gradoracle.verdict.deviations import Entry, excusing, read_deviations
from gradoracle.verdict.mismatch import Mismatch

WORDS = dict.fromkeys(["id", "backend", "summary", "cause", "workaround", "counterexample"], "x")


def listing(*signatures, **more):
    return Entry(versions="", requirements=["R"], signatures=signatures, **WORDS | more)


def test_faults_that_act_together_each_need_an_entry_in_force():
    first, second = listing("grad: late", id="1"), listing("grad: lost", id="2", traits=["t"])
    both = Mismatch(output="grad/p0", kinds=("late and lost", "wrong values"), message="")
    assert excusing([first, second], both, "R", {"t"}) == [first, second]
    assert excusing([first], both, "R", {"t"}) == []
    assert excusing([first, second], both, "R", set()) == []
    assert excusing([first, second], both, "R", {"t"}, lambda entry: entry is first) == []
    assert second.has_part_in(both, "R", {"t"})
    spelt_out = listing("grad: late and lost")
    assert excusing([spelt_out], both, "R", set()) == [spelt_out]


@pytest.mark.parametrize(
    ("signature", "messages", "blind"),
    [
        ("grad: wrong values", (), True),
        ("grad: not finite", (), True),
        ("grad: factor", (), True),
        ("run: raises KeyError", (), True),
        ("run: raises KeyError", ("'lr'",), False),
        ("samples: bad witness", (), True),
        ("samples: bad witness", ("ran 9 batches",), False),
        ("grad: zeros", (), False),
        ("grad: over the loss scale", (), False),
    ],
)
def test_a_signature_that_predicts_nothing_is_a_blind_spot(signature, messages, blind):
    assert bool(list(listing(signature, messages=messages).open_signatures())) is blind


def test_a_bad_witness_is_excused_only_with_a_listed_message():
    entry = listing("samples: bad witness", messages=["batches"])
    for message, excused in (("rank 0 ran 9 batches", [entry]), ("leaves out a sample", [])):
        bad = Mismatch(output="samples", kinds=("bad witness",), message=message)
        assert excusing([entry], bad, "R", set()) == excused


@pytest.mark.parametrize("blind", [True, False])
def test_every_format_names_a_blind_spot(blind, tmp_path):
    known = entry_file(tmp_path)
    report = run(DirectCalls(clips_from_above), cells()[:1], tmp_path, known)
    words = KnownDeviation.model_validate(read_deviations(known)[0].entry, from_attributes=True)
    assert words.blind_spots == ("grad: wrong values", "grad: not finite")
    words = words if blind else words.model_copy(update={"blind_spots": ()})
    report = report.model_copy(update={"deviations": {"one-sided": words}})
    write_folder(report, tmp_path)
    console = Console(record=True, quiet=False, width=200)
    print_summary(console, report, tmp_path)
    texts = [(tmp_path / name).read_text() for name in ("report.html", "report.md", "junit.xml")]
    assert ["blind spot" in text for text in (*texts, console.export_text())] == [blind] * 4
