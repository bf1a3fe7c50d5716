"""A network under the first FSDP, on one axis of ranks or, with hybrid sharding, on two."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed import fsdp

from gradoracle.backends.kit.flat_shards import clip_flat
from gradoracle.backends.kit.mesh_network import UnitModule
from gradoracle.backends.kit.mesh_steps import MeshLoop, Named
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.torch.mesh_loop import device_mesh


class FlatLoop(MeshLoop):
    def build(self) -> None:
        case, options = self.case, self.case.options
        (stage,) = self.stages = self.plain_stages()
        masters = options.get("float32_master") and case.dtype != "float64"
        # Weights that train differently can share a flat parameter only as views of it.
        views = bool(
            options.get("use_orig_params") or {"several-groups", "frozen-weight"} & case.traits
        )
        each = fsdp.wrap.ModuleWrapPolicy({UnitModule})
        self._model = fsdp.FullyShardedDataParallel(
            stage.float() if masters else stage,
            sharding_strategy=fsdp.ShardingStrategy[str(options["sharding_strategy"])],
            device_mesh=device_mesh(case.mesh, self.context),
            auto_wrap_policy=each if options.get("shard_each_module") else None,
            mixed_precision=fsdp.MixedPrecision(torch_dtype(case.dtype) if masters else None),
            use_orig_params=views,
            device_id=torch.device(self.context.device),
        )
        flat = self._model.parameters()
        self.optimizer = (
            self.sgd(self.parameters()) if views else torch.optim.SGD(flat, case.learning_rate)
        )

    def passes(self) -> Any:
        case, losses = self.case, []
        for index, (inputs, labels) in enumerate(self.batches()):
            syncs = index == case.microbatches - 1 or case.options.get("syncs") == "every-pass"
            with nullcontext() if syncs else self._model.no_sync():
                losses.append(self.loss(self._model(inputs), labels))
                torch.autograd.backward(losses[-1] / case.passes_averaged)
        return losses

    def gradients(self) -> Named:
        return {}

    def clip_by_norm(self) -> Any:
        return clip_flat(self._model, self.case.limit, self.case.norm_type)

    def weights(self) -> Named:
        with fsdp.FullyShardedDataParallel.summon_full_params(self._model, writeback=False):
            return {name: each.detach().clone() for name, each in self.parameters().items()}
