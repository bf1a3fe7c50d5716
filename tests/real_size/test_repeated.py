"""A pattern stands for its large tensors exactly, and faults of size are caught."""

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import cases_of, judge_of, observations, variant_for

from gradoracle.backends import Context
from gradoracle.backends.kit import repeated
from gradoracle.backends.kit.tensors import snapshot
from gradoracle.backends.kit.tiled import LossModel
from gradoracle.backends.loading import Loaded
from gradoracle.backends.torch.real_size import repeated_adam, repeated_clip
from gradoracle.cases import Facts, Variant
from gradoracle.cases.limits import require_runnable
from gradoracle.cases.real_size import MOST_ELEMENTS, REPEATED_LOSS, Axis
from gradoracle.cases.tiling import Dense
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.generation import Generator
from gradoracle.engine.plan import _is_selected, runnable_cells
from gradoracle.engine.selection import Selection
from gradoracle.errors import Unsupported
from gradoracle.oracle.expected import ByRow
from gradoracle.oracle.real_size import expect_repeated_loss
from gradoracle.oracle.rounding import EXACT
from gradoracle.oracle.tiling.expect import expect_loss

REAL_SIZES = [name for name in all_properties() if "real-size" in name]


def entry_of(axis):
    entries = np.arange(axis.size) % axis.period
    entries[list(axis.places)] = np.arange(axis.period, axis.entries)
    return entries


@st.composite
def axes(draw):
    period = draw(st.integers(1, 5))
    size = draw(st.integers(3 * period, 40))
    places = draw(st.lists(st.integers(0, size - 1), max_size=2, unique=True))
    return Axis(size=size, period=period, places=tuple(places))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(rows=axes(), columns=axes())
def test_filling_and_folding_agree_with_indexing(rows, columns):
    random = np.random.default_rng(0)
    pattern = random.normal(size=(rows.entries, columns.entries))
    places = np.ix_(entry_of(rows), entry_of(columns))
    assert np.array_equal(repeated.expand(torch.tensor(pattern), rows, columns), pattern[places])
    assert np.array_equal(np.bincount(entry_of(rows)), rows.copies)

    large = random.normal(size=(rows.size, columns.size))
    large[-1, -1] = np.nan
    expected = np.stack([np.full_like(pattern, np.inf), np.full_like(pattern, -np.inf)])
    with np.errstate(invalid="ignore"):
        np.minimum.at(expected[0], places, large)
        np.maximum.at(expected[1], places, large)
    np.testing.assert_array_equal(repeated.extremes(torch.tensor(large), rows, columns), expected)


def test_the_loss_of_a_pattern_is_that_of_the_case_written_out():
    conventions = {"split": "tokens", "mean": "tokens", "mean_of_nothing": "nan"}
    for case in cases_of("tiling/rare-classes", 10, "float16", offers=tuple(REPEATED_LOSS.extras)):
        pattern = case.pattern
        tokens, width, classes = map(entry_of, (case.tokens, case.width, case.classes))
        places = dict(enumerate(case.classes.places, case.classes.period))
        per_token = pattern.reduction == "none"
        whole = replace(
            pattern,
            inputs=pattern.inputs[:, :, tokens][..., width],
            head=Dense(
                weight=pattern.head.weight[classes][:, width],
                bias=None if pattern.head.bias is None else pattern.head.bias[classes],
            ),
            labels=np.array([[[places.get(y, y) for y in pattern.labels[0, 0, tokens]]]]),
            class_weights=None if pattern.class_weights is None else pattern.class_weights[classes],
            upstream=(pattern.upstream[..., tokens] if per_token else pattern.upstream)
            * pattern.loss_scale,
            loss_scale=1.0,
        )
        right = expect_loss(whole, EXACT, Facts(conventions=conventions))
        small = expect_repeated_loss(case, EXACT, Facts())
        pairs = [
            (small["input_grad"].values[0][tokens][:, width], right["input_grad"].values[0][0]),
            (small["head_grad/weight"].values[1][classes][:, width], right["head_grad/weight"]),
            (small["loss"][0][tokens] if per_token else small["loss"], right["loss"].values[0][0]),
        ]
        for folded, written_out in pairs:
            np.testing.assert_allclose(folded, written_out, rtol=1e-9, atol=1e-9)


def wrong_outputs(name, case, outputs):
    seen = observations({output: snapshot(value) for output, value in outputs.items()})
    return {mismatch.output for mismatch in judge_of(name, case.dtype)(case, seen).mismatches}


