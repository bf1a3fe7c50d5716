"""Accumulation under the `no_sync` of DDP and FSDP 1, and under FSDP2 with gradient sync off."""

from gradoracle.backends.kit.loop import CALL_OPTIONS, NO_SCALER, OTHER_WORK, OWN_ACCUMULATION
from gradoracle.backends.kit.releases import limit_without
from gradoracle.backends.torch import loops
from gradoracle.backends.torch.ddp import DDP_CALL_OPTIONS
from gradoracle.backends.torch.fsdp1 import FSDP1_ACCUMULATION
from gradoracle.cases import Only

_HOOKS = Only((None, "bfloat16", "float16"), "DDP's built-in hooks compress to these only")

VARIANTS = (
    loops.DdpLoop.variant(
        "ddp",
        "accumulate",
        limits=NO_SCALER | OWN_ACCUMULATION | {"communication_dtype": _HOOKS},
        offers=(*OTHER_WORK, "uneven_inputs"),
        options=loops.DDP_OPTIONS | CALL_OPTIONS | DDP_CALL_OPTIONS,
    ),
    loops.FsdpLoop.variant(
        "fsdp2",
        "accumulate",
        limits={
            **NO_SCALER,
            **loops.FSDP_LIMITS,
            **limit_without(loops.FSDP_CAN_SUM, "way to sum over ranks", sum_over_ranks=(False,)),
            "accumulation_dtype": Only((None,), "gradients accumulate in the reduce dtype"),
        },
        unobserved={"local": "FSDP2 keeps an unsynced gradient private"},
        conventions={"accumulates_in": "communication"},
        offers=(*OTHER_WORK, "several_backwards"),
        options=loops.FSDP_OPTIONS | loops.FSDP_CALL_OPTIONS,
        unsupported=loops.FSDP_UNSUPPORTED,
    ),
    FSDP1_ACCUMULATION,
)
