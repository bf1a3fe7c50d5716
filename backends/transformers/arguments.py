"""The `TrainingArguments` of a quiet run on the ranks' own process group."""

from typing import Any

import torch
from transformers import TrainingArguments

from gradoracle.backends import Context
from gradoracle.backends.kit.releases import require

_AVERAGING = "average_tokens_across_devices"


def quiet_settings(context: Context, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_grad_norm": 0.0,
        "use_cpu": context.device == "cpu",
        "ddp_backend": torch.distributed.get_backend() if context.world_size > 1 else None,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def training_arguments(context: Context, folder: str, **settings: Any) -> Any:
    return TrainingArguments(**quiet_settings(context, folder) | settings)


def averaging(across_ranks: bool, context: Context) -> dict[str, bool]:
    """The setting that makes a mean run over all ranks' tokens, where the release has it."""
    if _AVERAGING in TrainingArguments.__dataclass_fields__:
        return {_AVERAGING: across_ranks}
    require(context.world_size == 1 or not across_ranks, _AVERAGING)
    return {}
