"""The built-in backends: each is a subfolder with a `recipe.toml` and a module for each family."""

import shlex
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from itertools import product
from pathlib import Path

from packaging.version import Version

from gradoracle.backends.recipe import Recipe, read_recipes
from gradoracle.cases import Variant
from gradoracle.names import families_in, family_modules

_recipes = cache(read_recipes)


@dataclass(frozen=True)
class Library:
    """Only `variants` imports the library itself."""

    name: str
    recipe: Recipe

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        if self.recipe.telltale:
            package, file = self.recipe.telltale.split("/", 1)
            spec = util.find_spec(package)
            if not (spec and spec.origin and Path(spec.origin).parent.joinpath(file).is_file()):
                return None
        return next(iter(self.releases.values()), None)

    @property
    def releases(self) -> dict[str, str]:
        """The version that is checked, by each distribution that has it: the first on the path."""
        names = (self.recipe.distribution, *self.recipe.also_named)
        found: dict[str, str] = {}
        for folder, name in product(sys.path, names):
            for each in metadata.distributions(name=name, path=[folder]):
                found.setdefault(name, each.version)
        return {name: own for name, own in found.items() if own == next(iter(found.values()))}

    def install(self, specifier: str = "") -> str:
        """The command that installs it, such as at `==1.2`."""
        recipe = self.recipe
        target = "." if recipe.repository else recipe.distribution + specifier
        line = " && ".join(f"pip install {shlex.join(step)}" for step in recipe.steps(target))
        return f"{line} (in a clone of {recipe.repository})" if recipe.repository else line

    @property
    def obstacle(self) -> str | None:
        """Why the adapters cannot run here, and what to do about it."""
        version, oldest = self.version, self.recipe.oldest
        if version is None:
            return f"not installed. Install it with: {self.install()}"
        if Version(Version(version).base_version) < Version(oldest):
            upgrade = self.install(f">={oldest}")
            return f"too old: its adapters need {oldest}, not {version}. Upgrade it with: {upgrade}"
        return None

    def import_failure(self, cause: object) -> str:
        tested = self.install(f"=={self.recipe.pinned}")
        return f"{self.version} fails to import ({cause}). For the tested release: {tested}"

    @property
    def families(self) -> list[str]:
        return families_in(self._package)

    @property
    def variants(self) -> list[Variant]:
        return [variant for module in family_modules(self._package) for variant in module.VARIANTS]

    @property
    def _package(self) -> str:
        return f"gradoracle.backends.{self.name.replace('-', '_')}"


def library_names() -> list[str]:
    return list(_recipes())


def library(name: str) -> Library:
    return Library(name, _recipes()[name])


def builtin_deviation_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/known/*.toml"))
