"""The settings of a user's config that may reach an engine. This module imports nothing heavy.

They travel as a case's options, so they may also come from a counterexample file. None of them
names a host, a path or code, and no other is ever passed on.
"""

from collections.abc import Mapping
from typing import Any

from gradoracle.cases import Scalar

CONFIG_VARIANT = "config"
ZERO = "zero_optimization."
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "bfp16": "bfloat16", "fp16": "float16"}

KEPT: dict[str, Scalar] = {
    "prescale_gradients": False,
    "gradient_predivide_factor": 1.0,
    "gradient_allreduce_op": "mean",
    "communication_data_type": None,
    "managed_gradient_accumulation": True,
    "disable_allgather": False,
    "data_types.grad_accum_dtype": None,
    "bf16.immediate_grad_update": False,
    "bf16.check_grad_overflow": True,
    "fp16.auto_cast": False,
    "fp16.hysteresis": 2,
    "fp16.consecutive_hysteresis": False,
    "fp16.min_loss_scale": 1,
    ZERO + "allgather_partitions": True,
    ZERO + "compute_grad_norm": True,
    ZERO + "contiguous_gradients": True,
    ZERO + "ignore_unused_parameters": True,
    ZERO + "memory_efficient_linear": True,
    ZERO + "overlap_comm": False,
    ZERO + "parameter_alignment": False,
    ZERO + "reduce_scatter": True,
    ZERO + "retain_gpu_grad_partition_until_step": False,
    ZERO + "round_robin_gradients": False,
    ZERO + "use_multi_rank_bucket_allreduce": True,
    ZERO + "stage3_allgather_sequential": False,
    ZERO + "stage3_model_persistence_threshold": 2**63 - 1,
    ZERO + "stage3_module_granularity_threshold": 0,
    ZERO + "stage3_use_all_reduce_for_fetch_params": False,
}
"""Passed on as they are. Each has its default, which also gives its type."""

SIZES: dict[str, tuple[int, ...]] = {
    ZERO + "reduce_bucket_size": (1, 2, 3),
    ZERO + "allgather_bucket_size": (1, 2),
    ZERO + "sub_group_size": (3,),
    ZERO + "stage3_prefetch_bucket_size": (3,),
    ZERO + "stage3_param_persistence_threshold": (3,),
    ZERO + "stage3_max_live_parameters": (3,),
    ZERO + "stage3_max_reuse_distance": (3,),
}
"""Numbers of elements, which shrink with the model. Each has the stages that read it."""


def configured_spec(backend: str) -> str:
    return f"gradoracle.backends.{backend}.configured:BACKEND"


def option_name(setting: str) -> str:
    """As in the other DeepSpeed cells, so that the same known deviations apply."""
    return setting.removeprefix(ZERO)


def write_settings(config: dict[str, Any], options: Mapping[str, Scalar]) -> None:
    for setting in (*KEPT, *SIZES):
        if option_name(setting) in options:
            section, _, key = setting.rpartition(".")
            holder = config.setdefault(section, {}) if section else config
            holder[key] = options[option_name(setting)]
    for option, key in (("offload", "offload_optimizer"), ("offload_param", "offload_param")):
        if options.get(option):
            config["zero_optimization"][key] = {"device": "cpu", "pin_memory": False}
