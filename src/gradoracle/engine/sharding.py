"""`--shard I/N`: one of N parts of a plan, which take about equally long."""

import hashlib
from collections.abc import Callable, Sequence

from gradoracle.engine.plan import Planned, planned_id
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput
from gradoracle.reports.model import Shard

# Milliseconds, roughly: of one case on one rank, with its judging, and of drawing a cell's cases.
_CASE_COSTS = {"light": 5, "medium": 20, "heavy": 60}
_CELL_COST = 100


def share_of(
    planned: Sequence[Planned], index: int, count: int, cases: Callable[[RunnableCell], int]
) -> tuple[list[Planned], Shard]:
    """The cells of one part, in the plan's order. Every job works out the same parts."""
    if count > len(planned):
        raise BadInput(f"--shard asks for {count} parts of only {len(planned)} cells")

    def cost(item: Planned) -> int:
        if not isinstance(item, RunnableCell):
            return 1
        return _CELL_COST + cases(item) * _CASE_COSTS[item.variant.cost] * item.cell.world_size

    costs = {planned_id(item): cost(item) for item in planned}
    loads, part_of = [0] * count, {}
    # Cells that are alike follow each other, so an error in their cost falls on all parts.
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        part_of[name] = lightest = loads.index(min(loads))
        loads[lightest] += costs[name]
    digest = hashlib.sha256(repr(sorted(part_of.items())).encode()).hexdigest()[:12]
    own = [item for item in planned if part_of[planned_id(item)] == index - 1]
    return own, Shard(index=index, count=count, plan=digest)
