"""Importing GaLore with no download."""

import sys
from importlib import import_module
from types import ModuleType


def import_galore() -> ModuleType:
    """It imports bitsandbytes, which on some CPUs asks `kernels` to fetch one from a model hub."""
    loaded = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if loaded:
            sys.modules["kernels"] = loaded
    return import_module("galore_torch")
