"""How documents go through bergson's loop, and what the layers see in each batch."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from bergson.data import allocate_batches

from gradoracle.backends.kit.tensors import snapshot
from gradoracle.cases.projection_sketches import TransformerCase

BATCHING = ("together", "alone", "allocated", "reversed")


def batches_of(case: TransformerCase) -> list[list[int]]:
    """The numbers of each batch's documents."""
    lengths = list(map(len, case.documents))
    numbers = list(range(len(lengths)))
    match case.options.get("batches"):
        case "alone":
            return [[number] for number in numbers]
        case "allocated":
            return list(allocate_batches(lengths, max(lengths) + min(lengths)))
        case "reversed":
            return [numbers[::-1]]
    return [numbers]


class Watcher:
    """Records with hooks that are not bergson's, and puts each document back in its place."""

    def __init__(self, case: TransformerCase) -> None:
        self.batches = batches_of(case)
        self._shape = (len(case.documents), max(map(len, case.documents)))
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self._gradients: dict[str, list[Any]] = defaultdict(list)

    def watch_layer(self, layer: Any, index: int) -> None:
        def on_forward(_: Any, arguments: Any, result: torch.Tensor) -> None:
            self._keep(f"inputs/l{index}", arguments[0])
            result.register_hook(partial(self._keep, f"upstream/l{index}"))

        def on_gradient(name: str, gradient: torch.Tensor) -> None:
            transposed = name == "weight" and not isinstance(layer, torch.nn.Linear)
            oriented = gradient.T if transposed else gradient
            self._gradients[f"batch/l{index}/{name}"].append(snapshot(oriented.double()))

        layer.register_forward_hook(on_forward)
        for name, parameter in layer.named_parameters():
            parameter.register_hook(partial(on_gradient, name))

    def watch_head(self, head: Any) -> None:
        def on_forward(_: Any, arguments: Any, logits: torch.Tensor) -> None:
            self._keep("logits", logits)
            logits.register_hook(partial(self._keep, "loss_gradient"))

        head.register_forward_hook(on_forward)

    def gradients(self) -> dict[str, Any]:
        """Autograd's, summed over the batches."""
        return {name: np.sum(each, 0) for name, each in self._gradients.items()}

    def by_document(self) -> dict[str, Any]:
        """Each as [documents, longest, n], with zeros past the end of a shorter batch."""
        sizes = {number: len(batch) for batch in self.batches for number in batch}
        found = {"batch_sizes": np.array([sizes[number] for number in sorted(sizes)])}
        for name, parts in self._rows.items():
            found[name] = np.zeros((*self._shape, parts[0].shape[-1]), parts[0].dtype)
            for batch, part in zip(self.batches, parts, strict=True):
                found[name][batch, : part.shape[1]] = part
        return found

    def _keep(self, name: str, values: torch.Tensor) -> None:
        self._rows[name].append(snapshot(values))
