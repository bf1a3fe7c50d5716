"""One group of warm ranks, and its watchdog."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait

from gradoracle.cases import Case, Observation
from gradoracle.errors import CouldNotCheck
from gradoracle.ranks.local import Rank
from gradoracle.ranks.messages import Job, RankFailure

# After one rank fails, the others may be stuck in a collective; they get this long to answer.
_GRACE_SECONDS = 0.1
_SHARE_FOR_REFUSALS = 0.25
"""After a refusal they get this share of the timeout, since they probably refuse as well."""
_TRACEBACK_SECONDS = 0.3
_IN_STEP_SECONDS = 5.0


class DidNotStart(CouldNotCheck):
    pass


class NotRun(CouldNotCheck):
    """The case needs a collective that failed its check."""


class RankGroup:
    """A failure closes the group, unless all ranks refused, or raised alike and are in step."""

    def __init__(self, starting: Iterable[Rank], timeout: float) -> None:
        self.closed = False
        self.has_raised = False
        """An exception may have left a library's own state half changed."""
        self._ranks: list[Rank] = []
        self._ahead: Job | None = None
        with self._closing_on_error():
            self._ranks.extend(starting)
            outcome = self._collect(timeout)
            if isinstance(outcome, RankFailure):
                raise DidNotStart(f"rank {outcome.rank} did not start: {outcome.message}")
        self.transport_name = outcome[0].notes[0]

    def send_ahead(self, job: Job) -> None:
        """Its answer is read by `run`, or given up by `drop_all_but`."""
        with self._closing_on_error():
            for rank in self._ranks:
                rank.send(job)
        self._ahead = job

    def drop_all_but(self, case: Case, timeout: float) -> None:
        """Whatever a dropped case did, it does again when its turn comes."""
        if self._ahead and self._ahead.case is not case and not self.closed:
            with suppress(NotRun):
                self.run(self._ahead, timeout)

    def run(self, job: Job, timeout: float) -> list[Observation] | RankFailure:
        if self._ahead is None:
            self.send_ahead(job)
        assert self._ahead == job, "the ranks are busy with another job"
        self._ahead = None
        with self._closing_on_error():
            outcome = self._collect(timeout)
            if not isinstance(outcome, RankFailure):
                return outcome
            if outcome.kind == "blocked" and not job.collective:
                failed = f"for which {self.transport_name} does not give the known answer here"
                raise NotRun(f"it needs {outcome.message}, {failed}")
            if outcome.kind == "raises" and not self.closed:
                self.has_raised = True
                if not (job.case and self.passes("all_reduce", min(timeout, _IN_STEP_SECONDS))):
                    self.close()
        return outcome

    def passes(self, collective: str, timeout: float) -> bool:
        return not isinstance(self.run(Job(collective=collective), timeout), RankFailure)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for rank in self._ranks:
                rank.stop()

    def _collect(self, timeout: float) -> list[Observation] | RankFailure:
        waiting = list(self._ranks)
        observations: dict[int, Observation] = {}
        unanswered: list[RankFailure] = []
        deadline = time.monotonic() + timeout
        while waiting:
            remaining = max(0, deadline - time.monotonic())
            if not (ready := wait([rank.connection for rank in waiting], remaining)):
                break
            for rank in [rank for rank in waiting if rank.connection in ready]:
                waiting.remove(rank)
                answer = rank.receive()
                if isinstance(answer, Observation):
                    observations[rank.start.rank] = answer
                    continue
                unanswered.append(answer)
                refuses = answer.kind == "unsupported" or answer.blame == "refusal"
                grace = timeout * _SHARE_FOR_REFUSALS if refuses else _GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + grace)
        if len(observations) == len(self._ranks):
            return [observations[rank] for rank in sorted(observations)]
        endings = {(f.kind, f.blame, f.exception, f.where) for f in unanswered}
        alike = len(unanswered) == len(self._ranks) and len(endings) == 1
        if alike and unanswered[0].kind in ("unsupported", "raises"):
            if unanswered[0].blame == "machine":
                self.close()
            return min(unanswered, key=lambda failure: (_lost_a_peer(failure), failure.rank))
        cause = _cause(unanswered) if unanswered else _hang(waiting, timeout)
        self.close()
        # To refuse on some ranks alone strands the others.
        return replace(cause, blame="library") if cause.blame == "refusal" else cause


def _cause(failures: list[RankFailure]) -> RankFailure:
    """One rank's crash or slip makes the others raise, so it is the cause."""
    order = ("blocked", "crashes", "misbehaves", "raises", "unsupported")
    cause = min(
        failures, key=lambda f: (order.index(f.kind), f.blame == "library", _lost_a_peer(f), f.rank)
    )
    if cause.kind == "unsupported":
        return RankFailure("misbehaves", "only some ranks raised Unsupported", cause.rank)
    return cause


def _lost_a_peer(failure: RankFailure) -> bool:
    """Gloo closes a rank's connections when it fails, so the others raise this."""
    return " by peer" in failure.message


def _hang(stuck: list[Rank], timeout: float) -> RankFailure:
    for rank in stuck:
        rank.ask_for_stack()
    time.sleep(_TRACEBACK_SECONDS)
    stacks = "\n".join(f"rank {rank.start.rank}: {rank.last_words()}" for rank in stuck)
    return RankFailure(
        "hangs", f"no answer in {timeout:g} s", stuck[0].start.rank, traceback=stacks
    )
