"""The properties that need large tensors, of several families. See docs/real-sizes.md."""

from functools import partial

from gradoracle.cases import real_size as operations
from gradoracle.conformance.properties import Property
from gradoracle.oracle import real_size as oracle
from gradoracle.oracle.faults.real_size import REPEATED_LOSS_SUSPECTS, drift_suspects
from gradoracle.strategies import real_size as strategies

_property = partial(Property, dtypes=("float32", "bfloat16", "float16"), effort=0.15)
_LOSS = ("loss", "input_grad", "head_grad")
_loss_property = partial(
    _property,
    operation=operations.REPEATED_LOSS,
    against=oracle.expect_repeated_loss,
    evidence=("head_grad", "input_grad"),
    keeps_dtype=("input_grad",),
    suspects=REPEATED_LOSS_SUSPECTS,
)

PROPERTIES = (
    _loss_property(
        id="tiling/real-size-loss",
        cases=strategies.real_size_loss_cases,
        requires=dict.fromkeys(_LOSS, "TILE-9"),
        effort=0.3,
    ),
    _loss_property(
        id="tiling/rare-classes",
        cases=strategies.rare_class_cases,
        requires=dict.fromkeys(_LOSS, "TILE-10"),
        dtypes=("float16",),
        effort=0.4,
    ),
    _property(
        id="clipping/real-size-norm",
        operation=operations.REPEATED_CLIP,
        cases=strategies.real_size_clip_cases,
        against=oracle.expect_repeated_clip,
        requires=dict.fromkeys(("grad", "norm"), "CLIP-12"),
        keeps_dtype=("grad",),
        suspects=drift_suspects(oracle.expect_repeated_clip),
    ),
    _property(
        id="clipping/real-size-step",
        operation=operations.REPEATED_STEP,
        cases=strategies.real_size_step_cases,
        against=oracle.expect_repeated_step,
        requires=dict.fromkeys(("weight", "norm"), "CLIP-12"),
        suspects=drift_suspects(oracle.expect_repeated_step),
    ),
    _property(
        id="normalization/real-size-adam",
        operation=operations.REPEATED_ADAM,
        cases=strategies.real_size_adam_cases,
        against=oracle.expect_repeated_adam,
        requires=dict.fromkeys(
            ("weight", "master", "first_moment", "second_moment", "largest_moment", "count"),
            "NORM-12",
        ),
        evidence=("weight", "master"),
    ),
)
