"""The handle on a rank that runs on this machine."""

import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Protocol

from gradoracle.cases import Observation
from gradoracle.ranks import host
from gradoracle.ranks.launcher import Launcher
from gradoracle.ranks.messages import Job, RankFailure, StartRank, shortened


class Rank(Protocol):
    start: StartRank
    connection: Connection
    """Ready to read when `receive` has an answer."""

    def send(self, job: Job) -> None: ...

    def receive(self) -> Observation | RankFailure: ...

    def ask_for_stack(self) -> None:
        """Make a stuck rank say where it is, which `last_words` returns a moment later."""

    def last_words(self) -> str: ...

    def stop(self) -> object: ...


class LocalRank:
    def __init__(self, launcher: Launcher, start: StartRank) -> None:
        self.start = start
        self._launcher = launcher
        self.connection, theirs = Pipe()
        with theirs:
            self._pid = launcher.call(host.fork_rank, start, handle=theirs.fileno())
        self.connection.send(start)

    def send(self, job: Job) -> None:
        with suppress(OSError):  # A dead rank shows when its answer is read.
            self.connection.send(job)

    def receive(self) -> Observation | RankFailure:
        try:
            answer: Observation | RankFailure = self.connection.recv()
        except (EOFError, OSError):
            fate = _fate(self.stop())
            return RankFailure("crashes", fate, self.start.rank, traceback=self.last_words())
        return answer

    def ask_for_stack(self) -> None:
        if not self.connection.closed:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)

    def last_words(self) -> str:
        try:
            return shortened(self.start.traceback_file.read_text(errors="replace"), 12_000)
        except OSError:
            return ""

    def stop(self) -> int:
        """Returns its exit code."""
        if self.connection.closed:
            return 0
        self.connection.close()
        return (
            self._launcher.call(host.reap, self._pid) if self._launcher.alive else -signal.SIGKILL
        )


def _fate(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"killed by {names.get(-code, f'signal {-code}')}"
