"""A run that is split over jobs checks each cell once, and no part passes for the whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_samples import report, result

from gradoracle import BadInput
from gradoracle.backends.loading import Loaded
from gradoracle.cases import Variant
from gradoracle.engine.plan import planned_id, runnable_cells
from gradoracle.engine.selection import Selection
from gradoracle.engine.sharding import share_of
from gradoracle.reports.merge import merge
from gradoracle.reports.model import Shard
from gradoracle.reports.wording import headline

VARIANTS = tuple(
    Variant(name=cost, operation="clip_by_norm", cost=cost, max_ranks=None)
    for cost in ("light", "medium", "heavy")
)
CELLS = [c for n in (1, 2) for c in runnable_cells("toy", Loaded("toy", "1", VARIANTS), n, "cpu")]


@given(st.integers(1, 8), st.randoms())
def test_the_parts_hold_each_cell_once_in_whatever_order_it_was_planned(count, chance):
    parts = [
        share_of(chance.sample(CELLS, len(CELLS)), index, count, lambda _: 10)
        for index in range(1, count + 1)
    ]
    taken = [planned_id(cell) for cells, _ in parts for cell in cells]
    assert sorted(taken) == sorted(map(planned_id, CELLS))
    assert len({shard.plan for _, shard in parts}) == 1
    heavy = [sum(cell.variant.cost == "heavy" for cell in cells) for cells, _ in parts]
    assert max(heavy) - min(heavy) <= 2


def part(index, count, plan="p"):
    whole = report(result("pass").model_copy(update={"id": f"clipping/{plan}{index}[toy]"}))
    shard = Shard(index=index, count=count, plan=plan)
    return whole.model_copy(update={"runs": (whole.runs[0].model_copy(update={"shard": shard}),)})


def test_a_missing_part_is_named_and_is_no_pass():
    assert part(1, 3).exit_status == 0
    assert merge([part(1, 3), part(3, 3), part(2, 3)]).exit_status == 0
    short = merge([part(1, 3), part(3, 3), part(3, 3)])
    assert short.exit_status == 3
    assert "it lacks shard 2/3" in headline(short)


def test_parts_of_different_plans_do_not_complete_each_other():
    assert len(merge([part(1, 2), part(2, 2, "other")]).missing_shards) == 2


@pytest.mark.parametrize("text", ["", "0/2", "3/2", "1", "1/0", "a/b", "1/2/3", "-1/2", "1/1001"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(BadInput, match="--shard takes I/N"):
        Selection(shard=text)


def test_more_parts_than_cells_are_refused():
    with pytest.raises(BadInput, match="3 parts of only 2 cells"):
        share_of(CELLS[:2], 1, 3, lambda _: 10)
