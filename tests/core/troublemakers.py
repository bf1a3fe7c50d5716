"""Deliberately faulty backends, for the tests of the ranks and of the command line."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import toy_library

from gradoracle import Unsupported, Variant


def clamp(case, context):
    dtype = getattr(torch, case.dtype)
    return {
        f"grad/p{index}": torch.tensor(gradient, dtype=dtype).clamp(-case.limit, case.limit)
        for index, gradient in case.present.items()
    }


def misbehave(case, context):
    """The last rank does what the case says, while the others wait in a collective."""
    if context.rank == context.world_size - 1:
        match case.options.get("deed"):
            case "raise":
                toy_library.look_up("no such kernel")
            case "abort":
                os.abort()
            case "abort beside a child":
                multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)).start()
                os.abort()
            case "unnamed signal":
                os.kill(os.getpid(), signal.SIGRTMIN + 1)
            case "slip":
                return case.max_value
            case "refuse alone":
                raise Unsupported("not on this rank")
            case "hang":
                time.sleep(3600)
    if case.options.get("deed") == "all raise":
        toy_library.look_up("no such kernel")
    if case.options.get("deed") == "all raise, out of step":
        if context.rank:
            dist.all_reduce(torch.ones(1000), async_op=True)
        toy_library.look_up("no such kernel")
    if case.options.get("deed") == "strand the others":
        toy_library.look_up("no such kernel" if context.rank else "Connection closed by peer")
    if case.options.get("deed") == "tell pid":
        return {"pid": os.getpid()}
    if case.options.get("deed") == "refuse":
        raise Unsupported("not today")
    dist.barrier(context.group)
    return clamp(case, context)


class Unruly:
    name = "unruly"
    variants = (
        Variant(
            name="v",
            operation="clip_by_value",
            run=misbehave,
            max_ranks=None,
            options={"deed": ("nothing", "nothing", "raise", "abort")},
        ),
    )


class Brittle:
    """After an exception, it halves every gradient."""

    name = "brittle"
    factor = 1

    def clip_by_value(self, case, context):
        factor, self.factor = self.factor, 0.5
        outputs = misbehave(case, context)
        self.factor = factor
        return {name: factor * gradient for name, gradient in outputs.items()}


class Stuck:
    name = "stuck"

    def clip_by_value(self, case, context):
        Path(os.environ["STUCK_MARKER"]).touch()
        time.sleep(3600)


class Right:
    name = "acme"
    clip_by_value = staticmethod(clamp)


class OneSided:
    name = "acme"

    def clip_by_value(self, case, context):
        dtype = getattr(torch, case.dtype)
        return {
            f"grad/p{index}": torch.tensor(gradient, dtype=dtype).clamp(max=case.limit)
            for index, gradient in case.present.items()
        }
