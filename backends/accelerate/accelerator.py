"""A new Accelerator for each case, confirmed to run as the case asks."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch.nn.parallel import DistributedDataParallel

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import scaler_settings
from gradoracle.backends.preloading import preload
from gradoracle.cases.network_steps import AnyStepsCase
from gradoracle.errors import Unsupported

preload("datasets", "transformers.integrations.deepspeed")

PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}


def forget_state() -> None:
    """Accelerate keeps its settings in singletons and in the environment."""
    for state in (AcceleratorState, PartialState, GradientState):
        state._shared_state.clear()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def new_accelerator(
    context: Context, *, ddp: Any = None, deepspeed: Any = None, **arguments: Any
) -> Any:
    """`ddp` holds DDP's arguments, and `deepspeed` is a config for the DeepSpeed plugin."""
    forget_state()
    plugin = deepspeed and DeepSpeedPlugin(hf_ds_config=deepspeed, zero3_init_flag=False)
    accelerator = Accelerator(
        # With cpu=True the DeepSpeed plugin is silently ignored.
        cpu=context.device == "cpu" and not plugin,
        deepspeed_plugin=plugin,
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=torch.distributed.get_backend()),
            DistributedDataParallelKwargs(**ddp or {}),
        ],
        **arguments,
    )
    if accelerator.num_processes != context.world_size:
        raise RuntimeError(f"Accelerate sees {accelerator.num_processes} processes")
    return accelerator


def install_scaler(accelerator: Any, case: AnyStepsCase, kind: Any = torch.amp.GradScaler) -> str:
    """On a CPU, `fp16` gives neither autocast nor a loss scaler. Returns a note for the report."""
    accelerator.native_amp = True
    accelerator.scaler = kind(accelerator.device.type, **scaler_settings(case))
    if accelerator.device.type != "cpu":
        return f"Accelerate's {kind.__name__} was replaced by one with the case's loss scale"
    return f"Accelerate was given the {kind.__name__} that it makes only on a GPU"


def confirm_distributed(model: object, context: Context) -> None:
    if context.world_size > 1 and not isinstance(model, DistributedDataParallel):
        raise RuntimeError(f"Accelerate prepared a {type(model).__name__}, not a DDP model")


def require_plugin_packages() -> None:
    for needed in ("deepspeed", "transformers"):
        if not find_spec(needed):
            raise Unsupported(f"Accelerate's DeepSpeed plugin needs {needed}: pip install {needed}")
