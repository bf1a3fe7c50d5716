"""The `audit` command on several ranks, forked from a process that has imported the libraries."""

import importlib.util
import json
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["gradoracle.cli", "gradoracle.audit.script", "torch.distributed.fsdp",
     "torch.distributed.pipelining", "torch._inductor.compile_fx", "deepspeed",
     "transformers.trainer", "transformers.models.llama.modeling_llama", "pytest"]
)  # fmt: skip


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


@dataclass
class Launched:
    statuses: list
    output: str
    report: dict | None

    @property
    def findings(self):
        return [found for result in self.report["results"] for found in result["findings"]]

    def check(self, fault=None):
        assert set(self.statuses) == {1 if fault else 0}, self.output
        assert {found["signature"] for found in self.findings} == {fault} - {None}, self.output


def launch(folder, *arguments, ranks=1):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = list(map(str, arguments))
    processes = [
        _FORKS.Process(target=_rank, args=(folder, words, rank, ranks, port))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    report = folder / "gradoracle-report" / "report.json"
    return Launched(
        [process.exitcode for process in processes],
        (folder / "log").read_text(),
        json.loads(report.read_text()) if report.exists() else None,
    )


def _rank(folder, words, rank, ranks, port):
    import gc

    import torch

    from gradoracle.cli import main

    gc.freeze()
    torch.set_num_threads(1)
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    if ranks > 1 or "deepspeed" in words:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.argv = ["gradoracle", *words]
    main()
