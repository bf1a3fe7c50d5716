"""Other work in a window: its cases, what they expect, and the kit that trainers use for it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from in_process import cases_of, judge_of, observations, signatures

from benchmarks.cells import BenchCell
from benchmarks.machine import STYLES
from gradoracle import Context, kit
from gradoracle.cases import Facts, Observation
from gradoracle.cases.accumulation import (
    ACCUMULATE,
    ACCUMULATE_OVER_LOADER,
    AccumulationCase,
    LoaderCase,
    RunOut,
)
from gradoracle.cases.window import CountChange, Interruption
from gradoracle.oracle.accumulation.expect import expect_accumulation
from gradoracle.oracle.expected import Unspecified
from gradoracle.oracle.rounding import EXACT

ON_ALL_RANKS = tuple(extra for extra in ACCUMULATE.extras if extra != "uneven_inputs")
OFFERS = {"window": ON_ALL_RANKS, "loader": tuple(ACCUMULATE_OVER_LOADER.extras)}
FACTS = Facts(conventions={n: each.values[0] for n, each in ACCUMULATE.conventions.items()})


def one_weight(*windows, **fields):
    """Each microbatch is a list of the ranks' gradients."""
    given = tuple(
        tuple(tuple((np.array([float(own)]),) for own in ranks) for ranks in window)
        for window in windows
    )
    fields = {"microbatches": len(windows[0]), "groups": (0,), **fields}
    return AccumulationCase(dtype="float32", shapes=((1,),), windows=given, **fields)


def offered(name, count, dtype="float32", world_size=2, **facts):
    return cases_of(f"accumulation/{name}", count, dtype, world_size, offers=OFFERS[name], **facts)


@pytest.mark.parametrize("name", OFFERS)
def test_an_adapter_that_offers_nothing_gets_none_of_it(name):
    for case in cases_of(f"accumulation/{name}", 12, world_size=2):
        assert not set(case.extra_fields()) & set(case.to_json())


@pytest.mark.parametrize("name", OFFERS)
def test_a_small_budget_reaches_each_kind_of_work_and_correct_code_passes(name):
    cases, cell = offered(name, 14, "bfloat16"), BenchCell(f"accumulation/{name}", "bfloat16", 2)
    inside = (f"{work}-in-window" for work in ("evaluation", "logging", "idle-forward", "saving"))
    assert {*inside, "resuming", "count-change"} <= set().union(*(case.traits for case in cases))
    for number, case in enumerate(cases):
        assert type(case).from_json(case.to_json()).digest == case.digest
        assert not cell.verdict(case, style=STYLES[number % len(STYLES)]).mismatches


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("count", [7, 15, 31, 63])
def test_the_rounding_of_one_over_k_does_not_average_out_in_a_wide_accumulator(dtype, count):
    case = one_weight([[1]] * count, inspect=True, accumulation_dtype="float32")
    case = replace(case, dtype=dtype, communication_dtype="float32")
    weight = torch.zeros((), dtype=getattr(torch, dtype), requires_grad=True)
    (weight / count).backward()
    expected = judge_of("accumulation/window", dtype)(case, observations({})).expected
    (target,) = expected[f"synced/step0/micro{count - 1}/p0"].targets
    assert target.ratio(np.array([count * weight.grad.item()])) < 0.4
    assert not target.accepts(np.array([1 + 4 * torch.finfo(weight.dtype).eps]))


def test_each_window_is_divided_by_its_own_count():
    change = CountChange(window=1, microbatches=4)
    case = one_weight([[2], [4]], [[8]] * 4, count_change=change, shares=(0.5, 0.25, 0.25))
    assert expect_accumulation(case, EXACT, FACTS)["weight/step1/micro3/p0"] == [-(3 + 8)]


