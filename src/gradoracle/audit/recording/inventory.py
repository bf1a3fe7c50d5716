"""The models and optimizers of the run, and a name for each parameter.

A name belongs to a place in a module and not to a tensor, since FSDP keeps another tensor there
during the forward pass than during the step.
"""

import gc
import re
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from gradoracle.audit.sites import frames
from gradoracle.audit.tape.traces import ByIdentity

_WRAPPERS = re.compile(r"^(module\.|_forward_module\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_SHARD = ", shard "
"""Under AutoTP, each rank's part of a weight is a parameter with a name of its own."""


class Inventory:
    def __init__(self, on_model: Callable[[nn.Module], None]) -> None:
        """`on_model` hears of each model when one of its parameters is first used."""
        self._on_model = on_model
        self._names = ByIdentity()
        self._places: dict[tuple[nn.Module, str], str] = {}
        self._model_of: dict[str, nn.Module] = {}
        self._loose = 0
        self._alive: list[weakref.ref[Any]] = []
        self.models: list[nn.Module] = []
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """None for a tensor that is no parameter, such as an input that asks for a gradient."""
        if (name := self.known_name(tensor)) is not None:
            return name
        if not self._is_parameter(tensor):
            return None
        self._read_places()
        if self.known_name(tensor) is None and isinstance(tensor, nn.Parameter):
            self.search()
            if (model := self._owner(tensor)) is not None:
                self._adopt(model)
        if self.known_name(tensor) is None:
            self._names.set(tensor, f"parameter {self._loose}")
            self._loose += 1
        return self.known_name(tensor)

    def name_as_master(self, held: torch.Tensor) -> str | None:
        """An optimizer may hold a float32 copy of a 16-bit weight, with its gradient."""
        if self.known_name(held) is None:
            taken = {self.known_name(p) for each in self.optimizers for p in parameters_of(each)}
            for name, weight in list(self.parameters()):
                is_like = (
                    name not in taken and weight.shape == held.shape and weight.dtype != held.dtype
                )
                if (
                    is_like
                    and type(weight) is nn.Parameter
                    and weight.untyped_storage().size()
                    and torch.equal(held.to(weight), weight)
                ):
                    self._names.set(held, name)
                    break
        return self.name_of(held)

    def on_use(self, tensor: torch.Tensor) -> bool:
        """Whether it is a parameter. A layer that is being built may not be in its model yet."""
        if self.known_name(tensor) is None and self._is_parameter(tensor):
            self._read_places()
            stack = list(frames())
            is_forward = any(frame.f_code.co_qualname == "Module._call_impl" for frame in stack)
            if is_forward and not any(map(_builds_a_layer, stack)):
                self.name_of(tensor)
        return self.known_name(tensor) is not None or self._is_parameter(tensor)

    def _is_parameter(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        if not self._alive:
            self.search()
        return self.is_optimized(tensor)

    def known_name(self, tensor: torch.Tensor) -> str | None:
        name: str | None = self._names.get(tensor)
        return name

    def model_of(self, name: str) -> nn.Module | None:
        return self._model_of.get(name)

    def is_anothers(self, name: str) -> bool:
        return _SHARD in name and name not in self._model_of

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensor) for tensor, name in self._names.items())

    def is_optimized(self, tensor: torch.Tensor) -> bool:
        return any(tensor is held for each in self.optimizers for held in parameters_of(each))

    def alive(self, kind: type) -> list[Any]:
        return [found for each in self._alive if isinstance(found := each(), kind)]

    def search(self) -> None:
        """Look through all of Python's objects, which finds those from before the audit too."""
        kinds = (nn.Module, torch.optim.Optimizer)
        objects = gc.get_objects()
        wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
        self._alive = [weakref.ref(each) for each in objects if type(each) in wanted]
        self.optimizers.update(self.alive(torch.optim.Optimizer))

    def _owner(self, tensor: torch.Tensor) -> nn.Module | None:
        """The outermost module that holds a parameter."""
        modules = [module for module in self.alive(nn.Module) if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module._modules.values()}
        roots = [module for module in modules if id(module) not in inner]
        owners = [root for root in roots if any(tensor is held for held in root.parameters())]
        return max(owners, key=lambda root: len(list(root.modules())), default=None)

    def _adopt(self, model: nn.Module) -> None:
        if model not in self.models:
            self._on_model(model)
            self.models.append(model)
        position = self.models.index(model)
        prefix = f"{type(unwrapped(model)).__name__}#{position + 1}." if position else ""
        for path, module in model.named_modules():
            for attribute, weight in module._parameters.items():  # A scripted module has no other.
                name = prefix + _WRAPPERS.sub("", f"{path}.{attribute}".lstrip("."))
                if getattr(weight, "ds_is_replaced_module", False):
                    name += f"{_SHARD}{getattr(module, 'tp_index', 0)}"
                self._model_of[self._places.setdefault((module, attribute), name)] = model
        self._read_places()

    def _read_places(self) -> None:
        for (module, attribute), name in self._places.items():
            tensor = dict(module._parameters.items()).get(attribute)
            if tensor is not None and self._names.get(tensor) is None:
                self._names.set(tensor, name)


def _builds_a_layer(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    # An optimizer that is still being built has no groups yet.
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def unwrapped(model: nn.Module) -> nn.Module:
    while not len(model._parameters) and {name for name, _ in model.named_children()} in (
        {"module"},
        {"_orig_mod"},
    ):
        model = next(model.children())
    return model


def elements(parameter: torch.Tensor) -> int:
    """Of the whole parameter, even while ZeRO-3 has put it away."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))
