"""A run inside pytest: workers check cells, and the controlling process writes the report."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from gradoracle.engine.baseline import baseline_cases
from gradoracle.engine.runner import Runner
from gradoracle.engine.selection import Selection
from gradoracle.errors import BadInput, CouldNotCheck, ExitStatus
from gradoracle.ranks.peers import Peers
from gradoracle.reports.claim import REPORT
from gradoracle.reports.folder import append_step_summary, write_folder
from gradoracle.reports.model import Report, Result, Run, Shard
from gradoracle.reports.terminal import LiveProgress
from gradoracle.reports.wording import headline, printable

RESULT_PROPERTY = "gradoracle"
HARDWARE_PROPERTY = "gradoracle-hardware"
SHARD_PROPERTY = "gradoracle-shard"
RECORDER_NAME = "gradoracle-recorder"

_RUNNER = pytest.StashKey[Runner]()
_PEERS = pytest.StashKey[Peers | None]()
_SAVE_SECONDS = 5.0
_PARENT_POLL_SECONDS = 0.2


def selection_of(config: pytest.Config) -> Selection:
    return Selection.from_flags(lambda flag: config.getoption(f"--gradoracle-{flag}"))


def runner_of(config: pytest.Config) -> Runner:
    if _RUNNER not in config.stash:
        worker = getattr(config, "workerinput", {}).get("workerid")
        if worker:
            threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
        peers = config.stash.get(_PEERS, None)
        config.stash[_RUNNER] = Runner(selection_of(config), worker or "main", peers)
        config.add_cleanup(config.stash[_RUNNER].close)
    return config.stash[_RUNNER]


def _exit_with_parent(parent: int) -> None:
    # Left to xdist, an orphaned worker and its ranks would go on for many seconds.
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(ExitStatus.COULD_NOT_CHECK)


class Recorder:
    """The pytest plugin that gathers results, and sets the exit status."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.progress: LiveProgress | None = None
        self.peers: Peers | None = None
        self.runner: Runner | None = None
        """One that this process has started already."""
        self.warning: str | None = None
        self.stopped_by: BadInput | CouldNotCheck | None = None
        self.breakages: list[str] = []
        self._entries = [deviation.entry for deviation in selection.deviations()]
        baseline_cases(selection.baseline)  # A bad file is named before anything starts.
        self._results: list[Result] = []
        self._planned: int | None = None
        self._finished = False
        shown = ("seed", "profile", "device", "examples", "strict_range")
        self._run = Run.begin(**{name: getattr(selection, name) for name in shown})
        self._saved = 0.0
        self._session: Any = None

    def report(self) -> Report:
        if self.peers:
            self._run.hardware["launched_ranks"] = self.peers.launch.world_size
        left = None if self._planned is None else max(self._planned - len(self._results), 0)
        report = Report.of(self._run, self._results, self._entries, left)
        complete = self._finished and not (self.breakages or self.stopped_by or left)
        return report.model_copy(update={"complete": complete})

    @property
    def exit_status(self) -> ExitStatus:
        return self.stopped_by.status if self.stopped_by else self.report().exit_status

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_PEERS] = self.peers
        if self.runner:
            config.stash[_RUNNER] = self.runner
            config.add_cleanup(self.runner.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # xdist hands out the cells in a session of its own.
        self._session = session.config.pluginmanager.getplugin("dsession") or session
        if not session.config.option.collectonly:
            self._render()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.breakages.append(report.longreprtext)

    def pytest_internalerror(self, excrepr: object) -> None:
        self.breakages.append(str(excrepr))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties: dict[str, Any] = dict(report.user_properties)
        data = properties.get(RESULT_PROPERTY)
        self._run.hardware.update(properties.get(HARDWARE_PROPERTY, {}))
        if shard := properties.get(SHARD_PROPERTY):
            self._run = self._run.model_copy(update={"shard": Shard(**shard)})
        if data is None:
            if report.failed and is_cell(report.nodeid):
                self.breakages.append(f"{report.nodeid}: {report.longreprtext}")
        elif "stopped_by" in data:
            kind = BadInput if data["status"] == BadInput.status else CouldNotCheck
            self._stop(kind(data["stopped_by"]))
        elif report.when == "call":
            self._results.append(Result.model_validate(data))
            if self.progress:
                self.progress.advance(self._results[-1], self.selection.strict_range)
            if time.monotonic() - self._saved > _SAVE_SECONDS:
                self._write(lambda report: report.write(self.selection.out / REPORT))
                self._saved = time.monotonic()

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if session.config.option.collectonly:
            return
        codes = pytest.ExitCode
        ended = exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
        self._finished = ended and not (session.shouldstop or session.shouldfail)
        if (markdown := self._render()) and not self.stopped_by:
            self.warning = append_step_summary(markdown)
        if self.exit_status != ExitStatus.CONFORMS:
            session.exitstatus = int(self.exit_status)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if self.stopped_by:
            terminalreporter.write_line(printable(f"gradoracle: {self.stopped_by}"))
        elif not config.option.collectonly:
            terminalreporter.write_sep("-", "gradoracle")
            for line in filter(None, [self.warning, headline(self.report())]):
                terminalreporter.write_line(line)
            terminalreporter.write_line(f"report: {self.selection.out / 'report.html'}")

    def _expect(self, nodeids: Sequence[str]) -> None:
        self._planned = sum(map(is_cell, nodeids))
        if self.progress:
            self.progress.expect(self._planned)

    def _render(self) -> str | None:
        return self._write(lambda report: write_folder(report, self.selection.out))

    def _write(self, write: Callable[[Report], str | None]) -> str | None:
        try:
            return write(self.report())
        except (BadInput, CouldNotCheck) as error:
            self._stop(error)
            return None

    def _stop(self, cause: BadInput | CouldNotCheck) -> None:
        self.stopped_by = self.stopped_by or cause
        self._session.shouldstop = str(cause)


def is_cell(nodeid: str) -> bool:
    # pytest makes up one skipped item where there is no cell at all.
    return "::test_cell[" in nodeid and not nodeid.endswith("[NOTSET]")
