"""The properties of model parallelism. Each family lists its own among its `PROPERTIES`."""

from functools import partial

from gradoracle.cases.mesh_pieces import PARALLEL_LAYER, PARALLEL_LOSS
from gradoracle.cases.mesh_steps import MESH_STEPS
from gradoracle.conformance.properties import Property
from gradoracle.oracle.faults.largest_norm import LARGEST_MESH_NORM_SUSPECTS
from gradoracle.oracle.faults.mesh_engines import MESH_ENGINE_SUSPECTS, PARALLEL_LAYER_SUSPECTS
from gradoracle.oracle.faults.meshes import MESH_SUSPECTS
from gradoracle.oracle.faults.messages import MESSAGE_SUSPECTS
from gradoracle.oracle.faults.parallel_layers import LAYER_SUSPECTS, LOSS_SUSPECTS, STEP_SUSPECTS
from gradoracle.oracle.faults.pipelines import PIPELINE_SUSPECTS
from gradoracle.oracle.mesh.pieces import expect_parallel_layer, expect_parallel_loss
from gradoracle.oracle.mesh.steps import expect_mesh_steps
from gradoracle.strategies.mesh_pieces import parallel_layer_cases, parallel_loss_cases
from gradoracle.strategies.mesh_steps import mesh_step_cases

_step_property = partial(
    Property,
    operation=MESH_STEPS,
    against=expect_mesh_steps,
    evidence=("gradient", "update", "skipped"),
    stages=("gradient", "clipped", "update"),
    suspects=(
        *MESH_SUSPECTS,
        *PIPELINE_SUSPECTS,
        *MESH_ENGINE_SUSPECTS,
        *STEP_SUSPECTS,
        *MESSAGE_SUSPECTS,
        *LARGEST_MESH_NORM_SUSPECTS,
    ),
)

MESH_ACCUMULATION = _step_property(
    id="accumulation/mesh",
    cases=mesh_step_cases,
    requires={"gradient": "ACC-30", "loss": "ACC-30", "update": "ACC-31"},
)
MESH_CLIPPING = _step_property(
    id="clipping/mesh",
    cases=partial(mesh_step_cases, clipped=True),
    requires={
        **dict.fromkeys(("update", "clipped"), "CLIP-31"),
        "norm": "CLIP-30",
        **dict.fromkeys(("gradient", "loss"), "CLIP-32"),
        "skipped": "CLIP-6",
    },
)
MESH_TILING = (
    Property(
        id="tiling/parallel-layer",
        operation=PARALLEL_LAYER,
        cases=parallel_layer_cases,
        against=expect_parallel_layer,
        requires=dict.fromkeys(("output", "input_grad", "grad"), "TILE-20"),
        evidence=("grad", "input_grad"),
        keeps_dtype=("output", "input_grad"),
        suspects=(*PARALLEL_LAYER_SUSPECTS, *LAYER_SUSPECTS),
    ),
    Property(
        id="tiling/parallel-loss",
        operation=PARALLEL_LOSS,
        cases=parallel_loss_cases,
        against=expect_parallel_loss,
        requires=dict.fromkeys(("loss", "logits_grad"), "TILE-21"),
        evidence=("logits_grad",),
        keeps_dtype=("logits_grad",),
        suspects=LOSS_SUSPECTS,
    ),
)
