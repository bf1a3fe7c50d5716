"""Witnesses of what a reduction leaves in stage 1's accumulators, for the next one to find."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.steps import Session
from gradoracle.backends.kit.window import require_alike


class Leftovers:
    """The accumulators may share one bucket's memory, so each is read just as it is reduced."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.witnesses: dict[str, torch.Tensor] = {}
        self._microbatch, self._has_reduced = -1, False

    def begin_microbatch(self) -> None:
        self._microbatch, self._has_reduced = self._microbatch + 1, False

    @contextmanager
    def watching(self, session: Session, loss: torch.Tensor) -> Iterator[None]:
        """Around one backward call."""
        engine = session.engine
        with ExitStack() as hooks:
            if self._has_reduced and getattr(engine.optimizer, "use_grad_accum_attribute", False):
                self._watch(session, loss, hooks)
            yield
        self._has_reduced = engine.is_gradient_accumulation_boundary()

    def _watch(self, session: Session, loss: torch.Tensor, hooks: ExitStack) -> None:
        weights, overlaps = session.probe.weights, session.engine.optimizer.overlap_comm
        new: dict[int, torch.Tensor] = {}

        def read(index: int) -> None:
            if (held := weights[index].grad_accum) is not None:
                name = f"leftover/{self._microbatch}/p{index}"
                left = (held.double() - new.get(index, 0)) / session.loss_scale
                self.witnesses[name] = left + self.witnesses.get(name, 0)

        def before_it_is_added(index: int, gradient: torch.Tensor) -> None:
            if overlaps:
                read(index)
            new[index] = gradient.double()

        def read_all() -> None:
            empty = [weight.grad_accum is None for weight in weights]
            require_alike(empty, "reduce_gradients", self._context)
            for index in range(len(weights)):
                read(index)

        def read_at_the_end(_: torch.Tensor) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(read_all)

        for index, weight in enumerate(weights):
            hooks.enter_context(weight.register_hook(partial(before_it_is_added, index)))
        if not overlaps:
            hooks.enter_context(loss.register_hook(read_at_the_end))
