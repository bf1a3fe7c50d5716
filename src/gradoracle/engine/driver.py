"""`gradoracle run`: start pytest on the suite, shut off from the user's own pytest set-up."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from gradoracle.conformance.properties import all_properties
from gradoracle.engine.generation import warm_up
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.runner import Runner
from gradoracle.engine.selection import Selection
from gradoracle.engine.session import Recorder
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput, CouldNotCheck, ExitStatus
from gradoracle.plugin import OPTIONS
from gradoracle.ranks.launch import Launch
from gradoracle.ranks.launcher import Launcher
from gradoracle.ranks.peers import Peers
from gradoracle.ranks.serving import serve
from gradoracle.reports.terminal import LiveProgress, plain_console, print_summary, warn
from gradoracle.reports.wording import printable

_MOST_DEFAULT_WORKERS = 8
_MOST_CELLS_ALONE = 12


def run(
    selection: Selection,
    workers: int | None,
    host: Launcher | None = None,
    *,
    verbose: bool = False,
) -> ExitStatus:
    """`host` is one that has been started for this process."""
    if launch := Launch.from_environment():
        return _run_launched(selection, workers, launch, verbose)
    recorder = Recorder(selection)
    if host:
        runner = Runner(selection, host=host)
        # The host is still importing, so these cost no time.
        all_properties()
        warm_up()
        if workers is not None or _is_small(runner):
            recorder.runner = runner
            return _drive(recorder, 0, verbose)
        runner.close()
    return _drive(recorder, default_workers(selection) if workers is None else workers, verbose)


def _is_small(runner: Runner) -> bool:
    """Whether its cells would be done before workers had imported the libraries again."""
    try:
        cells = [item for item in runner.plan() if isinstance(item, RunnableCell)]
    except (BadInput, CouldNotCheck):
        return True  # The run meets it again, and reports it.
    is_short = runner.selection.profile == "quick" and not runner.selection.examples
    return len(cells) <= (_MOST_CELLS_ALONE if is_short else 1)


def _run_launched(
    selection: Selection, workers: int | None, launch: Launch, verbose: bool
) -> ExitStatus:
    if workers and workers > 1:
        raise BadInput("under torchrun there is one group of ranks, so leave out -n")
    if (most := max(selection.world_sizes, default=0)) > launch.world_size:
        raise BadInput(f"--world-size {most} is more than the {launch.world_size} launched ranks")
    selection = replace(selection, world_sizes=selection.world_sizes or (launch.world_size,))
    if launch.rank > 0:
        log = selection.out / "logs" / f"rank{launch.rank}.log"
        return serve(launch, selection.backends, selection.device, log)
    recorder = Recorder(selection)
    recorder.peers = Peers(launch)
    # Only at exit: when one process ends with a failure, torchrun stops the others, and this
    # one may still have its summary or its error to print.
    atexit.register(lambda peers: peers.dismiss(recorder.exit_status), recorder.peers)
    return _drive(recorder, 0, verbose)


def _drive(recorder: Recorder, workers: int, verbose: bool) -> ExitStatus:
    selection = recorder.selection
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for inherited in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(inherited, None)
    console = plain_console()
    with tempfile.TemporaryDirectory(prefix="gradoracle-") as scratch:
        settings = Path(scratch, "pytest.ini")
        settings.write_text("[pytest]\n")
        arguments = [
            *("--pyargs", "gradoracle.conformance.test_cells"),
            *("-c", str(settings), "--noconftest", "--assert=plain", "--import-mode=importlib"),
            *("-p", "gradoracle.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider"),
            *("-p", "no:terminal", "--capture=no"),
            f"--basetemp={Path(scratch, 'pytest')}",
            f"--numprocesses={workers if workers > 1 else 0}",
            *_flags(selection),
        ]
        recorder.progress = LiveProgress(console)
        try:
            pytest.main(arguments, plugins=[recorder])
        finally:
            recorder.progress.stop()
    if recorder.stopped_by:
        raise recorder.stopped_by
    for breakage in recorder.breakages:
        plain_console(stderr=True).print(printable(f"gradoracle broke: {breakage}"))
    warn(recorder.warning)
    print_summary(console, recorder.report(), selection.out, verbose=verbose)
    return recorder.exit_status


def default_workers(selection: Selection) -> int:
    """As many as keep the cores busy. A second one runs while the first waits on its ranks."""
    if selection.device not in ("cpu", "cuda"):
        return 1  # Other kinds of device may admit only one process.
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    fitting = cores // max(selection.world_sizes or PROFILES[selection.profile].world_sizes)
    return min(max(fitting, 2), cores, _MOST_DEFAULT_WORKERS)


def _flags(selection: Selection) -> Iterator[str]:
    for name, (flag, _) in OPTIONS.items():
        value = getattr(selection, name)
        if value is True:
            yield f"--gradoracle-{flag}"
        elif value is not None and value is not False:
            values = value if isinstance(value, tuple) else (value,)
            yield from (f"--gradoracle-{flag}={each}" for each in values)
