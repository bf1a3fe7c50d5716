"""The engine's `gradient_clipping`, with and without edits between backward and step."""

from typing import Any

import torch
import torch.distributed as dist

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import deepspeed, notes, run_window
from gradoracle.backends.deepspeed.helpers import HELPERS_VARIANT
from gradoracle.backends.deepspeed.mesh.variants import MESH_VARIANTS
from gradoracle.backends.deepspeed.network import NETWORK_VARIANTS
from gradoracle.backends.deepspeed.options import Options
from gradoracle.backends.deepspeed.steps import (
    DTYPE_GROUPS,
    Session,
    probe_session,
    step_config,
    step_variant,
)
from gradoracle.backends.kit.probe import inputs_of, observed
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.clipping import ClippedStepsCase, Edit
from gradoracle.names import ZERO_STAGES


def clipped_steps(case: ClippedStepsCase, context: Context) -> Observation:
    config = step_config(case, context)
    if case.clip == "norm":
        config["gradient_clipping"] = case.limit
    local = case.options.get("access") == "local"
    outputs: dict[str, Any] = {}
    with probe_session(case, context, config) as session:
        engine, witnesses = session.engine, session.owners()

        def gradients() -> list[torch.Tensor | None]:
            return _gather_shards(session, case) if local else session.full_gradients()

        for step, window in enumerate(case.windows):
            run_window(engine, (inputs_of(microbatch, case, context) for microbatch in window))
            if case.inspect:
                outputs |= observed(f"gradient/step{step}", gradients())
            if case.edit:
                _apply(case.edit, session, local, bool(case.options.get("vectorized")))
                if case.inspect:
                    outputs |= observed(f"edited/step{step}", gradients())
            skipped_before = engine.skipped_steps
            engine.step()
            outputs |= session.after_step(step, skipped_before)
            witnesses[f"loss_scale/step{step}"] = session.loss_scale
    return Observation(outputs, witnesses, notes(case.dtype))


def _apply(edit: Edit, session: Session, local: bool, vectorized: bool) -> None:
    utils = deepspeed.utils
    get = utils.safe_get_local_grad if local else utils.safe_get_full_grad
    put = utils.safe_set_local_grad if local else utils.safe_set_full_grad
    bound = edit.amount * session.loss_scale

    def edited(gradient: torch.Tensor, weight: object = None) -> torch.Tensor:
        return gradient.clamp(-bound, bound) if edit.kind == "clamp" else gradient * edit.amount

    weights = [session.probe.weights[index] for index in edit.parameters]
    if vectorized:
        utils.safe_update_full_grad_vectorized(weights, edited)
    else:
        for weight in weights:
            put(weight, edited(get(weight)))


def _gather_shards(session: Session, case: ClippedStepsCase) -> list[torch.Tensor | None]:
    gathered = []
    for weight, shape in zip(session.probe.weights, case.shapes, strict=True):
        shard = deepspeed.utils.safe_get_local_grad(weight).to(session.engine.device).contiguous()
        shards = [torch.empty_like(shard) for _ in range(case.world_size)]
        dist.all_gather(shards, shard)
        gathered.append(session.unscaled(torch.cat(shards)[: weight.ds_numel].view(shape)))
    return gathered


def _variant(operation: str, stage: int, dtypes: tuple[str, ...]) -> Variant:
    limits = {
        "clip": Only(("norm", "none"), "the engine clips by norm only"),
        "norm_type": Only((2.0,), "the engine clips by the 2-norm only"),
    }
    unobserved = {"grad": "the engine clips inside its step"}
    options: Options = {"access": ("full", "local")} if stage == 3 else {}
    if operation == "edited_steps" and hasattr(deepspeed.utils, "safe_update_full_grad_vectorized"):
        options["vectorized"] = (False, False, True)
    if stage == 0 and "float32" in dtypes:
        limits["non_finite"] = Only((None,), "stage 0 in float32 checks for no overflow")
        unobserved["norm"] = "stage 0 in float32 reports no norm"
    if "float16" in dtypes:
        options["loss_scaling"] = ("static", "static", "dynamic", "growing")
    return step_variant(operation, clipped_steps, stage, dtypes, limits, unobserved, options)


VARIANTS = (
    *(
        _variant(operation, stage, dtypes)
        for stage in ZERO_STAGES
        for dtypes in DTYPE_GROUPS
        for operation in ("clipped_steps", "edited_steps")
    ),
    *NETWORK_VARIANTS,
    HELPERS_VARIANT,
    *MESH_VARIANTS,
)