@pytest.mark.parametrize(("counted", "second_mean"), [(True, 4), (False, 6)])
def test_a_rank_without_data_adds_nothing_and_shows_only_its_final_weights(counted, second_mean):
    case = one_weight([[1, 2, 3]], [[4, 8, 99]], run_out=RunOut(window=1, counted=counted))
    outputs = expect_accumulation(case, EXACT, FACTS)
    assert outputs["weight/step1/micro0/p0"] == pytest.approx([-(2 + second_mean)])
    assert [isinstance(each, Unspecified) for each in outputs["lr/step1/micro0"].values] == [
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"interruptions": (Interruption(work="saving", place=(0, 2)),)}, "no microbatch"),
        ({"interruptions": (Interruption(work="resuming", place=(0, 0)),)}, "follow an update"),
        ({"count_change": CountChange(window=1, microbatches=0)}, "from 1 up"),
        ({"shares": (0.5, 0.25)}, "add up to 1"),
        ({"run_out": RunOut(window=1)}, "several ranks"),
    ],
)
def test_a_case_that_cannot_be_run_is_refused(fields, problem):
    with pytest.raises(ValueError, match=problem):
        one_weight([[1], [2]], [[3], [4]], **fields)


@pytest.mark.parametrize(
    ("fields", "weights", "kind"),
    [
        (
            {"count_change": CountChange(window=1, microbatches=2)},
            [-1, -2, -2],
            "count not restarted",
        ),
        (
            {"shares": (0.5, 0.5), "one_forward": True},
            [-1.5, -4.5, -10.5],
            "earlier backward repeated",
        ),
        (
            {"interruptions": (Interruption(work="evaluation", place=(1, 0), before_update=True),)},
            [-1, -1, -7],
            "stale weights",
        ),
    ],
)
def test_a_fault_is_named(fields, weights, kind):
    later = [[[2], [4]]] if "count_change" in fields else [[[2]], [[4]]]
    case = one_weight([[1]], *later, **fields)
    places = ["step{}/micro{}".format(*place) for window in case.places() for place in window]
    seen = {f"weight/{at}/p0": np.float32([w]) for at, w in zip(places, weights, strict=True)}
    seen |= {f"lr/{at}": np.ones(()) for at in places}
    verdict = BenchCell("accumulation/window", "float32").judge(case, [Observation(seen)])
    assert verdict.mismatches
    assert all(f"weight: {kind}" in each.signatures for each in verdict.mismatches)


def test_a_count_that_runs_on_over_a_loader_is_named():
    change = CountChange(window=1, microbatches=3)
    fields = {"dtype": "float32", "world_size": 1, "samples": np.eye(6), "batch_size": 1}
    case = LoaderCase(**fields, microbatches=2, count_change=change)
    cell = BenchCell("accumulation/loader", "float32")
    (right,) = cell.observe(case)
    early = replace(right, outputs={**right.outputs, "updates/epoch0/batch2": np.array(True)})
    assert "updates: count not restarted" in signatures(cell.judge(case, [early]))


def train(case, context, evaluation_clears=False):
    """A trainer on the kit, with every kind of work."""
    run = kit.training(case, context)
    batches = iter(run.loader)
    for step, window in enumerate(case.windows):
        for position in range(len(window)):
            batch, other = next(batches), run.other_batch(context)
            loss = run.model(batch) / case.microbatches_in(step)
            for share in case.shares:
                (loss * share).backward(retain_graph=True)
            if position == len(window) - 1:
                run.optimizer.step()
                run.scheduler.step()
                run.optimizer.zero_grad()
            for work in run.work_due(before_update=False):
                if work == "evaluation":
                    with torch.no_grad():
                        run.model.eval()(other)
                    run.model.train()
                    if evaluation_clears:
                        run.model.zero_grad()
                elif work == "idle_forward":
                    with run.aside():
                        run.model(other)
                elif work == "resuming":
                    old, run = run, run.resumed(context)
                    for part in ("model", "optimizer", "scheduler"):
                        getattr(run, part).load_state_dict(getattr(old, part).state_dict())
    return observations(run.observation().outputs)


def test_the_kit_follows_a_trainer_through_other_work_and_shows_a_lost_gradient():
    cell = BenchCell("accumulation/window", "float32")
    cases = offered("window", 14, world_size=1, limits=kit.PLAIN_TRAINING["accumulate"])

    def failures(**fault):
        return sum(bool(cell.judge(c, train(c, Context(), **fault)).mismatches) for c in cases)

    assert failures() == 0
    assert failures(evaluation_clears=True) > 0
