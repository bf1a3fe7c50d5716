"""Recording a run: what is patched, and when the audit has seen enough."""

import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import distributed

from gradoracle.audit.recording import clips, compiled, refusals
from gradoracle.audit.recording.backward import Circumstances, Pass, Request
from gradoracle.audit.recording.inventory import Inventory
from gradoracle.audit.recording.ledger import Ledger
from gradoracle.audit.recording.patches import Patches
from gradoracle.audit.recording.reference import Reference
from gradoracle.audit.recording.stepping import Stepping
from gradoracle.audit.recording.watch import Watch
from gradoracle.audit.records import RankRecord, Step, Unjudgeable
from gradoracle.audit.sites import Site
from gradoracle.audit.sketch import dtype_name
from gradoracle.audit.tape import custom
from gradoracle.audit.tape.nodes import tensors_in
from gradoracle.audit.tape.tracer import Tracer

_REDUCTIONS = """
    all_reduce reduce reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all_single
    """.split()  # noqa: SIM905


class Recorder:
    def __init__(
        self,
        steps: int,
        on_stop: Callable[[], None],
        progress: Callable[[str], None],
        reference: Reference | None = None,
    ) -> None:
        self._on_stop, self._progress, self.reference = on_stop, progress, reference
        self.ledger = Ledger(steps)
        self.inventory = Inventory(refusals.check_model)
        self.tracer = Tracer(self._on_use)
        self.patches = Patches()
        self.around = Circumstances()
        self.notes: set[str] = set()
        self.busy = 0
        """Above 0 while the calls are the audit's own, or inside one that it already records."""
        self.stopped = False
        self.after_first_step: Callable[[], None] = lambda: None
        self._stopped_by: str | None = None
        self._device = "cpu"
        self._replaying = False
        self._thread = threading.get_ident()
        self.stepping = Stepping(self)
        os.register_at_fork(after_in_child=partial(_look_away, weakref.ref(self)))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.tracer.clear)
            stack.callback(self.patches.undo)
            # A replay would repeat each of the script's warnings.
            warnings.filterwarnings("ignore", module=r"gradoracle\.audit\.tape\.(?!tracer)")
            self.stepping.install(stack)
            clips.install(self)
            compiled.install(self)
            self._watch_custom_functions()
            for name in _REDUCTIONS:
                self.patches.around(distributed, name, self._reduction)
            for name in ("send", "recv"):
                self.patches.around(distributed.ProcessGroup, name, self._exchange)
            stack.enter_context(Watch(self))
            yield

    def record(self) -> RankRecord:
        return RankRecord(
            steps=tuple(self.ledger.steps),
            device=self._device,
            stopped_by=self._stopped_by,
            notes=tuple(sorted(self.notes)),
        )

    def stop(self, reason: str | None = None) -> None:
        if not self.stopped:
            self.stopped, self._stopped_by = True, reason
            self.tracer.weights_changed()
            with self.unseen():
                self._on_stop()

    def is_watching(self) -> bool:
        return not (self.busy or self.stopped) and threading.get_ident() == self._thread

    @contextmanager
    def unseen(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Whatever goes wrong in here ends the audit, and does not reach the script."""
        try:
            with self.unseen(), torch._C.DisableTorchFunction():
                yield
        except Unjudgeable as reason:
            self.stop(str(reason))
        except Exception:
            self.stop(f"gradoracle broke:\n{traceback.format_exc()}")

    def backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watched = None
        self.stepping.watch_libraries()
        with self.own_work():
            request = Request.of(function, args, kwargs)
            # torch itself has the words for a loss without a graph.
            if all(loss.requires_grad for loss in request.losses):
                watched = Pass(request, self.tracer, self.inventory, self.around)
        if watched is None or not watched.reaches_parameters:
            if watched and request.accumulates and request.inputs is None:
                self.ledger.barren = str(Site.here())
            result = function(*args, **kwargs)
            if watched:
                # Without create_graph, a derivative by the inputs trains nothing.
                self.tracer.mark_cut("grad", request.losses, result)
            return result
        result = watched.run(partial(function, *args, **kwargs))
        self._device = request.losses[0].device.type
        with self.own_work():
            self._progress(self.ledger.position())
            self._replaying = True
            try:
                record = watched.judged(len(self.ledger.backwards))
            finally:
                self._replaying = False
            self.around.hooks.clear()
            self.ledger.add_backward(record, has_optimizer=bool(self.inventory.optimizers))
        return result

    def note_edit(self, *, clears: bool) -> None:
        self.ledger.add_edit(Site.here(), clears)

    def note_write(self, parameter: torch.Tensor) -> None:
        with self.own_work():
            self.stepping.by_hand(parameter)

    def clamp(self, gradient: torch.Tensor, limit: float, run: Callable[[], Any]) -> Any:
        return clips.clamp(self, gradient, limit, run)

    def add_step(self, step: Step) -> None:
        self.tracer.weights_changed()
        if not self.ledger.steps:
            self.after_first_step()
        self.ledger.add_step(step)
        if self.ledger.is_complete:
            self.stop()

    def named(self, parameters: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        trainable = (parameter for parameter in parameters if parameter.requires_grad)
        return {name: p for p in trainable if (name := self.inventory.name_of(p))}

    def _on_use(self, tensor: torch.Tensor) -> bool:
        with self.own_work():
            return self.inventory.on_use(tensor)
        return False  # The audit has stopped.

    def _reduction(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._replaying:
            raise Unjudgeable(
                "a backward pass talks to other ranks in a way that the twin cannot follow. Audit "
                "a copy of the run that is split by DTensor, AutoTP or a pipeline, or not at all"
            )
        with torch._C.DisableTorchFunction():
            for tensor in tensors_in((args, kwargs)):
                if tensor.is_floating_point() and tensor.numel() > 1:
                    self.ledger.reduction_dtypes.add(dtype_name(tensor.dtype))
        return original(*args, **kwargs)

    def _exchange(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.around.in_pipeline = True
        return original(*args, **kwargs)

    def _watch_custom_functions(self) -> None:
        # A module may have bound `Function.apply` long ago, so the patch goes below it, on the
        # releases that have anything there.
        native, owner = vars(torch._C._FunctionBase)["apply"], torch.autograd.Function
        base = owner if vars(owner)["apply"] is native else owner.__base__

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            run = native.__get__(None, function)
            if not (self.is_watching() and self.tracer.gradient_flows()):
                return run(*args, **kwargs)
            return custom.record(self.tracer, self.own_work, function, run, args, kwargs)

        self.patches.set(base, "apply", classmethod(apply))


def _look_away(reference: "weakref.ref[Recorder]") -> None:
    """A forked process loads data, or is a rank with an audit of its own."""
    if recorder := reference():
        recorder.stopped = True
