"""The driver's way to run a case: it keeps one host and one group, and restarts them."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from gradoracle.backends.loading import Loaded
from gradoracle.cases import Case, Observation
from gradoracle.errors import CouldNotCheck
from gradoracle.names import DEFAULT_TIMEOUT
from gradoracle.ranks import host
from gradoracle.ranks.digest import code_digest
from gradoracle.ranks.group import DidNotStart, RankGroup
from gradoracle.ranks.launcher import SETUP_TIMEOUT, Launcher
from gradoracle.ranks.local import LocalRank, Rank
from gradoracle.ranks.messages import Job, RankFailure, StartRank
from gradoracle.ranks.peers import Peers, RemoteRank
from gradoracle.ranks.transport import COLLECTIVES, Transport

_WARM_START_SECONDS = (20.0, 120.0)
"""A warm start may take two timeouts, within these bounds."""
_CHECK_SECONDS = 20.0


class RankPool(AbstractContextManager["RankPool"]):
    def __init__(
        self,
        device: str,
        log: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        peers: Peers | None = None,
        *,
        share_device: bool = False,
        launcher: Launcher | None = None,
    ) -> None:
        self.share_device = share_device
        self._peers = peers
        self._launch = peers.launch if peers else None
        self._device = device
        self._log = log
        self._timeout = timeout
        self._launcher = launcher
        self._group: RankGroup | None = None
        self._group_key = ("", 0)
        self._unprepared: set[int] = set()
        self._devices: tuple[int, str | None] = (0, None)
        self._loaded: set[str] = set()
        self._starts_warm: dict[str, bool] = {}
        """For each backend whose warm start once failed, how it starts from then on."""
        self.transports: dict[tuple[str, int], Transport] = {}
        """By backend and number of ranks, for each group that has started."""

    def load(self, spec: str) -> Loaded:
        """A backend's facts. Raises `CouldNotCheck` if it does not import."""
        launcher = self._host()
        self._loaded.add(spec)
        return launcher.call(host.load_facts, spec)

    def call(self, function: str, *arguments: object) -> object:
        """Run `module:name` in the host, where libraries may be imported."""
        return self._host().call(host.call_by_name, function, *arguments)

    def device_count(self) -> int:
        """How many ranks can have a device."""
        count = self._find_devices()[0]
        if count and self.share_device:
            count = sys.maxsize
        if self._launch and count >= self._launch.local_world_size:
            return self._launch.world_size
        return count

    def device_name(self) -> str | None:
        return self._find_devices()[1]

    @property
    def has_raised(self) -> bool:
        """Whether the next case would run on ranks that have been through an exception."""
        return bool(self._group and not self._group.closed and self._group.has_raised)

    def code_digest(self) -> str | None:
        """Of all that has been loaded so far."""
        return self._host().call(code_digest)

    def run(
        self, spec: str, variant: int, world_size: int, case: Case
    ) -> list[Observation] | RankFailure:
        """Each rank's observation of a case, or what kept the first of them from making one."""
        self.expect(case)
        group = self._group_for(spec, world_size)
        if variant in self._unprepared:
            outcome = group.run(Job(variant), SETUP_TIMEOUT)
            if isinstance(outcome, RankFailure):
                if outcome.kind == "unsupported" or outcome.blame == "refusal":
                    return outcome
                raise CouldNotCheck(f"the adapter's set-up {outcome.kind}: {outcome.message}")
            self._unprepared.remove(variant)
        return group.run(Job(variant, case), self._timeout)

    def run_ahead(self, variant: int, case: Case) -> None:
        """Set the ranks of the last case to work on the next, while that one is judged."""
        if self._group and not self._group.closed:
            self._group.send_ahead(Job(variant, case))

    def expect(self, case: Case) -> None:
        """Let the ranks finish any other case that they were given ahead."""
        if self._group:
            self._group.drop_all_but(case, self._timeout)

    def restart(self) -> None:
        """Give the next case ranks that have run nothing."""
        if self._group:
            self._group.close()

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self.restart()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _host(self) -> Launcher:
        if not (self._launcher and self._launcher.alive):
            self.close()
            self._launcher = Launcher(self._device, self._log, self._launch)
            self._loaded.clear()
        return self._launcher

    def _find_devices(self) -> tuple[int, str | None]:
        # Asked again while there are none, since a vendor's appear with its package.
        if not self._devices[0]:
            self._devices = self._host().call(host.find_devices, self._device)
        return self._devices

    def _group_for(self, spec: str, size: int) -> RankGroup:
        self._host()
        if self._group and not self._group.closed and self._group_key == (spec, size):
            return self._group
        if transport := self.transports.get((spec, size)):
            return self._start(spec, size, transport)
        name = self.load(spec).process_groups.get(self._device)
        neighbours = self._launch.ranks_on_this_node(size) if self._launch else size
        may_share = self.share_device and self._device != "cpu"
        shared = may_share and neighbours > self._find_devices()[0]
        transport = Transport.sharing(name) if shared else Transport(name)
        group = self._start(spec, size, transport)
        for collective in COLLECTIVES if self.share_device and size > 1 else ():
            while collective not in transport.blocked:
                if group.passes(collective, min(self._timeout, _CHECK_SECONDS)):
                    break
                transport = transport.distrusting(collective)
                group = self._start(spec, size, transport)
        self.transports[spec, size] = replace(transport, name=name or group.transport_name)
        return group

    def _start(self, spec: str, size: int, transport: Transport) -> RankGroup:
        """Warm if it can be. An import that starts a device's runtime spoils the host for that."""
        self.restart()
        warm = self._starts_warm.get(spec, True)
        try:
            ranks = self._ranks(spec, size, transport, warm)
            least, most = _WARM_START_SECONDS
            seconds = min(max(2 * self._timeout, least), most) if warm else SETUP_TIMEOUT
            self._group = RankGroup(ranks, seconds)
        except DidNotStart:
            if spec in self._starts_warm:
                # If it never started, forking was not the cause, and may as well be used.
                self._starts_warm[spec] |= all(spec != started for started, _ in self.transports)
                raise
            if self._loaded - {spec}:
                self.close()  # The import may have been another backend's.
            else:
                self._starts_warm[spec] = False
            return self._start(spec, size, transport)
        self._group_key = (spec, size)
        return self._group

    def _ranks(self, spec: str, size: int, transport: Transport, warm: bool) -> Iterator[Rank]:
        backend, launcher = self.load(spec), self._host()
        self._unprepared = set(backend.with_set_up)
        folder = Path(tempfile.mkdtemp(dir=launcher.scratch))
        for rank in range(size):
            start = StartRank(spec, rank, size, self._device, folder, self._launch, transport, warm)
            if self._peers and rank > 0:
                yield RemoteRank(self._peers, start, backend)
            else:
                yield LocalRank(launcher, start)
