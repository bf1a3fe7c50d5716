"""Red means the library, and green means checked. The adapters here run in this process."""

import importlib
import json
import sys
from functools import partial

import numpy as np
import pytest
import torch
from core import toy_library
from in_process import cases_of

from gradoracle import CouldNotCheck, Only, Unsupported, assert_conforms
from gradoracle.conformance.essentials import ESSENTIAL_TRAITS
from gradoracle.conformance.properties import all_properties
from gradoracle.errors import LibraryFault
from gradoracle.ranks.blame import failure_of

ONE = torch.ones(1)


def throw(error):
    raise error


def check(function, operation="clip_by_value", examples=12, **facts):
    assert_conforms(function, operation, examples=examples, **facts)


@pytest.mark.parametrize(
    "slip",
    [
        lambda: ONE.no_such_method(),
        lambda: torch.no_such_function(),
        lambda: torch.nn.Linear(1, 1).no_such_attribute,
        lambda: importlib.import_module("torch.no_such_module"),
        lambda: torch.clamp(ONE, policy=1),
        lambda: torch.nn.Linear(1, 1, policy=1),
        lambda: toy_library.clamp(ONE, 1, policy=1),
        lambda: toy_library.clamp(ONE),
        lambda: {}["p0"],
        lambda: json.loads("{"),
        lambda: np.stack([]),
        lambda: throw(RuntimeError("the path did not run")),
        lambda: sys.exit(0),
    ],
)
def test_an_adapter_s_own_exception_is_an_error_that_names_its_line(slip):
    with pytest.raises(CouldNotCheck, match=r"adapter's own code raises \w+ at test_blame.py:\d+"):
        check(partial(torch.no_grad()(lambda case, context, slip: slip()), slip=slip))


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: toy_library.look_up("p0"), "KeyError"),
        (lambda: toy_library.clamp(None, 1), "AttributeError"),
        (toy_library.calls_itself_wrongly, "TypeError"),
        (lambda: [*(toy_library.first_of(each) for each in [()])], "StopIteration"),
        (lambda: torch.ones(2) @ torch.ones(3), "RuntimeError"),
        (lambda: torch.mm(torch.ones(2, 2), torch.ones(3, 3)), "RuntimeError"),
        (lambda: throw(LibraryFault("it would wait for ever")), "LibraryFault"),
    ],
)
def test_a_library_s_exception_is_a_failure(call, kind):
    with pytest.raises(AssertionError, match=f"raises {kind}"):
        check(lambda case, context: call(), examples=1)


@pytest.mark.parametrize(
    ("heading", "told"),
    [("\n  Stage 0 failed:\n  args: …", "Stage 0 failed: the cause"), ("It failed", "It failed")],
)
def test_a_mere_heading_is_followed_by_what_it_wraps(heading, told):
    error = RuntimeError(heading)
    error.__cause__ = ValueError("the cause\nand more")
    assert failure_of(error, rank=0).message == told


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (toy_library.lacks_a_kernel, r"\]: no kernel for sparse input$"),
        (lambda: torch.linalg.qr(torch.ones(2, 2).half()), "not implemented for 'Half'$"),
        (toy_library.fills_the_disk, "this machine ran out of room: .*No space left"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "this machine ran out of room"),
        (lambda: {"grad/p0": ONE.to("meta")}, "grad/p0 cannot be read: .*meta tensor"),
        (lambda: dict.fromkeys(range(10_001)), "the limit is 10,000"),
        (lambda: throw(ValueError("y" * 5_000_000)), r"y{300} \[4,999,400 characters left out"),
    ],
)
def test_other_endings_are_told_as_they_are(call, words):
    with pytest.raises(CouldNotCheck, match=words):
        check(lambda case, context: call(), examples=1)


def test_a_slip_on_some_cases_hides_no_fault_on_others():
    def both(case, context):
        if case.layout == "transposed":
            return case.max_value
        return {f"grad/p{index}": grad / 2 for index, grad in case.present.items()}

    with pytest.raises(AssertionError, match="CLIP-3"):
        check(both)


def clip_norm(case, context):
    weights = {i: torch.zeros(g.shape, dtype=torch.float64) for i, g in case.present.items()}
    for index, weight in weights.items():
        weight.grad = torch.tensor(case.present[index])
    full = [weight for weight in weights.values() if weight.numel()]
    norm = torch.nn.utils.clip_grad_norm_(full, case.max_norm, case.norm_type)
    return {"norm": norm} | {f"grad/p{i}": weight.grad for i, weight in weights.items()}


def refusing(function, *traits):
    def run(case, context):
        if case.traits & {*traits}:
            raise Unsupported("not these")
        return function(case, context)

    return run


@pytest.mark.parametrize(
    ("traits", "words"),
    [
        (["over-limit"], "CLIP-1 on over-limit went untested"),
        (
            ["1-norm", "inf-norm", "several-tensors"],
            r"cases were refused \(not these\);",
        ),
    ],
)
def test_refusals_can_leave_no_verdict(traits, words):
    with pytest.raises(CouldNotCheck, match=words):
        check(refusing(clip_norm, *traits), "clip_by_norm", dtype="float64")


@pytest.mark.parametrize("examples", [1, 2, 12])
def test_a_few_refusals_or_a_declared_limit_leave_a_pass(examples):
    run = refusing(clip_norm, "1-norm", "inf-norm", "empty-tensor")
    limits = {"norm_type": Only((2.0,), "it has the 2-norm alone")}
    check(run, "clip_by_norm", examples, dtype="float64", limits=limits)


def test_each_essential_trait_is_one_that_its_requirement_can_meet():
    unmet = {(name, trait) for name, traits in ESSENTIAL_TRAITS.items() for trait in traits}
    for prop in all_properties().values():
        if own := {pair for pair in unmet if pair[0] in prop.requires.values()}:
            table = cases_of(prop.id, 1, prop.dtypes[0])[0].trait_table()
            unmet -= {pair for pair in own if pair[1] in table}
    assert not unmet
