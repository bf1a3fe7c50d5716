"""Time and memory, each beside a reference from the same run. It needs an idle machine."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks import only_cells
from benchmarks.tables import print_table
from gradoracle.cases import Case, Observation
from gradoracle.engine.plan import plan
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.search import Budget, Search
from gradoracle.engine.selection import Selection
from gradoracle.engine.trial import RunnableCell, TrialRunner
from gradoracle.names import DEFAULT_TIMEOUT
from gradoracle.ranks.messages import RankFailure
from gradoracle.ranks.pool import RankPool
from gradoracle.reports.model import Report

_QUICK = PROFILES["quick"]
_FRESH_SAMPLES = 4
_REPEATS = 5
_SAMPLE_SECONDS = 1.0


class _NotedRanks(RankPool):
    """Keeps the cases that ran to their end, so that they can run again unchecked."""

    def __init__(self, log: Path) -> None:
        super().__init__("cpu", log, DEFAULT_TIMEOUT)
        self.calls: list[tuple[str, int, int, Case]] = []

    def run(
        self, spec: str, variant: int, world_size: int, case: Case
    ) -> list[Observation] | RankFailure:
        self.calls.append((spec, variant, world_size, case))
        return super().run(spec, variant, world_size, case)

    def seconds_when_bare(self) -> float:
        """Starting ranks is left out."""
        total = 0.0
        for spec, variant, world_size, case in self.calls:
            self._group_for(spec, world_size)
            started = time.perf_counter()
            super().run(spec, variant, world_size, case)
            total += time.perf_counter() - started
        return total


def small_cell(scratch: Path) -> None:
    cell = "clipping/by-value[torch-utils, float32, 1 rank]"
    imports, runs = [], []
    for _ in range(_REPEATS):
        imports.append(_seconds([sys.executable, "-c", "import torch"]))
        runs.append(_seconds(_command(scratch, "--backend", "torch", "--match", cell)))
    ours, theirs = median(runs), median(imports)
    print_table(
        f"One small cell, median of {_REPEATS}",
        ["Seconds", "`import torch`", "Ratio"],
        [[f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]],
    )


def case_cost(scratch: Path) -> None:
    """The DeepSpeed cells of the quick profile in bfloat16, with drawing and judging included."""
    selection = Selection(backends=("deepspeed",), dtypes=("bfloat16",))
    deviations, checked = selection.deviations(), 0.0
    with closing(_NotedRanks(scratch / "log")) as ranks:
        subjects = _subjects(selection, ranks)
        gc.freeze()  # As in a run.
        for subject in subjects:
            cell, version = subject.cell, subject.backend.version
            entries = [d.entry for d in deviations if d.entry.covers(cell, version)]
            cases = _QUICK.cases_for(subject.variant, subject.prop, cell.world_size)
            started = time.perf_counter()
            Search(subject, TrialRunner(subject, ranks, entries), Budget(cases, True, 0)).explore(0)
            checked += time.perf_counter() - started
        ranks.restart()  # Or the libraries' caches would hold every shape.
        calls = ranks.calls
        each, bare = checked / len(calls), ranks.seconds_when_bare() / len(calls)
    fresh = []
    for call in calls[:: -(-len(calls) // _FRESH_SAMPLES)]:
        started = time.perf_counter()
        with closing(RankPool("cpu", scratch / "log", DEFAULT_TIMEOUT)) as cold:
            cold.run(*call)
        fresh.append(time.perf_counter() - started)
    print_table(
        f"One case, over {len(calls)} cases in {len(subjects)} DeepSpeed cells",
        ["", "Milliseconds", "Ratio"],
        [
            ["Checked", f"{each * 1000:.0f}", ""],
            ["Bare call on warm ranks", f"{bare * 1000:.0f}", f"checked ÷ bare {each / bare:.2f}"],
            ["Fresh processes", f"{mean(fresh) * 1000:.0f}", f"÷ checked {mean(fresh) / each:.0f}"],
        ],
    )


def beside(scratch: Path, checkout: Path) -> None:
    """The cells that another checkout has for three backends, there and here."""
    backends = ("torch", "deepspeed", "accelerate")
    theirs, ours = scratch / "theirs", scratch / "ours"
    flags = [f"--backend={name}" for name in backends]
    command = [sys.executable, "-m", "gradoracle", "run", *flags, f"--out={theirs}", "-n2"]
    before = _seconds(command, PYTHONPATH=str(checkout.resolve() / "src"))
    command = [sys.executable, "-m", "pytest", "--pyargs", "gradoracle.conformance", "-n2"]
    command += ["-p", only_cells.__name__, f"--gradoracle-out={ours}"]
    command += [f"--gradoracle-backend={name}" for name in backends]
    now = _seconds(command, **{only_cells.VARIABLE: str(theirs / "report.json")})
    rows = []
    for name, folder, seconds in ((checkout.name, theirs, before), ("this", ours, now)):
        results = [r for r in Report.read(folder / "report.json").results if r.cases]
        cases = sum(result.cases for result in results)
        rows.append([name, len(results), cases, f"{seconds:.0f}", f"{seconds / before:.2f}"])
    print_table("The same cells", ["Checkout", "Cells", "Cases", "Seconds", "Ratio"], rows)


def shrinking(scratch: Path) -> None:
    """Real faults, with their deviations out of force. Each cell's time includes its search."""
    cells = (
        "tiling/mlp-step[deepspeed-tiled-mlp, zero2, float32, 2 ranks]",
        "clipping/edited-step[deepspeed-engine, zero2, float32, 2 ranks]",
        "accumulation/token-mean[transformers-trainer, float32, 2 ranks]",
    )
    rows = []
    for cell in cells:
        backend = cell.partition("[")[2].partition("-")[0]
        run = _run(scratch, "--backend", backend, "--match", cell, "--no-known", "-n", "1")
        (result,) = (result for result in run.report.results if result.id == cell)
        shrunk = sum(finding.shrunk for finding in result.findings)
        rows.append([f"`{cell}`", shrunk, f"{result.seconds:.0f}"])
    print_table("Failing cells", ["Cell", "Failures shrunk", "Seconds"], rows)


