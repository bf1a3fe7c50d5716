"""The arguments, hooks and optimizer of `DistributedDataParallel`, as a case's options ask."""

from inspect import signature
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from gradoracle.backends.preloading import preload
from gradoracle.cases import Scalar
from gradoracle.cases.network_steps import AnyStepsCase
from gradoracle.cases.window import RARELY

preload("torch.distributed.optim")

_TINY_BUCKET = 2**-16
_NEWER_ARGUMENTS = ("batched_grad_copy", "skip_all_reduce_unused_params", "bucket_cap_mb_list")
_KNOWN = signature(DistributedDataParallel.__init__).parameters

DDP_CALL_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "static_graph": RARELY,
    "allreduce_hook": RARELY,
    "zero_redundancy": (None, None, None, None, "plain", "bucket-views"),
    **{name: RARELY for name in _NEWER_ARGUMENTS if name in _KNOWN},
}


def wrapped(probe: torch.nn.Module, case: AnyStepsCase) -> DistributedDataParallel:
    """An argument is left out of a case that breaks its documented condition."""
    options, traits = case.options, case.traits
    arguments: dict[str, Any] = {}
    if options.get("static_graph") and not traits & {"unused-parameter", "uneven-inputs"}:
        arguments["static_graph"] = True
    if options.get("batched_grad_copy"):
        arguments["batched_grad_copy"] = True
    if options.get("skip_all_reduce_unused_params") and _leaves_out_the_same(case):
        arguments["skip_all_reduce_unused_params"] = True
    if options.get("bucket_cap_mb_list"):
        arguments["bucket_cap_mb_list"] = [_TINY_BUCKET, 1]
    elif options.get("tiny_buckets"):
        arguments["bucket_cap_mb"] = _TINY_BUCKET
    model = DistributedDataParallel(
        probe,
        gradient_as_bucket_view=bool(options.get("gradient_as_bucket_view")),
        find_unused_parameters=bool(options.get("find_unused_parameters"))
        or "unused-parameter" in traits,
        **arguments,
    )
    if hook := _hook(case):
        model.register_comm_hook(None, hook)
    return model


def sharded_optimizer(optimizer: torch.optim.Optimizer, form: Scalar) -> Any:
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Its package is slow to import.

    groups = [{"params": group["params"], "lr": group["lr"]} for group in optimizer.param_groups]
    views = form == "bucket-views"
    return ZeroRedundancyOptimizer(groups, type(optimizer), parameters_as_bucket_view=views, lr=1.0)


def _leaves_out_the_same(case: Any) -> bool:
    passes = (gradients for microbatch in case.all_microbatches() for gradients in microbatch)
    return len({tuple(each is None for each in gradients) for gradients in passes}) == 1


def _hook(case: AnyStepsCase) -> Any:
    # A hook does its own dividing, by all ranks.
    explicit = case.options.get("allreduce_hook") and "mean-over-active-ranks" not in case.traits
    plain = default_hooks.allreduce_hook
    match getattr(case, "communication_dtype", None), bool(explicit):
        case "float16", False:
            return default_hooks.fp16_compress_hook
        case "float16", True:
            return default_hooks.fp16_compress_wrapper(plain)
        case "bfloat16", False:
            return _unnamed(default_hooks.bf16_compress_hook)
        case "bfloat16", True:
            return _unnamed(default_hooks.bf16_compress_wrapper(plain))
    return plain if explicit else None


def _unnamed(hook: Any) -> Any:
    """DDP checks a hook's annotations, and by name refuses those for bfloat16 without NCCL."""

    def compress(state, bucket):  # type: ignore[no-untyped-def]
        return hook(state, bucket)

    return compress
