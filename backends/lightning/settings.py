"""The arguments that `Trainer` and `Fabric` share: devices, strategy and precision."""

from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import scaler_settings
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.lightning import release
from gradoracle.cases import Scalar

_TRUE = {"float64": "64-true", "float32": "32-true", "bfloat16": "bf16-true", "float16": "16-true"}
_MIXED = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}
_BEFORE_2 = {"64-true": 64, "32-true": 32, "bf16-mixed": "bf16", "16-mixed": 16}
_MIXED_PLUGINS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin")

DDP_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "gradient_as_bucket_view": (False, False, True),
    "find_unused_parameters": (False, False, True),
}
WITHOUT_HALF = {
    dtype: reason
    for dtype, reason in unsupported_without(release.HAS_HALF, "true 16-bit precision").items()
    if dtype in _MIXED
}
_one_mesh = cache(device_mesh.init_device_mesh)
_MESH_NOTE = "Lightning was given the same device mesh each time that it asked torch for one"
_SCALER_NOTE = "Lightning's MixedPrecision plugin was given a GradScaler with the case's loss scale"


def settings_for(
    root: Any, case: Any, context: Context, *, find_unused: bool = False, sharded: Any = None
) -> dict[str, Any]:
    """`root` is the Trainer's package or Fabric's. `sharded` is a strategy that is not DDP."""
    device = torch.device(context.device)
    devices = [device.index or 0] if device.type != "cpu" else 1
    settings: dict[str, Any] = {"accelerator": device.type, "devices": devices, "plugins": []}
    if context.world_size > 1:
        options = {name: bool(case.options.get(name)) for name in DDP_OPTIONS}
        options["find_unused_parameters"] |= find_unused or "unused-parameter" in case.traits
        settings["strategy"] = sharded or root.strategies.DDPStrategy(**options)
        settings["num_nodes"] = context.world_size
        settings["plugins"].append(_running_ranks(root, context))
    name = (_MIXED if case.autocast else _TRUE)[case.dtype]
    precision = name if release.IS_VERSION_2 else _BEFORE_2[name]
    if name != "16-mixed":
        return settings | {"precision": precision}
    # On a CPU, that name alone would give bfloat16 and no scaler.
    plugin = next(filter(None, (getattr(root.plugins, each, None) for each in _MIXED_PLUGINS)))
    scaler = torch.amp.GradScaler(device.type, **scaler_settings(case))
    settings["plugins"].append(plugin(precision, device.type, scaler))
    return settings


def notes_for(case: Any, *, sharded: bool = False) -> tuple[str, ...]:
    scales: bool = case.autocast and case.dtype == "float16"
    return (_SCALER_NOTE,) * scales + (_MESH_NOTE,) * sharded


def reusing_meshes() -> Any:
    """Each strategy makes a mesh, whose process groups and their threads would pile up."""
    return patch.object(device_mesh, "init_device_mesh", _one_mesh)


def shard(model: Any, mesh: Any, case: Any) -> Any:
    fsdp: Any = import_module("torch.distributed._composable.fsdp")
    for module in [*model.terms, model] if case.options.get("shard_each_module") else [model]:
        fsdp.fully_shard(module, mesh=mesh["data_parallel"], reshard_after_forward=True)
    return model


def confirm(strategy: Any, wrapped: Any, weights: list[Any], case: Any, context: Context) -> None:
    """That Lightning runs on these ranks, and has converted and wrapped the model."""
    if (ranks := getattr(strategy, "world_size", 1)) != context.world_size:
        raise RuntimeError(f"Lightning sees {ranks} ranks")
    if (held := {weight.dtype for weight in weights}) != {torch_dtype(case.weight_dtype)}:
        raise RuntimeError(f"Lightning keeps the weights in {held}")
    replicated = any(isinstance(each, DistributedDataParallel) for each in wrapped.modules())
    if ranks > 1 and not (replicated or all(hasattr(w, "full_tensor") for w in weights)):
        raise RuntimeError("Lightning neither replicated nor sharded the model")


def loader_over(rows: Any, case: Any, context: Context) -> DataLoader[Any]:
    """Lightning shards it, but its own sampler pads even where the last batch is to be dropped."""
    shuffle = case.options.get("data") == "shuffled"
    order: dict[str, Any] = {"shuffle": shuffle}
    if case.drop_last and len(rows) % context.world_size:
        order = {"sampler": DistributedSampler(rows, shuffle=shuffle, drop_last=True)}
    return DataLoader(rows, batch_size=case.batch_size, drop_last=case.drop_last, **order)


def _running_ranks(root: Any, context: Context) -> Any:
    """Tells Lightning of ranks that exist already. Each is a node, so that any device will do."""
    environments = import_module(f"{root.__name__}.plugins.environments")

    class RunningRanks(environments.LightningEnvironment):  # type: ignore[misc,name-defined]
        creates_processes_externally = True

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return context.rank

        def teardown(self) -> None:
            """The environment's variables belong to whatever started the ranks."""

    return RunningRanks()
