"""`assert_matches`, and rules that a backend registers."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from rules.pairs import RIGHT, ROWS, adaptive_clip, adaptive_clip_kernel

from gradoracle import BadInput, CouldNotCheck, assert_matches
from gradoracle.cases import FORMATS
from gradoracle.names import DTYPES

CLIPPED = {"weight": "rows columns", "gradient": "rows columns"}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # One shrunk case is enough to see.
    monkeypatch.setattr("gradoracle.engine.search._MOST_SHRINKS", 1)


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        assert_matches(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(("position", "name"), list(enumerate(RIGHT)))
def test_torch_s_own_kernels_match_their_formulas(position, name):
    kernel, reference, declared = RIGHT[name]
    assert_matches(kernel, reference, dtype=DTYPES[position % 4], examples=10, **declared)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_error_of_32_roundoffs_fails(dtype):
    def kernel(x):
        return x.double().softmax(-1) * (1 + 32 * FORMATS[dtype].roundoff)

    assert "RULE-1" in failure(kernel, RIGHT["softmax"][1], ROWS, dtype, examples=10)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [({"axis": 0}, "reductions over the first axis"), ({"epsilon": 1e-4}, "its ε times 0.1")],
)
def test_a_wrong_axis_or_epsilon_fails_and_is_named(wrong, words):
    def kernel(weight, gradient):
        return adaptive_clip_kernel(weight, gradient, **wrong)

    assert words in failure(kernel, adaptive_clip, CLIPPED, torch.bfloat16, examples=30)


def test_a_sum_in_place_of_a_mean_is_shrunk_and_replays():
    check = (lambda x: x.sum(1), lambda x: x.mean(1), ROWS)
    text = failure(*check, examples=10)
    assert "rows=1, columns=2\n" in text
    assert "× 2, which is the size of columns" in text
    path = re.search("replay='(.*)'", text)[1]
    assert failure(*check, replay=path).partition("smallest ")[0].startswith("FAIL rules/")
    assert_matches(lambda x: x.mean(1), *check[1:], replay=path)
    with pytest.raises(BadInput, match="another rule"):
        assert_matches(lambda y: y, lambda y: y, {"y": "n"}, replay=path)
    with pytest.raises(BadInput, match="float32, not in float16"):
        assert_matches(*check, "float16", replay=path)


def test_the_search_ends_at_a_failure_that_has_a_name():
    calls = []
    assert "shape" in failure(lambda x: calls.append(x) or x[None], lambda x: x, ROWS, examples=60)
    assert len(calls) < 60


def test_a_kernel_that_ignores_strides_fails_unless_it_says_so():
    def kernel(x):
        return 2 * x.as_strided(x.shape, (x.shape[1], 1))

    assert re.search("x (transposed|strided)", failure(kernel, lambda x: 2 * x, ROWS, examples=10))
    assert_matches(kernel, lambda x: 2 * x, ROWS, layouts=["contiguous"], examples=10)


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, g: 2 * x,
        lambda x, g: 2 * x * g * (1 + 32 * 2.0**-24),
        lambda x, g: 2 * x * g.flatten()[0],
    ],
)
def test_a_wrong_backward_pass_fails_only_where_it_is_checked(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, g):
            return backward(*context.saved_tensors, g)

    check = (lambda x: Square.apply(x), lambda x: x**2, ROWS)
    assert_matches(*check, examples=5)
    assert "RULE-2" in failure(*check, backward=True, examples=10)


def test_a_missing_output_a_cut_graph_and_an_exception_fail():
    assert "observed nothing" in failure(lambda x: (x,), lambda x: (x, x), ROWS, examples=3)
    assert "grad/x" in failure(lambda x: x.detach(), lambda x: x, ROWS, backward=True, examples=3)
    assert "raises RuntimeError" in failure(lambda x: x.view(-1), lambda x: x.ravel(), ROWS)


def through_a_view(x):
    x.ravel()[0] = 7
    return x


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (
            lambda x: np.fft.fft(x).real,
            r"test_matching.py:\d+: the rounding model does not know fft",
        ),
        (lambda x: np.add.accumulate(x), "does not know add.accumulate"),
        (lambda x: np.asarray(x), "Leave out np.asarray"),
        (lambda x: math.sqrt(x.sum()), "Leave out np.asarray, float and math"),
        (lambda x: x.astype(np.float32), "stays in float64"),
        (lambda x: x[:, 1], "the reference raises .* on rows=.*IndexError"),
        (lambda x: None, "must return arrays"),
        (through_a_view, "writes through a view"),
        (lambda y: y, "the reference must take x by name"),
    ],
)
def test_a_reference_that_cannot_be_followed_is_bad_input(reference, cause):
    with pytest.raises(BadInput, match=cause):
        assert_matches(lambda x: x, reference, ROWS, examples=3)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"shapes": {}}, "must name a float input"),
        ({"shapes": {"x": (2, 3)}}, "must be text"),
        ({"shapes": {"x": "rows, columns"}}, "an axis is a name"),
        ({"shapes": {"x": "4096 4096"}}, "the limit is 262,144"),
        ({"sizes": {"row": (1,)}}, "unknown axis 'row'"),
        ({"sizes": {"rows": 4}}, "needs a tuple"),
        ({"sizes": {"rows": (0,)}}, "from 1 up"),
        ({"positive": ["y"]}, "unknown input 'y'"),
        ({"backward": ["y"]}, "unknown float input 'y'"),
        ({"layouts": ["fortran"]}, "unknown layout"),
        ({"scalars": {"x": (1,)}}, "and no shape"),
        ({"dtype": "int8"}, "unknown dtype"),
    ],
)
def test_a_wrong_declaration_is_bad_input(declared, cause):
    with pytest.raises(BadInput, match=cause):
        assert_matches(lambda x: x, lambda x: x, **{"shapes": ROWS} | declared)


def test_a_rule_that_gives_no_evidence_does_not_pass():
    with pytest.raises(CouldNotCheck, match="zeros would have passed"):
        assert_matches(lambda x: 0 * x, lambda x: 0 * x, ROWS, examples=3)
    with pytest.raises(CouldNotCheck, match="no case could be judged"):
        assert_matches(lambda x: x, lambda x: np.log(-1 - x * x), ROWS, examples=3)


BACKEND = """
import gradoracle

