"""Tensor and sequence parallelism, with `parallelize_module`'s own styles."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from gradoracle.backends.kit.mesh_network import Stage
from gradoracle.cases import Scalar
from gradoracle.cases.mesh_network import Attention, MeshNetwork, Unit
from gradoracle.cases.mesh_pieces import MeshCase

TENSOR_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "activations": ("local", "local", "local", "dtensor", "gathered")
}
"""What lies between the layers. A local shard cannot be uneven, so a DTensor then stands in."""


@dataclass(frozen=True)
class Plan:
    mesh: DeviceMesh
    case: MeshCase
    tokens: int

    @property
    def stream(self) -> Any:
        """The placement of what goes from one unit to the next."""
        return Shard(1) if self.case.sequence_parallel else Replicate()

    @property
    def is_local(self) -> bool:
        """Whether that is a plain tensor."""
        return self._may_be_local(self.tokens if self.case.sequence_parallel else 0)

    def entering(self, whole: Any, placement: Any = None) -> Any:
        spread = distribute_tensor(whole, self.mesh, [placement or self.stream])
        return spread.to_local() if self.is_local else spread

    def lay_out(self, stage: Stage, network: MeshNetwork, sharded_logits: bool) -> None:
        if stage.embedding and network.split_vocabulary:
            self.row(stage.embedding, Replicate())
        elif stage.embedding:
            self._replicate(stage.embedding, self.stream, self.is_local)
        for name, unit in stage.units.items():
            self._unit(stage.get_submodule(name), unit)
        if stage.head and network.split_vocabulary:
            self.column(
                stage.head, Shard(-1) if sharded_logits else Replicate(), not sharded_logits
            )
        elif stage.head:
            self._replicate(stage.head, Replicate(), True)
        stage.tie()

    def column(self, layer: nn.Module, output: Any, local: bool, given: Any = None) -> None:
        style = ColwiseParallel(
            input_layouts=given or self.stream, output_layouts=output, use_local_output=local
        )
        parallelize_module(layer, self.mesh, style)

    def row(self, layer: nn.Module, given: Any) -> None:
        style = RowwiseParallel(
            input_layouts=given, output_layouts=self.stream, use_local_output=self.is_local
        )
        parallelize_module(layer, self.mesh, style)

    def split(self, body: Any, shared: int, plain_inside: bool = False) -> None:
        """Columns, then rows. With `plain_inside`, what is between them cannot take DTensors."""
        *columns, last = body.children()
        local = self._may_be_local(shared)
        gathered = self.case.options.get("activations") == "gathered" or (
            plain_inside and not local
        )
        between = Replicate() if gathered else Shard(-1)
        if self.case.sequence_parallel:
            once = PrepareModuleInput(input_layouts=self.stream, desired_input_layouts=Replicate())
            parallelize_module(body, self.mesh, once)
        for layer in columns:
            self.column(layer, between, local or gathered, Replicate())
        self.row(last, between)

    def _unit(self, module: Any, unit: Unit) -> None:
        if unit.norm and self.case.sequence_parallel:
            style = SequenceParallel(use_local_output=self.is_local)
            parallelize_module(module.norm, self.mesh, style)
        elif unit.norm:
            self._replicate(module.norm, Replicate(), self.is_local)
        if unit.split and isinstance(unit.body, Attention):
            self.split(module.body, unit.body.key_heads, plain_inside=True)
        elif unit.split:
            self.split(module.body, module.body.up.out_features)
        else:
            *firsts, last = module.body.children()
            for layer in firsts:
                self._replicate(layer, Replicate(), True)
            self._replicate(last, self.stream, self.is_local, given=Replicate())

    def _replicate(self, layer: nn.Module, output: Any, local: bool, given: Any = None) -> None:
        """Onto the mesh all the same, since `clip_grad_norm_` takes no mixture of tensors."""
        is_table = isinstance(layer, nn.Embedding)
        given = given or (Replicate() if is_table else self.stream)

        def enter(_: Any, inputs: Any, mesh: DeviceMesh) -> Any:
            x = inputs[0]
            x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [given])
            return x.redistribute(placements=[Replicate()])

        def leave(_: Any, y: Any, mesh: DeviceMesh) -> Any:
            y = y.redistribute(placements=[output])
            return y.to_local() if local else y

        distribute_module(layer, self.mesh, input_fn=enter, output_fn=leave)

    def _may_be_local(self, size: int) -> bool:
        return self.case.options.get("activations") != "dtensor" and size % self.mesh.size() == 0
