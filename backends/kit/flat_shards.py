"""The probe under FSDP 1, which flattens the parameters of each wrapped module into one."""

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from gradoracle.backends.kit.loop import LOOP_OPTIONS
from gradoracle.backends.kit.probe import Probe
from gradoracle.cases import Scalar
from gradoracle.cases.flat_shards import wraps_each_module
from gradoracle.cases.network_steps import AnyStepsCase

_HYBRID = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
FLAT_OPTIONS: dict[str, tuple[Scalar, ...]] = LOOP_OPTIONS | {
    "sharding_strategy": ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", *_HYBRID),
    "use_orig_params": (True, False),
    "shard_each_module": (False, True),
    "forward_prefetch": (False, True),
    "backward_prefetch": (None, "BACKWARD_PRE", "BACKWARD_POST"),
    "one_device_per_node": (False, True),
}
GRADIENTS = ("gradient", "grad", "local", "synced")
FLAT_UNOBSERVED = dict.fromkeys(GRADIENTS, "FSDP 1 keeps gradients flat; the update shows them")


def clip_flat(model: Any, limit: float, norm_type: float) -> torch.Tensor:
    """A rank that holds no gradient warns that it gives the norm in float32, not rounded."""
    norm: torch.Tensor = model.clip_grad_norm_(limit, norm_type)
    return norm.to(next(model.parameters()).dtype)


def prefetches_forward(case: AnyStepsCase) -> bool:
    """FSDP 1 documents this for models that run the same modules in every pass."""
    return bool(case.options.get("forward_prefetch")) and "unused-parameter" not in case.traits


def flat_sgd(model: Any, probe: Probe, case: AnyStepsCase) -> torch.optim.SGD:
    """Made after wrapping, as FSDP 1 requires."""
    if not (wraps_each_module(case) or case.options.get("use_orig_params")):
        return torch.optim.SGD(model.parameters(), lr=case.learning_rates[0])
    groups: list[dict[str, Any]] = [{"params": [], "lr": rate} for rate in case.learning_rates]
    for term, group in zip(probe.terms, case.groups, strict=True):
        groups[group]["params"] += term.parameters()
    return torch.optim.SGD(groups, lr=1.0)


def whole_weights(model: Any, probe: Probe) -> list[torch.Tensor]:
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        return [weight.detach().clone() for weight in probe.weights]