def rule(kernel, **declared):
    return gradoracle.Rule(kernel, lambda x: x.mean(1), {"x": "rows columns"}, **declared)

class Acme:
    name = "acme"
    rules = {
        "mean": rule(lambda x: x.mean(1), backward=True, unsupported={"float16": "no kernel"}),
        "fast-mean": rule(lambda x: x[:, :16].mean(1)),
    }
"""


def test_a_backend_s_rules_are_cells_of_a_run_that_replay_and_gate(tmp_path):
    def gradoracle(*words):
        command = [sys.executable, "-m", "gradoracle", *words]
        return subprocess.run(command, capture_output=True, text=True)

    (tmp_path / "acme.py").write_text(BACKEND)
    selection = "--backend acme.py:Acme --family rules --dtype float16 --dtype float32 --examples 8"
    run = gradoracle("run", *selection.split(), "-n", "0", "--out", "before")
    assert run.returncode == 1, run.stdout + run.stderr
    results = json.loads((tmp_path / "before/report.json").read_text())["results"]
    assert {result["id"]: result["status"] for result in results} == {
        "rules/mean[acme-mean, float32, 1 rank]": "pass",
        "rules/mean[acme-mean, float16, 1 rank]": "unsupported",
        "rules/fast-mean[acme-fast-mean, float32, 1 rank]": "fail",
        "rules/fast-mean[acme-fast-mean, float16, 1 rank]": "fail",
    }
    replay = re.search("gradoracle (replay .*)", run.stdout)[1].split()
    assert gradoracle(*replay).returncode == 1

    (tmp_path / "acme.py").write_text(BACKEND.replace("[:, :16]", ""))
    mended = gradoracle(
        "run", *selection.split(), "-n", "0", "--baseline", "before", "--out", "after"
    )
    assert mended.returncode == 0, mended.stdout + mended.stderr
    assert gradoracle("gate", "after", "before").returncode == 1
