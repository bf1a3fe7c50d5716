"""Tensor parallelism on the tape.

A DTensor stands for its whole value. Where the script leaves that for one rank's part, or comes
back, the tape has a slice or a sum over the ranks. A replay differentiates those exactly, with
none of the library's rules for where a gradient must be reduced. All ranks of a group replay
together, and a parameter's gradient is the mean of theirs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d
from torch.nn import functional


class Passage(NamedTuple):
    """What a library's autograd function does to its first tensor, as plain torch."""

    name: str
    function: Callable[..., torch.Tensor]
    group: Any
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    replicated: torch.Tensor | None = None
    """A value that the library takes to be the same on all ranks of the group."""


def is_spread(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def is_followed(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass whose meaning the tape knows."""
    if is_spread(tensor):
        return bool(tensor.device_mesh.ndim == 1)  # type: ignore[attr-defined]
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def group_of(tensor: Any) -> Any:
    return tensor.device_mesh.get_group() if is_spread(tensor) else None


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, with no word to the others."""
    held = tensor._local_tensor if is_spread(tensor) else tensor
    arrived: torch.Tensor = held.trigger_wait() if hasattr(held, "trigger_wait") else held
    return arrived.detach()


def whole(tensor: Any) -> torch.Tensor:
    """All ranks of a DTensor's group must ask at once."""
    return local(tensor.detach().full_tensor() if is_spread(tensor) else tensor)


def is_replicated(tensor: Any) -> bool:
    return is_spread(tensor) and all(each.is_replicate() for each in tensor.placements)


def follows(function: Any) -> bool:
    return _name_of(function) in _PASSAGES


def passage_of(function: Any, args: tuple[Any, ...], output: torch.Tensor) -> Passage | None:
    """None for a layout that the tape cannot follow."""
    return _PASSAGES[_name_of(function)](output, *args)


def _name_of(function: Any) -> str:
    return f"{function.__module__.partition('.')[0]}.{function.__name__}"


class _Summed(torch.autograd.Function):
    """Each rank gets the sum of all. That map is its own transpose."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        # Under this name the call is not taken for one of the script's.
        distributed_c10d.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _summed(upstream, group=context.group), None


def _summed(values: torch.Tensor, *, group: Any, divisor: int = 1) -> torch.Tensor:
    total: torch.Tensor = _Summed.apply(values, group)  # type: ignore[no-untyped-call]
    return total / divisor


def _joined(part: torch.Tensor, *, group: Any, axis: int, start: int, length: int) -> torch.Tensor:
    widths = (start, length - start - part.shape[axis])
    later_axes = part.ndim - 1 - axis % part.ndim
    return _summed(functional.pad(part, (0, 0) * later_axes + widths), group=group)


def _cut(values: torch.Tensor, *, axis: int, start: int, length: int) -> torch.Tensor:
    return values.narrow(axis, start, length).clone(memory_format=torch.contiguous_format)


def _same(output: torch.Tensor, group: Any, replicated: torch.Tensor | None = None) -> Passage:
    return Passage("to", torch.Tensor.to, group, (output.dtype,), (("copy", True),), replicated)


def _start_of(spread: Any, axis: int) -> int:
    """A DTensor's shards are those of `torch.chunk`."""
    mesh, length = spread.device_mesh, spread.shape[axis]
    return int(min(-(-length // mesh.size()) * mesh.get_local_rank(), length))


def _from_local(output: Any, *_: Any) -> Passage | None:
    if not is_followed(output):
        return None
    (placement,), group = output.placements, group_of(output)
    if placement.is_replicate():
        return _same(output, group, output)
    if type(placement).__name__ == "Shard":
        axis = placement.dim
        place = {"axis": axis, "start": _start_of(output, axis), "length": output.shape[axis]}
        return Passage("join of shards", partial(_joined, group=group, **place), group)
    if type(placement).__name__ == "Partial" and placement.reduce_op in ("sum", "avg"):
        divisor = group.size() if placement.reduce_op == "avg" else 1
        return Passage("sum over ranks", partial(_summed, group=group, divisor=divisor), group)
    return None


def _to_local(output: Any, spread: Any, *_: Any) -> Passage | None:
    if not is_followed(spread):
        return None
    (placement,), group = spread.placements, group_of(spread)
    if placement.is_replicate():
        return _same(output, group)
    if type(placement).__name__ != "Shard":
        return None
    axis = placement.dim
    cut = partial(_cut, axis=axis, start=_start_of(spread, axis), length=output.shape[axis])
    return Passage("shard", cut, group)


def _redistributed(output: Any, *_: Any) -> Passage | None:
    return _same(output, group_of(output)) if is_followed(output) else None


def _row_parallel(output: Any, group: Any, *_: Any) -> Passage:
    if group is None:
        return _same(output, None)
    return Passage("sum over ranks", partial(_summed, group=group), group)


def _column_parallel(output: Any, group: Any, *_: Any) -> Passage:
    return _same(output, group, output)


def _gathered(output: Any, group: Any, _: Any, sizes: tuple[int, ...] = ()) -> Passage | None:
    if group is None or not sizes:
        return None
    start = sum(sizes[: group.rank()])
    join = partial(_joined, group=group, axis=-1, start=start, length=sum(sizes))
    return Passage("join of shards", join, group)


def _vocabulary_parallel_loss(
    output: Any, logits: Any, labels: Any, *settings: Any
) -> Passage | None:
    if len(settings) != 4 or settings[0] is None:
        return None
    group, start, _, ignored = settings

    def loss(part: torch.Tensor, labels: torch.Tensor, **options: Any) -> torch.Tensor:
        length = _summed(torch.tensor(part.shape[-1], device=part.device), group=group)
        scores = _joined(part, group=group, axis=-1, start=start, length=int(length))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        losses = functional.cross_entropy(scores.flatten(0, -2), labels.flatten(), **options)
        return losses.view(labels.shape)

    options = (("reduction", "none"), ("ignore_index", ignored))
    return Passage("cross_entropy", loss, group, (labels.long(),), options)


_PASSAGES: dict[str, Callable[..., Passage | None]] = {
    "torch._FromTorchTensor": _from_local,
    "torch._ToTorchTensor": _to_local,
    "torch.Redistribute": _redistributed,
    "deepspeed.RowParallel": _row_parallel,
    "deepspeed.ColumnParallel": _column_parallel,
    "deepspeed.GatherFromTensorParallelRegion": _gathered,
    "deepspeed._VocabParallelCrossEntropy": _vocabulary_parallel_loss,
}
