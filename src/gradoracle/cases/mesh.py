"""How a network and its data are laid out over ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from gradoracle.cases.case import counted

AXES = ("pipeline", "data", "shard", "expert", "sequence", "tensor")
REPLICA_AXES = ("data", "shard", "expert")


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The size of each axis of ranks. Examples differ along `data`, `shard` and `expert`."""

    data: int = 1
    shard: int = 1
    tensor: int = 1
    sequence: int = 1
    pipeline: int = 1
    expert: int = 1
    zero_stage: int | None = None

    @property
    def world_size(self) -> int:
        return self.data * self.shard * self.tensor * self.sequence * self.pipeline * self.expert

    @property
    def replicas(self) -> int:
        """How many batches a microbatch consists of."""
        return self.data * self.shard * self.expert

    @property
    def sizes(self) -> dict[str, int]:
        """By axis. Ranks are numbered in this order, so those along `tensor` are neighbours."""
        return {axis: getattr(self, axis) for axis in AXES}

    def has_axes_of(self, other: "Mesh") -> bool:
        return all((size > 1) == (other.sizes[axis] > 1) for axis, size in self.sizes.items())

    def place(self, rank: int) -> dict[str, int]:
        """A rank's index along each axis."""
        indices = np.unravel_index(rank, tuple(self.sizes.values()))
        return dict(zip(AXES, map(int, indices), strict=True))

    def replica_of(self, rank: int) -> int:
        """Which of the `replicas` batches it gets."""
        return rank // (self.sequence * self.tensor) % self.replicas

    def peers(self, rank: int, *axes: str) -> list[int]:
        """The ranks, itself among them, whose place differs from its own only along `axes`."""
        index = tuple(slice(None) if axis in axes else at for axis, at in self.place(rank).items())
        ranks = np.arange(self.world_size).reshape(tuple(self.sizes.values()))
        return list(map(int, np.ravel(ranks[index])))

    def describe(self) -> str:
        """As in a cell's id: `2 ranks`, or `4 ranks, tensor-parallel`."""
        splits = {
            "tensor-parallel": self.tensor,
            "sequence-parallel": self.sequence,
            "pipeline": self.pipeline,
            "expert-parallel": self.expert,
        }
        named = [name for name, size in splits.items() if size > 1]
        return ", ".join([counted(self.world_size, "rank"), *named])


def shard_of(size: int, ranks: int, index: int) -> slice:
    """One rank's part of an axis, as `torch.chunk` cuts it. The last parts may be empty."""
    each = -(-size // ranks)
    return slice(min(index * each, size), min((index + 1) * each, size))


def has_empty_shard(size: int, ranks: int) -> bool:
    return not range(size)[shard_of(size, ranks, ranks - 1)]


def meshes_along(axes: Sequence[str], world_size: int, zero_stage: int | None = None) -> list[Mesh]:
    """Every way to lay the ranks out with at least two along each axis. Replicas may be one."""
    if tuple(axes) == ("data",):
        return [Mesh(data=world_size, zero_stage=zero_stage)]
    divisors = [size for size in range(2, world_size + 1) if world_size % size == 0]
    return [
        Mesh(**dict(zip(axes, sizes, strict=True)), zero_stage=zero_stage)
        for sizes in product(divisors, repeat=len(axes))
        if math.prod(sizes) == world_size
    ]


@dataclass(frozen=True, kw_only=True)
class OnMesh:
    mesh: Mesh = Mesh()

    @property
    def world_size(self) -> int:
        return self.mesh.world_size

    @property
    def zero_stage(self) -> int | None:
        return self.mesh.zero_stage


_Class = TypeVar("_Class", bound=type[OnMesh])


def also_flat(cls: _Class) -> _Class:
    """Let a class take `world_size` and `zero_stage` for its mesh, as it did in release 0.1."""
    initialize: Any = cls.__init__

    def initialize_flat(self: OnMesh, mesh: Mesh = OnMesh.mesh, **given: Any) -> None:
        if "world_size" in given:
            mesh = Mesh(data=given.pop("world_size"), zero_stage=mesh.zero_stage)
        stage = given.pop("zero_stage", mesh.zero_stage)
        initialize(self, mesh=replace(mesh, zero_stage=stage), **given)

    cls.__init__ = initialize_flat  # type: ignore[method-assign]
    return cls
