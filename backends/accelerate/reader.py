"""What a config means, according to `accelerate launch` and the plugins that it sets up.

The launcher's own code works out the environment of a launch. Nothing is launched.
"""

import os
import tempfile
from typing import Any
from unittest.mock import patch

import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import launch as launching

from gradoracle.backends.accelerate.accelerator import forget_state
from gradoracle.backends.accelerate.settings import Launch
from gradoracle.backends.kit.reading import library_decides
from gradoracle.cases import Scalar
from gradoracle.errors import CouldNotCheck


def read(data: dict[str, Any], flags: list[str], linked: dict[str, Any] | None) -> Launch:
    """`flags` are those of `accelerate launch`, and `linked` is the `deepspeed_config_file`."""
    if data.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise CouldNotCheck("SageMaker launches are not covered")
    with (
        tempfile.NamedTemporaryFile("w", suffix=".yaml") as file,
        patch.dict(os.environ),
        # The launcher would probe the port that the file names.
        patch.multiple(launching, is_port_in_use=lambda port: False),
    ):
        forget_state()
        yaml.safe_dump(data, file)
        arguments = launch_command_parser().parse_args(["--config_file", file.name, *flags, "-"])
        with library_decides("accelerate", unsaid=f" at {file.name}"):
            arguments, config, precision_in_file = _validate_launch_command(arguments)
        if arguments.tpu or arguments.use_megatron_lm:
            raise CouldNotCheck("XLA and Megatron-LM launches are not covered")
        fp8 = str(arguments.mixed_precision).lower() == "fp8"
        if fp8:
            arguments.mixed_precision = "bf16"  # The launcher would ask this machine for fp8.
        arguments.main_process_port = None  # At 0, it would bind a free one.
        fields = [*config.deepspeed_config, *["mixed_precision"] * precision_in_file]
        with library_decides("accelerate"):
            arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
            if arguments.use_deepspeed:
                os.environ.update(launching.prepare_deepspeed_cmd_env(arguments)[1])
            else:
                os.environ.update(launching.prepare_multi_gpu_env(arguments))
            precision = os.environ["ACCELERATE_MIXED_PRECISION"]
            chosen = precision if precision_in_file or "--mixed_precision" in flags else None
            alone = not config.distributed_type or config.distributed_type == "NO"
            return Launch(
                ranks=1 if alone else int(arguments.num_processes),
                precision=chosen,
                fp8=fp8,
                deepspeed=_deepspeed(linked, chosen) if arguments.use_deepspeed else None,
                sequence_ranks=int(getattr(arguments, "parallelism_config_sp_size", None) or 1),
                fsdp=_fsdp(arguments) if arguments.use_fsdp else None,
            )


def _deepspeed(linked: dict[str, Any] | None, precision: str | None) -> dict[str, Any]:
    os.environ.pop("ACCELERATE_DEEPSPEED_CONFIG_FILE", None)  # The plugin must open no path.
    plugin = DeepSpeedPlugin(hf_ds_config=linked)
    if precision:
        plugin.set_mixed_precision(precision)
    config: dict[str, Any] = plugin.deepspeed_config
    return config


def _fsdp(arguments: Any) -> dict[str, Scalar]:
    # These only load the first weights, and the plugin refuses them without an accelerator.
    os.environ.update(FSDP_SYNC_MODULE_STATES="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false")
    plugin = FullyShardedDataParallelPlugin()
    version = getattr(plugin, "fsdp_version", 1)
    options = {
        "version": version,
        "shard_each_module": plugin.auto_wrap_policy is not None,
        "activation_checkpointing": plugin.activation_checkpointing,
    }
    if version == 2:
        replicas = getattr(arguments, "parallelism_config_dp_replicate_size", 1)
        return options | {
            "reshard_after_forward": plugin.reshard_after_forward,
            "hybrid_shard": int(replicas) > 1,
        }
    return options | {
        "sharding_strategy": plugin.sharding_strategy.name,
        "one_device_per_node": arguments.num_processes == arguments.num_machines,
        "use_orig_params": plugin.use_orig_params,
        "forward_prefetch": plugin.forward_prefetch,
        "backward_prefetch": plugin.backward_prefetch and plugin.backward_prefetch.name,
    }
