"""Modules that only some cases import. The host imports them once, in place of each new rank."""

from contextlib import suppress
from importlib import import_module

# For bfloat16 arrays, for any optimizer or checkpointed module, and for sending a tensor.
_waiting = ["ml_dtypes", "torch._dynamo", "torch.utils.serialization"]


def preload(*modules: str) -> None:
    """Name more of them."""
    _waiting.extend(modules)


def import_waiting() -> None:
    """One that is absent or broken is left to the library, which meets it in its own way."""
    while _waiting:
        with suppress(Exception):
            import_module(_waiting.pop(0))
