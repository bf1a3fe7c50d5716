"""The torch modules of a `Network`, and a model that records its own passes."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gradoracle.backends.kit.tensors import snapshot, to_tensor, torch_dtype
from gradoracle.backends.protocol import Context
from gradoracle.cases import Case
from gradoracle.cases.network import Block, Dense
from gradoracle.cases.network_steps import NetworkStepsCase, Place

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}

Batch = tuple[Tensor, Tensor, float]
"""Inputs, labels and the weight of the loss."""


def linear_of(layer: Dense, case: Case, context: Context) -> nn.Linear:
    dtype, layout = case.weight_dtype, str(case.options.get("weight_layout", "contiguous"))
    out_width, in_width = layer.weight.shape
    module = nn.Linear(in_width, out_width, layer.bias is not None, dtype=torch_dtype(dtype))
    module.weight = nn.Parameter(to_tensor(layer.weight, dtype, context, layout), not layer.frozen)
    if layer.bias is not None:
        module.bias = nn.Parameter(to_tensor(layer.bias, dtype, context))
    return module


class BlockModule(nn.Module):
    """One block, without its residual connection."""

    def __init__(self, block: Block, case: Case, context: Context) -> None:
        super().__init__()
        self.up = linear_of(block.up, case, context)
        self.gate = linear_of(block.gate, case, context) if block.gate else None
        self.down = linear_of(block.down, case, context)
        self._activation = ACTIVATIONS[block.activation]

    def hidden(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self._activation(self.up(x))
        gated: Tensor = self._activation(self.gate(x)) * self.up(x)
        return gated

    def forward(self, x: Tensor) -> Any:
        return self.down(self.hidden(x))


class NetworkModel(nn.Module):
    """Called with a batch, it returns the loss. Its parameters have the names of the case's."""

    def __init__(self, case: NetworkStepsCase, context: Context) -> None:
        super().__init__()
        blocks = [BlockModule(each, case, context) for each in case.network.blocks]
        for index, block in enumerate(blocks):
            self.add_module(f"block{index}", block)
        self.head = linear_of(case.head, case, context)
        self.terms: list[nn.Module] = [*blocks, self.head]
        """The modules that a wrapper may shard one by one."""
        self._case, self._context = case, context
        self._layers = {name: self.get_submodule(name) for name in case.network.layers}
        self._before = case.trained
        self._seen: dict[str, list[Tensor]] = defaultdict(list)
        self._watched: list[Tensor] = []
        for name, layer in self._layers.items():
            layer.register_forward_pre_hook(partial(self._watch, name))

    @property
    def weights(self) -> list[Any]:
        places = (name.rpartition(".") for name in self._case.trained)
        return [getattr(self._layers[layer], kind) for layer, _, kind in places]

    def batches(self, step: int) -> list[Batch]:
        """This rank's microbatches."""
        case, replica = self._case, self._case.replica_of(self._context.rank)
        return [
            (
                to_tensor(case.inputs[step, replica, index], case.weight_dtype, self._context),
                to_tensor(case.labels[step, replica, index], "int64", self._context),
                case.weight_of_loss(Place(step=step, replica=replica, microbatch=index)),
            )
            for index in range(case.microbatches)
        ]

    def forward(self, batch: Batch) -> Tensor:
        inputs, labels, weight = batch
        if self._case.options.get("no_grad_pass_first"):
            with torch.no_grad():
                self._logits(inputs)
        logits = self._logits(inputs)
        self._seen["logits"].append(logits.detach().clone())
        wide = torch.promote_types(logits.dtype, torch.float32)
        return functional.cross_entropy(logits.to(wide), labels) * weight

    def named(self, quantity: str, step: int, tensors: list[Any]) -> dict[str, Any]:
        pairs = zip(self._case.trained, tensors, strict=True)
        return {f"{quantity}/step{step}/{name}": snapshot(tensor) for name, tensor in pairs}

    def after_step(self, step: int, weights: list[Any], skipped: bool, scale: float) -> Any:
        """The step's outputs but for `gradient` and `norm`, given the whole weights."""
        seen, self._seen = self._seen, defaultdict(list)
        stacked = {name: torch.stack(values) for name, values in seen.items()}
        after = [np.asarray(snapshot(weight), np.float64) for weight in weights]
        updates = list(map(np.subtract, self._before.values(), after))
        self._before = dict(zip(self._before, after, strict=True))
        return {
            f"logits/step{step}": stacked.get("logits"),
            **self.named("backward", step, [stacked.get(name) for name in self._before]),
            **self.named("update", step, updates),
            f"skipped/step{step}": skipped,
            f"scale/step{step}": scale,
        }

    def _logits(self, x: Tensor) -> Tensor:
        recomputes = self._case.options.get("checkpoint")
        for block, module in zip(self._case.network.blocks, self.terms, strict=False):
            output = checkpoint(module, x, use_reentrant=False) if recomputes else module(x)
            x = x + output if block.residual else output
        logits: Tensor = self.head(x)
        return logits

    def _watch(self, name: str, layer: nn.Module, inputs: Any) -> None:
        """Hooks go on at the call, since a wrapper may put other tensors in the weights' place."""
        for kind in ("weight", "bias"):
            tensor = getattr(layer, kind)
            is_new = all(tensor is not other for other in self._watched)
            if tensor is not None and tensor.requires_grad and is_new:
                self._watched.append(tensor)
                tensor.register_hook(partial(self._record, f"{name}.{kind}"))

    def _record(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._seen[name].append(gradient.detach().clone())
