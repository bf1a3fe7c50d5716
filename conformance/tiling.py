"""The properties of the tiling family. docs/tiling.md states their requirements."""

from functools import partial

from gradoracle.cases import tiling as operations
from gradoracle.conformance.mesh import MESH_TILING
from gradoracle.conformance.properties import Property
from gradoracle.oracle.faults.tiles import LOSS_SUSPECTS, MLP_SUSPECTS
from gradoracle.oracle.tiling import expect as oracle
from gradoracle.strategies import tiling as strategies

_BACKWARD = {"grad": "TILE-2", "input_grad": "TILE-3"}
_MLP = {"output": "TILE-1", **_BACKWARD}
_LOSS = {"loss": "TILE-4", "head_grad": "TILE-5", **_BACKWARD}
_LONG_DTYPES = ("float32", "bfloat16", "float16")

_mlp_property = partial(
    Property,
    against=oracle.expect_mlp,
    evidence=("grad",),
    keeps_dtype=("output", "input_grad"),
    suspects=MLP_SUSPECTS,
)
_loss_property = partial(
    Property,
    against=oracle.expect_loss,
    evidence=("head_grad", "grad", "input_grad"),
    keeps_dtype=("input_grad",),
    suspects=LOSS_SUSPECTS,
)

PROPERTIES = (
    _mlp_property(
        id="tiling/mlp",
        operation=operations.TILED_MLP,
        cases=strategies.mlp_cases,
        requires=_MLP,
        effort=0.5,
    ),
    _mlp_property(
        id="tiling/long-mlp",
        operation=operations.TILED_MLP,
        cases=strategies.long_mlp_cases,
        requires=_MLP,
        evidence=("grad", "input_grad"),
        dtypes=_LONG_DTYPES,
        autocast=False,
        effort=0.05,
    ),
    _mlp_property(
        id="tiling/dropout",
        operation=operations.TILED_DROPOUT,
        cases=strategies.dropout_cases,
        requires=_MLP | dict.fromkeys(("grad", "input_grad", "mask"), "TILE-7"),
        effort=0.05,
    ),
    _mlp_property(
        id="tiling/mlp-step",
        operation=operations.TILED_MLP_STEP,
        cases=strategies.mlp_step_cases,
        requires=_MLP | {"grad": "TILE-6"},
        effort=0.35,
    ),
    _loss_property(
        id="tiling/loss",
        operation=operations.TILED_LOSS,
        cases=strategies.loss_cases,
        requires=_LOSS,
        effort=0.5,
    ),
    _loss_property(
        id="tiling/long-loss",
        operation=operations.TILED_LOSS,
        cases=strategies.long_loss_cases,
        requires=_LOSS,
        dtypes=_LONG_DTYPES,
        autocast=False,
        effort=0.08,
    ),
    _loss_property(
        id="tiling/loss-step",
        operation=operations.TILED_LOSS_STEP,
        cases=strategies.loss_step_cases,
        requires=_LOSS | {"head_grad": "TILE-6", "grad": "TILE-6"},
        effort=0.35,
    ),
    *MESH_TILING,
)
