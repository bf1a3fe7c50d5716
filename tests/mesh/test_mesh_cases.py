"""Where ranks and parameters lie, what the strategy reaches, and which cases are refused."""

from dataclasses import replace
from itertools import islice

import pytest

from gradoracle import BadInput
from gradoracle.cases import Cell, Mesh, Only
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.mesh_steps import SCHEDULES, MeshStepsCase
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.generation import Generator

from .small_cases import CLIPPING, linear_case, unit
from .unsharded import cases_on, variant_on


def test_ranks_are_numbered_with_the_tensor_axis_last():
    mesh = Mesh(pipeline=2, shard=2, tensor=2)
    assert [mesh.place(6)[axis] for axis in ("pipeline", "shard", "tensor")] == [1, 1, 0]
    assert [mesh.peers(6, axis) for axis in ("pipeline", "shard", "tensor")] == [
        [2, 6],
        [4, 6],
        [6, 7],
    ]
    assert list(map(mesh.replica_of, range(8))) == [0, 0, 1, 1] * 2


@pytest.mark.parametrize(("schedule", "stages"), [("looped-bfs", [0, 2]), ("zbv", [0, 3])])
def test_a_schedule_deals_the_stages(schedule, stages):
    blocks = tuple(map(unit, range(3)))
    case = linear_case(Mesh(pipeline=2), [1], [0], blocks, stages=4, schedule=schedule)
    assert case.stages_of(0) == stages
    assert case.holders["head.weight"] == [schedule != "zbv"]


@pytest.mark.parametrize(
    ("axes", "world_size", "traits"),
    [
        (
            ("pipeline", "tensor"),
            4,
            {*SCHEDULES[1:], "tied", "uneven-stages", "fewer-microbatches-than-ranks", "3-norm"}
            | {"uneven-width", "uneven-vocabulary", "empty-width-shard", "replicated-block"},
        ),
        (("expert",), 2, {"idle-expert", "several-experts-a-token", "unequal-token-counts"}),
    ],
)
def test_a_few_cases_reach_the_hard_layouts(axes, world_size, traits):
    cases = cases_on(CLIPPING, axes, world_size, count=20)
    assert traits <= set().union(*(case.traits for case in cases))
    assert {"over-limit" in case.traits for case in cases} == {False, True}
    assert all(MeshStepsCase.from_json(case.to_json()).digest == case.digest for case in cases)


def test_a_limit_to_even_sizes_is_kept():
    limits = dict.fromkeys(("widths", "lengths", "vocabulary", "heads"), Only(("even",), "why"))
    variant = variant_on("tensor", limits=limits, options={"sequence_parallel": (True,)})
    prop = all_properties()[CLIPPING]
    drawn = islice(Generator(prop.cases(prop.space(variant, "float32", 3)), "0", 10), 30)
    traits = set().union(*(each.case.traits for each in drawn))
    assert {"attention", "split-vocabulary"} <= traits
    assert [each for each in traits if each.startswith(("uneven-", "empty-"))] == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stages": 4}, "gpipe cannot lay 4 stages"),
        ({"stages": 4, "schedule": "zbv"}, "leave no stage empty"),
        ({"calls": 2}, "2 calls cannot share 1 microbatches"),
        ({"mesh": Mesh(pipeline=2, data=2)}, "2 replicas"),
        ({"mesh": Mesh(pipeline=0)}, "at least one rank"),
        ({"inputs": None}, "needs inputs"),
        ({"second_group": ("head.bias",)}, "trained parameters"),
    ],
)
def test_a_case_whose_parts_do_not_fit_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(linear_case(Mesh(pipeline=2), [1], [0], (unit(),), stages=2), **change)


def test_a_stored_case_must_have_the_axes_of_its_cell(tmp_path):
    cell = Cell(
        family="clipping",
        name="mesh",
        backend="b",
        variant="v",
        dtype="float32",
        mesh=Mesh(shard=2),
    )
    case = linear_case(Mesh(tensor=2), [1], [0]).to_json()
    stored = Counterexample(cell=cell, backend_version="1", signature="s", case=case)
    with pytest.raises(BadInput, match="other axes than its cell"):
        stored.load_case(MeshStepsCase, tmp_path)
