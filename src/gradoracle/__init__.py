"""gradoracle: does this implementation compute the gradient that the mathematics says?

The names here are what an adapter needs. They load on first use, because pytest imports this
package in every project that has it installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradoracle.backends import Context
    from gradoracle.cases import Observation, Only, Variant
    from gradoracle.errors import Unsupported

__all__ = ["Context", "Observation", "Only", "Unsupported", "Variant"]

_HOMES = {
    "Context": "backends",
    "Observation": "cases",
    "Only": "cases",
    "Unsupported": "errors",
    "Variant": "cases",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradoracle' has no attribute {name!r}")
    return getattr(import_module(f"gradoracle.{_HOMES[name]}"), name)
