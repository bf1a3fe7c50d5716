"""From a path to a config, whichever library it is for."""

from pathlib import Path

from gradoracle.configs.accelerate_file import is_accelerate, read_accelerate
from gradoracle.configs.deepspeed_file import is_deepspeed, read_deepspeed
from gradoracle.configs.document import read_document
from gradoracle.configs.model import Config
from gradoracle.errors import BadInput


def read_config(path: Path) -> Config:
    document = read_document(path)
    if is_accelerate(document):
        return read_accelerate(document)
    if is_deepspeed(document):
        return read_deepspeed(document)
    raise BadInput(
        f"{path}: line 1: not a DeepSpeed or Accelerate config; it has no key such as "
        "train_batch_size, zero_optimization or distributed_type"
    )
