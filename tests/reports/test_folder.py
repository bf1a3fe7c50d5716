"""No result is lost, and none passes for that of a later command."""

import errno
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from report_samples import finding, report, result, stored_case

from gradoracle.reports.claim import claimed, locked
from gradoracle.reports.folder import write_folder
from gradoracle.reports.model import Report
from gradoracle.stopping import stoppable

GREEN = report(result())
VECTORS = Path(__file__).parents[1] / "vectors/schema1"
REFUSED = [
    ("run", "--family", "clip"),
    ("run", "--seed", "many"),
    ("run", "--no-such-flag"),
    ("run", "--known", "absent.toml"),
    ("report", "absent.json"),
    ("report",),
    ("check-config", "absent.json"),
    ("audit",),
    ("vectors", "verify", "absent", "absent"),
]


@pytest.fixture
def out(tmp_path):
    for name in ("baseline", "out"):
        write_folder(GREEN, tmp_path / name)
    return tmp_path / "out"


@pytest.mark.parametrize("words", REFUSED, ids=" ".join)
def test_bad_input_keeps_the_earlier_report_where_it_passes_no_gate(command, out, words):
    status, printed = command(*words, "--out", out)
    assert status == 2
    assert f"is now in {out / 'earlier/1'}" in printed
    assert Report.read(out / "earlier/1/report.json") == GREEN
    assert [path.name for path in out.iterdir()] == ["earlier"]
    assert not list(out.rglob("junit.xml"))
    status, printed = command("gate", out.parent / "baseline", out)
    assert status == 2
    assert "ended before it wrote a report" in printed


def test_the_default_folder_is_claimed_too_but_not_by_help(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("run", "--family", "clip")[0] == 2
    assert not list(tmp_path.iterdir())
    write_folder(GREEN, Path("gradoracle-report"))
    assert command("run", "--help")[0] == 0
    assert Path("gradoracle-report/report.json").exists()
    assert command("run", "--family", "clip")[0] == 2
    assert not Path("gradoracle-report/report.json").exists()


def test_pytest_claims_its_folder_as_the_command_does(out):
    suite = ["pytest", "--pyargs", "gradoracle.conformance", f"--gradoracle-out={out}"]
    words = [sys.executable, "-m", *suite, "--gradoracle-family=clip"]
    assert subprocess.run(words, cwd=out.parent, capture_output=True).returncode == 2
    assert [path.parent.name for path in out.rglob("report.json")] == ["1"]


def test_each_earlier_report_is_whole(command, out):
    red = report(result("fail", finding(counterexample=stored_case(out))))
    unrelated = stored_case(out, limit=2.0)
    write_folder(red, out)
    for _ in range(2):
        assert command("report", out.parent / "baseline", "--out", out)[0] == 0
    assert not (out / "suggested-deviations.toml").exists()
    assert Report.read(out / "earlier/2/report.json").exit_status == 0
    assert not (out / "earlier/1" / unrelated).exists()
    status, printed = command("report", out / "earlier/1", "--out", out.parent / "again")
    assert (status, "missing" in printed) == (1, False)


def test_an_input_in_the_folder_is_still_read(command, out):
    assert command("report", out, "absent.json", "--out", out)[0] == 2
    assert command("report", out, "--out", out)[0] == 0
    assert Report.read(out / "earlier/1/report.json") == GREEN
    known = out / "suggested-deviations.toml"
    known.write_text("schema = 1")
    with claimed(out, [known]):
        assert known.exists()
        assert not (out / "report.json").exists()


@pytest.mark.parametrize(
    "words", [("run", "--out"), ("report", "baseline", "--out"), ("vectors", "export")]
)
def test_a_folder_in_use_is_refused_and_left_alone(command, out, words):
    with locked(out):
        status, printed = command(*words, out)
    assert (status, Report.read(out / "report.json")) == (2, GREEN)
    assert "another gradoracle command is writing" in printed


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("step", ["mkdir", "write_text"])
def test_a_folder_that_takes_no_more_exits_3(command, out, monkeypatch, cause, step):
    real = getattr(Path, step)

    def refuse(path, *arguments, **options):
        if path.exists():
            return real(path, *arguments, **options)
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(Path, step, refuse)
    status, printed = command("report", out.parent / "baseline", "--out", out)
    assert (status, os.strerror(cause) in printed) == (3, True)
    assert not (out / "report.json").exists()
    assert [Report.read(path) for path in out.rglob("report.json*")] == [GREEN]


def test_a_run_that_cannot_write_exits_3_and_leaves_no_draft(out):
    done = subprocess.run(
        [sys.executable, "-m", "gradoracle", "run", "-n0", "--out", out],
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would cut its caches short.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3
    assert os.strerror(errno.EFBIG) in done.stderr
    assert "Traceback" not in done.stderr
    assert not [*out.glob(".*"), *out.glob("report.json")]


def stopped(words, folder, number, ready):
    scratch = folder / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "gradoracle", *words],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not ready(process) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert not list(scratch.iterdir())
    return process.returncode


def has_begun(process):
    """Whether Python has handed over to gradoracle, which then handles SIGTERM."""
    caught = Path(f"/proc/{process.pid}/status").read_text().split("SigCgt:")[1].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.parametrize(
    "words",
    [
        ("run", "--out", "out"),
        ("check-config", "config.json", "--out", "out"),
        ("vectors", "verify", VECTORS, ".", "--out", "out"),
        ("gate", "baseline", "out"),
        ("list",),
    ],
    ids=lambda words: words[0],
)
def test_an_early_stop_exits_3(out, words, number):
    assert stopped(words, out.parent, number, has_begun) == 3
    assert (out / "report.json").exists() == ("--out" not in words)


@pytest.mark.parametrize(
    ("words", "sign"), [(("vectors", "export", "set"), "set/.draft*/*"), (("list",), "scratch/*/*")]
)
def test_a_stop_in_the_middle_leaves_nothing(tmp_path, words, sign):
    assert stopped(words, tmp_path, signal.SIGTERM, lambda _: any(tmp_path.glob(sign))) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]


def test_a_forked_worker_ends_on_sigterm_as_usual():
    worker = multiprocessing.get_context("fork").Process(
        target=signal.raise_signal, args=(signal.SIGTERM,)
    )
    with stoppable():
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_a_slip_that_typer_takes_for_the_end_of_input_blames_no_library(command, monkeypatch):
    def cut_short(_):
        raise EOFError("marshal data too short")

    monkeypatch.setattr("gradoracle.listing.print_listing", cut_short)
    assert command("list")[0] == 3
