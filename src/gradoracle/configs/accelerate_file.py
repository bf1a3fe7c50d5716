"""An Accelerate config, with the DeepSpeed file that it may point to."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gradoracle.backends.accelerate.settings import Launch
from gradoracle.backends.deepspeed.settings import SEQUENCE_SIZE
from gradoracle.configs.deepspeed_file import key_remarks, read_deepspeed
from gradoracle.configs.document import Data, Document, read_document
from gradoracle.configs.engine_config import YAML_NAMES, EngineConfig
from gradoracle.configs.model import ANY_RANKS, AUTO, Ask, Given, Reading, Remark
from gradoracle.configs.torch_config import PRECISION, FsdpConfig, TorchConfig
from gradoracle.errors import BadInput

_LINK = ("deepspeed_config", "deepspeed_config_file")
# Stands in for an unsaid num_processes. It must not leave each machine a single process.
_MANY_RANKS = 2**16
_USED = (
    f"distributed_type {PRECISION} num_processes fp16 deepspeed_config_file version "
    "sharding_strategy reshard_after_forward use_orig_params forward_prefetch backward_prefetch "
    "auto_wrap_policy activation_checkpointing transformer_layer_cls_to_wrap min_num_params "
    f"num_machines dp_replicate_size dp_shard_size {' '.join(YAML_NAMES.values())}"
)
_ULYSSES = ("sp_size", "sp_backend")
_CANNOT_RUN = {
    "tp_size": "Accelerate takes only a model that transformers has sharded as it loaded",
    "cp_size": "context parallelism needs CUDA",
}
_NO_EFFECT = (
    "compute_environment debug machine_rank gpu_ids main_process_ip use_cpu "
    "main_process_port rdzv_backend same_network main_training_function enable_cpu_affinity "
    "downcast_bf16 mpirun_config command_file commands tpu_name tpu_zone tpu_use_cluster "
    "tpu_use_sudo tpu_vm tpu_env deepspeed_multinode_launcher deepspeed_hostfile "
    "deepspeed_exclusion_filter deepspeed_inclusion_filter zero3_save_16bit_model "
    "offload_optimizer_nvme_path offload_param_nvme_path state_dict_type "
    "cpu_ram_efficient_loading sync_module_states"
)


def read_accelerate(document: Document, given: Given, ask: Ask) -> Reading:
    linked = _linked_document(document)
    unsaid = document.data.get("num_processes") in (None, -1)
    flags = ["--num_processes", str(given.ranks or _MANY_RANKS)] * bool(given.ranks or unsaid)
    if given.precision:
        flags += [f"--{PRECISION}", given.precision.replace("fp32", "no")]
    launch: Launch = document.read_with(
        lambda data: ask("accelerate", data, flags, linked and linked.data)
    )
    ranks = given.ranks or (None if unsaid and launch.ranks > 1 else launch.ranks)
    remarks = list(_key_remarks(document.data, launch.deepspeed is not None))
    if launch.fp8:
        remarks.append(Remark("not exercised", PRECISION, "bf16 stands in for fp8"))
    if not (launch.precision or linked):
        text = "is not set, which Accelerate takes as no; pass --precision if your script sets it"
        remarks.append(Remark("assumed", PRECISION, text))
    if launch.deepspeed is None:
        config = (FsdpConfig if launch.fsdp else TorchConfig)(
            settings={PRECISION: launch.precision or "no", **(launch.fsdp or {})},
            accumulation=dict.fromkeys([ranks] if ranks else ANY_RANKS, given.accumulation or AUTO),
        )
        return Reading([config], remarks)
    sequence = {SEQUENCE_SIZE: launch.sequence_ranks} if launch.sequence_ranks != 1 else {}
    built = replace(linked or document, data=launch.deepspeed | sequence)
    configs, own = built.read_with(
        lambda data: read_deepspeed(data, replace(given, ranks=ranks), ask)
    )
    if linked:
        remarks += [Remark("assumed", ".".join(_LINK), f"is {linked.path}")]
        remarks += key_remarks(linked.data)
    driven = (c for c in configs if isinstance(c, EngineConfig))
    configs = [replace(c, backend="accelerate", inline=not linked) for c in driven]
    return Reading(configs, [*own, *remarks])


def _linked_document(document: Document) -> Document | None:
    """Accelerate looks in the working folder, which is often the config's own or one above it."""
    section = document.data.get(_LINK[0])
    name = section.get(_LINK[1]) if isinstance(section, dict) else None
    if name in (None, "none") or document.data.get("distributed_type") != "DEEPSPEED":
        return None
    for folder in (Path(), *document.path.absolute().parents):
        try:
            if (path := folder / str(name)).is_file():
                linked = read_document(path)
                json.loads(linked.text)
                return linked
        except json.JSONDecodeError as error:
            problem = f"Accelerate reads it as strict JSON: {error.msg}"
            raise BadInput(f"{path}: line {error.lineno}: {problem}") from error
        except OSError as error:
            raise document.error(_LINK, f"cannot be read: {error.strerror}") from error
    places = "the working folder, or in or above this file's folder"
    raise document.error(_LINK, f"there is no file {name} in {places}")


def _key_remarks(data: Data, has_engine: bool, prefix: str = "") -> Iterator[Remark]:
    for key, value in data.items():
        name = key.removeprefix("fsdp_").removeprefix("parallelism_config_")
        if not value or value == "NO" or (name.endswith("_size") and value == 1):
            continue
        if name in _NO_EFFECT.split():
            yield Remark("ignored", prefix + key, "no effect on the gradient")
        elif isinstance(value, dict) and not prefix:
            yield from _key_remarks(value, has_engine, f"{key}.")
        elif name in _ULYSSES:
            if not has_engine:
                yield Remark("not exercised", prefix + key, "Ulysses needs DeepSpeed's engine")
        elif name in _CANNOT_RUN:
            yield Remark("not exercised", prefix + key, _CANNOT_RUN[name])
        elif name not in _USED.split():
            yield Remark("not exercised", prefix + key, "gradoracle does not pass it on")
