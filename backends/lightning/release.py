"""The installed release of Lightning, under each of the names that it has here."""

from dataclasses import dataclass
from importlib import import_module, util
from typing import Any

from gradoracle.backends.library import library
from gradoracle.cases import Case, Scalar

_MODULES = {
    "lightning": ("lightning.pytorch", "lightning.fabric"),
    "pytorch-lightning": ("pytorch_lightning", "lightning_fabric"),
}


@dataclass(frozen=True)
class Package:
    """Each distribution has its own copy of the code, and their classes do not mix."""

    trainer: Any
    fabric: Any
    """None before Fabric was made."""


def _imported(trainer: str, fabric: str) -> Package:
    return Package(import_module(trainer), util.find_spec(fabric) and import_module(fabric))


_PACKAGES = [_imported(*_MODULES[name]) for name in sorted(library("lightning").releases)]
_FIRST = _PACKAGES[0]

PACKAGE_OPTION: dict[str, tuple[Scalar, ...]] = (
    {"as_pytorch_lightning": (False, True)} if len(_PACKAGES) > 1 else {}
)
HAS_FABRIC = hasattr(_FIRST.fabric, "Fabric")
HAS_HALF = hasattr(_FIRST.trainer.plugins, "HalfPrecision")
HAS_MODEL_PARALLEL = hasattr(_FIRST.trainer.strategies, "ModelParallelStrategy")
IS_VERSION_2 = int(_FIRST.trainer.__version__.partition(".")[0]) >= 2
"""It renamed the precisions, stopped rounding `grad_norm`, and let Fabric clip, reduce and save."""


def package_for(case: Case) -> Package:
    return _PACKAGES[-1 if case.options.get("as_pytorch_lightning") else 0]
