import json
import shutil
import sys
from dataclasses import dataclass

import pytest
from vectors import runtime

from gradoracle import cli
from gradoracle.vectors.export import export_set
from gradoracle.vectors.request import Request


@dataclass
class Finished:
    status: int
    text: str


@pytest.fixture
def gradoracle(tmp_path, monkeypatch, capsys):
    """Runs `gradoracle vectors ...` in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gradoracle", "vectors", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return Finished(ended.value.code, "".join(capsys.readouterr()))

    return run


@pytest.fixture(scope="session")
def _clipping(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clipping")
    request = Request(properties=["clipping/global-norm"], dtypes=["bfloat16"], examples=4)
    export_set(request, folder / "set")
    runtime.run(folder / "set", folder / "outputs")
    return folder


@pytest.fixture
def clipping(_clipping, tmp_path):
    """Puts a small `set` and its right `outputs` in the test's folder, and gives its cases."""
    shutil.copytree(_clipping, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "set/manifest.json").read_text())["groups"][0]["cases"]
