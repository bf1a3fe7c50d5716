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
FABRIC_CLIPS = HAS_FABRIC and hasattr(_FIRST.fabric.Fabric, "clip_gradients")
HAS_HALF = hasattr(_FIRST.trainer.plugins, "HalfPrecision")
HAS_MODEL_PARALLEL = hasattr(_FIRST.trainer.strategies, "ModelParallelStrategy")
NAMES_PRECISION_IN_FULL = int(_FIRST.trainer.__version__.partition(".")[0]) >= 2


def package_for(case: Case) -> Package:
    return _PACKAGES[-1 if case.options.get("as_pytorch_lightning") else 0]
