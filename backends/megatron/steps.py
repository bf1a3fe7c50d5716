"""Training steps through Megatron's schedules, its DDP wrapper and its optimizers."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32, get_grad_norm_fp32
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from gradoracle.backends import Context
from gradoracle.backends.kit.mesh_steps import MeshLoop, Named
from gradoracle.backends.megatron import layers, optimizers
from gradoracle.backends.megatron.chunks import Chunk
from gradoracle.backends.megatron.device import patched_for
from gradoracle.backends.megatron.experts import ROUTER_NOTES, splits_experts
from gradoracle.backends.megatron.groups import lay_out, optimizer_instances
from gradoracle.cases import Observation
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.mesh_steps import MeshStepsCase

# The schedules import it at their first pass, which each fresh rank would repeat.
import_module("megatron.core.transformer.multi_token_prediction")


def mesh_steps(case: MeshStepsCase, context: Context) -> Observation:
    with patched_for(context) as notes:
        loop = _Loop(case, context)
        loop.notes += notes
        return loop.run()


class _Loop(MeshLoop):
    def build(self) -> None:
        case, options = self.case, self.case.options
        indices = case.stages_of(self.context.rank)
        may_hang = len(indices) > 1 and bool(options.get("variable_seq_lengths"))
        may_hang &= not str(options.get("sends")).startswith("overlapped")
        self.notes = lay_out(
            case.mesh, chunks=len(indices), splits_experts=splits_experts(case), impatient=may_hang
        )
        self._distributed = bool(options.get("use_distributed_optimizer"))
        self._overlaps = options["overlap"] != "none"
        self._gathers_late = self._distributed and options["overlap"] in ("both", "aligned")
        self._config = config = self._model_config(len(indices))
        self._chunks = [Chunk(case, self.context, config, index) for index in indices]
        self.stages = [chunk.stage for chunk in self._chunks]
        self._wrapped = [
            DistributedDataParallel(config, self._wrapper_config(), chunk, disable_bucketing=i > 0)
            for i, chunk in enumerate(self._chunks)
        ]
        self.optimizer = optimizers.optimizer_of(case, self._wrapped, self._distributed)
        self._connect()
        masters = optimizers.masters_of(self.optimizer)
        self._masters = {name: masters[id(each)] for name, each in self.parameters().items()}
        self.plant_overflow(self.parameters())
        self.notes += (optimizers.ADAM_NOTE,) * self._distributed + ROUTER_NOTES * (
            "experts" in case.traits
        )

    def parameters(self) -> Named:
        names = self.case.held_by(self.context.rank)
        return {name: p for chunk in self._chunks for name, p in chunk.trained(names).items()}

    def take_step(self) -> dict[str, Any]:
        case = self.case
        for chunk in self._wrapped:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        seen: dict[str, Any] = {"loss": self.passes()}
        seen["gradient"] = {
            n: each.gradient() / case.loss_scale for n, each in self._masters.items()
        }
        is_taken, norm = self.optimizer.step()[:2] if case.norm_type == 2 else self._step_by_parts()
        if is_taken and case.clip == "norm":
            clipped = {name: each.applied_gradient() for name, each in self._masters.items()}
            seen |= {"norm": norm, "clipped": clipped}
        return seen | {"skipped": not is_taken}

    def passes(self) -> Any:
        case, batches = self.case, self.batches()
        reports = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(enumerate(batches)) for _ in self._wrapped],
            model=self._wrapped,
            num_microbatches=case.microbatches,
            seq_length=case.tokens,
            micro_batch_size=len(batches[0][0]),
        )
        return [report["loss"] for report in reports] or None

    def weights(self) -> Named:
        return {name: each.weight(not self._gathers_late) for name, each in self._masters.items()}

    def _forward(self, data: Iterator[Any], model: Any) -> tuple[Tensor, Any]:
        index, (inputs, labels) = next(data)
        return model(inputs), partial(self._loss, model.module, labels, index)

    def _loss(self, chunk: Chunk, labels: Tensor, index: int, logits: Tensor) -> tuple[Any, ...]:
        """Megatron divides a sum by its count of tokens, and a loss with no count by the passes."""
        case = self.case
        total = chunk.summed_loss(logits, labels) * case.loss_weight
        divisor = float(case.divisors[self.step_index, self.replica, index])
        report = {"loss": total.detach() / divisor}
        if case.reduction == "sum":
            return total * case.microbatches, report
        return total, (labels != IGNORED_LABEL).sum().int(), report

    def _step_by_parts(self) -> tuple[bool, float | None]:
        """`step` takes the 2-norm. The functions that it calls take any."""
        (optimizer,) = optimizers.members(self.optimizer)
        if optimizer.prepare_grads():
            return False, None
        gradients = optimizer.get_main_grads_for_grad_norm()
        if self.case.options.get("zero_in_norm", True):
            # It raises on an empty list: see the known deviations.
            gradients.append(torch.zeros(1, device=self.context.device))
        group = optimizer.get_grad_stats_parallel_group()
        norm = get_grad_norm_fp32(gradients, self.case.norm_type, group)
        clip_grad_by_total_norm_fp32(optimizer.get_parameters(), self.case.limit, norm)
        return optimizer.step_with_ready_grads(), norm

    def _model_config(self, chunks: int) -> Any:
        case, options, ranks = self.case, self.case.options, self.case.mesh.pipeline
        sends = str(options.get("sends", "batched"))
        overlaps = chunks > 1 and sends.startswith("overlapped")
        is_one_round = case.microbatches % ranks > 0 or options.get("one_round")
        return layers.config_of(
            case,
            num_layers=case.stages,
            hidden_size=case.network.width,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            microbatch_group_size_per_vp_stage=case.microbatches if is_one_round else ranks,
            batch_p2p_comm=sends.startswith("batched"),
            overlap_p2p_comm=overlaps,
            overlap_p2p_comm_warmup_flush=overlaps and sends == "overlapped-throughout",
            deallocate_pipeline_outputs=sends.endswith("freed"),
            variable_seq_lengths=options.get("variable_seq_lengths", False),
            moe_token_dispatcher_type="alltoall",
            calculate_per_token_loss=case.reduction == "token-mean",
            finalize_model_grads_func=finalize_model_grads,
        )

    def _wrapper_config(self) -> Any:
        case, options = self.case, self.case.options
        may_average = case.reduction != "token-mean"
        return DistributedDataParallelConfig(
            use_distributed_optimizer=self._distributed,
            num_distributed_optimizer_instances=optimizer_instances(case.mesh),
            grad_reduce_in_fp32=options["grad_reduce_in_fp32"],
            average_in_collective=may_average and options.get("average_in_collective", False),
            bucket_size=options["bucket_size"],
            overlap_grad_reduce=self._overlaps,
            overlap_param_gather=self._gathers_late,
            align_param_gather=self._aligns_gathers,
        )

    @property
    def _aligns_gathers(self) -> bool:
        is_interleaved = self.case.stages > self.case.mesh.pipeline
        return self._gathers_late and is_interleaved and self.case.options["overlap"] == "aligned"

    def _connect(self) -> None:
        """What Megatron-LM's training loop tells the schedules."""

        def each(method: str) -> Any:
            found = [getattr(chunk, method) for chunk in self._wrapped]
            return found if len(found) > 1 else found[0]

        config = self._config
        config.grad_scale_func = self.optimizer.scale_loss
        if self._overlaps:
            config.no_sync_func = each("no_sync")
        if self.case.options["overlap"] == "aligned":
            config.grad_sync_func = each("start_grad_sync")
        if self._aligns_gathers:
            config.param_sync_func = each("start_param_sync")
