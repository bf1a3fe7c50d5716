"""The schedules of `torch.distributed.pipelining`. Each stage may be under DDP or FSDP2."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor

from gradoracle.backends.kit.loop import foreach
from gradoracle.backends.kit.mesh_network import Stage
from gradoracle.backends.kit.mesh_steps import Named
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.torch.mesh_loop import DeviceMeshLoop
from gradoracle.cases.mesh_steps import ONE_STAGE_EACH, Work
from gradoracle.errors import Unsupported

_CLASSES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved-1f1b": "ScheduleInterleaved1F1B",
    "looped-bfs": "ScheduleLoopedBFS",
    "interleaved-zero-bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipe-v": "ScheduleDualPipeV",
}
SCHEDULES = {
    name: found for name, title in _CLASSES.items() if (found := getattr(pipelining, title, None))
}
WAITS_FOR_EACH_TRANSFER = hasattr(pipelining.schedules, "_wait_batch_p2p")
"""Earlier schedules wait only for the last of a batch, and so hang on gloo."""
EVALUATES = hasattr(pipelining.ScheduleGPipe, "eval")

_TABLE = "embedding.weight"


class _WatchedStage(pipelining.PipelineStage):
    """It tells `record` what the schedule has it do."""

    record: Callable[[Work, int, int], None]

    def forward_one_chunk(self, chunk: int, *arguments: Any, **settings: Any) -> Any:  # type: ignore[override]
        self.record(Work.FORWARD, self.stage_index, chunk)
        return super().forward_one_chunk(chunk, *arguments, **settings)

    def backward_one_chunk(self, chunk: int, *arguments: Any, **settings: Any) -> None:  # type: ignore[override]
        if self.has_backward:
            work = Work.WHOLE_BACKWARD if settings.get("full_backward", True) else Work.INPUT_PASS
            self.record(work, self.stage_index, chunk)
        super().backward_one_chunk(chunk, *arguments, **settings)

    def backward_weight_one_chunk(self, chunk: int, *arguments: Any, **settings: Any) -> None:  # type: ignore[override]
        if self.has_backward:
            self.record(Work.WEIGHT_PASS, self.stage_index, chunk)
        super().backward_weight_one_chunk(chunk, *arguments, **settings)

    def scale_grads(self, grad_scale_factor: int) -> None:
        if grad_scale_factor != 1:
            self.record(Work.DIVISION, self.stage_index, 0)
        super().scale_grads(grad_scale_factor)


class PipelineLoop(DeviceMeshLoop):
    """torch leaves two things to its user: a table that is tied across stages, and their norm."""

    def plain_stages(self) -> list[Stage]:
        stages, case = super().plain_stages(), self.case
        if case.network.tied and case.mesh.pipeline == case.world_size and len(stages) > 1:
            first, last = stages[0], stages[-1]
            if first.embedding and last.head:
                last.head.weight = first.embedding.weight
        if not case.options.get("outputs_may_be_views"):
            for stage in stages:
                stage.register_forward_hook(lambda _, __, output: output.clone())
        return stages

    def build(self) -> None:
        super().build()
        case = self.case
        self._group = self.mesh["pipeline"].get_group()
        self._in_a_call = case.microbatches // case.calls
        if case.schedule == "1f1b" and self._in_a_call < case.stages:
            raise Unsupported("Schedule1F1B refuses fewer microbatches than stages")
        if len(tables := self._tables()) > 1:
            self.optimizer.add_param_group({"params": tables[:1], "lr": case.rate_of(_TABLE)})
        stages = list(map(self._pipeline_stage, self.models, case.stages_of(self.context.rank)))
        scales = bool(case.options.get("scale_grads")) and case.reduction != "sum"
        self._divisor = case.calls if scales else case.passes_averaged
        self._schedule = SCHEDULES[case.schedule](
            stages[0] if case.schedule in ONE_STAGE_EACH else stages,
            self._in_a_call,
            lambda logits, labels: self.loss(logits, labels) / self._divisor,
            scale_grads=scales,
        )

    def passes(self) -> Any:
        case, own = self.case, self.case.stages_of(self.context.rank)
        inputs, labels = (torch.cat(each) for each in zip(*self.batches(), strict=True))
        losses: list[Tensor] = []
        calls = zip(inputs.chunk(case.calls), labels.chunk(case.calls), strict=True)
        for self._call, (x, y) in enumerate(calls):
            given = [self.entering(x)] if 0 in own else []
            target = y if case.stages - 1 in own else None
            if case.options.get("evaluates_first"):
                with torch.no_grad():
                    self._schedule.eval(*given, target=target)
            of_call: list[Tensor] = []
            try:
                self._schedule.step(*given, target=target, losses=of_call)
            except RuntimeError as error:
                # A stage wraps every error in one that says only which pass failed.
                raise error.__cause__ or error from None
            losses += [each.detach().double() * self._divisor for each in of_call]
        if case.network.tied and _TABLE in case.trained:
            self._sum_tables()
        return losses

    def clip_by_norm(self) -> Any:
        case, counted = self.case, {name: each.grad for name, each in self.parameters().items()}
        if self.place["pipeline"]:
            counted.pop(_TABLE, None)
        present = [each for each in counted.values() if each is not None]
        own = _whole(nn.utils.get_total_norm(present, case.norm_type, foreach=foreach(case)))
        own = own.to(
            self.context.device, torch.float64 if case.dtype == "float64" else torch.float32
        )
        of_stages = [torch.empty_like(own) for _ in range(case.mesh.pipeline)]
        dist.all_gather(of_stages, own, self._group)
        norm = nn.utils.get_total_norm(of_stages, case.norm_type)
        nn.utils.clip_grads_with_norm_(self.trainable(), case.limit, norm, foreach(case))
        return norm

    def _pipeline_stage(self, model: nn.Module, index: int) -> _WatchedStage:
        case, device = self.case, torch.device(self.context.device)
        given = case.options.get("shapes") == "given"
        inputs, outputs = (
            (self._example(index), self._example(index + 1)) if given else (None, None)
        )
        stage = _WatchedStage(model, index, case.stages, device, inputs, outputs, group=self._group)
        stage.record = self._record
        return stage

    def _example(self, stage: int) -> Tensor:
        """An example of what enters a stage, or leaves the last."""
        case, inputs = self.case, self.batches()[0][0]
        if stage == 0:
            return inputs
        width = case.network.classes if stage == case.stages else case.network.width
        example = to_tensor(np.zeros((*inputs.shape[:2], width)), case.dtype, self.context)
        return example.requires_grad_(any(min(case.stages_with(n)) < stage for n in case.trained))

    def _record(self, work: Work, stage: int, chunk: int) -> None:
        row = (int(work), stage, self._call * self._in_a_call + chunk)
        self.witnesses.setdefault(f"work/step{self.step_index}", []).append(row)

    def _tables(self) -> list[Any]:
        """This rank's copies."""
        trained: list[Named] = [stage.trained() for stage in self.stages]
        return list({id(each[_TABLE]): each[_TABLE] for each in trained if _TABLE in each}.values())

    def _sum_tables(self) -> None:
        """Ranks between the two ends add zeros."""
        self.notes = ("the adapter adds up a tied table's gradients, as torch's users must",)
        held = [_local(each.grad) for each in self._tables() if each.grad is not None]
        shapes: list[Any] = [None] * self.case.mesh.pipeline
        dist.all_gather_object(shapes, held and (held[0].shape, held[0].dtype), self._group)
        shape, dtype = next(filter(None, shapes), ((), None))
        total = sum(held, torch.zeros(shape, dtype=dtype, device=self.context.device))
        dist.all_reduce(total, group=self._group)
        for each in held:
            each.copy_(total)


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
