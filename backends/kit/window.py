"""What a loop needs for other work in a window: other data, a folder, several optimizers."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Shape
from gradoracle.errors import Unsupported

# Unlike any case's values, so that it shows if it reaches a gradient.
_OTHER_VALUE = 3.5


def other_inputs(shapes: Sequence[Shape], dtype: str, context: Context) -> list[Any]:
    """A probe's inputs that belong to no microbatch."""
    return [to_tensor(np.full(shape, _OTHER_VALUE), dtype, context) for shape in shapes]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


@contextmanager
def shared_folder(context: Context) -> Iterator[Path]:
    """A new folder for a checkpoint, the same on all ranks. All of them must enter together."""
    with tempfile.TemporaryDirectory() if context.rank == 0 else nullcontext("") as own:
        folder = Path(_gathered(own, context)[0])
        if not all(_gathered(folder.is_dir(), context)):
            raise Unsupported("a checkpoint needs TMPDIR to be a folder that all ranks share")
        yield folder
        wait_for_ranks(context)


def wait_for_ranks(context: Context) -> None:
    _gathered(None, context)


def require_alike(state: Any, call: str, context: Context) -> None:
    """Before a call whose collectives follow from `state`: an exception in place of a hang."""
    if any(other != state for other in _gathered(state, context)):
        raise RuntimeError(f"{call} would start different collectives on different ranks")


def _gathered(value: Any, context: Context) -> list[Any]:
    values = [value] * context.world_size
    if context.world_size > 1:
        dist.all_gather_object(values, value)
    return values


class Several:
    """Optimizers, or schedulers, that a loop calls one after another."""

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.members for group in each.param_groups]

    def step(self) -> None:
        for each in self.members:
            each.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.members:
            each.zero_grad(set_to_none=set_to_none)


def members(one_or_several: Any) -> list[Any]:
    return one_or_several.members if isinstance(one_or_several, Several) else [one_or_several]


def as_one(each: Iterable[Any]) -> Any:
    first, *others = each
    return Several([first, *others]) if others else first
