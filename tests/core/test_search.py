"""Grouping, shrinking and known deviations, on deliberately faulty functions run in process."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from in_process import cases_of, observations

from gradoracle.backends.loading import Loaded
from gradoracle.cases import Variant
from gradoracle.cases.counterexample import Counterexample
from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.results import searched_result
from gradoracle.engine.search import Budget, Search
from gradoracle.engine.trial import TrialRunner
from gradoracle.errors import BadInput
from gradoracle.oracle.clipping import clip_by_norm
from gradoracle.ranks.messages import RankFailure
from gradoracle.verdict.deviations import read_deviations

OPTIONS = {"fused": (False, True), "tuned": (False, True)}


class DirectCalls:
    """Calls a function where a run would ask its ranks."""

    def __init__(self, function):
        self._function = function

    def run(self, spec, variant, world_size, case):
        returned = self._function(case)
        return returned if isinstance(returned, RankFailure) else observations(returned)

    def restart(self):
        pass


def correct(case):
    clipped, norm = clip_by_norm(list(case.present.values()), case.max_norm, case.norm_type)
    return {"norm": norm} | {f"grad/p{i}": g for i, g in zip(case.present, clipped, strict=True)}


def ignores_the_norm_type(case):
    return correct(replace(case, norm_type=2.0) if case.norm_type == 1 else case)


def also_halves_the_fused_norm(case):
    outputs = ignores_the_norm_type(case)
    return outputs | {"norm": outputs["norm"] / 2} if case.options["fused"] else outputs


def search(function, folder, deviations=(), cases=40, prop=None):
    backend = Loaded("acme", "1.0", (Variant(name="v", operation="clip_by_norm", options=OPTIONS),))
    runnable = next(
        s for s in runnable_cells("acme", backend, 1, "cpu") if s.cell.name == "global-norm"
    )
    runnable = replace(runnable, prop=replace(runnable.prop, **(prop or {})))
    run_trial = TrialRunner(runnable, DirectCalls(function), [d.entry for d in deviations])
    found = Search(runnable, run_trial, Budget(cases, cover_traits=False, shrink_seconds=600))
    found.replay(deviations)
    found.explore(0)
    return searched_result(runnable, found.tally, 0, folder)


ENTRY = """schema = 1
[[deviation]]
id = "ignores-p"
backend = "acme"
versions = ">=1,<2"
requirements = ["CLIP-1", "CLIP-2"]
traits = ["1-norm"]
signatures = ["norm: wrong values", "grad: wrong values"]
summary = "s"
cause = "c"
workaround = "w"
counterexample = "{counterexample}"
"""


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    finding = search(ignores_the_norm_type, folder).findings[0]
    (folder / "known.toml").write_text(ENTRY.format(counterexample=finding.counterexample))
    return folder / "known.toml"


def test_a_correct_function_passes_on_the_number_of_cases_asked_for(tmp_path):
    result = search(correct, tmp_path)
    assert (result.status, result.passed_cases, result.findings) == ("pass", 40, ())


def test_a_second_fault_is_shown_when_no_shrinks_are_left(tmp_path, monkeypatch):
    def halves_the_norm_under_either_option(case):
        outputs = correct(case)
        return outputs | {"norm": outputs["norm"] / 2} if any(case.options.values()) else outputs

    monkeypatch.setattr("gradoracle.engine.search._MOST_SHRINKS", 1)
    first, rest = search(halves_the_norm_under_either_option, tmp_path).findings
    assert first.signature == rest.signature
    assert (first.shrunk, rest.shrunk) == (True, False)
    assert not set(first.traits) <= set(rest.traits)


def test_two_faults_in_one_cell_are_both_found_and_shrunk(tmp_path):
    result = search(also_halves_the_fused_norm, tmp_path)
    assert result.status == "fail"
    assert ("fused=true",) in [finding.traits for finding in result.findings]
    by_norm_type = [f for f in result.findings if "fused=true" not in f.traits]
    assert by_norm_type
    for finding in by_norm_type:
        assert finding.shrunk
        assert "1-norm" in finding.traits
        assert "tuned=true" not in finding.traits
        stored = Counterexample.read(tmp_path / finding.counterexample)
        assert sum(len(g["values"]) for g in stored.case["gradients"]) <= 3
        assert stored.message == f"{finding.output}: {finding.message}"
        for message in (None, "another"):
            copy = stored.model_copy(update={"message": message})
            path = copy.write_into(tmp_path / "copies")
            assert finding.counterexample == f"cases/{path.name}"
            assert Counterexample.read(path) == copy


def test_shrinking_does_not_trade_an_unexplained_failure_for_one_with_a_model(tmp_path):
    def two_faults(case):
        outputs = correct(case)
        if case.norm_type != 1:
            return outputs
        is_small = sum(each.size for each in case.present.values()) == 1
        return outputs | {"norm": outputs["norm"] ** 2 if is_small else outputs["norm"] * 1.37}

    findings = search(two_faults, tmp_path).findings
    assert findings
    assert all("norm: squares for powers" not in finding.signatures for finding in findings)


def test_a_known_fault_is_excused_and_counted(known, tmp_path):
    result = search(ignores_the_norm_type, tmp_path, read_deviations([known]))
    assert result.status == "known"
    assert [(f.known, f.deviation) for f in result.findings] == [(True, "ignores-p")]
    assert 0 < result.excused_cases < result.passed_cases


def test_a_known_fault_hides_no_fault_with_other_traits(known, tmp_path):
    result = search(also_halves_the_fused_norm, tmp_path, read_deviations([known]))
    assert result.status == "fail"
    assert {finding.known for finding in result.findings} == {True, False}


def test_a_known_fault_hides_no_other_signature_on_its_own_traits(known, tmp_path):
    def also_loses_the_gradient(case):
        outputs = ignores_the_norm_type(case)
        return {"norm": outputs["norm"]} if case.norm_type == 1 else outputs

    result = search(also_loses_the_gradient, tmp_path, read_deviations([known]))
    assert {f.signature for f in result.findings if not f.known} == {"grad: missing"}


def test_a_mended_fault_makes_its_entry_stale(known, tmp_path):
    result = search(correct, tmp_path, read_deviations([known]))
    assert (result.status, result.stale_deviations) == ("pass", ("ignores-p",))


def test_an_entry_covers_its_versions_only(known):
    (deviation,) = read_deviations([known])
    versions = ["0.9", "1.0", "1.5.0.dev1+cpu", "2.0", "unknown"]
    covered = [deviation.entry.covers(deviation.counterexample.cell, v) for v in versions]
    assert covered == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('">=1,<2"', '"newest"', "versions"),
        ("traits =", "trait =", "trait: Extra inputs"),
        ('"norm: wrong values"', '"norm"', "signatures"),
        ('backend = "acme"', 'backend = "evil.py:Backend"', "does not cover the cell"),
        ("cases/", "elsewhere/", "No such file"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_file_and_cause(known, old, new, problem):
    wrong = Path(known.parent, "wrong.toml")
    wrong.write_text(known.read_text().replace(old, new))
    with pytest.raises(BadInput, match=rf"wrong\.toml.*{problem}"):
        read_deviations([wrong])


def test_a_cell_with_only_weak_cases_is_no_pass(tmp_path):
    def zeros(case, rounding, facts):
        return {"grad": rounding.lift(np.zeros(1))}

    result = search(lambda case: {"grad": [0.0]}, tmp_path, cases=2, prop={"against": zeros})
    assert (result.status, result.weak_cases) == ("error", result.cases)


def test_a_cell_that_refuses_every_case_is_unsupported(tmp_path):
    result = search(lambda case: RankFailure("unsupported", "no kernel"), tmp_path, cases=2)
    assert (result.status, result.reason, result.cases) == ("unsupported", "no kernel", 0)


def test_a_crash_that_does_not_repeat_is_an_error_and_no_failure(tmp_path):
    fates = iter([RankFailure("crashes", "killed by SIGKILL")])
    result = search(lambda case: next(fates, None) or correct(case), tmp_path, cases=3)
    assert (result.status, result.findings) == ("error", ())


def raises_on_the_1_norm(case):
    raised = RankFailure("raises", "no such norm", exception="ValueError")
    return raised if case.norm_type == 1 else correct(case)


@pytest.mark.parametrize("fate", ["crashes", "hangs", "raises"])
@pytest.mark.parametrize("library", [ignores_the_norm_type, raises_on_the_1_norm])
def test_a_rank_lost_at_any_moment_leaves_a_known_fault_known(library, fate, tmp_path):
    entry = ENTRY.format(counterexample=search(library, tmp_path).findings[0].counterexample)
    if library is raises_on_the_1_norm:
        entry = entry.replace(
            '"norm: wrong values", "grad: wrong values"', '"run: raises ValueError"'
        )
    (tmp_path / "known.toml").write_text(entry)
    known = read_deviations([tmp_path / "known.toml"])
    assert search(library, tmp_path, known, cases=12).excused_cases > 1
    for moment in range(13):
        fates = iter([None] * moment + [RankFailure(fate, "lost", exception="OSError")])
        result = search(lambda c, f=fates: next(f, None) or library(c), tmp_path, known, cases=12)
        assert (result.status, result.stale_deviations) == ("error", ())


def test_a_wrong_result_that_does_not_repeat_still_fails(tmp_path):
    fates = iter([{"norm": -1.0}])
    result = search(lambda case: next(fates, None) or correct(case), tmp_path, cases=3)
    assert (result.status, result.findings[0].repeats) == ("fail", False)


def test_a_seed_decides_the_cases():
    def digests(seed):
        return [case.digest for case in cases_of("clipping/step", 5, seed=seed)]

    assert digests("1") == digests("1") != digests("2")


def test_a_small_budget_covers_nearly_every_pair_of_options():
    options = {f"o{index}": (False, True) for index in range(8)}
    missed = 0
    for seed in "01234":
        cases = cases_of("clipping/by-value", 14, seed=seed, options=options)
        for first, second in combinations(options, 2):
            missed += 4 - len({(case.options[first], case.options[second]) for case in cases})
    # Of these 560 pairs of values, cases taken at random would miss 10.
    assert missed <= 3
