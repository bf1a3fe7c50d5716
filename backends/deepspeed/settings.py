"""The settings of a user's config that may reach an engine. This module imports nothing heavy.

They travel as a case's options, so they may also come from a counterexample file. None of them
names a host, a path or code, and no other is ever passed on.
"""

from collections.abc import Mapping
from typing import Any

from gradoracle.cases import Scalar

CONFIG_VARIANT = "config"
ZERO = "zero_optimization."
STAGE, CLIPPING, MICROBATCHES = ZERO + "stage", "gradient_clipping", "gradient_accumulation_steps"
SCALE, POWER = "fp16.loss_scale", "fp16.initial_scale_power"
SCALE_WINDOW = "fp16.loss_scale_window"

FITTED = (STAGE, CLIPPING, MICROBATCHES, SCALE, POWER, SCALE_WINDOW, "fp16.enabled", "bf16.enabled")
"""These decide the cell and the cases."""

_OUTSIDE_ZERO = (
    "prescale_gradients gradient_predivide_factor gradient_allreduce_op communication_data_type "
    "managed_gradient_accumulation disable_allgather data_types.grad_accum_dtype "
    "bf16.immediate_grad_update bf16.check_grad_overflow fp16.auto_cast fp16.hysteresis "
    "fp16.consecutive_hysteresis fp16.min_loss_scale"
)
_IN_ZERO = (
    "allgather_partitions compute_grad_norm contiguous_gradients ignore_unused_parameters "
    "memory_efficient_linear overlap_comm parameter_alignment reduce_scatter "
    "retain_gpu_grad_partition_until_step round_robin_gradients use_multi_rank_bucket_allreduce "
    "stage3_allgather_sequential stage3_model_persistence_threshold "
    "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params"
)
KEPT = (*_OUTSIDE_ZERO.split(), *(ZERO + key for key in _IN_ZERO.split()))
"""Passed on as they are."""

TENSOR = "tensor_parallel."
TENSOR_SIZE, SEQUENCE_SIZE = TENSOR + "autotp_size", "sequence_parallel_size"
DATA_SIZE, SEQUENCE_FORMAT = "data_parallel_size", "seq_parallel_communication_data_type"
_IN_TENSOR = (
    "tp_overlap_comm vocab_parallel_lm_head vocab_parallel_embedding vocab_parallel_ce_backend"
)
PARALLEL = (
    TENSOR_SIZE,
    *(TENSOR + key for key in _IN_TENSOR.split()),
    SEQUENCE_SIZE,
    DATA_SIZE,
    SEQUENCE_FORMAT,
)
"""These add cells on a mesh, and decide their options."""

OFFLOADS = {
    "offload": ZERO + "offload_optimizer.device",
    "offload_param": ZERO + "offload_param.device",
}
"""By the name of the option that turns each on."""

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
    for option, setting in OFFLOADS.items():
        if options.get(option):
            section, key, _ = setting.split(".")
            config[section][key] = {"device": "cpu", "pin_memory": False}
