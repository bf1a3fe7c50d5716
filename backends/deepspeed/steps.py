"""An engine around the probe model, and access to its gradients and weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradoracle.backends import Context, Run
from gradoracle.backends.deepspeed.engine import (
    NO_FLOAT64,
    base_config,
    deepspeed,
    full_weights,
    running_engine,
)
from gradoracle.backends.deepspeed.options import Options, apply_options, config_options
from gradoracle.backends.kit.probe import Probe, observed, probe_for, scheduler_for, sgd
from gradoracle.cases import Only, Variant
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.network_steps import AnyStepsCase
from gradoracle.cases.tiling import TiledCase
from gradoracle.cases.training import StepsCase

DTYPE_GROUPS = (("float64", "float32"), ("bfloat16",), ("float16",))


def step_variant(
    operation: str,
    run: Run[Any],
    stage: int,
    dtypes: tuple[str, ...],
    limits: Mapping[str, Only],
    unobserved: Mapping[str, str],
    options: Options,
    offers: tuple[str, ...] = (),
) -> Variant:
    """A variant on the probe model, with the limits and options that all of them have."""
    common = {"unused": Only(("never", "on-all-ranks"), "all ranks must use the same parameters")}
    if "float16" not in dtypes:
        common["loss_scale"] = Only((1.0,), "only float16 training scales the loss")
    return Variant(
        name="engine",
        operation=operation,
        run=run,
        zero_stage=stage,
        max_ranks=None,
        dtypes=dtypes,
        unsupported=NO_FLOAT64,
        limits={**common, **limits},
        offers=offers,
        unobserved=unobserved,
        options={**config_options(stage), "frozen_parameter": (False, False, True), **options},
        cost="medium",
    )


def step_config(case: AnyStepsCase | TiledCase | MeshStepsCase, context: Context) -> dict[str, Any]:
    config = base_config(
        case.weight_dtype, context, microbatches=case.microbatches, loss_scale=case.loss_scale
    )
    apply_options(config, case.options)
    if case.autocast:
        config["torch_autocast"] = {"enabled": True, "dtype": case.dtype}
        if not getattr(case, "communication_dtype", None):
            # By default, the weights and gradients of linear layers travel in 16 bits.
            config["torch_autocast"]["lower_precision_safe_modules"] = []
    scaling = case.options.get("loss_scaling", "static")
    # An overflow at the smallest scale is an error by design, so a scale of 1 stays static.
    if scaling != "static" and case.loss_scale > 1:
        config["fp16"].update(
            loss_scale=0,
            initial_scale_power=int(math.log2(case.loss_scale)),
            loss_scale_window=1 if scaling == "growing" else 1000,
            hysteresis=1,
        )
    return config


class SgdAsFusedAdam(deepspeed.ops.adam.FusedAdam):  # type: ignore[misc]
    """Stage 0 picks its 16-bit wrapper by this type. The step is SGD's, which hides no factor."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        torch.optim.Optimizer.__init__(self, groups, {})

    def zero_grad(self, set_to_none: bool = True) -> None:
        torch.optim.Optimizer.zero_grad(self, set_to_none)

    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.data.sub_(weight.grad, alpha=group["lr"])


def loss_scale_of(engine: Any) -> float:
    """The factor that gradients carry between backward and step."""
    # Stage 0 moved it there. If it moves again, this must raise and not read as 1.
    holder = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    return float(holder.cur_scale) if engine.fp16_enabled() else 1.0


@dataclass(frozen=True)
class Session:
    engine: Any
    probe: Probe

    @property
    def loss_scale(self) -> float:
        return loss_scale_of(self.engine)

    def unscaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient.double() / self.loss_scale

    def full_gradients(self) -> list[torch.Tensor | None]:
        return [self.unscaled(deepspeed.utils.safe_get_full_grad(w)) for w in self.probe.weights]

    def weights(self) -> list[torch.Tensor]:
        return full_weights(self.probe.weights)

    def after_step(self, step: int, skipped_before: int) -> dict[str, Any]:
        return {
            f"skipped/step{step}": self.engine.skipped_steps - skipped_before,
            f"norm/step{step}": self.engine.get_global_grad_norm(),
        } | observed(f"weight/step{step}", self.weights())

    def owners(self) -> dict[str, Any]:
        """Witnesses of the rank that updates each element, at the stages with one flat buffer."""
        if self.engine.zero_optimization_stage() not in (1, 2):
            return {}
        return observed("owner", map(_owners, self.probe.weights))


def _owners(weight: torch.Tensor) -> torch.Tensor:
    buffer = weight.untyped_storage().nbytes() // weight.element_size()
    places = weight.storage_offset() + torch.arange(weight.numel()).view(weight.shape)
    return places * torch.distributed.get_world_size() // buffer


@contextmanager
def probe_session(
    case: StepsCase, context: Context, config: dict[str, Any], *, scheduled: bool = False
) -> Iterator[Session]:
    probe = probe_for(case, context)
    optimizer = sgd(probe, case)
    scheduler = scheduler_for(optimizer, scheduled) if scheduled else None
    with running_engine(probe, optimizer, config, lr_scheduler=scheduler) as engine:
        yield Session(engine, probe)
