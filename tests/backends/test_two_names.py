"""A library that is published under two names is checked in the release that Python imports."""

import sys

import pytest

from gradoracle.backends.library import Library
from gradoracle.backends.recipe import Recipe

RECIPE = Recipe(distribution="acme", also_named=["old-acme"], oldest="1.0", pinned="2.0")


@pytest.mark.parametrize(
    ("folders", "releases"),
    [
        ([{}], {}),
        ([{"acme": "2.0"}], {"acme": "2.0"}),
        ([{"old-acme": "1.5"}], {"old-acme": "1.5"}),
        ([{"acme": "2.0", "old-acme": "2.0"}], {"acme": "2.0", "old-acme": "2.0"}),
        ([{"acme": "2.0", "old-acme": "1.5"}], {"acme": "2.0"}),
        ([{"old-acme": "1.5"}, {"acme": "2.0", "old-acme": "2.0"}], {"old-acme": "1.5"}),
    ],
)
def test_the_first_on_the_path_gives_the_version(tmp_path, monkeypatch, folders, releases):
    for number, installed in enumerate(folders):
        for name, version in installed.items():
            folder = tmp_path / str(number) / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path / str(n)) for n in range(len(folders))])
    library = Library("acme", RECIPE)
    assert library.releases == releases
    assert library.version == next(iter(releases.values()), None)
    assert (library.obstacle is None) == bool(releases)
