"""The properties of the clipping family. docs/clipping.md states their requirements."""

from functools import partial

from gradoracle.cases import clipping as operations
from gradoracle.cases.private_steps import PRIVATE_STEPS
from gradoracle.conformance.mesh import MESH_CLIPPING
from gradoracle.conformance.network_steps import network_property
from gradoracle.conformance.properties import Property
from gradoracle.oracle.clipping import expect as oracle
from gradoracle.oracle.clipping.private import PrivateSteps
from gradoracle.oracle.clipping.units import expect_unit_clip
from gradoracle.oracle.faults.examples import EXAMPLE_CLIP_SUSPECTS
from gradoracle.oracle.faults.private import PRIVATE_SUSPECTS
from gradoracle.oracle.faults.ranges import NORM_CLIP_SUSPECTS
from gradoracle.oracle.faults.steps import CLIPPED_STEP_SUSPECTS, NORM_SUSPECTS
from gradoracle.strategies import clipping as strategies
from gradoracle.strategies.clipping_units import unit_clip_cases
from gradoracle.strategies.network_steps import network_cases
from gradoracle.strategies.private_steps import private_step_cases

PROPERTIES = (
    Property(
        id="clipping/global-norm",
        operation=operations.CLIP_BY_NORM,
        cases=strategies.norm_clip_cases,
        against=oracle.expect_norm_clip,
        requires={"grad": "CLIP-1", "norm": "CLIP-2"},
        evidence=("grad",),
        suspects=NORM_SUSPECTS,
        keeps_dtype=("grad",),
    ),
    Property(
        id="clipping/by-value",
        operation=operations.CLIP_BY_VALUE,
        cases=strategies.value_clip_cases,
        against=oracle.expect_value_clip,
        requires={"grad": "CLIP-3"},
        keeps_dtype=("grad",),
        effort=0.5,
    ),
    Property(
        id="clipping/step",
        operation=operations.CLIPPED_STEPS,
        cases=strategies.clipped_step_cases,
        against=oracle.expect_clipped_steps,
        requires={
            "weight": "CLIP-4",
            "grad": "CLIP-4",
            "norm": "CLIP-2",
            "gradient": "CLIP-5",
            "skipped": "CLIP-6",
        },
        evidence=("weight",),
        suspects=CLIPPED_STEP_SUSPECTS,
    ),
    Property(
        id="clipping/edited-step",
        operation=operations.EDITED_STEPS,
        cases=strategies.edited_step_cases,
        against=oracle.expect_clipped_steps,
        requires={"weight": "CLIP-7", "norm": "CLIP-7", "edited": "CLIP-7", "gradient": "CLIP-5"},
        evidence=("weight",),
        suspects=CLIPPED_STEP_SUSPECTS,
        effort=0.6,
    ),
    network_property(
        id="clipping/network",
        cases=partial(network_cases, clipped=True),
        requires={
            "update": "CLIP-4",
            "norm": "CLIP-2",
            "gradient": "CLIP-5",
            "skipped": "CLIP-6",
            **dict.fromkeys(("logits", "backward", "scale"), "CLIP-11"),
        },
    ),
    Property(
        id="clipping/per-example",
        operation=operations.CLIP_PER_EXAMPLE,
        cases=strategies.example_clip_cases,
        against=oracle.expect_example_clip,
        requires={"grad": "CLIP-8"},
        keeps_dtype=("grad",),
        suspects=EXAMPLE_CLIP_SUSPECTS,
    ),
    Property(
        id="clipping/private-step",
        operation=PRIVATE_STEPS,
        cases=private_step_cases,
        against=PrivateSteps.expect,
        requires={"grad": "CLIP-14", "updates": "CLIP-14", "limit": "CLIP-15"},
        evidence=("grad",),
        keeps_dtype=("grad",),
        stages=("limit",),
        suspects=PRIVATE_SUSPECTS,
    ),
    Property(
        id="clipping/adaptive",
        operation=operations.CLIP_BY_UNIT,
        cases=unit_clip_cases,
        against=expect_unit_clip,
        requires={"grad": "CLIP-20", "weight": "CLIP-20"},
        evidence=("grad",),
        keeps_dtype=("grad",),
        effort=0.6,
    ),
    Property(
        id="clipping/extreme-norm",
        operation=operations.CLIP_BY_NORM,
        cases=strategies.extreme_norm_cases,
        against=oracle.expect_norm_clip,
        requires={"grad": "CLIP-9", "norm": "CLIP-9"},
        level="range",
        suspects=NORM_CLIP_SUSPECTS + NORM_SUSPECTS,
        effort=0.5,
    ),
    Property(
        id="clipping/long-norm",
        operation=operations.LONG_NORM,
        cases=strategies.long_norm_cases,
        against=oracle.expect_long_norm,
        requires={"norm": "CLIP-10"},
        level="range",
        effort=0.6,
    ),
    MESH_CLIPPING,
)
