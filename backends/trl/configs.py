"""TRL's trainers and configs, wherever the installed release keeps them."""

import inspect
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import datasets
import trl

from gradoracle.backends.kit.releases import require
from gradoracle.backends.transformers.session import has_field

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
datasets.disable_progress_bars()


@cache
def part(method: str, kind: str) -> Any:
    """Such as `DPOConfig` for `dpo` and `Config`; None if this release lacks it."""
    name = (method.title() if method == "reward" else method.upper()) + kind
    if name in dir(trl):
        return getattr(trl, name)
    if find_spec("trl.experimental") and find_spec(f"trl.experimental.{method}"):
        return getattr(import_module(f"trl.experimental.{method}"), name)
    return None


@cache
def mentions(method: str, word: str) -> bool:
    """Whether a trainer's source names a loss type or an argument."""
    trainer = part(method, "Trainer")
    owners = (
        [each for each in trainer.__mro__ if each.__module__.startswith("trl.")] if trainer else []
    )
    return any(word in _source(each.__module__) for each in owners)


def has(method: str, setting: str) -> bool:
    return has_field(part(method, "Config"), setting)


def config_for(method: str, settings: dict[str, Any], **if_present: Any) -> Any:
    """Refuses the case if the release lacks one of `settings`."""
    for name in settings:
        require(has(method, name), f"{name} for {method}")
    present = {name: value for name, value in if_present.items() if has(method, name)}
    return part(method, "Config")(**present | settings)


@cache
def _source(module: str) -> str:
    return inspect.getsource(import_module(module))
