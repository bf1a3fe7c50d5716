"""Away from the pinned releases, nothing crashes, reads as a default or gives the wrong advice."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gradoracle.backends import Context
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.model_steps import ModelCase
from gradoracle.cli import app
from gradoracle.engine.plan import load_backend
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.blame import failure_of


def command_lines(command, *words):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, *words, name)


@pytest.mark.parametrize("words", list(command_lines(get_command(app))), ids=" ".join)
def test_each_command_has_its_help(words):
    result = CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "Usage:" in result.output


def test_a_missing_argument_is_bad_usage():
    assert CliRunner().invoke(app, ["replay"], catch_exceptions=False).exit_code == 2


def test_an_installed_but_older_library_is_told_to_upgrade(tmp_path, monkeypatch):
    (tmp_path / "opacus-1.0.0.dist-info").mkdir()
    (tmp_path / "opacus-1.0.0.dist-info/METADATA").write_text("Name: opacus\nVersion: 1.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CouldNotCheck, match=r"too old: .* not 1\.0\.0\. Upgrade .*'opacus>="):
        load_backend("opacus", ranks=None)


def test_a_package_that_the_library_cannot_import_is_not_its_fault():
    with pytest.raises(ImportError) as caught:
        __import__("an_absent_package")
    assert failure_of(caught.value, rank=0).blame == "installation"


def test_a_renamed_loss_scale_does_not_read_as_1():
    steps = pytest.importorskip("gradoracle.backends.deepspeed.steps")
    scaler = steps.deepspeed.runtime.fp16.loss_scaler.LossScaler(1024)
    session = steps.Session(SimpleNamespace(optimizer=scaler, fp16_enabled=lambda: True), None)
    assert session.loss_scale == 1024
    scaler.current_scale = vars(scaler).pop("cur_scale")
    with pytest.raises(AttributeError, match="cur_scale"):
        _ = session.loss_scale


def test_a_tiny_config_that_a_release_rejects_is_the_adapters_slip():
    architectures = pytest.importorskip("gradoracle.backends.transformers.architectures")
    with pytest.raises(RuntimeError, match="rejects the tiny config of llama") as caught:
        architectures.tiny_config("llama", hidden_size="eight")
    assert failure_of(caught.value, rank=0).blame == "adapter"


def test_a_trainer_that_made_no_update_is_not_asked_to_resume():
    models = pytest.importorskip("gradoracle.backends.transformers.models")
    path = Path(models.__file__).parent / "known/resume-skips-renamed-weights.json"
    case = Counterexample.read(path).load_case(ModelCase, path)

    def idle_trainer(case, context, run, usual):
        return models._trainer(case, context, run, usual | {"num_train_epochs": 0})

    assert case.interruption == "resume"
    assert not models.train_supervised(case, Context(), idle_trainer).outputs
