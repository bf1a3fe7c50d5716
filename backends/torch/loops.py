"""Training loops under DDP, GradScaler and FSDP2."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import LOOP_OPTIONS, Loop, scaler_settings
from gradoracle.backends.kit.probe import probe_for
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.cases import Only
from gradoracle.cases.network_steps import AnyStepsCase

# FSDP2 was a prototype, under another name, before torch 2.6.
fsdp2: Any = import_module("torch.distributed.fsdp")
if not hasattr(fsdp2, "fully_shard"):
    fsdp2 = import_module("torch.distributed._composable.fsdp")

FSDP_CAN_SUM = hasattr(fsdp2.FSDPModule, "set_force_sum_reduction_for_comms")
FSDP_UNSUPPORTED = (
    {} if hasattr(torch.cpu.Stream, "wait_event") else {"cpu": "this release has no FSDP2 on a CPU"}
)
DDP_OPTIONS = LOOP_OPTIONS | {
    "tiny_buckets": (False, True),
    "gradient_as_bucket_view": (False, True),
    "find_unused_parameters": (False, True),
}
FSDP_OPTIONS = LOOP_OPTIONS | {
    "shard_each_module": (False, True),
    "reshard_after_forward": (True, False),
    "float32_master": (False, True),
    "hybrid_shard": (False, False, True),
}
FSDP_LIMITS = {
    "unused": Only(("never", "on-all-ranks"), "every rank must run the same sharded modules")
}


class DdpLoop(Loop):
    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(case, context)
        options = case.options
        self.model = DistributedDataParallel(
            self.probe,
            bucket_cap_mb=2**-16 if options.get("tiny_buckets") else None,
            gradient_as_bucket_view=bool(options.get("gradient_as_bucket_view")),
            find_unused_parameters=bool(options.get("find_unused_parameters"))
            or "unused-parameter" in case.traits,
        )
        match getattr(case, "communication_dtype", None):
            case "float16":
                self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
            case "bfloat16":
                self.model.register_comm_hook(None, _compress_to_bfloat16)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        return nullcontext() if sync else self.model.no_sync()


def _compress_to_bfloat16(state, bucket):  # type: ignore[no-untyped-def]
    # DDP checks a hook's annotations, and by its name refuses this one unless NCCL is present.
    return default_hooks.bf16_compress_hook(state, bucket)


class Scaling(Loop):
    """A GradScaler, alone or before another loop among a class's bases."""

    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(case, context)
        device = torch.device(context.device).type
        self._scaler = torch.amp.GradScaler(device, **scaler_settings(case))

    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        super().backward(self._scaler.scale(loss), **arguments)

    def unscale(self) -> None:
        self._scaler.unscale_(self.optimizer)

    def step(self) -> bool:
        calls: list[object] = []
        with self.optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments)):
            self._scaler.step(self.optimizer)
        self._scaler.update()
        return not calls


class ScalerLoop(Scaling, DdpLoop):
    pass


class FsdpLoop(Loop):
    sees_local = False

    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        options = case.options
        master = options.get("float32_master") and case.dtype != "float64"
        reduce_dtype = getattr(case, "communication_dtype", None)
        # A wider reduction is only kept by weights that are as wide.
        master = master or (reduce_dtype is not None and case.dtype != "float64")
        probe = probe_for(case, context, "float32" if master else case.dtype)
        if case.autocast:
            reduce_dtype = reduce_dtype or "float32"
        policy = fsdp2.MixedPrecisionPolicy(
            param_dtype=None if options.get("cast_by") == "autocast" else torch_dtype(case.dtype),
            reduce_dtype=reduce_dtype and torch_dtype(reduce_dtype),
        )
        hybrid = bool(options.get("hybrid_shard")) and context.world_size % 2 == 0
        mesh = _mesh(torch.device(context.device).type, context.world_size, hybrid)
        reshard = bool(options.get("reshard_after_forward", True))
        modules: list[Any] = [*probe.terms, probe] if options.get("shard_each_module") else [probe]
        for module in modules:
            fsdp2.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
            if getattr(case, "sum_over_ranks", False):
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        super().__init__(case, context, probe)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        self.model.set_requires_gradient_sync(sync)
        return nullcontext()


class ScaledFsdpLoop(Scaling, FsdpLoop):
    def casting(self) -> Any:
        return nullcontext() if self.case.options.get("cast_by") == "policy" else super().casting()


def sharded(model: torch.nn.Module, context: Context) -> Any:
    """Under FSDP2 with its default settings."""
    mesh = _mesh(torch.device(context.device).type, context.world_size, False)
    return fsdp2.fully_shard(model, mesh=mesh)


@cache
def _mesh(device: str, world_size: int, hybrid: bool) -> DeviceMesh:
    if hybrid:
        return init_device_mesh(device, (2, world_size // 2), mesh_dim_names=("replica", "shard"))
    return init_device_mesh(device, (world_size,))
