"""The host process: it imports the libraries once, and forks ranks that start warm.

The driver calls the public functions here through `Launcher.call`. The host leads a process group
of its own, and kills the whole group when the driver is gone.
"""

import gc
import os
import pkgutil
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, TypeVar

from gradoracle.backends.loading import Loaded, is_external, load
from gradoracle.backends.preloading import import_waiting
from gradoracle.errors import BadInput, CouldNotCheck
from gradoracle.ranks.messages import StartRank, shortened

T = TypeVar("T")

_forks = count()


def main() -> None:
    socket, lifeline, scratch = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    threading.Thread(target=_die_with_driver, args=(lifeline, scratch), daemon=True).start()
    driver = Connection(socket)
    os.register_at_fork(after_in_child=driver.close)
    # A failure shows when the driver asks for the backend.
    _importing(lambda: [load(spec) for spec in sys.argv[4:] if not is_external(spec)])
    try:
        while True:
            function, arguments, with_handle = driver.recv()
            handle = [recv_handle(driver)] if with_handle else []
            driver.send(function(*arguments, *handle))
    except (EOFError, ConnectionError):
        _die_with_driver(lifeline, scratch)


def _die_with_driver(lifeline: int, scratch: str) -> None:
    # Only the driver holds the other end, and the kernel closes it however the driver dies.
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def load_facts(spec: str) -> Loaded | Exception:
    return _importing(lambda: load(spec).facts_only())


def call_by_name(function: str, *arguments: object) -> object:
    return _importing(lambda: pkgutil.resolve_name(function)(*arguments))


def find_devices(device: str) -> tuple[int, str | None]:
    """How many there are, and the first one's name."""
    import torch  # noqa: F401

    # In a child, since the question starts the device's runtime, which then survives no fork.
    with suppress(Exception), ProcessPoolExecutor(1, get_context("fork")) as child:
        if (found := child.submit(_devices, device).result())[0]:
            return found
    return _devices(device)


def _devices(device: str) -> tuple[int, str | None]:
    import torch

    module: Any = getattr(torch, device, None)
    if not (count := module.device_count() if hasattr(module, "device_count") else 0):
        return 0, None
    name = getattr(module, "get_device_name", None)
    return count, name and str(name(0))


def reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _importing(work: Callable[[], T]) -> T | Exception:
    gc.disable()
    try:
        import gradoracle.ranks.rank  # noqa: F401

        return work()
    except (BadInput, CouldNotCheck) as error:
        return error
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return CouldNotCheck(shortened(f"{type(error).__name__}: {error}"))
    finally:
        # Libraries call gc.collect() often; without this, each call walks all that was imported.
        gc.freeze()
        gc.enable()


def fork_rank(start: StartRank, socket: int) -> int:
    from gradoracle.ranks.rank import serve

    # A run of one small cell should not wait for modules that it may never use.
    if next(_forks) or start.world_size > 1:
        _importing(import_waiting)
    if pid := os.fork():
        os.close(socket)
        return pid
    try:
        if not start.warm:
            os.set_inheritable(socket, True)
            os.execv(sys.executable, [sys.executable, "-m", "gradoracle.ranks.rank", str(socket)])
        serve(Connection(socket))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
