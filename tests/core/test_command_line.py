"""`run`, `replay` and `list` as a user meets them, and the same cells under plain pytest."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

BACKENDS = Path(__file__).with_name("troublemakers.py")
SUITE = ("pytest", "--pyargs", "gradoracle.conformance", "-q")


def python_m(folder, *words, **environment):
    command = [sys.executable, "-m", *map(str, words)]
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("PYTEST_")}
    finished = subprocess.run(
        command, cwd=folder, env=inherited | environment, capture_output=True, text=True
    )
    return finished.returncode, finished.stdout + finished.stderr


def run(folder, *words, **environment):
    return python_m(folder, "gradoracle", "run", "-n", "1", *words, **environment)


def report(folder):
    return json.loads((folder / "gradoracle-report/report.json").read_text())


@pytest.mark.parametrize(
    ("words", "listed"),
    [
        (["--backend", "tensorflow"], "deepspeed"),
        (["--family", "clip"], "clipping"),
        (["--dtype", "half"], "float16"),
        (["--profile", "fast"], "quick, standard, release"),
        (["--zero-stage", "4"], "0, 1, 2, 3"),
        (["--world-size", "0"], "from 1"),
        (["--backend", "absent.py:Backend"], "there is no file absent.py"),
        (["--known", "absent.toml"], "absent.toml"),
    ],
)
def test_bad_usage_exits_2_and_says_what_is_valid(tmp_path, words, listed):
    status, output = run(tmp_path, *words)
    assert status == 2
    assert listed in output


def test_a_backend_that_fails_to_import_exits_3_with_the_cause_and_the_install_line(tmp_path):
    (tmp_path / "opacus.py").write_text("raise OSError('libacme.so is missing')")
    status, output = run(tmp_path, "--backend", "opacus", "--family", "clipping")
    assert status == 3
    assert "libacme.so is missing" in output
    assert "pip install opacus" in output


def test_an_absent_device_exits_3(tmp_path):
    status, output = run(
        tmp_path, "--backend", "torch", "--device", "cuda", CUDA_VISIBLE_DEVICES=""
    )
    assert status == 3
    assert "no cuda device" in output


def test_nothing_to_run_is_never_green(tmp_path):
    status, output = run(tmp_path, "--backend", "curvlinops", "--family", "clipping")
    assert status == 3
    assert "nothing to run" in output
    nothing = ["--gradoracle-backend=curvlinops", "--gradoracle-family=clipping"]
    assert python_m(tmp_path, *SUITE, *nothing)[0] == 3


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    (folder / "conftest.py").write_text("raise SystemExit('the project has a broken pytest')")
    words = ["--backend", f"{BACKENDS}:OneSided", "--dtype", "float32", "--dtype", "bfloat16"]
    return folder, *run(folder, *words, PYTEST_ADDOPTS="--no-such-flag")


def test_a_fault_exits_1_and_is_explained(failed):
    folder, status, output = failed
    assert status == 1
    assert "FAIL clipping/by-value[acme-default, " in output
    assert "CLIP-3" in output
    assert "smallest case" in output
    assert report(folder)["complete"]
    assert not (folder / ".hypothesis").exists()


def test_the_report_keeps_the_public_contract(failed):
    folder = failed[0]
    assert report(folder)["schema"] == 1
    assert {"seed", "profile", "versions", "hardware"} <= set(report(folder)["runs"][0])
    result = report(folder)["results"][0]
    fields = "id family backend variant dtype world_size zero_stage device level status cases"
    assert {*fields.split(), "weak_cases", "seconds", "worst_ratio", "findings"} <= set(result)
    finding = result["findings"][0]
    assert (finding["requirement"], finding["known"]) == ("CLIP-3", False)
    assert (folder / "gradoracle-report" / finding["counterexample"]).is_file()


def test_the_printed_replay_line_fails_until_the_fault_is_mended(failed):
    folder, _, output = failed
    line = next(line for line in output.splitlines() if line.startswith("  replay"))
    words = shlex.split(line)[1:]
    assert python_m(folder, *words)[0] == 1
    assert python_m(folder, *words[:-1], f"{BACKENDS}:Right")[0] == 0
    status, message = python_m(folder, *words[:-2])
    assert status == 2
    assert "add --backend" in message


def test_plain_pytest_gives_the_same_results(failed, tmp_path):
    flags = [f"--gradoracle-backend={BACKENDS}:OneSided", "--gradoracle-dtype=float32"]
    status, _ = python_m(tmp_path, *SUITE, *flags, "--gradoracle-dtype=bfloat16", "-n", "2")

    def essence(folder):
        return [(r["id"], r["status"], r["cases"]) for r in report(folder)["results"]]

    assert status == 1
    assert essence(tmp_path) == essence(failed[0])


def test_list_shows_backends_and_properties(tmp_path):
    status, output = python_m(tmp_path, "gradoracle", "list", "--backend", f"{BACKENDS}:Right")
    assert status == 0
    assert any("by-value" in line and "acme" in line for line in output.splitlines())


def test_starting_up_imports_nothing_heavy():
    code = "import sys, gradoracle.cli, gradoracle.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "hypothesis", "pydantic"} & set(loaded)
