"""Which part of each parameter a rank has, and the whole tensor from those parts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from benchmarks.implementations.mesh.layers import leaf
from benchmarks.implementations.mesh.wires import Wires
from gradoracle.cases import Array
from gradoracle.cases.mesh_network import Layer


@dataclass(frozen=True)
class Parameter:
    whole: Array
    axis: int | None
    """The one that the ranks along `tensor` share."""
    granule: int = 1
    """So many neighbours along that axis stay together, as the rows of a head do."""

    def shard(self, wires: Wires, rank: int) -> Array:
        if self.axis is None:
            return self.whole
        part = wires.part(self.whole.shape[self.axis] // self.granule, rank, "tensor")
        return self.whole.take(
            range(part.start * self.granule, part.stop * self.granule), self.axis
        )

    def gathered(self, wires: Wires, parts: Mapping[int, Array], rank: int) -> Array:
        if self.axis is None:
            return parts[rank]
        return np.concatenate([parts[r] for r in wires.mesh.peers(rank, "tensor")], self.axis)

    def gradient(self, wires: Wires, own: Tensor) -> Array:
        """Of one rank's shard, after a backward pass."""
        found = np.zeros(own.shape) if own.grad is None else own.grad.double().numpy().copy()
        if self.axis is not None and wires.machine.has("an uneven shard's last row is lost"):
            rows = np.moveaxis(found, self.axis, 0)
            rows[self.whole.shape[self.axis] // wires.mesh.tensor :] = 0
        return found


def values_of(layers: Mapping[str, Layer]) -> dict[str, Array]:
    """Of every parameter, frozen or not."""
    return {
        f"{name}.{kind}": values
        for name, layer in layers.items()
        for kind in ("weight", "bias")
        if (values := getattr(layer, kind, None)) is not None
    }


def leaves(own: Mapping[str, Array], dtype: str, trained: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: leaf(values, dtype, name in trained) for name, values in own.items()}
