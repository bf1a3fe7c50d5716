"""The user's own statement of a step's loss, differentiated in float64."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gradoracle.audit.recording.inventory import unwrapped
from gradoracle.audit.records import Sketches, Unjudgeable
from gradoracle.audit.sketch import sketch
from gradoracle.audit.tape import randomness, shards
from gradoracle.audit.tape.nodes import Conditions
from gradoracle.audit.tape.replay import under
from gradoracle.audit.tape.widening import in_float64

if TYPE_CHECKING:
    from gradoracle.audit.recording.recorder import Recorder


@dataclass(frozen=True)
class Reference:
    loss: Callable[[Any, int], torch.Tensor]
    twin: torch.nn.Module | None = None

    def gradient(self, recorder: "Recorder", step: int) -> Sketches:
        inventory = recorder.inventory
        if len(inventory.models) != 1:
            raise Unjudgeable("`loss` needs a run that trains one module: put the parts in one")
        model = unwrapped(inventory.models[0])
        twin = copy.deepcopy(model if self.twin is None else self.twin).double()
        own = {inventory.name_of(weight): weight for weight in model.parameters()}
        used = {inventory.known_name(t): values for t, values in recorder.tracer.weights_as_used()}
        paired = _paired(twin, own)
        for name, weight in paired.items():
            weight.detach().copy_(shards.whole(used.get(name, own[name])))
            weight.requires_grad_(own[name].requires_grad).grad = None
        device = next(twin.parameters()).device
        plain = Conditions(device, None, randomness.state_of(device))
        with torch.enable_grad(), under(plain), in_float64():
            try:
                self.loss(twin, step).backward()
            except Exception as error:
                raise Unjudgeable(f"`loss` raised {type(error).__name__}: {error}") from error
        return {name: sketch(p.grad) for name, p in paired.items() if p.grad is not None}


def _paired(twin: torch.nn.Module, own: dict[Any, Any]) -> dict[str, Any]:
    """The twin's parameters under the model's names: by name, or else in order."""
    theirs = dict(twin.named_parameters())
    if set(theirs) != set(own) and len(theirs) == len(own):
        theirs = dict(zip(own, theirs.values(), strict=True))
    for name, weight in own.items():
        shape = getattr(weight, "ds_shape", weight.shape)
        if name not in theirs or theirs[name].shape != shape:
            raise Unjudgeable(f"the twin has no parameter for {name}, of shape {list(shape)}")
    return {name: theirs[name] for name in own}
