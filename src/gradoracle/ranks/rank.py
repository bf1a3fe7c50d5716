"""One rank: join the group, then run cases until the driver goes away."""

import faulthandler
import os
import signal
import sys
import tempfile
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from gradoracle.backends import Context
from gradoracle.backends.loading import load
from gradoracle.cases import Mesh, Observation
from gradoracle.ranks.blame import failure_of
from gradoracle.ranks.detours import Detours
from gradoracle.ranks.known_answers import gives_known_answer
from gradoracle.ranks.messages import Job, RankFailure, StartRank
from gradoracle.ranks.performing import perform

# Longer than any watchdog, so that a stuck collective is always seen as a hang.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


def serve(driver: Connection) -> None:
    # If an adapter's child process kept the connection open, a crash would look like a hang.
    os.set_inheritable(driver.fileno(), False)
    os.register_at_fork(after_in_child=driver.close)
    start: StartRank = driver.recv()
    # A rank is killed, not asked to end, so its temporary files go where the host removes them.
    tempfile.tempdir = str(start.folder)
    try:
        last_words = start.traceback_file.open("w")
        faulthandler.enable(last_words, all_threads=False)
        faulthandler.register(signal.SIGUSR1, last_words, all_threads=False)
        backend = load(start.spec)
        _let_threads_finish()
        context = _join(start)
        detours = Detours(start.transport, start.device)
    except Exception as error:
        _answer(driver, failure_of(error, start.rank))
        return
    driver.send(Observation({}, notes=(dist.get_backend(),)))
    while True:
        try:
            job: Job = driver.recv()
        except EOFError:
            return
        if job.collective:
            answer = _check(job.collective, context)
        else:
            answer = perform(backend.variants[job.variant], job.case, context, backend.files)
        if detours.blocked_call:
            answer = RankFailure("blocked", detours.blocked_call, start.rank)
        _answer(driver, answer)


def _check(collective: str, context: Context) -> Observation | RankFailure:
    try:
        if dist.group.WORLD is context.group and gives_known_answer(collective, context):
            return Observation({})
    except Exception as error:
        return failure_of(error, context.rank)
    return RankFailure("misbehaves", f"{collective} gives a wrong answer", context.rank)


def _answer(driver: Connection, answer: Observation | RankFailure) -> None:
    if isinstance(answer, RankFailure) and answer.traceback:
        with suppress(OSError):  # The log's disk may be full.
            print(answer.traceback, file=sys.stderr, flush=True)
    driver.send(answer)


def _let_threads_finish() -> None:
    """Gloo's event thread spins while another holds a lock, so it must not displace that one."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _join(start: StartRank) -> Context:
    launch = start.launch
    local_rank = launch.local_rank if launch else start.rank
    local_size = launch.ranks_on_this_node(start.world_size) if launch else start.world_size
    device = start.device
    if device != "cpu":
        module = torch.get_device_module(device)
        # Libraries choose their device by LOCAL_RANK, so ranks that share one have the same.
        local_rank %= module.device_count()
        module.set_device(local_rank)
        device = f"{device}:{local_rank}"
        torch.zeros(1, device=device)  # It raises if the runtime was started before the fork.
    os.environ.update(
        RANK=str(start.rank),
        LOCAL_RANK=str(local_rank),
        WORLD_SIZE=str(start.world_size),
        LOCAL_WORLD_SIZE=str(local_size),
    )
    store: Store
    if launch:
        shared = TCPStore(launch.address, launch.port, timeout=_COLLECTIVE_TIMEOUT)
        store = PrefixStore(f"gradoracle/{launch.attempt}/{start.folder.name}", shared)
    else:
        store = FileStore(str(start.folder / "store"), start.world_size)
        store.set_timeout(_COLLECTIVE_TIMEOUT)
    dist.init_process_group(
        start.transport.name or dist.Backend.default_device_backend_map[start.device],
        store=store,
        rank=start.rank,
        world_size=start.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    group = dist.group.WORLD
    return Context(device=device, rank=start.rank, mesh=Mesh(data=start.world_size), group=group)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