def scaling(scratch: Path) -> None:
    cell = "accumulation/window[deepspeed-engine, zero2, float32, 1 rank]"
    runs = [
        _run(scratch, "--backend", "deepspeed", "--match", cell, "--examples", str(n), "-n", "1")
        for n in (100, 1000)
    ]
    print_table(
        f"More cases in {cell}",
        ["Cases", "Seconds in the cell", "Peak GB"],
        (
            [result.cases, f"{result.seconds:.1f}", f"{run.peak_bytes / 1e9:.2f}"]
            for run in runs
            for result in run.report.results
        ),
    )


def whole_profile(scratch: Path) -> None:
    run = _run(scratch)
    results = [result for result in run.report.results if result.cases]
    row = [len({result.backend for result in results}), len(results), sum(r.cases for r in results)]
    print_table(
        "The quick profile on every installed backend",
        ["Backends", "Cells", "Cases", "Seconds", "Peak GB", "Exit status"],
        [[*row, f"{run.seconds:.0f}", f"{run.peak_bytes / 1e9:.2f}", int(run.report.exit_status)]],
    )


@dataclass(frozen=True)
class _Run:
    report: Report
    seconds: float
    peak_bytes: int


def _command(scratch: Path, *arguments: str) -> list[str]:
    out = tempfile.mkdtemp(dir=scratch)
    return [sys.executable, "-m", "gradoracle", "run", *arguments, "--out", out]


def _seconds(command: Sequence[str], **environment: str) -> float:
    """A command that fails has no time worth giving."""
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def _run(scratch: Path, *arguments: str) -> _Run:
    command = _command(scratch, *arguments)
    out = Path(command[-1])
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            peak = max(peak, _memory_of(driver))
            time.sleep(_SAMPLE_SECONDS)
    return _Run(Report.read(out / "report.json"), time.perf_counter() - started, peak)


def _memory_of(driver: psutil.Process) -> int:
    """Proportional set sizes, so that a page which forked ranks share counts once."""
    total = 0
    for process in (driver, *driver.children(recursive=True)):
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total


def _subjects(selection: Selection, ranks: RankPool) -> Sequence[RunnableCell]:
    return [item for item in plan(selection, ranks) if isinstance(item, RunnableCell)]


PARTS: dict[str, Callable[[Path], None]] = {
    "small": small_cell,
    "case": case_cost,
    "shrinking": shrinking,
    "scaling": scaling,
    "profile": whole_profile,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="of another release")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.beside:
            beside(Path(scratch), options.beside)
        for name in options.part or (() if options.beside else PARTS):
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main()
