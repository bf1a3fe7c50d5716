"""A network's training steps under `Accelerator(mixed_precision=...)`."""

from collections.abc import Iterator, Mapping
from typing import Any

from gradoracle.backends import Context, Run
from gradoracle.backends.accelerate.loops import AcceleratedLoop
from gradoracle.backends.kit.loop import NO_SCALER, OWN_PRECISION
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.network_steps import NetworkStepsCase


def _network_steps(case: NetworkStepsCase, context: Context) -> Observation:
    loop = AcceleratedLoop(case, context)
    return Observation(loop.network_steps(case), notes=tuple(loop.notes))


def mixed_precision_variants(
    name: str, run: Run[Any], limits: Mapping[str, Only], **facts: Any
) -> Iterator[Variant]:
    """Accelerate scales the loss for `fp16` alone."""
    for dtype, scaling in (("bfloat16", NO_SCALER), ("float16", {})):
        yield Variant(
            name=name,
            operation="network_steps",
            run=run,
            autocast=True,
            max_ranks=None,
            dtypes=(dtype,),
            limits={**OWN_PRECISION, **scaling, **limits},
            cost="medium",
            **facts,
        )


NETWORK_VARIANTS = tuple(
    mixed_precision_variants(
        "accelerator",
        _network_steps,
        {},
        unobserved={"gradient": "Accelerate unscales as it clips or steps"},
        options={"zero_in_place": (False, True), "several_optimizers": (False, False, True)},
    )
)
