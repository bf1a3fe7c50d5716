"""Real rank processes: trouble stays with its own case, and nothing outlives a run."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from gradoracle.cases.clipping import ValueClipCase
from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.trial import TrialRunner
from gradoracle.ranks.messages import RankFailure
from gradoracle.ranks.pool import RankPool

BACKENDS = Path(__file__).with_name("troublemakers.py")
UNRULY = f"{BACKENDS}:Unruly"
PATIENCE_SECONDS = 300


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with closing(RankPool("cpu", tmp_path_factory.mktemp("ranks") / "log", timeout=4)) as pool:
        yield pool


def case_of(deed):
    options = {"deed": deed}
    return ValueClipCase(dtype="float64", gradients=(np.array([3.0]),), limit=1, options=options)


def attempt(ranks, deed, world_size):
    return ranks.run(UNRULY, 0, world_size, case_of(deed))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    ("deed", "kind", "message"),
    [
        ("raise", "raises", "no such kernel"),
        ("abort", "crashes", "SIGABRT"),
        ("abort beside a child", "crashes", "SIGABRT"),
        ("hang", "hangs", "no answer in 4 s"),
    ],
)
def test_trouble_fails_its_own_case_only(ranks, world_size, deed, kind, message):
    failure = attempt(ranks, deed, world_size)
    assert isinstance(failure, RankFailure)
    assert failure.kind == kind
    assert message in failure.message
    assert "misbehave" in failure.traceback
    if deed != "hang":
        assert failure.rank == world_size - 1

    after = attempt(ranks, "nothing", world_size)
    assert [seen.outputs["grad/p0"].tolist() for seen in after] == [[1.0]] * world_size


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="every signal here has a name")
def test_a_signal_without_a_name_fails_its_own_case_only(ranks):
    assert attempt(ranks, "unnamed signal", 2).message == f"killed by signal {signal.SIGRTMIN + 1}"
    assert len(attempt(ranks, "nothing", 2)) == 2


def test_ranks_that_an_adapter_strands_are_not_charged_to_the_library(ranks):
    assert attempt(ranks, "slip", 2).blame == "adapter"
    assert attempt(ranks, "refuse alone", 2).kind == "misbehaves"


@pytest.mark.parametrize(
    ("deed", "world_size", "kept"),
    [
        ("raise", 1, True),
        ("all raise", 2, True),
        ("raise", 2, False),
        ("all raise, out of step", 2, False),
    ],
)
def test_an_exception_restarts_only_a_group_that_is_unsound(ranks, deed, world_size, kept):
    before = attempt(ranks, "tell pid", world_size)[0].outputs["pid"]
    assert attempt(ranks, deed, world_size).kind == "raises"
    assert (attempt(ranks, "tell pid", world_size)[0].outputs["pid"] == before) == kept


def test_what_an_exception_leaves_behind_fails_no_other_case(ranks):
    spec = f"{BACKENDS}:Brittle"
    runnable = next(runnable_cells(spec, ranks.load(spec), 1, "cpu"))
    run_trial = TrialRunner(runnable, ranks)
    for _ in range(2):
        assert run_trial(case_of("raise")).rank_failure.exception == "KeyError"
        assert not run_trial(case_of("nothing")).verdict.mismatches


def test_the_rank_that_failed_first_is_reported(ranks):
    failure = attempt(ranks, "strand the others", 2)
    assert (failure.rank, "no such kernel" in failure.message) == (1, True)


def test_a_refusal_is_passed_on(ranks):
    assert attempt(ranks, "refuse", 2).kind == "unsupported"


def test_a_run_reports_each_kind_of_trouble_and_checks_the_other_cases(tmp_path):
    selection = ["--backend", UNRULY, "--dtype", "float32", "--world-size", "2", "--examples", "8"]
    command = [sys.executable, "-m", "gradoracle", "run", *selection, "-n", "1"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (result,) = json.loads((tmp_path / "gradoracle-report/report.json").read_text())["results"]
    assert finished.returncode == 1
    assert {f["signature"] for f in result["findings"]} == {"run: raises KeyError", "run: crashes"}
    assert result["passed_cases"] > 0
    assert "no such kernel" in finished.stdout


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("blow", ["ctrl-c", "kill -9"])
def test_no_process_outlives_a_run(tmp_path, blow, workers):
    marker = tmp_path / "a-rank-is-stuck"
    command = ["run", "--backend", f"{BACKENDS}:Stuck", "--timeout", "3000", "-n", workers]
    driver = subprocess.Popen(
        [sys.executable, "-m", "gradoracle", *command],
        cwd=tmp_path,
        env={**os.environ, "STUCK_MARKER": str(marker)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    family = []
    try:
        wait_until(marker.exists)
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) >= 2
        if blow == "ctrl-c":
            os.killpg(driver.pid, signal.SIGINT)  # As a terminal does.
            assert driver.wait(PATIENCE_SECONDS) == 3
            assert not json.loads((tmp_path / "gradoracle-report/report.json").read_text())[
                "complete"
            ]
        else:
            driver.kill()
        wait_until(lambda: all(map(is_gone, family)))
    finally:
        for process in (driver, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        driver.wait()


@pytest.mark.parametrize("first_size", [1, 2])
def test_only_a_lone_first_rank_does_not_wait_for_preloaded_modules(tmp_path, first_size):
    with closing(RankPool("cpu", tmp_path / "log")) as pool:
        pool.call("gradoracle.backends.preloading:preload", "absent_module", "tabnanny")
        attempt(pool, "nothing", first_size)
        assert pool.call("sys:modules.__contains__", "tabnanny") == (first_size > 1)
        pool.restart()
        assert not isinstance(attempt(pool, "nothing", 1), RankFailure)
        assert pool.call("sys:modules.__contains__", "tabnanny")
