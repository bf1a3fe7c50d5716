"""A DeepSpeed engine for one case. Import this module before any of DeepSpeed's."""

import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import nn

from gradoracle.backends import Context
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.preloading import preload

if os.environ.get("GRADORACLE_DEVICE") == "cpu":
    os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed as deepspeed  # Adapters take it from here, so that it is set up first.
from deepspeed.accelerator import get_accelerator
from deepspeed.ops import __compatible_ops__
from deepspeed.utils import safe_get_full_fp32_param

# Left on, the first group of ranks would compile a shared-memory transport for over a minute.
__compatible_ops__["deepspeed_shm_comm"] = False

preload(
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.stage3",
)

NO_FLOAT64 = {"float64": "a DeepSpeed engine trains in float32, bfloat16 or float16"}
NEEDS_AUTOCAST = unsupported_without(
    hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"), "torch_autocast"
)
CONFIG_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def base_config(
    dtype: str, context: Context, *, microbatches: int = 1, loss_scale: float = 1.0
) -> dict[str, Any]:
    """A config that changes no gradient: clipping off, a static loss scale, a client optimizer."""
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": 0.0,  # Its default differs between releases.
        "steps_per_print": 10**9,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # The default buckets would allocate gigabytes.
        "zero_optimization": {
            "stage": context.zero_stage or 0,
            "reduce_bucket_size": 4096,
            "allgather_bucket_size": 4096,
        },
    }
    if dtype == "bfloat16":
        config["bf16"] = {"enabled": True}
    elif dtype == "float16":
        config["fp16"] = {"enabled": True, "loss_scale": loss_scale}
    return config


def set_buckets(config: dict[str, Any], size: object) -> None:
    """None leaves their sizes to DeepSpeed."""
    for name in ("reduce_bucket_size", "allgather_bucket_size"):
        config["zero_optimization"][name] = size
        if size is None:
            del config["zero_optimization"][name]


def offload_optimizer(config: dict[str, Any]) -> None:
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}


def join() -> None:
    """Let DeepSpeed use the ranks' process group, and float16 on any CPU."""
    _force_float16()
    if not deepspeed.comm.is_initialized():
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)


@contextmanager
def running_engine(
    model: nn.Module, optimizer: Any, config: Mapping[str, Any], **arguments: Any
) -> Iterator[Any]:
    """`optimizer` may be None if the config names one."""
    join()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, **arguments)
    yield engine
    # Not after an error: it may wait on other ranks, and the group is restarted anyway.
    # Release 0.16 ends by deleting a buffer that it may never have made, which harms no gradient.
    with suppress(AttributeError):
        engine.destroy()


@contextmanager
def quoting_assertions() -> Iterator[None]:
    """An assertion without a message gets its own line as one, so that an entry can name it."""
    try:
        yield
    except AssertionError as error:
        error.args = error.args or (traceback.extract_tb(error.__traceback__)[-1].line,)
        raise


def run_window(engine: Any, microbatches: Iterable[Any]) -> None:
    """Everything up to the step that ends a window."""
    for position, inputs in enumerate(microbatches):
        if position:
            engine.step()
        engine.backward(engine(inputs))


def notes(dtype: str) -> tuple[str, ...]:
    forced = dtype == "float16" and _force_float16()
    return ("float16 was forced on: DeepSpeed refuses it on this CPU",) if forced else ()


def full_weights(parameters: list[Any]) -> list[torch.Tensor]:
    """The weights that the next forward pass will see, gathered under ZeRO-3."""
    # One that a module still holds is whole already, and may not be partitioned afterwards.
    released = [p for p in parameters if not getattr(p, "ds_active_sub_modules", None)]
    with deepspeed.zero.GatheredParameters(released):
        return [parameter.detach().clone() for parameter in parameters]


def master_weight(parameter: Any) -> torch.Tensor:
    """The optimizer's float32 copy of a weight, or the weight itself at stage 0."""
    if getattr(parameter, "ds_numel", None) == 0:
        # The optimizer leaves it out, on purpose.
        return torch.zeros(parameter.ds_shape, device=parameter.device)
    master: torch.Tensor | None = safe_get_full_fp32_param(parameter)
    return parameter.detach().clone() if master is None else master.clone()


@cache
def _force_float16() -> bool:
    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu" or accelerator.is_fp16_supported():
        return False
    accelerator.is_fp16_supported = lambda: True
    # Release 0.16 keeps a fixed list, by which stage 0 refuses to reduce.
    dtypes = list(dict.fromkeys([*accelerator.supported_dtypes(), torch.float16]))
    accelerator.supported_dtypes = lambda: dtypes
    return True
