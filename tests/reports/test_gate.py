import pytest
from report_samples import absent, cell, finding, report, result

from gradoracle.reports.gate import Kind, compare

OTHER = cell(dtype="float16")
PASSING = result()
FAILING = result("fail", finding())
KNOWN = result("known", finding(deviation="D"), deviations_in_force=("D",))
UNMET = result(deviations_in_force=("D",))


def outcome(baseline, candidate):
    comparison = compare(baseline, candidate)
    return comparison.exit_status, [change.kind for change in comparison.changes]


def changed(cell_result, **fields):
    """The same result, from other code."""
    return cell_result.model_copy(update={"code_digest": "other"} | fields)


@pytest.mark.parametrize("unchanged", [PASSING, FAILING, KNOWN])
def test_a_report_passes_against_itself(unchanged):
    assert outcome(report(unchanged), report(unchanged)) == (0, [])


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (PASSING, FAILING, Kind.NEW_FAILURE),
        (PASSING, result("fail"), Kind.NEW_FAILURE),
        (KNOWN, FAILING, Kind.NEW_FAILURE),
        (result("unsupported"), FAILING, Kind.NEW_FAILURE),
        (FAILING, result("fail", finding(), finding(signature="grad: zeros")), Kind.NEW_FAILURE),
        (PASSING, KNOWN, Kind.NEW_DEVIATION),
        (PASSING, result("known"), Kind.NEW_DEVIATION),
        (KNOWN, result("known", *KNOWN.findings, finding(deviation="E")), Kind.NEW_DEVIATION),
        (PASSING, result("unsupported"), Kind.UNCHECKED),
        (KNOWN, result("not-run"), Kind.UNCHECKED),
        (FAILING, result("error"), Kind.UNCHECKED),
        (PASSING, result(at=OTHER), Kind.UNCHECKED),
        (result(requirements=("CLIP-2", "CLIP-3")), PASSING, Kind.UNCHECKED),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_what_trips_the_gate(before, after, kind, seed):
    assert outcome(report(before), report(changed(after), seed=seed)) == (1, [kind])


def test_only_the_candidate_must_be_complete():
    whole, partial = report(PASSING), report(PASSING, complete=False)
    assert outcome(whole, partial) == (1, [Kind.INCOMPLETE])
    assert outcome(partial, whole) == (0, [Kind.INCOMPLETE])


def test_a_backend_that_is_gone_is_named_with_its_reason():
    (change,) = compare(report(PASSING), report(absent())).changes
    assert (change.trips, change.detail) == (True, "now not-run: not installed")


@pytest.mark.parametrize("candidate", [report(absent()), report(PASSING)])
def test_nothing_compared_is_not_green(candidate):
    assert outcome(report(absent()), candidate) == (3, [])


@pytest.mark.parametrize(
    ("was", "now", "status", "kind"),
    [
        ("float32", "bfloat16", 1, Kind.LOOSENED),
        ("float32", "tf32", 1, Kind.LOOSENED),
        ("bfloat16", "float16", 1, Kind.LOOSENED),  # Finer, but of a smaller range.
        ("float32", "float8", 1, Kind.LOOSENED),
        ("bfloat16", "float32", 0, Kind.DECLARATION),
    ],
)
def test_a_declared_format_may_only_tighten(was, now, status, kind):
    before, after = (report(result(formats={"accumulate": name})) for name in (was, now))
    assert outcome(before, after) == (status, [kind])


def test_a_changed_convention_and_a_new_gap_are_listed():
    after = result(conventions={"epsilon": 0.0}, gaps={"norm_type": "dropped"})
    before = result(conventions={"epsilon": 1e-6})
    assert outcome(report(before), report(after)) == (0, [Kind.DECLARATION] * 2)


@pytest.mark.parametrize(("strict", "status"), [(False, 0), (True, 1)])
def test_a_range_failure_trips_only_a_strict_candidate(strict, status):
    candidate = report(changed(FAILING, level="range"), strict_range=strict)
    assert outcome(report(PASSING), candidate) == (status, [Kind.NEW_FAILURE])


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (UNMET, KNOWN, []),
        (KNOWN, UNMET, []),
        (PASSING, FAILING, [Kind.OTHER_CASES]),
        (FAILING, PASSING, [Kind.NOT_SEEN]),
        (FAILING, result("fail", finding(signature="grad: zeros", cases=20)), [Kind.OTHER_CASES]),
        (result(worst_ratio=0.01), result(worst_ratio=0.4), []),
    ],
)
def test_another_seed_alone_never_trips_it(before, after, kinds):
    assert outcome(report(before), report(after, seed=1)) == (0, kinds)


