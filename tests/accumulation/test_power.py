"""Correct accumulation in real arithmetic passes in either order, and wrong code does not."""

from functools import partial

import numpy as np
import pytest
from in_process import cases_of, signatures, verdicts

from gradoracle.cases import FORMATS, Only
from gradoracle.cases.accumulation import rate_multiplier

LIMITS = {"sum_over_ranks": Only((False,), "the function below averages")}


def accumulate(case, *, reduce_first=False, fault=None):
    """Rounds after every operation. `reduce_first` averages each microbatch, as ZeRO-2 does."""
    store = FORMATS[case.dtype].round
    keep = FORMATS[case.accumulation_dtype or case.dtype].round
    send = FORMATS[case.communication_dtype or case.dtype].round
    if fault == "narrow accumulator":
        keep = FORMATS["bfloat16"].round
    ranks = range(case.world_size)
    outputs = [{} for _ in ranks]

    def average(values):
        if fault == "unreduced":
            return values[0]
        total = 0
        for value in values:
            total = send(total + send(value / len(values)))
        return total

    for index, shape in enumerate(case.shapes):
        zeros = np.zeros(shape)
        weight, rate = zeros, case.learning_rates[case.groups[index]]
        for step, window in enumerate(case.windows):
            held = [zeros for _ in ranks]
            for position, microbatch in enumerate(window):
                last, syncs = position == len(window) - 1, case.syncs(position, len(window))
                factor = store(case.loss_scale / case.microbatches)
                new = [
                    zeros if own[index] is None else store(own[index] * factor)
                    for own in microbatch
                ]
                if fault == "drops the first" and position == 0 and len(window) > 2:
                    new = [zeros for _ in ranks]
                if reduce_first:
                    new = [average(new) for _ in ranks]
                held = [keep(old + added) for old, added in zip(held, new, strict=True)]
                if syncs and not reduce_first:
                    held = [keep(average(held)) for _ in ranks]
                if last:
                    multiplier = rate_multiplier(step * case.scheduled)
                    weight = store(weight - store(held[0] / case.loss_scale * rate * multiplier))
                place = f"step{step}/micro{position}"
                for rank in ranks:
                    if case.inspect:
                        quantity = "synced" if syncs else "local"
                        outputs[rank][f"{quantity}/{place}/p{index}"] = held[rank] / case.loss_scale
                    outputs[rank][f"weight/{place}/p{index}"] = weight
                    outputs[rank][f"lr/{place}"] = rate_multiplier((step + last) * case.scheduled)
    return outputs


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("reduce_first", "world_size"), [(False, 3), (True, 2)])
def test_correct_accumulation_passes(dtype, reduce_first, world_size):
    correct = partial(accumulate, reduce_first=reduce_first)
    facts = {"limits": LIMITS, "unobserved": {"local": "reduced at once"} if reduce_first else {}}
    found = list(verdicts("accumulation/window", correct, 25, dtype, world_size, **facts))
    assert not [(case.describe(), v.mismatches[0]) for case, v in found if v.mismatches]
    assert sum(verdict.weak for _, verdict in found) <= 1


@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("unreduced", "weight: unreduced"),
        ("drops the first", "weight: first microbatch dropped"),
        ("narrow accumulator", "weight: wrong values"),
    ],
)
def test_a_fault_is_caught_and_named(fault, signature):
    wrong = partial(accumulate, fault=fault)
    assert signature in signatures("accumulation/window", wrong, 18, "float32", 2, limits=LIMITS)


@pytest.mark.parametrize("name", ["window", "loader", "token-mean"])
def test_twenty_cases_reach_every_trait(name):
    cases = cases_of(f"accumulation/{name}", 20, world_size=2)
    assert set(cases[0].trait_table()) <= set().union(*(case.traits for case in cases))
