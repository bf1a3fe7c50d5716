"""A case on a mesh leaves DeepSpeed's variables as it found them, and its repeat makes no group."""

from dataclasses import replace

import pytest

from gradoracle.backends.library import library
from gradoracle.engine.generation import Generator
from gradoracle.engine.plan import load_backend, runnable_cells
from gradoracle.engine.trial import TrialRunner
from gradoracle.ranks.pool import RankPool

LAYOUTS = ["pipeline-engine", "moe", "autotp", "ulysses"]
ADAPTER = """
from dataclasses import replace
from functools import partial

import psutil
from torch.distributed.distributed_c10d import _world

from gradoracle.backends.deepspeed.engine import deepspeed, join
from gradoracle.backends.deepspeed.mesh.variants import MESH_VARIANTS


def state():
    groups = deepspeed.utils.groups
    join()
    groups._clone_world_group()
    held = (groups.mpu, groups.mesh_device, groups._DATA_PARALLEL_GROUP)
    return dict(groups._EXPERT_PARALLEL_GROUP), held


def watched(run, case, context):
    before, seen = state(), run(case, context)
    assert state() == before
    made, threads = [*_world.pg_map], psutil.Process().num_threads()
    run(case, context)
    assert [*_world.pg_map] == made
    assert psutil.Process().num_threads() <= threads
    return seen


class Adapter:
    name = "watched"
    variants = [replace(each, run=partial(watched, each.run)) for each in MESH_VARIANTS]
"""


@pytest.mark.skipif(library("deepspeed").version != "0.20.3", reason="needs every layout")
def test_layouts_follow_each_other_on_the_same_ranks(tmp_path):
    (tmp_path / "watched.py").write_text(ADAPTER)
    spec, ran = f"{tmp_path}/watched.py:Adapter", []
    with RankPool("cpu", tmp_path / "main.log", 300) as pool:
        for each in runnable_cells(spec, load_backend(spec, pool), 2, "cpu"):
            cell, prop = each.cell, each.prop
            wanted = (prop.id, cell.dtype, cell.zero_stage) == ("accumulation/mesh", "float32", 1)
            if wanted and cell.variant in LAYOUTS:
                space = prop.space(each.variant, cell.dtype, 2)
                choices = {name: values[:1] for name, values in space.choices.items()}
                strategy = prop.cases(replace(space, choices=choices, options={}))
                case = next(iter(Generator(strategy, "0", 1))).case
                trial = TrialRunner(each, pool)(case)
                assert (trial.refusal, trial.unexcused) == (None, ())
                ran.append(cell.variant)
    assert ran == LAYOUTS