@pytest.mark.parametrize(
    ("before", "after", "seed"),
    [
        (PASSING, FAILING, 0),
        (PASSING, result("fail", finding(cases=18)), 1),
        (changed(PASSING, code_digest=None), changed(FAILING, code_digest=None), 1),
        (PASSING, FAILING.model_copy(update={"backend_version": "2"}), 1),
    ],
    ids=["same seed", "too frequent to miss", "no digest", "another version"],
)
def test_the_seed_is_no_excuse_unless_it_can_explain_the_failure(before, after, seed):
    assert outcome(report(before), report(after, seed=seed)) == (1, [Kind.NEW_FAILURE])


@pytest.mark.parametrize(
    ("elsewhere", "cases", "status"),
    [
        (result("known", finding(deviation="D"), at=OTHER), 2, 0),
        (result("known", finding(deviation="D"), at=OTHER), 20, 1),
        (result(at=OTHER, stale_deviations=("D",)), 2, 1),
        (result(at=OTHER), 2, 1),
    ],
    ids=["met elsewhere", "too frequent to miss", "was stale", "never met"],
)
def test_changed_code_may_meet_only_a_deviation_that_the_baseline_had(elsewhere, cases, status):
    after = changed(KNOWN, findings=(finding(deviation="D", cases=cases),))
    assert outcome(report(UNMET, elsewhere), report(after, elsewhere, seed=1))[0] == status


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (FAILING, changed(PASSING, replayed={"a.json": True}), "its counterexample passes"),
        (KNOWN, changed(PASSING, stale_deviations=("D",)), "its counterexample passes"),
        (FAILING, changed(PASSING), "run with --baseline"),
    ],
)
def test_a_fix_says_whether_its_counterexample_was_replayed(before, after, words):
    comparison = compare(report(before), report(after))
    (fix,) = (change for change in comparison.changes if change.kind is Kind.FIXED)
    assert comparison.exit_status == 0
    assert words in fix.detail


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FAILING, result("fail", finding(), replayed={"a.json": False})),
        (result("fail", finding(), finding(requirement="CLIP-1")), FAILING),
    ],
    ids=["its counterexample fails", "the cell fails, and nothing was replayed"],
)
def test_no_fix_is_claimed_without_evidence(before, after):
    assert outcome(report(before), report(changed(after))) == (0, [])


def test_a_deviation_that_other_cells_still_meet_is_not_fixed():
    elsewhere = result("known", finding(deviation="D"), at=OTHER)
    assert outcome(report(KNOWN, elsewhere), report(changed(UNMET), elsewhere)) == (0, [])


@pytest.mark.parametrize(("traits", "status"), [(("a", "b"), 0), (("b",), 1)])
def test_a_sharper_signature_is_the_old_fault_if_the_case_has_its_traits(traits, status):
    vague = finding(signature="grad: wrong values", traits=("a",))
    sharp = finding(signatures=("grad: factor", "grad: wrong values"), traits=traits)
    candidate = report(changed(result("fail", sharp)))
    assert outcome(report(result("fail", vague)), candidate)[0] == status


def test_replaying_the_baseline_is_itself_no_regression():
    regrouped = result("fail", finding(signature="grad: zeros"), replayed={"a.json": False})
    assert outcome(report(FAILING), report(regrouped)) == (0, [Kind.OTHER_CASES])


def test_a_failure_that_is_put_on_record_is_neither_new_nor_fixed():
    assert outcome(report(FAILING), report(KNOWN)) == (0, [Kind.RECORDED])


@pytest.mark.parametrize(
    ("was", "now", "kinds"),
    [(0.05, 0.8, [Kind.LESS_ACCURATE]), (0.2, 0.4, []), (0.0, 0.02, [])],
)
def test_much_worse_accuracy_is_listed(was, now, kinds):
    after = changed(result(worst_ratio=now))
    assert outcome(report(result(worst_ratio=was)), report(after)) == (0, kinds)


def test_the_command_names_every_cell_that_trips_it(command, tmp_path, monkeypatch):
    cells = [cell(zero_stage=2, world_size=size) for size in range(1, 16)]
    cause = finding(looks_like="a dropped microbatch")
    report(*(result(at=at) for at in cells)).write(tmp_path / "old" / "report.json")
    report(*(result("fail", cause, at=at) for at in cells)).write(tmp_path / "new.json")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    status, printed = command("gate", tmp_path / "old", tmp_path / "new.json")
    assert status == 1
    for text in (printed, (tmp_path / "summary").read_text()):
        assert all(at.id in text for at in cells)
        assert "a dropped microbatch" in text
        assert "GATE FAILED: new failure in 15 cells" in text
