"""How to install each built-in backend, as the `recipe.toml` in its subfolder says.

The noxfile reads this before anything is installed, so it imports the standard library only.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Recipe:
    distribution: str
    oldest: str
    """The first release that the adapters run on."""
    pinned: str
    also_named: Sequence[str] = ()
    """Other distributions of the same library. Any one of them will do."""
    needs: Sequence[str] = ()
    """What else the adapters import."""
    no_deps: bool = False
    """Whether `needs` takes the place of the distribution's own requirements."""
    apart: bool = False
    """Whether it breaks another backend's tools, so that nox installs it only to check it."""
    repository: str | None = None
    """Where it comes from, if it is on no package index."""
    telltale: str | None = None
    """A file of its package, where another distribution has a package of the same name."""
    autocast: bool = False
    """Whether it has variants under autocast, which gives it more entries in nox's matrix."""
    earlier: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The earlier releases that nox checks, each with whatever else must be as old.

    Where that is the library under another name, it is installed under that name alone.
    """

    def steps(self, target: str, *companions: str) -> list[tuple[str, ...]]:
        """The arguments of each `pip install`. `target` is a requirement, wheel or folder."""
        if any(each.partition("==")[0] in self.also_named for each in companions):
            return [(*companions, *self.needs)]
        if self.no_deps:
            return [("--no-deps", target, *companions), *filter(None, [tuple(self.needs)])]
        return [(target, *self.needs, *companions)]


def read_recipes() -> dict[str, Recipe]:
    paths = sorted(Path(__file__).parent.glob("*/recipe.toml"))
    return {
        path.parent.name.replace("_", "-"): Recipe(**tomllib.loads(path.read_text("utf-8")))
        for path in paths
    }
