"""The fixed vocabulary. It imports nothing heavy, so `--help` and pytest's start-up can use it."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

FAMILIES = ("projection", "normalization", "tiling", "clipping", "kfac", "accumulation")
RULES = "rules"
"""The family of users' own rules. It has no fixed properties."""
SELECTABLE_FAMILIES = (*FAMILIES, RULES)
DTYPES = ("float64", "float32", "bfloat16", "float16")
ZERO_STAGES = (0, 1, 2, 3)
REAL_SIZE = "real-size"
"""In the id of each property that needs large tensors."""
LEFT_TO_STANDARD = "; use --profile standard"
"""How the reason ends for which the quick profile leaves a cell out."""

DEFAULT_OUT = "gradoracle-report"
DEFAULT_TIMEOUT = 60.0
MOST_SHARDS = 1000


def families_in(package: str) -> list[str]:
    """The families for which `package` has a module."""
    return [family for family in FAMILIES if find_spec(f"{package}.{family}")]


def family_modules(package: str) -> list[ModuleType]:
    """Import each family's module in `package`. Adding the file is all that registers it.

    Several families share the module `real_size`.
    """
    names = (f"{package}.{name}" for name in (*FAMILIES, "real_size"))
    return [import_module(name) for name in names if find_spec(name)]
