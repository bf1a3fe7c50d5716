"""Faults of FSDP 1, whose hook reduces the gradient of one flat parameter for each wrapped module.

What a missed hook does depends on the passes around it, so the model follows that gradient.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.flat_shards import node_size, wraps_each_module
from gradoracle.cases.window import Place


class _FlatGradient:
    """One parameter's part of it. A value is [holder, microbatch, rank, element]: how much of each
    rank's gradient of each microbatch a rank holds."""

    def __init__(self, case: AccumulationCase, index: int, *, across_nodes: bool) -> None:
        options, ranks = case.options, case.world_size
        strategy = str(options.get("sharding_strategy", "FULL_SHARD"))
        size, self.alone = math.prod(case.shapes[index]), wraps_each_module(case)
        self.shards = node_size(case) if "HYBRID" in strategy else ranks
        self.shards = 1 if strategy == "NO_SHARD" else self.shards
        self.shape = (ranks, len(list(case.all_microbatches())), ranks, size)
        self.has_views = bool(options.get("use_orig_params"))
        self.across_nodes = across_nodes
        only_one = len(case.shapes) == 1 and not options.get("frozen_parameter")
        self.is_scalar = size == 1 and (self.alone or only_one)
        self.whole: Array | None = None
        """Where autograd accumulates."""
        self.shard: Array | None = None
        """What has been reduced."""
        self.viewed: Array | None = None
        """The original parameter's gradient, which is one of those."""
        self.hook_ran = False

    def begin_backward(self) -> None:
        """A parameter without a gradient is taken for one that was cleared."""
        if self.has_views and self.viewed is None:
            self.whole = self.shard = None

    def backward(self, microbatch: int, share: float, *, syncs: bool, hooked: bool) -> None:
        if self.whole is None:
            self.whole = np.zeros(self.shape)
        for rank, held in enumerate(self.whole):
            held[microbatch, rank] += share
        if hooked:
            self.viewed, self.hook_ran = self.whole, True
        if syncs and hooked:
            self._reduce(self.whole)
        elif syncs and self.shards > 1 and not self.is_scalar:
            if self.hook_ran:
                self.whole = None
            else:
                self.shard = None
        self.hook_ran &= not syncs

    def _reduce(self, whole: Array) -> None:
        whole[:] = whole.mean(0) if self.across_nodes else whole / len(whole)
        if self.is_scalar:
            whole[np.arange(len(whole)) % self.shards > 0] = 0
        elif self.shards > 1:
            self.viewed = self.shard = whole if self.shard is None else self.shard + whole
            self.whole = None

    def applied(self) -> Array:
        """By the optimizer, in the weights that each rank gathers."""
        own = self.whole if self.shard is None else self.shard
        held = self.viewed if self.has_views else own
        if held is None:
            return np.zeros(self.shape)
        ranks = np.arange(len(held))
        return np.asarray(held[ranks - ranks % self.shards])

    def clear(self, *, in_place: bool) -> None:
        for held in [self.viewed] if self.has_views else [self.whole, self.shard]:
            if held is not None:
                held[:] = 0
        if not in_place:
            self.viewed = None
            if not self.has_views:
                self.whole = self.shard = None


def _updates(
    case: AccumulationCase, index: int, *, misses: bool, across_nodes: bool
) -> Iterator[Array]:
    """What each window's update has of one parameter's gradients."""
    flat = _FlatGradient(case, index, across_nodes=across_nodes)
    in_place = bool(case.options.get("zero_in_place"))
    clears_late = case.options.get("zero_grad") == "after-forward"
    hooked, count = True, 0

    def work(place: Place, *, before_update: bool) -> None:
        nonlocal flat, hooked
        for kind in case.work_at(place, before_update=before_update):
            if kind == "idle_forward":
                hooked = not misses
            elif kind == "resuming":
                flat, hooked = _FlatGradient(case, index, across_nodes=across_nodes), True

    for step, window in enumerate(case.windows):
        for position, microbatch in enumerate(window):
            runs = microbatch[0][index] is not None or not flat.alone
            for part, share in enumerate(case.shares, 1):
                if clears_late and (position, part) == (0, 1):
                    flat.clear(in_place=in_place)
                flat.begin_backward()
                syncs = case.syncs(position, len(window)) and part == len(case.shares)
                if runs:
                    flat.backward(count, share, syncs=syncs, hooked=hooked)
                hooked = True
            work((step, position), before_update=True)
            if position == len(window) - 1:
                yield flat.applied()
                if not clears_late:
                    flat.clear(in_place=in_place)
            work((step, position), before_update=False)
            count += 1


def as_applied(
    case: AccumulationCase, *, misses: bool, across_nodes: bool
) -> list[AccumulationCase]:
    """For each rank, the case whose right updates it gets.

    With `misses`, the backward after an idle forward runs no hook.
    """
    places = [place for window in case.places() for place in window]
    windows: Any = [
        [
            [[[np.zeros(shape) for shape in case.shapes] for _ in ranks] for ranks in window]
            for window in case.windows
        ]
        for _ in range(case.world_size)
    ]
    for index, shape in enumerate(case.shapes):
        for step, update in enumerate(
            _updates(case, index, misses=misses, across_nodes=across_nodes)
        ):
            for holder, count, rank in np.argwhere(update.any(-1)):
                window, position = places[count]
                if (gradient := case.windows[window][position][rank][index]) is not None:
                    factor = (
                        case.world_size * case.microbatches_in(step) / case.microbatches_in(window)
                    )
                    share = update[holder, count, rank].reshape(shape) * factor
                    windows[holder][step][position * (window == step)][rank][index] += (
                        gradient * share
                    )
    return [replace(case, windows=_tuples(own)) for own in windows]


def _tuples(nested: Any) -> Any:
    return tuple(map(_tuples, nested)) if isinstance(nested, list) else nested
