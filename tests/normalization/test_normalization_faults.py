"""Correct code in real arithmetic passes, and each planted fault is caught."""

from functools import cache

import numpy as np
import pytest
from in_process import cases_of, observations, variant_for
from projection.sketcher import shows, sketch_verdicts

from gradoracle.cases import FORMATS
from gradoracle.conformance.properties import all_properties
from gradoracle.names import DTYPES


def run(case, update, fault, counts=True):
    """Every operation's result is rounded to the parameter's dtype, unlike in a fused kernel."""
    outputs = {}
    for index, parameter in enumerate(case.parameters):
        keep = FORMATS[case.dtype_of(parameter)].round
        group = case.groups[0 if fault == "first group's settings" else parameter.group]
        state, count = {"weight": parameter.initial}, 0
        for step, by_rank in enumerate(parameter.gradients):
            if by_rank is not None:
                count += 1
                gradient = keep(by_rank.sum(0) if fault == "ranks summed" else by_rank.mean(0))
                gradient = -gradient if getattr(case, "maximize", False) else gradient
                lr = group.lr * (1 if fault == "stale lr" else case.schedule[step])
                t = step + 1 if fault == "shared count" else count
                epsilon = 2 * FORMATS[case.dtype_of(parameter)].roundoff
                state = update(case, group, state, gradient, lr, t, keep, fault, epsilon)
            outputs |= {f"{name}/step{step}/p{index}": value for name, value in state.items()}
        if counts:
            outputs[f"count/p{index}"] = count
    return outputs


def adam(case, group, state, g, lr, t, keep, fault, _):
    (beta1, beta2), w = group.betas, state["weight"]
    if case.decoupled and fault != "decay coupled":
        w = keep(w - keep((1 if fault == "decay without lr" else lr) * group.weight_decay * w))
    else:
        g = keep(g + keep(group.weight_decay * w))
    m = keep(keep(beta1 * state.get("first_moment", 0)) + keep((1 - beta1) * g))
    v = keep(keep(beta2 * state.get("second_moment", 0)) + keep((1 - beta2) * keep(g * g)))
    new = {"first_moment": m, "second_moment": v}
    if case.amsgrad:
        new["largest_moment"] = np.maximum(state.get("largest_moment", 0), v)
        v = v if fault == "largest unused" else new["largest_moment"]
    correction = 1 if fault == "no correction" else 1 - beta2**t
    if fault == "epsilon before correction":
        divisor = (np.sqrt(v) + group.epsilon) / correction**0.5
    else:
        divisor = keep(keep(keep(np.sqrt(v)) / correction**0.5) + group.epsilon)
    return new | {"weight": keep(w - keep(lr / (1 - beta1**t) * keep(m / divisor)))}


def adafactor(case, group, state, g, lr, t, keep, fault, machine_epsilon):
    epsilon, share, w = group.epsilon or machine_epsilon, t**group.decay_exponent, state["weight"]

    def running(name, squares):
        return keep(keep((1 - share) * state.get(name, 0)) + keep(share * keep(squares)))

    if g.ndim > 1:
        row, col = running("row_moment", (g * g).mean(-1)), running("col_moment", (g * g).mean(-2))
        new = {"row_moment": row, "col_moment": col}
        mean = row.mean() if fault == "mean over the stack" else row.mean(-1, keepdims=True)
        v = keep(keep(row / np.maximum(keep(mean), epsilon))[..., None] * col[..., None, :])
    else:
        v = running("second_moment", g * g)
        new = {"second_moment": v}
    u = keep(
        g / keep(np.sqrt(np.maximum(v, epsilon if fault == "epsilon unsquared" else epsilon**2)))
    )
    if fault != "no clipping":
        u = u / max(1, np.sqrt((u * u).mean()) / group.clip)
    rate = lr if fault == "no relative step" else min(lr, t**-0.5)
    size = max(group.least_scale, np.sqrt((w * w).mean())) * rate
    return new | {"weight": keep(keep(w * (1 - lr * group.weight_decay)) - keep(size * u))}


def muon(case, group, state, g, lr, t, keep, fault, _):
    narrow = FORMATS["bfloat16"].round
    momentum = keep(keep(group.momentum * state.get("momentum", 0)) + g)
    nesterov = group.nesterov and fault != "no nesterov"
    x = narrow(keep(g + group.momentum * momentum) if nesterov else momentum)
    rows, columns = x.shape[::-1] if fault == "shape swapped" else x.shape
    turned = x.shape[0] > x.shape[1]
    x = narrow((x.T if turned else x) / narrow(max(np.linalg.norm(x), group.epsilon)))
    a, b, c = group.coefficients
    for _ in range(group.iterations - (fault == "iteration short")):
        gram = narrow(x @ x.T)
        x = narrow(narrow(a * x) + narrow(narrow(narrow(b * gram) + narrow(c * gram @ gram)) @ x))
    original = group.lr_rule == "original"
    scale = max(1, rows / columns) ** 0.5 if original else 0.2 * max(rows, columns) ** 0.5
    decayed = keep(state["weight"] * (1 - lr * group.weight_decay))
    return {"momentum": momentum, "weight": keep(decayed - lr * scale * (x.T if turned else x))}


RULES = {"adam": adam, "adafactor": adafactor, "muon": muon}


@cache
def cases(rule, dtype, ranks):
    return cases_of(f"normalization/{rule}", 24, dtype, ranks)


def judged(rule, dtype, fault=None, ranks=1):
    name = f"normalization/{rule}"
    judge = all_properties()[name].judge(variant_for(name), dtype)
    for case in cases(rule, dtype, ranks):
        yield judge(case, observations(run(case, RULES[rule], fault, rule != "muon"), ranks))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", RULES)
def test_a_correct_optimizer_passes(rule, dtype):
    found = list(judged(rule, dtype))
    assert [mismatch for verdict in found for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in found) <= 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("adam", "first group's settings"),
        ("adam", "stale lr"),
        ("adam", "shared count"),
        ("adam", "decay coupled"),
        ("adam", "decay without lr"),
        ("adam", "largest unused"),
        ("adam", "no correction"),
        ("adam", "epsilon before correction"),
        ("adafactor", "mean over the stack"),
        ("adafactor", "epsilon unsquared"),
        ("adafactor", "no clipping"),
        ("adafactor", "no relative step"),
        ("muon", "no nesterov"),
        ("muon", "shape swapped"),
        ("muon", "iteration short"),
    ],
)
def test_a_wrong_update_is_caught(rule, fault, dtype):
    assert shows("weight: wrong values", judged(rule, dtype, fault))


def test_the_state_shows_a_factor_that_adam_s_update_hides():
    assert not any(verdict.mismatches for verdict in judged("adam", "bfloat16", ranks=3))
    summed = judged("adam", "bfloat16", "ranks summed", ranks=3)
    assert shows("first_moment: times the world size", summed)


@pytest.mark.parametrize("project_first", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_normalized_sketch_passes_in_either_order(dtype, project_first):
    found = list(sketch_verdicts("normalization/sketch", dtype, 30, project_first=project_first))
    assert [mismatch for verdict in found for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in found) <= 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("moments transposed", "sketch: wrong values"),
        ("epsilon inside", "sketch: wrong values"),
        ("sum of rows", "sketch: wrong values"),
        ("bias not normalized", "sketch: wrong values"),
        ("mean of head", "sketch: mean of each head"),
    ],
)
def test_a_wrong_normalizer_is_caught(fault, signature, dtype):
    assert shows(signature, sketch_verdicts("normalization/sketch", dtype, 30, fault=fault))
