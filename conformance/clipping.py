"""The properties of the clipping family. docs/clipping.md states their requirements."""

from gradoracle.cases import clipping as operations
from gradoracle.conformance.properties import Property
from gradoracle.oracle import clipping as oracle
from gradoracle.strategies import clipping as strategies

PROPERTIES = (
    Property(
        id="clipping/global-norm",
        operation=operations.CLIP_BY_NORM,
        cases=strategies.norm_clip_cases,
        against=oracle.expect_norm_clip,
        requires={"grad": "CLIP-1", "norm": "CLIP-2"},
        evidence=("grad",),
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
)
