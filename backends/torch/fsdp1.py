"""A training loop under `FullyShardedDataParallel`, the first FSDP."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradoracle.backends import Context
from gradoracle.backends.kit.flat_shards import (
    FLAT_OPTIONS,
    FLAT_UNOBSERVED,
    clip_flat,
    flat_sgd,
    prefetches_forward,
    whole_weights,
)
from gradoracle.backends.kit.loop import (
    NO_SCALER,
    NO_SKIPPING,
    OTHER_WORK,
    OWN_ACCUMULATION,
    ZEROING_OPTIONS,
)
from gradoracle.backends.kit.probe import probe_for, scheduler_for
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.torch.checkpoints import RankByRank
from gradoracle.backends.torch.loops import FSDP_LIMITS
from gradoracle.cases import Variant
from gradoracle.cases.flat_shards import node_size, wraps_each_module
from gradoracle.cases.training import StepsCase


class Fsdp1Loop(RankByRank):
    def __init__(self, case: StepsCase, context: Context) -> None:
        options = case.options
        reduce_dtype = getattr(case, "communication_dtype", None)
        master = (options.get("float32_master") or reduce_dtype) and case.dtype != "float64"
        probe = probe_for(case, context, "float32" if master else case.dtype)
        super().__init__(case, context, probe)
        strategy = str(options.get("sharding_strategy", "FULL_SHARD"))
        prefetch = options.get("backward_prefetch")
        each = fsdp.wrap.ModuleWrapPolicy({type(probe.terms[0])})
        device = torch.device(context.device)
        nodes = _nodes(device.type, context.world_size, node_size(case))
        self.model = fsdp.FullyShardedDataParallel(
            probe,
            sharding_strategy=fsdp.ShardingStrategy[strategy],
            device_mesh=nodes if "HYBRID" in strategy else None,
            auto_wrap_policy=each if wraps_each_module(case) else None,
            mixed_precision=fsdp.MixedPrecision(
                param_dtype=torch_dtype(case.dtype) if master else None,
                reduce_dtype=reduce_dtype and torch_dtype(reduce_dtype),
            ),
            use_orig_params=bool(options.get("use_orig_params")),
            forward_prefetch=prefetches_forward(case),
            backward_prefetch=fsdp.BackwardPrefetch[str(prefetch)] if prefetch else None,
            device_id=device,
        )
        self.optimizer = flat_sgd(self.model, probe, case)
        self.scheduler = scheduler_for(self.optimizer, getattr(case, "scheduled", False))

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        return nullcontext() if sync else self.model.no_sync()

    def clip_by_norm(self, limit: float, norm_type: float) -> Any:
        return clip_flat(self.model, limit, norm_type)

    def weights(self) -> list[Any]:
        return whole_weights(self.model, self.probe)

    def gradients(self) -> list[Any]:
        return []


@cache
def _nodes(device: str, ranks: int, size: int) -> DeviceMesh:
    return init_device_mesh(device, (ranks // size, size), mesh_dim_names=("node", "shard"))


def _variant(operation: str, limits: dict[str, Any], **facts: Any) -> Variant:
    return Variant(
        name="fsdp1",
        operation=operation,
        run=lambda case, context: getattr(Fsdp1Loop(case, context), operation)(case),
        min_ranks=2,
        max_ranks=None,
        limits=NO_SCALER | FSDP_LIMITS | limits,
        unobserved=FLAT_UNOBSERVED,
        options=FLAT_OPTIONS | {"float32_master": (False, True)} | facts.pop("options", {}),
        cost="heavy",
        **facts,
    )


FSDP1_ACCUMULATION = _variant(
    "accumulate",
    OWN_ACCUMULATION,
    offers=OTHER_WORK,
    options=ZEROING_OPTIONS,
)
FSDP1_CLIPPING = _variant("clipped_steps", NO_SKIPPING, offers=("other_norm",))
