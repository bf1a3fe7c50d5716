"""A sample of the false-alarm benchmark: correct code passes in any style."""

from pathlib import Path
from random import Random

import numpy as np
import pytest
from in_process import bench_cases

from benchmarks.cells import BenchCell, cells_of
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.machine import STYLES, Machine, Style
from gradoracle.cases import Mesh
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.mesh_network import Experts, MeshNetwork, Unit
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.network import Block, Dense
from gradoracle.engine.stored import stored_case

CELLS = [
    cell
    for property_id in IMPLEMENTATIONS
    for cell in cells_of(property_id, [3])
    # A mesh's cases are slow to judge, and those of clipping have every output.
    if not cell.subject.variant.has_mesh
    or (cell.dtype == "bfloat16" and cell.family != "accumulation")
]


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.subject.cell.id)
def test_correct_code_passes_and_most_cases_are_evidence(cell):
    random = Random(cell.subject.cell.id)
    cases = bench_cases(cell, min(max(cell.quick_budget, 6), 16))
    verdicts = [cell.verdict(case, style=random.choice(STYLES)) for case in cases]
    assert [mismatch for verdict in verdicts for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in verdicts) <= len(cases) / 3


def test_the_fused_styles_need_and_get_the_order_of_flash_attention():
    path = Path(__file__).with_name("flash-attention.json")
    case, style = stored_case(Counterexample.read(path), path), Style(fused=True)
    cell = BenchCell("clipping/mesh sequence", "bfloat16", 3)
    assert cell.judge(case, cell.observe(case, style=style)).worst_ratio > 0.8
    assert cell.verdict(case, style=style).worst_ratio < 0.5


def test_the_styles_really_round_differently():
    values = np.random.default_rng(0).normal(size=10_000)
    sums = {float(Machine("float32", style).sum(values)) for style in STYLES if not style.wider}
    assert len(sums) == 4
    assert list(sums) == pytest.approx([values.sum()] * 4, rel=1e-4)


def test_a_softmax_over_the_chosen_experts_passes_where_one_takes_almost_all():
    cell, random = BenchCell("accumulation/mesh expert", "float32", 2), np.random.default_rng(0)

    def dense():
        return Dense(weight=random.integers(1, 8, (2, 2)) / 8)

    for lead in (6.0, 7.0, 8.0, 9.0):
        router = Dense(weight=np.array([[lead, 0], [0, 0]]))
        pair = tuple(Block(up=dense(), down=dense()) for _ in range(2))
        experts = Experts(router=router, experts=pair, top_k=2, renormalized=True)
        case = MeshStepsCase(
            dtype="float32",
            mesh=Mesh(expert=2),
            network=MeshNetwork(blocks=(Unit(body=experts),), head=dense()),
            inputs=np.ones((1, 2, 1, 1, 1, 2)),
            labels=np.zeros((1, 2, 1, 1, 1), int),
        )
        assert cell.verdict(case).mismatches == ()
