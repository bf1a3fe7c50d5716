"""One group of warm ranks, and its watchdog."""

import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from gradoracle.cases import Observation
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.launcher import SETUP_TIMEOUT, Launcher
from gradoracle.ranks.messages import Job, Reap, Seat, Trouble

# After one rank fails, the others may be stuck in a collective; they get this long to answer.
_GRACE_SECONDS = 0.1
_TRACEBACK_SECONDS = 0.3


@dataclass
class _Rank:
    seat: Seat
    pid: int
    connection: Connection
    reaped: bool = False


class Group:
    """Any trouble but a unanimous refusal closes the group: its state can no longer be trusted."""

    def __init__(self, launcher: Launcher, spec: str, world_size: int, device: str) -> None:
        self._launcher = launcher
        self.closed = False
        folder = Path(tempfile.mkdtemp(dir=launcher.scratch))
        seats = [Seat(spec, rank, world_size, device, folder) for rank in range(world_size)]
        self._ranks = [_Rank(seat, *launcher.start_rank(seat)) for seat in seats]
        if isinstance(trouble := self._collect(SETUP_TIMEOUT), Trouble):
            raise CouldNotCheck(f"rank {trouble.rank} did not start: {trouble.message}")

    def run(self, job: Job, timeout: float) -> list[Observation] | Trouble:
        for rank in self._ranks:
            with suppress(ConnectionError):  # A dead rank shows when its answer is read.
                rank.connection.send(job)
        return self._collect(timeout)

    def close(self) -> None:
        self.closed = True
        for rank in self._ranks:
            self._reap(rank)

    def _collect(self, timeout: float) -> list[Observation] | Trouble:
        waiting = list(self._ranks)
        observations: dict[int, Observation] = {}
        troubles: list[Trouble] = []
        deadline = time.monotonic() + timeout
        while waiting:
            remaining = max(0, deadline - time.monotonic())
            if not (ready := wait([rank.connection for rank in waiting], remaining)):
                break
            for rank in [rank for rank in waiting if rank.connection in ready]:
                waiting.remove(rank)
                answer = self._receive(rank)
                if isinstance(answer, Observation):
                    observations[rank.seat.rank] = answer
                    continue
                troubles.append(answer)
                if answer.kind != "unsupported":
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if len(observations) == len(self._ranks):
            return [observations[rank] for rank in sorted(observations)]
        failures = [trouble for trouble in troubles if trouble.kind != "unsupported"]
        if not (failures or waiting or observations):
            return troubles[0]
        if failures:
            # A crash makes the other ranks raise, so it is the cause.
            cause = next((t for t in failures if t.kind == "crashes"), failures[0])
        elif waiting:
            cause = self._hang(waiting, timeout)
        else:
            cause = Trouble("misbehaves", "only some ranks raised Unsupported", troubles[0].rank)
        self.close()
        return cause

    def _receive(self, rank: _Rank) -> Observation | Trouble:
        try:
            answer: Observation | Trouble = rank.connection.recv()
        except (EOFError, OSError):
            code = self._reap(rank)
            fate = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
            return Trouble("crashes", fate, rank.seat.rank, traceback=_last_words(rank))
        return answer

    def _hang(self, stuck: list[_Rank], timeout: float) -> Trouble:
        for rank in stuck:
            with suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGUSR1)
        time.sleep(_TRACEBACK_SECONDS)
        stacks = "\n".join(f"rank {rank.seat.rank}: {_last_words(rank)}" for rank in stuck)
        return Trouble("hangs", f"no answer in {timeout:g} s", stuck[0].seat.rank, traceback=stacks)

    def _reap(self, rank: _Rank) -> int:
        if rank.reaped:
            return 0
        rank.reaped = True
        code = self._launcher.ask(Reap(rank.pid)) if self._launcher.alive else -signal.SIGKILL
        rank.connection.close()
        return int(code)


def _last_words(rank: _Rank) -> str:
    try:
        return rank.seat.traceback_file.read_text(errors="replace")
    except OSError:
        return ""
