"""Training loops under DDP, GradScaler and FSDP2."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import (
    LOOP_OPTIONS,
    ZEROING_OPTIONS,
    Loop,
    scaler_settings,
    skipping_together,
)
from gradoracle.backends.kit.probe import observed, probe_for, scheduler_for
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.kit.window import as_one, members
from gradoracle.backends.torch import ddp
from gradoracle.backends.torch.checkpoints import Replicated, Sharded
from gradoracle.cases import Only, Scalar
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.network_steps import AnyStepsCase
from gradoracle.cases.window import RARELY

# FSDP2 was a prototype, under another name, before torch 2.6.
fsdp2: Any = import_module("torch.distributed.fsdp")
if not hasattr(fsdp2, "fully_shard"):
    fsdp2 = import_module("torch.distributed._composable.fsdp")

FSDP_CAN_SUM = hasattr(fsdp2.FSDPModule, "set_force_sum_reduction_for_comms")
FSDP_UNSUPPORTED = (
    {} if hasattr(torch.cpu.Stream, "wait_event") else {"cpu": "this release has no FSDP2 on a CPU"}
)
# Setters, each with the value that is not its default. The probe's backward reads no weight.
_SWITCHES = {"set_unshard_in_backward": False, "set_reduce_scatter_unused_params": True}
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
FSDP_CALL_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    **ZEROING_OPTIONS,
    "several_optimizers": (False, False, True),
    "defers": ("sync", "sync", "sync", "all-reduce", "reshard", "waiting"),
    "prefetch": RARELY,
    **{name: RARELY for name in _SWITCHES if hasattr(fsdp2.FSDPModule, name)},
}
FSDP_LIMITS = {
    "unused": Only(("never", "on-all-ranks"), "every rank must run the same sharded modules")
}


class DdpLoop(Replicated):
    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(case, context)
        self.model = ddp.wrapped(self.probe, case)
        # A rank that has run out would update its shard without the scheduler's latest rate.
        if (form := case.options.get("zero_redundancy")) and "uneven-inputs" not in case.traits:
            self.optimizer = as_one(ddp.sharded_optimizer(o, form) for o in members(self.optimizer))
            self.scheduler = scheduler_for(self.optimizer, getattr(case, "scheduled", False))

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        return nullcontext() if sync else self.model.no_sync()

    def accumulate(self, case: AccumulationCase) -> dict[str, Any]:
        if not (run_out := case.run_out):
            return super().accumulate(case)
        final = "weight/step{}/micro{}".format(*case.places()[-1][-1])
        if self.context.rank == case.world_size - 1:
            case = replace(case, windows=case.windows[: run_out.window], run_out=None)
        with self.model.join(divide_by_initial_world_size=run_out.counted):
            outputs = super().accumulate(case)
        return outputs | observed(final, self.weights())


class Scaling(Loop):
    """A GradScaler, alone or before another loop among a class's bases."""

    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(skipping_together(case), context)
        device = torch.device(context.device).type
        self._scaler = torch.amp.GradScaler(device, **scaler_settings(case))

    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        super().backward(self._scaler.scale(loss), **arguments)

    def unscale(self) -> None:
        for optimizer in self._optimizers_in_use():
            self._scaler.unscale_(optimizer)

    def step(self) -> bool:
        calls: list[object] = []
        for optimizer in self._optimizers_in_use():
            with optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments)):
                self._scaler.step(optimizer)
        self._scaler.update(
            2 * self.case.loss_scale if self.case.options.get("new_scale") else None
        )
        return not calls

    def _optimizers_in_use(self) -> list[Any]:
        """A GradScaler refuses to step one that has no gradient."""
        return [
            each
            for each in members(self.optimizer)
            if any(p.grad is not None for group in each.param_groups for p in group["params"])
        ]


class ScalerLoop(Scaling, DdpLoop):
    pass


class FsdpLoop(Sharded):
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
            for name, value in _SWITCHES.items():
                if options.get(name):
                    getattr(module, name)(value)
        if options.get("prefetch"):
            for earlier, later in pairwise(modules[:-1]):
                earlier.set_modules_to_forward_prefetch([later])
                later.set_modules_to_backward_prefetch([earlier])
        super().__init__(case, context, probe)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        defers = self.case.options.get("defers", "sync")
        if defers == "all-reduce":
            self.model.set_requires_all_reduce(sync)
        else:
            self.model.set_requires_gradient_sync(sync)
        if defers in ("reshard", "waiting"):
            self.model.set_reshard_after_backward(sync)
        if defers == "waiting":
            self.model.set_is_last_backward(sync)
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
