"""Liger's fused linear cross-entropy on large tensors."""

from dataclasses import replace

from gradoracle.backends import Context
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.repeated import run_repeated_loss
from gradoracle.backends.liger import loss
from gradoracle.backends.liger.interpreter import INTERPRETED
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.real_size import REPEATED_LOSS, RepeatedLossCase


def repeated_loss(case: RepeatedLossCase, context: Context) -> Observation:
    return loss.observed(run_repeated_loss(loss.fused_loss, case, context))


_ROW_BY_ROW = Only(
    ("small",), "the interpreter would take over a minute to scale a large head, row by row"
)
_FUSED = Variant(
    name="fused-linear-cross-entropy",
    operation="repeated_loss",
    run=repeated_loss,
    limits=loss.REDUCTION_LIMIT | ({"scaled_vocabulary": _ROW_BY_ROW} if INTERPRETED else {}),
    offers=tuple(REPEATED_LOSS.extras),
    options=loss.METRICS_OPTION,
    cost="heavy",
)

VARIANTS = (
    _FUSED,
    replace(
        _FUSED,
        name="fused-linear-cross-entropy-float32-sums",
        dtypes=("bfloat16", "float16"),
        unsupported=unsupported_without(loss.HAS_ACCUM_DTYPE, "accum_dtype"),
        formats={"combine": "float32"},
        options={**_FUSED.options, "accum_dtype": ("float32",)},
        slow_for={"tiling/rare-classes": "it differs only in its sums over many tiles"},
    ),
)
