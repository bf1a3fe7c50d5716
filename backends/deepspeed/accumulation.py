"""The engine's accumulation, in each of the ways that a loop can mark the end of a window."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import (
    CONFIG_DTYPES,
    deepspeed,
    notes,
    quoting_assertions,
    running_engine,
)
from gradoracle.backends.deepspeed.leftovers import Leftovers
from gradoracle.backends.deepspeed.options import Options
from gradoracle.backends.deepspeed.steps import DTYPE_GROUPS, Session, step_config, step_variant
from gradoracle.backends.kit.loop import OTHER_WORK, Loop
from gradoracle.backends.kit.releases import require
from gradoracle.backends.kit.window import require_alike
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.window import RARELY
from gradoracle.names import ZERO_STAGES

_ENGINE = deepspeed.DeepSpeedEngine
_CAN_SUM = hasattr(deepspeed.runtime.constants, "GRADIENT_ALLREDUCE_OP")
_COUNTED = ("counted", "around_engine", "tensor_backward", "bare_backward")


class _EngineLoop(Loop):
    sees_local = False

    def __init__(
        self, case: AccumulationCase, context: Context, engines: ExitStack, leftovers: Leftovers
    ) -> None:
        super().__init__(case, context)
        self._leftovers = leftovers
        self._engines, self._style = engines, _style(case, context)
        config = _config(case, context, self._style)
        scheduler = self.scheduler if case.scheduled else None
        engine = running_engine(self.probe, self.optimizer, config, lr_scheduler=scheduler)
        self.model = engines.enter_context(engine)
        self.optimizer = self.model.optimizer
        self.session = Session(self.model, self.probe)
        self._block, self._shapes = ExitStack(), case.shapes
        self._marks = self._style in ("marked", "no_sync")
        self._ends_window = False

    def fresh(self) -> Loop:
        self._engines.close()
        return _EngineLoop(self.case, self.context, self._engines, self._leftovers)  # type: ignore[arg-type]

    def set_microbatches(self, count: int) -> None:
        super().set_microbatches(count)
        self.model.set_train_batch_size(count * self.context.world_size)

    def begin_window(self, inputs: Sequence[Any]) -> None:
        super().begin_window(inputs)
        # The engine counts to K, so it must be told where a short window ends.
        self._marks |= len(inputs) < self.microbatches and self._style in _COUNTED
        if self._style == "coalesced":
            self._block.enter_context(self.model.coalesce_grad_reduction())
        elif self._style == "no_sync":
            self._block.enter_context(self.model.no_sync())

    def syncing(self, sync: bool) -> Any:
        if sync and self._style == "no_sync":
            self._block.close()
        if self._marks and not self._ends_window:
            self.model.set_gradient_accumulation_boundary(sync)
        return super().syncing(sync)

    def run_microbatch(self, position: int, sync: bool) -> None:
        self._leftovers.begin_microbatch()
        super().run_microbatch(position, sync)
        self._ends_window = sync
        if sync and self._style == "coalesced":
            self._block.close()
            self.model.set_gradient_accumulation_boundary(True)

    def forward(self, inputs: Any) -> Any:
        if self._style != "around_engine":
            return super().forward(inputs)
        # The last term comes from the module itself, as a penalty or a second head would.
        last = max(at for at, each in enumerate(inputs) if each is not None)
        through = [each * 0 if at == last else each for at, each in enumerate(inputs)]
        around = [each if at == last else None for at, each in enumerate(inputs)]
        return super().forward(through) + self.model.module(around)

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        with self._leftovers.watching(self.session, loss), quoting_assertions():
            self._backward(loss, **arguments)

    def _backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        if self._style == "tensor_backward":
            self.model.scale(loss).backward(**arguments)
        elif self._style == "bare_backward":
            torch.autograd.backward(loss, **arguments)
        elif self.case.options.get("scale_wrt_gas", True):
            self.model.backward(loss, **arguments)
        else:
            self.model.backward(loss / self.microbatches, scale_wrt_gas=False, **arguments)

    def end_microbatch(self, last: bool) -> None:
        self._ends_window = False
        counted = self._style in _COUNTED
        self.has_updated = self.model.is_gradient_accumulation_boundary() if counted else last
        if last or counted:
            self.model.step()
        if self.has_updated and (owner := self.case.options.get("zero_grad")):
            (self.model if owner == "engine" else self.optimizer).zero_grad()
        if self.has_updated and self.case.options.get("empty_partition_cache"):
            self.model.empty_partition_cache()

    def weights(self) -> list[Any]:
        return self.session.weights()

    def gradients(self) -> list[Any]:
        """The getters are valid at the end of a window only, as the engine sees it. Else zeros."""
        if not (self._ends_window and self.model.is_gradient_accumulation_boundary()):
            return [torch.zeros(shape) for shape in self._shapes]
        if "several-backwards" in self.case.traits:
            # The getter meets the other ranks only where this is None.
            cleared = [weight.grad is None for weight in self.probe.weights]
            require_alike(cleared, "safe_get_full_grad", self.context)
        return self.session.full_gradients()

    def log_gradients(self) -> None:
        super().log_gradients()
        self.gradients()
        self.model.get_global_grad_norm()
        for weight in self.probe.weights:
            deepspeed.utils.safe_get_full_fp32_param(weight)

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(str(folder))


def accumulate(case: AccumulationCase, context: Context) -> Observation:
    leftovers = Leftovers(context)
    with ExitStack() as engines:
        loop = _EngineLoop(case, context, engines, leftovers)
        owners = loop.session.owners()
        outputs = loop.accumulate(case)
        return Observation(outputs, owners | leftovers.witnesses, notes(case.dtype))


def _style(case: AccumulationCase, context: Context) -> str:
    """The case's loop, or marked boundaries where DeepSpeed documents that it cannot be used."""
    style, options = str(case.options.get("loop", "counted")), case.options
    require(style in _loop_styles(context.zero_stage or 0), f"{style} loop")
    if style == "bare_backward" and case.dtype == "float16":
        return "tensor_backward"  # The loss must be scaled.
    first_stage = context.zero_stage == 1
    if style == "unmanaged" and (case.inspect or (first_stage and options.get("overlap_comm"))):
        return "marked"  # It reduces inside the step, too late to be read or to overlap.
    wide_bfloat16 = case.dtype == "bfloat16" and case.accumulation_dtype == "float32"
    if style == "coalesced" and first_stage and wide_bfloat16 and not options.get("offload"):
        return "marked"  # That selects BF16_Optimizer, which cannot coalesce.
    return style


