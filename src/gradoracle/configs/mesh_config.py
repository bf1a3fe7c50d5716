"""A DeepSpeed config with tensor or sequence parallelism: a network on a mesh joins its cells."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gradoracle.backends.deepspeed.settings import (
    DATA_SIZE,
    SEQUENCE_FORMAT,
    SEQUENCE_SIZE,
    TENSOR,
    TENSOR_SIZE,
    ZERO,
    option_name,
)
from gradoracle.cases import Mesh, Scalar
from gradoracle.configs.engine_config import EngineConfig
from gradoracle.configs.model import MESH, MOST_RANKS, Change, Remark, Setup, option_traits

SIZES = {"tensor": TENSOR_SIZE, "sequence": SEQUENCE_SIZE}
_OVERLAP, _LOSS = TENSOR + "tp_overlap_comm", TENSOR + "vocab_parallel_ce_backend"
_HEAD, _EMBEDDING = TENSOR + "vocab_parallel_lm_head", TENSOR + "vocab_parallel_embedding"
# The cells on a mesh read the gradient before the step, and under these that cannot be done.
_UNREADABLE = {ZERO + "round_robin_gradients": True, "managed_gradient_accumulation": False}
# What any model is like. Other shapes have faults of their own, which the warnings name.
_USUAL: dict[str, tuple[Scalar, ...]] = {
    "widths": ("even",),
    "heads": ("even",),
    "vocabulary": ("even", "uneven"),
    "frozen": (False,),
    "reduction": ("mean", "token-mean"),
}

Options = dict[str, tuple[Scalar, ...]]


def parallel_sizes(settings: Mapping[str, Scalar]) -> dict[str, int]:
    """By axis, where there are several ranks along it."""
    sizes = {axis: settings.get(setting) for axis, setting in SIZES.items()}
    return {axis: size for axis, size in sizes.items() if isinstance(size, int) and size > 1}


@dataclass(frozen=True, kw_only=True)
class MeshConfig(EngineConfig):
    @property
    def axes(self) -> Mapping[str, int]:
        return parallel_sizes(self.settings)

    def describe(self) -> str:
        sizes = (f"{axis}-parallel over {size}" for axis, size in self.axes.items())
        return ", ".join([super().describe(), *sizes])

    def setups(self, ranks: int) -> list[Setup]:
        # ZeRO shards over the ranks along `sequence` too, but not over those along `tensor`.
        sharers = min(ranks // self.axes.get("tensor", 1), MOST_RANKS)
        step, window = (replace(setup, ranks=sharers) for setup in super().setups(ranks))
        return [step, window, *(self._on_mesh(step, axis, ranks) for axis in self.axes)]

    def changes(self) -> Iterator[Change]:
        if self._get(_OVERLAP):
            yield {_OVERLAP: False}
        yield from super().changes()

    def settled_traits(self) -> dict[str, bool]:
        own = {"tp_overlap_comm": (bool(self._get(_OVERLAP)),)}
        own["fused_adam"] = (bool(self.settings.get("fused_adam")),)
        return super().settled_traits() | option_traits(own)

    def scaling_remarks(self) -> Iterator[Remark]:
        yield from super().scaling_remarks()
        for axis, size in self.axes.items():
            for ranks in self.accumulation:
                if (fitted := self._mesh(axis, ranks).sizes[axis]) != size:
                    yield Remark("changed", SIZES[axis], f"{size} became {fitted} on {ranks} ranks")
            if len(self.axes) > 1:
                yield Remark("not exercised", SIZES[axis], "each ran alone, but not both together")
            if self.backend != "deepspeed":
                yield Remark("changed", SIZES[axis], "a plain loop drives the engine on its mesh")
        for setting in (*self._unreadable(), *self._unclippable()):
            yield Remark("changed", setting, "checked without model parallelism only")
        if "tensor" in self.axes and self._get(_LOSS) == "liger":
            yield Remark("not exercised", _LOSS, "on CPU, DeepSpeed's torch backend stands in")
        if "sequence" in self.axes:
            text = "each rank backpropagates its own tokens' share of the loss, as the engine sums"
            yield Remark("assumed", SEQUENCE_SIZE, text)
            if self._dtype_of(SEQUENCE_FORMAT) not in (None, "float32", self.dtype):
                yield Remark("not exercised", SEQUENCE_FORMAT, "fp32 stands in")

    def _mesh(self, axis: str, ranks: int) -> Mesh:
        if ranks == math.prod(self.axes.values()):
            return Mesh(**{axis: min(self.axes[axis], MOST_RANKS)})
        return Mesh(**{"data": 2, axis: MOST_RANKS // 2})

    def _on_mesh(self, step: Setup, axis: str, ranks: int) -> Setup:
        mesh, left_out = self._mesh(axis, ranks), set(map(option_name, self._unreadable()))
        options = {name: values for name, values in step.options.items() if name not in left_out}
        if "loss_scaling" in options:
            options["loss_scaling"] = ("dynamic",)  # The other cells have the step where it grows.
        if axis == "tensor" and "sub_group_size" in options:
            # Uneven shards would fill unequal numbers of tiny ones, and the step would hang.
            options["sub_group_size"] = options["sub_group_size"][:1]
        variant, own, choices = self._tensor() if axis == "tensor" else self._sequence()
        return replace(
            step,
            property_id=MESH,
            spec="deepspeed",
            variant=variant + "-replicas" * (mesh.data > 1),
            ranks=mesh.world_size,
            options=options | own,
            choices=_USUAL | choices,
        )

    def _tensor(self) -> tuple[str, Options, Options]:
        sharded = "fused_linear" if self._get(_LOSS) == "fused_linear" else "vocabulary"
        options: Options = {"tp_overlap_comm": (bool(self._get(_OVERLAP)),), "head": (sharded,)}
        # Whether overlap raises after attention depends on the model's strides.
        choices: Options = {"attention": (False,)} if self._get(_OVERLAP) else {}
        if self._get(_HEAD) or self._get(_EMBEDDING):
            choices["split_vocabulary"] = (True,)
        elif self._get(_HEAD) is None:
            options["head"] = ("gathered", sharded)  # It then follows the model's own plan.
        else:
            options["head"], choices["tied"] = ("gathered",), (False,)
        return "autotp", options, choices

    def _sequence(self) -> tuple[str, Options, Options]:
        narrow: Options = {"narrow_communication": (self._dtype_of(SEQUENCE_FORMAT) == self.dtype,)}
        if self.backend == "accelerate":
            return "ulysses-transformers", narrow, {}
        return "ulysses", narrow | {"groups": ("config" if self._get(DATA_SIZE) else "mpu",)}, {}

    def _unreadable(self) -> list[str]:
        return [
            s for s in self._departures() if s in _UNREADABLE and self._get(s) == _UNREADABLE[s]
        ]
