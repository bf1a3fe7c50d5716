"""`Accelerator.clip_grad_norm_` and `clip_grad_value_` in a training step."""

from gradoracle.backends.accelerate.fsdp import plugin_variants
from gradoracle.backends.accelerate.loops import AcceleratedLoop
from gradoracle.backends.accelerate.network import NETWORK_VARIANTS
from gradoracle.backends.kit.loop import LOOP_OPTIONS, NO_SCALER, NO_SKIPPING

VARIANTS = (
    AcceleratedLoop.variant(
        "accelerator",
        "clipped_steps",
        limits=NO_SCALER | NO_SKIPPING,
        offers=("other_norm",),
        options=LOOP_OPTIONS,
    ),
    *plugin_variants("clipped_steps"),
    *NETWORK_VARIANTS,
)
