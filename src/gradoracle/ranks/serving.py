"""Under `torchrun`: what every launched process but rank 0 does."""

from collections.abc import Collection
from multiprocessing.connection import wait
from pathlib import Path

from gradoracle.backends.loading import Loaded, is_external
from gradoracle.errors import BadInput, CouldNotCheck, ExitStatus
from gradoracle.ranks import host, wire
from gradoracle.ranks.launch import Launch
from gradoracle.ranks.launcher import Launcher
from gradoracle.ranks.local import LocalRank
from gradoracle.ranks.messages import Job, RankFailure, StartRank
from gradoracle.ranks.peers import join_driver
from gradoracle.ranks.transport import Transport


def serve(launch: Launch, specs: Collection[str], device: str, log: Path) -> ExitStatus:
    """Keep one rank for the driver until the run ends, and return the run's status."""
    server = _Server(launch, specs, device, log)
    try:
        return server.run()
    except (EOFError, ConnectionError, KeyboardInterrupt) as error:
        raise CouldNotCheck(f"rank {launch.rank} was stopped before the run ended") from error
    finally:
        server.close()


class _Server:
    def __init__(self, launch: Launch, specs: Collection[str], device: str, log: Path) -> None:
        self._launch = launch
        self._driver = join_driver(launch)
        self._specs = specs
        self._device = device
        self._log = log
        self._launcher: Launcher | None = None
        self._rank: LocalRank | None = None
        self._backend: Loaded | None = None

    def run(self) -> ExitStatus:
        while True:
            rank = self._rank
            own = [rank.connection] if rank and not rank.connection.closed else []
            if self._driver in wait([self._driver, *own]):
                message = wire.receive(self._driver)
                if message["kind"] == "exit":
                    return ExitStatus(message["status"])
                self._obey(message)
            elif rank:
                wire.send_answer(self._driver, rank.receive())

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()

    def _obey(self, message: wire.Message) -> None:
        rank = self._rank
        match message["kind"]:
            case "start":
                try:
                    self._start(message)
                except (BadInput, CouldNotCheck) as error:
                    wire.send_answer(
                        self._driver, RankFailure("misbehaves", str(error), self._launch.rank)
                    )
            case "job" if rank and self._backend:
                variant, case = message["variant"], message["case"]
                case_type = self._backend.case_type(variant)
                rank.send(Job(variant, case and case_type.from_json(case), message["collective"]))
            case "stack" if rank:
                rank.ask_for_stack()
            case "last words":
                wire.send(self._driver, "last words", text=rank.last_words() if rank else "")
            case "stop":
                if rank:
                    rank.stop()
                self._rank = None
                wire.send(self._driver, "stopped")

    def _start(self, message: wire.Message) -> None:
        spec = message["spec"]
        # Code is loaded from this process's own command line alone.
        if is_external(spec) and spec not in self._specs:
            raise CouldNotCheck(f"it was not given --backend {spec}; run one command on all nodes")
        if not (self._launcher and self._launcher.alive):
            self.close()
            self._launcher = Launcher(self._device, self._log, self._launch)
        backend = self._backend = self._launcher.call(host.load_facts, spec)
        if wire.outline(backend) != message["outline"]:
            raise CouldNotCheck(
                f"its {backend.name} ({backend.version}) differs from rank 0's "
                f"({message['outline'][0]}), or its gradoracle does"
            )
        folder = self._launcher.scratch / Path(message["group"]).name
        folder.mkdir(exist_ok=True)
        launch = self._launch
        place = launch.rank, message["world_size"], self._device, folder, launch
        start = StartRank(spec, *place, Transport(**message["transport"]), message["warm"])
        self._rank = LocalRank(self._launcher, start)
