"""The torch function mode through which every call of the script passes."""

from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from gradoracle.audit.sites import Site, is_users
from gradoracle.audit.tape import operations
from gradoracle.audit.tape.nodes import tensors_in
from gradoracle.audit.tape.traces import ByIdentity

if TYPE_CHECKING:
    from gradoracle.audit.recording.recorder import Recorder

_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
_SAME_MEMORY = frozenset({"data", "detach", "view", "view_as", "to_local", "__getitem__"})


class Watch(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder
        self._gradients = ByIdentity()
        self._data = ByIdentity()
        """For what `.data` gave, the tensor that it was taken from."""
        self._handle = torch.compiler.disable(self._handled)

    @classmethod
    def is_on(cls) -> bool:
        return any(isinstance(mode, cls) for mode in _get_current_function_mode_stack())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile reads this code, and must find nothing in it but the call.
        if torch.compiler.is_dynamo_compiling() or not self._recorder.is_watching():
            return func(*args, **(kwargs or {}))
        return self._handle(func, args, kwargs or {})

    def _handled(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if opened := operations.opened(function):
            with self:
                return opened(*args, **kwargs)
        recorder.busy += 1
        try:
            return self._dispatched(function, args, kwargs)
        finally:
            recorder.busy -= 1

    def _dispatched(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__") and function.__self__ is torch.Tensor.grad:
            return self._gradient_attribute(function, args)
        if name in ("backward", "grad"):
            is_plain_grad = function is torch.autograd.grad and not kwargs.get("create_graph")
            if (is_plain_grad or function in _BACKWARD) and not recorder.tracer.scopes:
                return recorder.backward(function, args, kwargs)
        if name == "register_hook" and (site := Site.here()).origin and is_users(site.origin.file):
            recorder.around.hooks.append(site)
        first = next(tensors_in(args[:1]), None)
        is_attribute = name in ("__get__", "__set__") and function.__self__ is not torch.Tensor.data
        if first is not None and recorder.ledger.backwards and not is_attribute:
            self._note_write(first, name, kwargs)
        if first is not None and self._gradients.get(first):
            return self._on_gradient(operations.name_of(function), function, args, kwargs)
        output = recorder.tracer.call(function, args, kwargs)
        if name == "__get__" and function.__self__ is torch.Tensor.data and args[0].requires_grad:
            self._data.set(output, args[0])
        return output

    def _note_write(self, first: torch.Tensor, name: str, kwargs: Any) -> None:
        if name == "__set__" or operations.written_by(name, (first,), kwargs) is not None:
            owner = self._data.get(first)
            owner = first if owner is None else owner
            if owner.is_leaf and owner.requires_grad and name != "requires_grad_":
                self._recorder.note_write(owner)

    def _gradient_attribute(self, function: Any, args: Any) -> Any:
        gradient = function(*args)
        recorder = self._recorder
        if recorder.around.in_pipeline and recorder.inventory.known_name(args[0]) is None:
            return gradient  # That of a stage's input is sent on, and cleared.
        if len(args) > 1:
            self._recorder.note_edit(clears=args[1] is None)
        elif gradient is not None:
            self._gradients.set(gradient, True)
        return gradient

    def _on_gradient(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("clamp_", "clip_") and (limit := _symmetric_limit(args, kwargs)):
            return self._recorder.clamp(args[0], limit, lambda: function(*args, **kwargs))
        writes = operations.written_by(name, (next(tensors_in(args)),), kwargs) is not None
        if (writes and name != "requires_grad_") or name == "all_reduce":
            self._recorder.note_edit(clears=name.endswith("zero_"))
        elif name not in _SAME_MEMORY | operations.WITHOUT_GRADIENT:
            self._recorder.ledger.last_read = len(self._recorder.ledger.backwards)
        output = self._recorder.tracer.call(function, args, kwargs)
        if name in _SAME_MEMORY:
            self._gradients.set(output, True)
        return output


def _symmetric_limit(args: Any, kwargs: dict[str, Any]) -> float | None:
    bounds = [*args[1:], *(kwargs[name] for name in ("min", "max") if name in kwargs)]
    are_numbers = len(bounds) == 2 and all(isinstance(bound, int | float) for bound in bounds)
    return float(bounds[1]) if are_numbers and bounds[0] == -bounds[1] else None


# Between two compiled graphs, torch.compile would otherwise take this for the script's own code.
skip_code(Watch.__torch_function__.__code__)
