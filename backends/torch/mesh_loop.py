"""Training on a `DeviceMesh`: tensor parallelism inside, and FSDP2 or DDP around it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import foreach
from gradoracle.backends.kit.mesh_network import Stage
from gradoracle.backends.kit.mesh_steps import MeshLoop, Named
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.torch.loops import fsdp2
from gradoracle.backends.torch.tensor_parallel import Plan
from gradoracle.cases import Mesh

_MISTAKES_PARTIAL_SUMS = torch.__version__ < "2.13"
_REDISTRIBUTED = (
    "gradients were redistributed to their parameters' placements, because torch 2.6 takes the "
    "norm of a partial sum wrongly, and does not zero one in place"
)


def device_mesh(mesh: Mesh, context: Context) -> DeviceMesh:
    """With the axes that have several ranks."""
    sizes = tuple((axis, size) for axis, size in mesh.sizes.items() if size > 1)
    return _device_mesh(torch.device(context.device).type, sizes)


@cache
def _device_mesh(device: str, sizes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh(device, shape, mesh_dim_names=names)


class DeviceMeshLoop(MeshLoop):
    """It uses whichever of the axes `tensor`, `shard` and `data` the case's mesh has."""

    def build(self) -> None:
        self.mesh = device_mesh(self.case.mesh, self.context)
        self.stages = self.plain_stages()
        self.models = list(map(self.wrapped, self.stages))
        self.optimizer = self.sgd(self.parameters(), foreach=foreach(self.case))
        scale = self.case.loss_scale
        self._scaler = torch.amp.GradScaler(self.mesh.device_type, scale, enabled=scale != 1)
        self._plant_at_first_call()

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.mesh["tensor"], self.case, self.case.tokens)

    @property
    def shards_logits(self) -> bool:
        """`loss_parallel` is documented as a cross-entropy without smoothing."""
        case = self.case
        plain = not (case.label_smoothing or case.linear_loss)
        return plain and case.network.split_vocabulary and bool(case.options.get("loss_parallel"))

    def wrapped(self, stage: Stage) -> Any:
        mesh, options = self.case.mesh, self.case.options
        masters = options.get("float32_master") and self.case.dtype != "float64"
        if masters:
            stage.float()
        if mesh.tensor > 1:
            self.plan.lay_out(stage, self.case.network, self.shards_logits)
        if mesh.shard > 1:
            policy = fsdp2.MixedPrecisionPolicy(param_dtype=torch_dtype(self.case.dtype))
            each = map(stage.get_submodule, stage.units) if options.get("shard_each_module") else ()
            for module in (*each, stage):
                # A stage keeps the default of a root, which is to stay whole.
                is_stage = module is stage and mesh.pipeline > 1
                fsdp2.fully_shard(
                    module,
                    mesh=self.mesh[("data", "shard") if mesh.data > 1 else "shard"],
                    mp_policy=policy,
                    reshard_after_forward=bool(options.get("reshard_after_forward"))
                    and not is_stage,
                )
        elif mesh.data > 1 and stage.trained():
            return nn.parallel.DistributedDataParallel(
                stage,
                process_group=self.mesh["data"].get_group(),
                gradient_as_bucket_view=bool(options.get("gradient_as_bucket_view")),
            )
        return stage

    def entering(self, inputs: torch.Tensor) -> Any:
        is_split = self.case.mesh.tensor > 1 and inputs.is_floating_point()
        return self.plan.entering(inputs) if is_split else inputs

    def loss_context(self) -> AbstractContextManager[object]:
        return loss_parallel() if self.shards_logits else nullcontext()

    def passes(self) -> Any:
        case, (model,), losses = self.case, self.models, []
        for index, (inputs, labels) in enumerate(self.batches()):
            if case.mesh.shard > 1:
                is_last, syncs = index == case.microbatches - 1, case.options.get("syncs")
                model.set_requires_gradient_sync(is_last or syncs != "last-pass")
                if syncs == "shards-in-every-pass":
                    model.set_requires_all_reduce(is_last)
            logits = model(self.entering(inputs))
            assert isinstance(logits, DTensor) == self.shards_logits
            with self.loss_context():
                losses.append(self.loss(logits, labels))
                self._scaler.scale(losses[-1] / case.passes_averaged).backward()
        if case.mesh.tensor > 1 and _MISTAKES_PARTIAL_SUMS:
            self._reduce_partial_gradients()
        self._scaler.unscale_(self.optimizer)
        if case.clip != "value":
            self._witness_parts()
        return losses

    def gradients(self) -> Named:
        """With any that a frozen weight has, which is a failure."""
        found = {
            name: torch.zeros(self.case.trained[name].shape) if each is None else each
            for name, each in super().gradients().items()
        }
        for stage in self.stages:
            for name, layer in self.case.network.layers.items():
                if getattr(layer, "frozen", False) and stage.index in self.case.stages_with(name):
                    gradient = stage.get_submodule(stage.path_of(name)).weight.grad
                    found |= {} if gradient is None else {f"{name}.weight": gradient}
        return found

    def clip_by_norm(self) -> Any:
        case, parameters = self.case, self.trainable()
        norm = nn.utils.clip_grad_norm_(
            parameters, case.limit, case.norm_type, foreach=foreach(case)
        )
        return norm.item() if case.options.get("norm_read_by") == "item" else norm

    def clip_by_value(self) -> None:
        parameters = self.trainable()
        nn.utils.clip_grad_value_(parameters, self.case.limit, foreach=foreach(self.case))

    def step_optimizer(self) -> bool:
        calls: list[object] = []
        was_told = self._scaler.is_enabled() and self._share_overflow()
        with self.optimizer.register_step_post_hook(lambda *arguments: calls.append(arguments)):
            self._scaler.step(self.optimizer)
        self._scaler.update()
        return not calls and not was_told

    def _witness_parts(self) -> None:
        for name, each in self.parameters().items():
            if isinstance(each.grad, DTensor) and any(p.is_partial() for p in each.grad.placements):
                sizes = each.grad.to_local().double().abs()
                dist.all_reduce(sizes, group=self.mesh["tensor"].get_group())
                self.witnesses[f"part_sizes/step{self.step_index}/{name}"] = sizes

    def _reduce_partial_gradients(self) -> None:
        for each in self.trainable():
            if each.grad is not None and each.grad.placements != each.placements:
                each.grad = each.grad.redistribute(placements=each.placements)
                self.notes += (_REDISTRIBUTED,) * (_REDISTRIBUTED not in self.notes)

    def _share_overflow(self) -> bool:
        """Whether this rank had missed one. It must skip all the same, or the ranks would hang."""
        (found,) = self._scaler._found_inf_per_device(self.optimizer).values()
        own = bool(found)
        dist.all_reduce(found, dist.ReduceOp.MAX)
        if bool(found) == own:
            return False
        self.notes += ("a rank whose GradScaler missed an overflow was made to skip the step",)
        return True

    def _plant_at_first_call(self) -> None:
        """Only then has FSDP2 put the whole parameters in place."""
        if self.case.overflow is None:
            return
        name, (stage,) = self.case.overflow.parameter, self.stages
        path, _, kind = stage.path_of(name).rpartition(".")

        def plant(layer: nn.Module, inputs: Any) -> None:
            self.plant_overflow({name: getattr(layer, kind)})
            hook.remove()

        hook = stage.get_submodule(path).register_forward_pre_hook(plant)
