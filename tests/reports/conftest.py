import sys

import pytest

from gradoracle.cli import main


@pytest.fixture(autouse=True)
def no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process. Returns its status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradoracle", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run