def _config(case: AccumulationCase, context: Context, style: str) -> dict[str, Any]:
    config = step_config(case, context)
    if style == "unmanaged":
        config["managed_gradient_accumulation"] = False
    if case.accumulation_dtype:
        config["data_types"] = {"grad_accum_dtype": CONFIG_DTYPES[case.accumulation_dtype]}
    if case.communication_dtype:
        config["communication_data_type"] = CONFIG_DTYPES[case.communication_dtype]
    if case.sum_over_ranks:
        require(_CAN_SUM, "gradient_allreduce_op")
        config["gradient_allreduce_op"] = "sum"
    return config


def _loop_styles(stage: int) -> tuple[str, ...]:
    """Those that this release has, at this stage."""
    available = {
        "marked": True,
        "no_sync": stage < 2 and hasattr(_ENGINE, "no_sync"),
        "tensor_backward": stage > 0 and hasattr(_ENGINE, "scale"),
        "bare_backward": stage > 0 and hasattr(_ENGINE, "scale"),
        "unmanaged": hasattr(_ENGINE, "managed_gradient_accumulation"),
        "coalesced": stage > 0 and hasattr(_ENGINE, "coalesce_grad_reduction"),
    }
    usual = ("counted",) * 3 + ("around_engine",) * (2 if stage < 3 else 0)
    return usual + tuple(style for style, present in available.items() if present)


def _variant(stage: int, dtypes: tuple[str, ...]) -> Variant:
    limits = {"early_sync": Only((False,), "the stage decides when gradients are reduced")}
    if stage == 0 or "float32" in dtypes:
        reason = "a wider accumulator needs ZeRO and a 16-bit model"
        limits["accumulation_dtype"] = Only((None,), reason)
    if stage == 3 or not _CAN_SUM:
        reason = "this stage or release has no gradient_allreduce_op"
        limits["sum_over_ranks"] = Only((False,), reason)
    unobserved = {"local": "the engine's getters are valid at the end of a window only"}
    options: Options = {
        "loop": _loop_styles(stage),
        "scale_wrt_gas": (True, True, False),
        "zero_grad": (None, None, None, "engine", "optimizer"),
    }
    if stage == 3:
        options["empty_partition_cache"] = RARELY
    offers = (*OTHER_WORK, "several_backwards")
    return step_variant(
        "accumulate", accumulate, stage, dtypes, limits, unobserved, options, offers
    )


VARIANTS = tuple(_variant(stage, dtypes) for stage in ZERO_STAGES for dtypes in DTYPE_GROUPS)
