"""What each operation asks of an adapter, in words. `explain` and the docs both print these.

A module has the name of the page in docs/operations that shows it. A case's fields are
described where they are defined, by their docstrings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pkgutil import iter_modules


@dataclass(frozen=True)
class Description:
    task: str
    """What the adapter does with a case."""
    outputs: Mapping[str, str]
    witnesses: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Page:
    name: str
    operations: Mapping[str, Description]
    choices: Mapping[str, str]
    """The meaning of each that is not simply the case's field of that name."""
    conventions: Mapping[str, str]


@cache
def pages() -> list[Page]:
    return [
        Page(name.replace("_", "-"), module.OPERATIONS, module.CHOICES, module.CONVENTIONS)
        for name in (found.name for found in iter_modules(__path__))
        if hasattr(module := import_module(f"{__name__}.{name}"), "OPERATIONS")
    ]
