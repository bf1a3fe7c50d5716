"""Read a file as `accelerate launch` does, with the DeepSpeed file that it may point to."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gradoracle.cases import Scalar
from gradoracle.configs.deepspeed_file import is_deepspeed, read_deepspeed
from gradoracle.configs.document import Document, read_document
from gradoracle.configs.engine_config import (
    CLIPPING,
    MICROBATCHES,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGE,
    YAML_NAMES,
    EngineConfig,
)
from gradoracle.configs.model import Config, Remark
from gradoracle.configs.torch_config import PRECISION, RESHARD, TorchConfig
from gradoracle.errors import CouldNotCheck

_TYPE, _PLUGIN, _FILE = "distributed_type", "deepspeed_config", "deepspeed_config_file"
_DEVICES = ("cpu", "gpu", "npu", "mlu", "sdaa", "musa", "xpu", "hpu", "neuron")
_UNCOVERED = ("megatron_lm", "xla", "tpu", "data_parallel", "model_parallel")
_TYPES = ("no", "deepspeed", "fsdp", *(f"multi_{device}" for device in _DEVICES), *_UNCOVERED)
_READ = (_TYPE, PRECISION, "num_processes", "fp16")
_NO_EFFECT = (
    "compute_environment debug machine_rank num_machines gpu_ids main_process_ip use_cpu "
    "main_process_port rdzv_backend same_network main_training_function enable_cpu_affinity "
    "downcast_bf16 mpirun_config command_file commands tpu_name tpu_zone tpu_use_cluster "
    "tpu_use_sudo tpu_vm tpu_env deepspeed_multinode_launcher deepspeed_hostfile "
    "deepspeed_exclusion_filter deepspeed_inclusion_filter zero3_save_16bit_model "
    "offload_optimizer_nvme_path offload_param_nvme_path fsdp_state_dict_type "
    "fsdp_cpu_ram_efficient_loading"
)


def is_accelerate(document: Document) -> bool:
    return any(key in document.data for key in (_TYPE, "compute_environment", _PLUGIN))


def read_accelerate(document: Document) -> Config:
    data = document.section("the file", document.data)
    if _TYPE not in data:
        raise document.error(_TYPE, "is missing, and Accelerate requires it")
    kind = document.choice(_TYPE, _word(data[_TYPE]), _TYPES)
    if kind in _UNCOVERED:
        raise CouldNotCheck(f"{document.path}: {_TYPE} {kind.upper()} is not covered")
    precision, remarks = _precision(document, data)
    processes = data.get("num_processes")
    ranks = None if processes in (None, -1) else document.whole("num_processes", processes, 1)
    own = {"deepspeed": _PLUGIN, "fsdp": "fsdp_config"}.get(kind, "")
    section = document.section(own, data.get(own))
    remarks += _unread("", data, (*_READ, own))
    config: Config
    if kind == "deepspeed":
        config = _read_plugin(document, section, precision)
    elif kind == "fsdp":
        config = _read_fsdp(document, section, precision or "no")
    else:
        config = TorchConfig(settings={PRECISION: precision or "no"}, ranks=None, remarks=())
    ranks = 1 if kind == "no" else ranks or config.ranks
    return replace(config, ranks=ranks, remarks=(*config.remarks, *remarks))


def _precision(document: Document, data: dict[str, Any]) -> tuple[str | None, list[Remark]]:
    written = data.get(PRECISION, "fp16" if data.get("fp16") else None)
    if written is None:
        return None, []
    precision = document.choice(PRECISION, _word(written), ("no", "bf16", "fp16", "fp8"))
    if precision == "fp8":
        return "bf16", [Remark("not exercised", PRECISION, "bf16 stands in for fp8")]
    return precision, []


def _read_plugin(document: Document, section: dict[str, Any], precision: str | None) -> Config:
    given: dict[str, Scalar] = {}
    if precision:
        given = {f"{name}.enabled": precision == name for name in ("fp16", "bf16")}
    remarks = _unread(f"{_PLUGIN}.", section, (_FILE, *YAML_NAMES.values()))
    if _is_unset(section.get(_FILE)):
        config = _read_inline(document, section, given)
    else:
        for name in YAML_NAMES.values():
            if name in section:
                problem = f"cannot stand beside {_FILE}; Accelerate refuses that"
                raise document.error(f"{_PLUGIN}.{name}", problem)
        linked = _linked_document(document, section[_FILE])
        config = read_deepspeed(linked, given)
        remarks.append(Remark("assumed", f"{_PLUGIN}.{_FILE}", f"is {linked.path}"))
        if precision:
            # Accelerate adds a section that the file lacks, and overrides none that it has.
            config = replace(config, settings={**given, **config.settings})
            if config.settings["fp16.enabled"] and config.settings["bf16.enabled"]:
                raise document.error(PRECISION, f"contradicts the precision in {linked.path}")
            text = (
                f"is also passed as --{PRECISION}; otherwise Accelerate refuses it beside {_FILE}"
            )
            remarks.append(Remark("assumed", PRECISION, text))
    return replace(config, backend="accelerate", remarks=(*config.remarks, *remarks))


def _read_inline(
    document: Document, section: dict[str, Any], given: dict[str, Scalar]
) -> EngineConfig:
    settings: dict[str, Scalar] = {STAGE: 2, CLIPPING: 1.0, MICROBATCHES: None, **given}
    remarks = []
    for setting, name in YAML_NAMES.items():
        value, place = section.get(name), f"{_PLUGIN}.{name}"
        if _is_unset(value) or value == "auto":
            if setting in settings:
                taken = settings[setting] or "up to your script; tried 1 to 4"
                remarks.append(Remark("assumed", place, f"is not fixed, and was taken as {taken}"))
        elif setting in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM):
            settings[setting] = document.choice(place, value, ("cpu", "nvme", "none"))
        elif setting == CLIPPING:
            settings[setting] = document.number(place, value)
        else:
            settings[setting] = document.whole(place, value, setting == MICROBATCHES)
    if settings[STAGE] not in range(4):
        raise document.wrong(f"{_PLUGIN}.zero_stage", settings[STAGE], "0, 1, 2 or 3")
    if given.get("fp16.enabled"):
        settings["fp16.auto_cast"] = True
    return EngineConfig(settings=settings, ranks=None, remarks=tuple(remarks), inline=True)


def _linked_document(document: Document, name: object) -> Document:
    """Accelerate looks in the working folder, which is often the config's own or one above it."""
    setting = f"{_PLUGIN}.{_FILE}"
    if not isinstance(name, str):
        raise document.wrong(setting, name, "a path")
    for folder in (Path(), *document.path.absolute().parents):
        try:
            found = (folder / name).is_file()
        except OSError as error:
            raise document.error(setting, f"cannot be read: {error.strerror}") from error
        if found:
            linked = read_document(folder / name)
            if not is_deepspeed(linked):
                raise document.error(setting, f"names {name}, which is not a DeepSpeed config")
            return linked
    places = "the working folder, or in or above this file's folder"
    raise document.error(setting, f"names {name}, and there is no such file in {places}")


def _read_fsdp(document: Document, section: dict[str, Any], precision: str) -> Config:
    if document.whole("fsdp_config.fsdp_version", section.get("fsdp_version", 1)) != 2:
        raise CouldNotCheck(f"{document.path}: of FSDP, only fsdp_version 2 is covered")
    reshard = document.flag(RESHARD, section.get("fsdp_reshard_after_forward", True))
    remarks = _unread("fsdp_config.", section, ("fsdp_version", "fsdp_reshard_after_forward"))
    settings: dict[str, Scalar] = {PRECISION: precision, RESHARD: reshard}
    return TorchConfig(settings=settings, ranks=None, remarks=tuple(remarks), sharded=True)


def _unread(prefix: str, section: dict[str, Any], read: tuple[str, ...]) -> list[Remark]:
    return [
        Remark("ignored", prefix + key, "no effect on the gradient")
        if key in _NO_EFFECT.split()
        else Remark("not exercised", prefix + key, "gradoracle does not pass it on")
        for key, value in section.items()
        if key not in read and value and value != "NO"
    ]


def _word(value: object) -> object:
    """YAML reads a bare `no` as false."""
    return "no" if value is False else value


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() == "none")