def test_plain_torch_keeps_rare_classes_and_scaling_afterwards_loses_them():
    def scaled_afterwards(model, hidden, labels, mask):
        logits = model.head(hidden)
        scale = model.case.loss_scale
        logits.register_hook(lambda gradient: gradient / scale * scale)
        weights = None if model.class_weights is None else model.class_weights.float()
        return torch.nn.functional.cross_entropy(logits.float(), labels, weights)

    name = "tiling/rare-classes"
    cases = [case for case in cases_of(name, 6, "float16") if "saved-by-the-scale" in case.traits]
    assert cases
    for case in cases:
        right = repeated.run_repeated_loss(LossModel.untiled, case, Context())
        assert not wrong_outputs(name, case, right)
        late = repeated.run_repeated_loss(scaled_afterwards, case, Context())
        assert "head_grad/weight" in wrong_outputs(name, case, late)


def small(name):
    prop = all_properties()[name]
    space = replace(prop.space(variant_for(name), "float32", 1), elements=2**17)
    return [drawn.case for drawn in islice(Generator(prop.cases(space), "0", 4), 4)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor[40_000:40_001].add_(1),
        lambda tensor: tensor[-1:].add_(1),
        # As if an offset wrapped round at a power of two.
        lambda tensor: tensor[2**15 : 2**15 + 64].copy_(tensor[:64]),
    ],
    ids=["one element", "the last element", "a wrapped offset"],
)
def test_a_fault_anywhere_in_a_large_vector_is_caught(spoil, monkeypatch):
    runs = {
        "clipping/real-size-norm": repeated_clip,
        "normalization/real-size-adam": lambda *given: repeated_adam("foreach", *given),
    }
    cases = [(name, case) for name in runs for case in small(name)[:2]]
    assert not any(wrong_outputs(name, case, runs[name](case, Context())) for name, case in cases)
    fold = repeated.extremes

    def spoiled(tensor, axis):
        tensor = tensor.detach().clone()
        if len(tensor) > 2**16:
            spoil(tensor)
        return fold(tensor, axis)

    monkeypatch.setattr(repeated, "extremes", spoiled)
    assert all(wrong_outputs(name, case, runs[name](case, Context())) for name, case in cases)


def test_a_row_of_small_values_is_judged_on_its_own():
    values = np.array([[1.0] * 4, [1e-3] * 4])

    def is_caught(wrap):
        judge = replace(
            judge_of("clipping/by-value", "float32"),
            oracle=lambda case, rounding, facts: {"rows": wrap(rounding.lift(values) * 3)},
        )
        case = cases_of("clipping/by-value", 1)[0]
        target = judge(case, observations({"rows": values * 3})).expected["rows"].targets[0]
        return not target.accepts(target.value + target.allowance * [[0], [0.9]])

    assert (is_caught(lambda plain: plain), is_caught(ByRow)) == (False, True)


@pytest.mark.parametrize("name", REAL_SIZES)
def test_an_accelerator_gets_tensors_past_32_bit_offsets_from_a_small_file(name, monkeypatch):
    prop = all_properties()[name]
    space = replace(prop.space(variant_for(name), "float16", 1), elements=MOST_ELEMENTS)
    cases = [drawn.case for drawn in islice(Generator(prop.cases(space), "0", 8), 8)]
    huge = next(case for case in cases if "over-2^31-elements" in case.traits)
    require_runnable(huge)
    assert len(json.dumps(huge.to_json())) < 5000
    for case in cases:
        verdict = judge_of(name, "float16")(case, observations({}))
        assert not verdict.weak
        assert all(np.abs(e.targets[0].value).max() < 65504 for e in verdict.expected.values())
    monkeypatch.setattr(repeated, "_available_bytes", lambda context: 2**32)
    with pytest.raises(Unsupported, match=r"over 2\^31 elements needs \d+ GiB"):
        repeated.require_room(huge, Context(), 4)


@pytest.mark.parametrize(
    ("selection", "selected"),
    [({}, False), ({"matching": ("real-size",)}, True), ({"profile": "standard"}, True)],
)
def test_quick_has_real_sizes_only_by_name(selection, selected):
    variant = Variant(name="v", operation=REPEATED_LOSS.name)
    cell = next(runnable_cells("b", Loaded("b", "1", (variant,)), 1, "cpu"))
    assert _is_selected(cell, Selection(**selection)) == selected


@pytest.mark.parametrize(
    "fields",
    [{"size": 2**33}, {"period": 0}, {"places": (9,)}, {"places": (1, 1)}, {"places": (2, 5)}],
)
def test_an_impossible_axis_is_refused(fields):
    with pytest.raises(ValueError, match=r"axis needs|places must"):
        Axis(**{"size": 7, "period": 3} | fields)
