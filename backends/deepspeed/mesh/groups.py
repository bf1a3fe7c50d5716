"""DeepSpeed keeps a mesh's process groups in global variables. Here they last for one case."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from gradoracle.backends.deepspeed.engine import deepspeed, join


def module_of(name: str) -> ModuleType | None:
    """One of DeepSpeed's modules, or None if this release lacks it."""
    try:
        return import_module(f"deepspeed.{name}")
    except ModuleNotFoundError:
        return None


_STATEFUL = tuple(
    module
    for name in (
        "utils.groups",
        "runtime.pipe.p2p",
        "runtime.sequence_parallel.parallel_state_sp",
        "module_inject.layers",
        "module_inject.tp_shard",
        "sequence.layer",
    )
    if (module := module_of(name))
)


_spent: list[dist.ProcessGroup] = []


@contextmanager
def own_groups() -> Iterator[None]:
    """Destroy the process groups that are made inside, and put DeepSpeed's variables back."""
    join()
    deepspeed.utils.groups._clone_world_group()  # All engines share it.
    before = set(_world.pg_map)
    with ExitStack() as stack:
        for variables in map(vars, _STATEFUL):
            stack.enter_context(patch.dict(variables))
            for name, table in variables.items():
                if isinstance(table, dict) and "group" in name.lower():
                    stack.enter_context(patch.dict(table))
        stack.callback(lambda: _spent.extend(each for each in _world.pg_map if each not in before))
        yield
    # After an error other ranks may still be waiting in them, so the next case destroys them.
    dist.barrier()
    while _spent:
        dist.destroy_process_group(_spent.pop())
