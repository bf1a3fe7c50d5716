"""A variant's `axes` lay its ranks out. All else follows its meshes."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import cases_of

from gradoracle import Context
from gradoracle.backends.kit.quick import quick_in
from gradoracle.backends.loading import Loaded
from gradoracle.cases import Mesh, Variant
from gradoracle.cases.clipping import CLIP_BY_VALUE
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.mesh import AXES, meshes_along
from gradoracle.engine.plan import plan, runnable_cells
from gradoracle.engine.selection import Selection
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput
from gradoracle.ranks.performing import perform


@pytest.mark.parametrize("axis", ["tensor", "pipeline", "sequence", "expert"])
def test_a_further_axis_reaches_the_id_the_strategy_the_adapter_and_the_file(tmp_path, axis):
    mesh, other = (Mesh(data=data, zero_stage=1, **{axis: 6 // data}) for data in (2, 3))

    def run(case, context):
        return {"same": context.mesh == mesh}

    facts = {"max_ranks": None, "zero_stage": 1, "axes": ("data", axis)}
    variant = Variant(name="v", operation="clip_by_value", run=run, **facts)
    runnable = next(runnable_cells("toy", Loaded("toy", "1", (variant,)), 6, "cpu"))
    cell, (case,) = runnable.cell, cases_of("clipping/by-value", 1, runnable.cell.dtype)
    assert f"zero1, {cell.dtype}, 6 ranks, {axis}" in cell.id
    assert runnable.prop.space(variant, cell.dtype, 6).meshes == (mesh, other)
    assert perform(variant, case, Context(world_size=6), ()).outputs["same"]
    stored = Counterexample(cell=cell, backend_version="1", signature="s", case=case.to_json())
    assert Counterexample.read(stored.write_into(tmp_path)).cell == cell
    assert [size for size in range(1, 9) if variant.runs_on(size)] == [4, 6, 8]


@given(st.lists(st.sampled_from(AXES), min_size=1, max_size=3, unique=True), st.integers(2, 16))
def test_each_mesh_uses_all_ranks_and_all_its_axes(axes, ranks):
    meshes = meshes_along(axes, ranks)
    assert len(set(meshes)) == len(meshes)
    assert meshes or len(axes) > 1
    for mesh in meshes:
        sizes = [getattr(mesh, axis) for axis in axes]
        assert min(sizes) > 1
        assert math.prod(sizes) == mesh.world_size == ranks


@pytest.mark.parametrize("axes", [(), ("tensors",), ("tensor", "tensor")])
def test_bad_axes_are_refused(axes):
    with pytest.raises(BadInput, match=r"axis"):
        CLIP_BY_VALUE.validate(Variant(name="v", operation="clip_by_value", axes=axes))


@pytest.mark.parametrize(
    ("filters", "run"),
    [
        ({}, {"float32"}),
        ({"matching": ("by-value",)}, {"float32"}),
        ({"dtypes": ("float16",)}, {"float16"}),
    ],
)
def test_a_slow_cell_runs_where_none_stands_in_for_it(filters, run):
    variant = Variant(name="v", operation="clip_by_value")
    variants = tuple(quick_in(variant, ("clipping/by-value",), "float32"))
    ranks = SimpleNamespace(load=lambda _: Loaded("torch", "1", variants))
    planned = plan(Selection(backends=("torch",), **filters), ranks)
    assert {item.cell.dtype for item in planned if isinstance(item, RunnableCell)} == run
