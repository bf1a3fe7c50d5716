"""Accelerate's ways to accumulate: `no_sync`, `trigger_sync_in_backward` and `accumulate()`."""

from gradoracle.backends.accelerate.fsdp import plugin_variants
from gradoracle.backends.accelerate.loader import (
    accumulate_with_ddp,
    accumulate_with_deepspeed,
    require_deepspeed,
)
from gradoracle.backends.accelerate.loops import AcceleratedLoop, ForwardsFirstLoop
from gradoracle.backends.kit.loop import CALL_OPTIONS, NO_SCALER, OTHER_WORK, OWN_ACCUMULATION
from gradoracle.cases import Only, Scalar, Variant
from gradoracle.cases.accumulation import ACCUMULATE_OVER_LOADER
from gradoracle.names import ZERO_STAGES

_LIMITS = {
    **NO_SCALER,
    **OWN_ACCUMULATION,
    "communication_dtype": Only((None, "float16"), "DDP takes its bfloat16 hook only with NCCL"),
}
_LOADING: dict[str, tuple[Scalar, ...]] = {
    "dispatch_batches": (False, True),
    "data": ("ordered", "shuffled", "stream"),
    "use_seedable_sampler": (False, True),
    "adjust_scheduler": (True, True, False),
}
_SEVERAL_MODELS: dict[str, tuple[Scalar, ...]] = {"several_models": (False, False, True)}
_OFFERS = tuple(ACCUMULATE_OVER_LOADER.extras)
_PER_RANK = {"scheduler_steps": "one-per-rank"}

VARIANTS = (
    AcceleratedLoop.variant(
        "no-sync",
        "accumulate",
        limits=_LIMITS,
        conventions=_PER_RANK,
        offers=OTHER_WORK,
        options=CALL_OPTIONS
        | dict.fromkeys(("zero_in_place", "gradient_as_bucket_view"), (False, True)),
    ),
    ForwardsFirstLoop.variant(
        "trigger-sync",
        "accumulate",
        min_ranks=2,
        limits=_LIMITS | {"unused": Only(("never",), "DDP finds unused parameters in a forward")},
        conventions=_PER_RANK,
        offers=("logging", "several_backwards"),
    ),
    Variant(
        name="accumulate",
        operation="accumulate_over_loader",
        run=accumulate_with_ddp,
        max_ranks=None,
        conventions=_PER_RANK,
        offers=_OFFERS,
        options=_LOADING | _SEVERAL_MODELS,
        cost="medium",
    ),
    Variant(
        name="split-batches",
        operation="accumulate_over_loader",
        run=accumulate_with_ddp,
        min_ranks=2,
        max_ranks=None,
        offers=_OFFERS,
        options=_LOADING
        | {"split_batches": (True,), "step_scheduler_with_optimizer": (True, False)},
        cost="medium",
    ),
    *(
        Variant(
            name="deepspeed-plugin",
            operation="accumulate_over_loader",
            run=accumulate_with_deepspeed,
            prepare=require_deepspeed,
            zero_stage=stage,
            max_ranks=None,
            unsupported={"float64": "a DeepSpeed engine trains in float32, bfloat16 or float16"},
            conventions=_PER_RANK,
            unobserved={"held": "the engine steps inside backward"},
            offers=("evaluation", "idle_forward", "saving", "resuming"),
            options=_LOADING | ({"offload": (False, True)} if stage else {}),
            cost="heavy",
        )
        for stage in ZERO_STAGES
    ),
    *plugin_variants("accumulate"),
)
