"""DeepSpeed keeps a mesh's process groups in global variables. Here those last for one case."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed import distributed_c10d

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


REUSED_NOTE = "new_group was patched to give DeepSpeed the process groups of earlier cases"

_kept: dict[tuple[str, int], Any] = {}
"""By the arguments of a request for a group, and how often the case had made it before."""
_spent: list[dist.ProcessGroup] = []


@contextmanager
def own_groups() -> Iterator[None]:
    """Give the case the groups that earlier ones asked for, and put DeepSpeed's variables back.

    An engine can outlive its case. The threads of its destroyed groups would then pile up and spin.
    """
    join()
    deepspeed.utils.groups._clone_world_group()  # All engines share it.
    with ExitStack() as stack:
        for variables in map(vars, _STATEFUL):
            stack.enter_context(patch.dict(variables))
            for name, table in variables.items():
                if isinstance(table, dict) and "group" in name.lower():
                    stack.enter_context(patch.dict(table))
        reusing = partial(_reused, distributed_c10d._new_group_with_tag, Counter())
        stack.enter_context(patch.object(distributed_c10d, "_new_group_with_tag", reusing))
        try:
            yield
        except BaseException:
            # Other ranks may still be waiting in them, so the next case destroys them.
            _spent.extend(each for each in _kept.values() if isinstance(each, dist.ProcessGroup))
            _kept.clear()
            raise
    dist.barrier()
    while _spent:
        dist.destroy_process_group(_spent.pop())


def _reused(
    new_group: Callable[..., Any], asked: Counter[str], *arguments: Any, **settings: Any
) -> Any:
    request = repr((arguments, settings))
    key = request, asked[request]
    asked[request] += 1
    if key not in _kept:
        _kept[key] = new_group(*arguments, **settings)
    return _kept[key]
