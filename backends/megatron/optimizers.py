"""Megatron's optimizer for a case, and where it keeps each parameter's float32 values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.megatron import layers
from gradoracle.cases.mesh_steps import MeshStepsCase

_HUGE = 2.0**48
ADAM_NOTE = (
    "the distributed optimizer takes only Adam, which ran with both betas at 0 and with ε and the "
    "rate times 2⁴⁸: in float32 that is SGD"
)


def optimizer_of(case: MeshStepsCase, chunks: list[Any], distributed: bool) -> Any:
    rule: dict[str, Any] = {"optimizer": "sgd", "lr": case.learning_rate, "sgd_momentum": 0.0}
    if distributed:
        rule = {"lr": case.learning_rate * _HUGE, "adam_eps": _HUGE}
        rule |= {"optimizer": "adam", "adam_beta1": 0.0, "adam_beta2": 0.0}
    config = OptimizerConfig(
        **rule,
        weight_decay=0.0,
        clip_grad=case.limit if case.clip == "norm" else 0.0,
        params_dtype=torch_dtype(case.dtype),
        bf16=case.dtype == "bfloat16",
        fp16=case.dtype == "float16",
        loss_scale=case.loss_scale if case.dtype == "float16" or case.loss_scale != 1 else None,
        use_distributed_optimizer=distributed,
    )
    optimizer = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
    if any(isinstance(each, DistributedOptimizer) != distributed for each in members(optimizer)):
        raise AssertionError("Megatron built another optimizer than the one asked for")
    return optimizer


def members(optimizer: Any) -> list[Any]:
    """Experts have an optimizer of their own."""
    return list(getattr(optimizer, "chained_optimizers", [optimizer]))


@dataclass(frozen=True)
class Master:
    """The part of a parameter that this rank's optimizer updates, in float32."""

    parameter: Any
    values: Any
    """None if other ranks update all of it."""
    own: slice
    """Of the flat parameter."""
    group: Any = None
    """The ranks that update the other parts."""

    def gradient(self) -> Tensor:
        """As the passes and their reductions left it."""
        return self._whole(lambda: self.parameter.main_grad.view(-1)[self.own])

    def applied_gradient(self) -> Tensor:
        return self._whole(lambda: self.values.grad)

    def weight(self, is_copied: bool) -> Tensor:
        """Where the model's own copy should be this one rounded and is not, the model's."""
        master, model = self._local(lambda: self.values), self.parameter.detach()
        if is_copied:
            master = master.where(master.to(model.dtype) == model, model.float())
        return layers.whole(self.parameter, master)

    def _whole(self, read: Callable[[], Tensor]) -> Tensor:
        return layers.whole(self.parameter, self._local(read))

    def _local(self, read: Callable[[], Tensor]) -> Tensor:
        found = torch.zeros_like(self.parameter, dtype=torch.float32)
        if self.values is not None:
            found.view(-1)[self.own] = read().detach().flatten()
        if self.group is not None:
            dist.all_reduce(found, group=self.group)
        return found


def masters_of(optimizer: Any) -> dict[int, Master]:
    """By the `id` of the model's parameter."""
    found = (master for each in members(optimizer) for master in _masters(each))
    return {id(master.parameter): master for master in found}


def _masters(optimizer: Any) -> Iterator[Master]:
    def paired(models: str, mains: str) -> dict[Any, Any]:
        groups = zip(getattr(optimizer, models), getattr(optimizer, mains), strict=True)
        return {model: main for pair in groups for model, main in zip(*pair, strict=True)}

    if getattr(optimizer, "is_stub_optimizer", False):
        return
    if not isinstance(optimizer, DistributedOptimizer):
        is_mixed = hasattr(optimizer, "float16_groups")
        mains = paired("float16_groups", "fp32_from_float16_groups") if is_mixed else {}
        for parameter, main in (mains or {p: p for p in optimizer.get_parameters()}).items():
            yield Master(parameter, main, slice(None))
        return
    mains = paired("model_fp32_groups", "shard_fp32_groups")
    mains |= paired("model_float16_groups", "shard_fp32_from_float16_groups")
    for parameter in (each for buffer in optimizer.buffers for each in buffer.params):
        own = slice(0)
        if parameter in mains:
            bounds = optimizer._get_model_param_range_map(parameter)["param"]
            own = slice(bounds.start, bounds.end)
        yield Master(parameter, mains.get(parameter), own, optimizer.data_parallel_group)
