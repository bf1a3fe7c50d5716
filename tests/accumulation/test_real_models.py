"""The twins, the objectives and the oracle of a real model, each against something independent."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from in_process import cases_of, judge_of, shows, signatures
from torch.nn.functional import cross_entropy, logsigmoid

from gradoracle import Context, Observation, Unsupported, kit
from gradoracle.cases.model_steps import ModelCase
from gradoracle.cases.preference_steps import PreferenceCase

TOKENS = np.array([[8, 2, 3, 4, 1], [9, 5, 1, 0, 0], [10, 3, 3, 1, 0], [11, 7, 1, 0, 0]])
LOOP = {"world_size": 1, "batch_size": 1, "microbatches": 4, "tokens": TOKENS}
CAUSAL = ModelCase(dtype="float32", labels=np.where(TOKENS == 0, -100, TOKENS), **LOOP)
PAIRS = PreferenceCase(
    dtype="float32",
    labels=np.where((TOKENS == 0) | (TOKENS > 7), -100, TOKENS),
    rejected=np.array([[8, 6, 1, 0, 0], [9, 2, 2, 2, 1], [10, 4, 1, 0, 0], [11, 5, 6, 1, 0]]),
    rewards=np.array([1, -1, 0, 2]),
    **LOOP,
)


def one_update(case, divisor):
    run = kit.model_training(case, Context())
    for samples in run.loader:
        (run.terms(samples)["items"] / divisor(samples.tolist())).backward()
    run.optimizer.step()
    return run.observation()


def verdict_of(case, observation):
    name = "model" if isinstance(case, ModelCase) else "preference"
    return judge_of(f"accumulation/{name}", case.dtype)(case, [observation])


def assert_expects_the_gradient_of(case, loss, model):
    verdict = verdict_of(case, one_update(case, lambda _: case.items.sum()))
    assert not verdict.mismatches
    assert not verdict.weak
    loss.backward()
    for name, parameter in model.named_parameters():
        (target,) = verdict.expected[f"gradient/update0/{name}"].targets
        np.testing.assert_allclose(target.value, parameter.grad, rtol=1e-9, atol=1e-13)


def log_probabilities(model, tokens):
    """Of all tokens but the first, with each row on its own and no padding."""
    rows = [torch.tensor(row[row > 0])[None] for row in tokens]
    logits = [model(row, torch.ones_like(row)).logits[0, :-1] for row in rows]
    pairs = zip(logits, rows, strict=True)
    return torch.stack([-cross_entropy(z, row[0, 1:], reduction="sum") for z, row in pairs])


def test_the_expected_gradient_is_autograds_on_the_full_batch_in_float64():
    model = kit.model_training(CAUSAL, Context()).model.double()
    assert_expects_the_gradient_of(CAUSAL, -log_probabilities(model, TOKENS).sum() / 11, model)


def test_dpo_is_the_papers_loss_on_the_full_batch():
    run = kit.model_training(PAIRS, Context())
    model, anchor = run.model.double(), run.anchor.double()
    chosen, rejected = (
        log_probabilities(model, rows) - log_probabilities(anchor, rows)
        for rows in (PAIRS.tokens, PAIRS.rejected)
    )
    assert_expects_the_gradient_of(PAIRS, -logsigmoid(0.5 * (chosen - rejected)).mean(), model)


@pytest.mark.parametrize(
    ("objective", "loss"),
    [
        ("dpo", math.log(2)),
        ("dpo-hinge", 1),
        ("dpo-ipo", 1),
        ("dpo-sppo_hard", 2),
        ("dpo-bco_pair", 2 * math.log(2)),
        ("dpo-discopop", (1 + math.log(2)) / 2),
        ("kto", 0.5),
        ("grpo", 0),
    ],
)
def test_an_objective_has_its_known_value_where_the_policy_is_its_anchor(objective, loss):
    case = replace(PAIRS, objective=objective, term_weight=float(objective == "kto"))
    run = kit.model_training(case, Context())
    run.anchor.load_state_dict(run.model.state_dict())
    assert run.terms(range(4))["items"].item() / 4 == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.0001), ("bfloat16", 1.2)])
def test_a_small_factor_in_any_one_parameter_is_seen(dtype, factor):
    case = replace(CAUSAL, dtype=dtype)
    seen = one_update(case, lambda _: 11)
    assert not verdict_of(case, seen).mismatches
    for name in [name for name in seen.outputs if name.startswith("gradient")]:
        outputs = {**seen.outputs, name: seen.outputs[name].astype(float) * factor}
        wrong = verdict_of(case, Observation(outputs, seen.witnesses)).mismatches
        assert name in {each.output for each in wrong}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("divisor", "kind"),
    [
        (lambda own: 15, "unshifted count"),
        (lambda own: CAUSAL.items[own].sum() * 4, "mean of means"),
        (lambda own: CAUSAL.items[own].sum(), "sum of means"),
    ],
)
def test_a_wrong_denominator_is_named(dtype, divisor, kind):
    case = replace(CAUSAL, dtype=dtype)
    assert f"gradient: {kind}" in signatures(verdict_of(case, one_update(case, divisor)))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("the auxiliary term is not divided", "auxiliary term summed"),
        ("a short window's own means are divided by K", "short window over K"),
    ],
)
def test_a_planted_fault_is_found_and_named(fault, kind):
    assert shows(f"gradient: {kind}", fault, "accumulation/model", world_size=2, count=16)


def test_a_sample_that_is_left_out_or_an_early_update_fails():
    seen = one_update(CAUSAL, lambda _: 11)
    repeated = {**seen.witnesses, "samples/update0/batch3": np.array([0])}
    (wrong,) = verdict_of(CAUSAL, Observation(seen.outputs, repeated)).mismatches
    assert "leaves out a sample" in wrong.message
    (wrong,) = verdict_of(replace(CAUSAL, microbatches=2), seen).mismatches
    assert "from [4] microbatches; expected [2, 2]" in wrong.message


@pytest.mark.parametrize("name", ["model", "preference"])
def test_a_drawn_case_is_stored_exactly(name):
    for case in cases_of(f"accumulation/{name}", 10, world_size=2):
        assert type(case).from_json(case.to_json()).digest == case.digest


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokens": TOKENS[::-1]}, "row n must hold token 8"),
        ({"labels": TOKENS[:2]}, "one row for each sample"),
        ({"microbatches": 0}, "at least 1"),
        ({"tokens": np.pad(TOKENS, ((0, 0), (0, 40)))}, "the limit is 256 samples of 32 tokens"),
    ],
)
def test_a_bad_case_names_its_cause(change, words):
    with pytest.raises(ValueError, match=words):
        replace(CAUSAL, **change)


def test_a_large_model_is_refused():
    with pytest.raises(Unsupported, match="the limit is 100,000"):
        kit.model_training(CAUSAL, Context(), torch.nn.Linear(400, 400))


@pytest.mark.parametrize(
    ("microbatches", "generation_batches", "divisors"),
    [(4, 0, [11] * 4), (4, 2, [12, 12, 10, 10]), (2, 4, [5.5] * 4)],
)
def test_dapo_divides_by_the_tokens_drawn_at_once(microbatches, generation_batches, divisors):
    loop = {"microbatches": microbatches, "generation_batches": generation_batches}
    case = replace(PAIRS, objective="grpo-dapo", **loop)
    run = kit.model_training(case, Context())
    for sample, divisor in enumerate(divisors):
        (run.terms([sample])["items"] / divisor).backward()
        if (sample + 1) % microbatches == 0:
            run.optimizer.step()
            run.optimizer.zero_grad()
    verdict = verdict_of(case, run.observation())
    assert not verdict.mismatches
    assert not verdict.weak


def test_a_truncated_completion_has_no_items():
    tokens = np.where((TOKENS == 1) & (np.arange(4) == 0)[:, None], 2, TOKENS)
    case = replace(PAIRS, objective="grpo-dapo", tokens=tokens, mask_truncated=True)
    assert case.items.tolist() == [0, 2, 3, 2]
