"""The driver's handle on the host process."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from gradoracle.errors import CouldNotCheck, writing_to
from gradoracle.ranks.launch import Launch

T = TypeVar("T")

SETUP_TIMEOUT = 900.0
"""Seconds allowed for an import, a rendezvous or a build."""
_START_HOST = "from gradoracle.ranks.host import main; main()"


class Launcher:
    def __init__(
        self,
        device: str,
        log: Path | None,
        launch: Launch | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        """The host imports torch, and the built-in backends among `preload`, unasked."""
        if log:
            with writing_to(log):
                log.parent.mkdir(parents=True, exist_ok=True)
                log.open("ab").close()
        with writing_to("the temporary folder"):
            # It removes itself at exit, should an interrupt come before the host has started.
            self._scratch = TemporaryDirectory(prefix="gradoracle-", ignore_cleanup_errors=True)
        self.scratch = Path(self._scratch.name)
        self._log = log = log or self.scratch / "ranks.log"
        self._host, theirs = Pipe()
        watched, self._lifeline = os.pipe()
        arguments = [str(theirs.fileno()), str(watched), str(self.scratch), *preload]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START_HOST, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment(device, launch),
                pass_fds=(theirs.fileno(), watched),
                start_new_session=True,
            )
        theirs.close()
        os.close(watched)

    @property
    def alive(self) -> bool:
        return not self._host.closed and self._process.poll() is None

    def call(
        self, function: Callable[..., T | Exception], *arguments: object, handle: int | None = None
    ) -> T:
        """Run a function in the host. An exception that it returns is raised here."""
        try:
            self._host.send((function, arguments, handle is not None))
            if handle is not None:
                send_handle(self._host, handle, self._process.pid)
            if not self._host.poll(SETUP_TIMEOUT):
                raise TimeoutError
            answer: T | Exception = self._host.recv()
        except (EOFError, OSError) as error:
            self.close()
            fate = "hung" if isinstance(error, TimeoutError) else "died"
            raise CouldNotCheck(f"the process that imports it {fate}; see {self._log}") from error
        except BaseException:
            # After an interrupt, a late answer would be taken for that of the next request.
            self.close()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._host.closed:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._host.close()
        os.close(self._lifeline)
        self._scratch.cleanup()


def _environment(device: str, launch: Launch | None) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = dict(
        os.environ,
        GRADORACLE_DEVICE=device,
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        # Many libraries ask for CUDA as they are imported. This way, asking does not start it.
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
    )
    if launch is None:
        # Libraries expect these; the ranks meet through a file.
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    if launch is None or launch.on_one_machine:
        environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # Some container images set it, and it would override a variant's declared formats.
    environment.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    if device == "cpu":
        # Libraries move to a GPU on their own when they see one.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment
