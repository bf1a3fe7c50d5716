"""The built-in backends: each is a subfolder whose `BACKEND` is a `Library`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from gradoracle.cases import Variant
from gradoracle.names import families_in, family_modules

_FOLDER = Path(__file__).parent


@dataclass(frozen=True, kw_only=True)
class Library:
    """A backend made of one module for each family. Only `variants` imports the library."""

    name: str
    distribution: str
    install: str
    identify: Callable[[], str | None] | None = None
    """Finds the version, or None if absent, where the distribution's name does not tell."""

    @property
    def version(self) -> str | None:
        if self.identify:
            return self.identify()
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    @property
    def families(self) -> list[str]:
        return families_in(_package(self.name))

    @property
    def variants(self) -> list[Variant]:
        modules = family_modules(_package(self.name))
        return [variant for module in modules for variant in module.VARIANTS]


@cache
def library_names() -> list[str]:
    return sorted(path.parent.name.replace("_", "-") for path in _FOLDER.glob("*/__init__.py"))


def library(name: str) -> Library:
    found: Library = import_module(_package(name)).BACKEND
    return found


def builtin_deviation_files() -> list[Path]:
    return sorted(_FOLDER.glob("*/known/*.toml"))


def _package(name: str) -> str:
    return f"gradoracle.backends.{name.replace('-', '_')}"
