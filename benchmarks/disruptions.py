"""Kill, stop or signal one process of a real run at a random moment, and see what comes of it.

Exits 1 if a run loses a result, blames the library, passes with less work done than an
undisturbed one, or leaves a process or a temporary file behind.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.tables import print_table
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import Report

_TIMEOUT = 5
_SELECTION = (
    *("--backend", "torch", "--dtype", "float32", "--world-size", "2"),
    *("--match", "torch-ddp,", "--timeout", str(_TIMEOUT)),
)
_MARK = "GRADORACLE_DISRUPTED_RUN"
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 120
_CLEANUP_SECONDS = 5


@dataclass(frozen=True)
class Disruption:
    victim: str
    """`rank`, `host`, `worker` or `driver`."""
    number: signal.Signals


DISRUPTIONS = (
    *(Disruption("rank", each) for each in (signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)),
    *(Disruption("rank", each) for each in (signal.SIGTERM, signal.SIGINT)),
    *(Disruption(victim, signal.SIGKILL) for victim in ("host", "worker", "driver")),
    *(Disruption("driver", each) for each in (signal.SIGINT, signal.SIGTERM)),
)


class Run:
    def __init__(self, folder: Path, workers: int) -> None:
        self._folder, self._temporary = folder, folder / "tmp"
        self._temporary.mkdir(parents=True)
        command = [sys.executable, "-m", "gradoracle", "run", *_SELECTION, f"-n{workers}"]
        with (folder / "output").open("w") as output:
            self.driver = psutil.Popen(
                [*command, "--out", str(folder / "report")],
                env=os.environ | {"TMPDIR": str(self._temporary), _MARK: str(folder)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def processes(self, kind: str) -> list[psutil.Process]:
        found = [self.driver] if kind == "driver" else []
        with suppress(psutil.Error):
            for process in self.driver.children(recursive=True):
                # A rank is a fork of its host, which leads their session.
                is_forked = "ranks.host" in " ".join(process.cmdline())
                leads = os.getsid(process.pid) == process.pid
                own = "worker" if not is_forked else "host" if leads else "rank"
                found += [process] if own == kind else []
        return found

    def lifetimes(self) -> dict[str, float]:
        """Seconds from the first process of each kind to the end of the run."""
        born: dict[str, float] = {}
        while self.driver.poll() is None:
            for kind in {each.victim for each in DISRUPTIONS} - set(born):
                if self.processes(kind):
                    born[kind] = time.monotonic()
            time.sleep(_POLL_SECONDS)
        return {kind: time.monotonic() - moment for kind, moment in born.items()}

    def disrupt(self, disruption: Disruption, delay: float, chance: random.Random) -> bool:
        """False if the run ended first. The delay starts with the first possible victim."""
        while self.driver.poll() is None and not self.processes(disruption.victim):
            time.sleep(_POLL_SECONDS)
        due = time.monotonic() + delay
        while self.driver.poll() is None:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > due:
                with suppress(IndexError, psutil.Error, ProcessLookupError):
                    chance.choice(self.processes(disruption.victim)).send_signal(disruption.number)
                    return True
        return False

    def report(self) -> Report | None:
        path = self._folder / "report" / "report.json"
        return Report.read(path) if path.exists() else None

    def wait(self) -> int | None:
        """None if it does not end."""
        with suppress(psutil.TimeoutExpired):
            return int(self.driver.wait(_PATIENCE_SECONDS))
        self.driver.kill()
        return None

    def strays(self) -> list[psutil.Process]:
        """They are ended, once they have been counted."""
        own = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self._folder)
        ]
        alive: list[psutil.Process] = psutil.wait_procs(own, _CLEANUP_SECONDS)[1]
        for process in alive:
            process.kill()
        return alive

    def litter(self) -> list[Path]:
        # torch keeps caches of its own there.
        return list(self._temporary.glob("gradoracle-*"))


def problems(
    run: Run, disruption: Disruption, saved: Report | None, status: int | None, whole: Report
) -> Iterator[str]:
    final = run.report()
    if status is None:
        yield "it never ends"
    if status == ExitStatus.FAILED or (final and final.exit_status == ExitStatus.FAILED):
        yield "it blames the library"
    is_green = status == ExitStatus.CONFORMS or bool(final and not final.exit_status)
    if is_green and (final is None or _work(final) != _work(whole)):
        yield "it passes, with less work done"
    if saved and not set(_work(saved).items()) <= set(_work(final).items() if final else ()):
        yield "it loses a result"
    if run.strays():
        yield "it leaves a process"
    # A killed process cannot clear up after itself.
    if run.litter() and disruption != Disruption("driver", signal.SIGKILL):
        yield "it leaves a temporary folder"


def _work(report: Report) -> dict[str, tuple[str, int]]:
    return {result.id: (result.status, result.cases) for result in report.results}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("gradoracle-report/disruptions"))
    options = parser.parse_args()
    # A shell's background job ignores SIGINT, and so would every run that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    chance = random.Random(options.seed)
    options.out.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=options.out)).resolve()
    seconds, whole = {}, None
    for workers in (1, 2):
        calm = Run(scratch / f"calm-{workers}", workers)
        seconds[workers] = calm.lifetimes()
        if calm.wait() != ExitStatus.CONFORMS:
            sys.exit(f"an undisturbed run does not pass; see {scratch}")
        whole = calm.report()
    assert whole is not None
    endings: dict[Disruption, Counter[str]] = {each: Counter() for each in DISRUPTIONS}
    done = attempts = wrong = 0
    while done < options.count:
        disruption = DISRUPTIONS[done % len(DISRUPTIONS)]
        workers = 2 if disruption.victim == "worker" else chance.choice((1, 2))
        attempts += 1
        run = Run(folder := scratch / str(attempts), workers)
        delay = chance.uniform(0, seconds[workers][disruption.victim])
        if not run.disrupt(disruption, delay, chance):
            continue
        done, saved, status = done + 1, run.report(), run.wait()
        found = list(problems(run, disruption, saved, status, whole))
        endings[disruption][f"exit {status}" if status else "all work done"] += 1
        wrong += bool(found)
        for problem in found:
            print(f"{disruption.number.name} to a {disruption.victim}: {problem}; see {folder}")
    print_table(
        f"{done} disrupted runs, of which {wrong} went wrong",
        ["Process", "Signal", "Endings"],
        (
            [each.victim, each.number.name, ", ".join(f"{n} × {e}" for e, n in counts.items())]
            for each, counts in endings.items()
        ),
    )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
