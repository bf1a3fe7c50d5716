"""Loops through Accelerate's FSDP plugin, in its versions 1 and 2.

On CPU, Accelerate passes over the plugin and makes no loss scaler. Each override that gets round
this is a note in the report.
"""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache, partial
from inspect import getsource
from typing import Any
from unittest.mock import patch

import accelerate
import torch
from accelerate.state import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import PRECISIONS, forget_state, install_scaler
from gradoracle.backends.accelerate.loops import AcceleratedLoop
from gradoracle.backends.kit import flat_shards
from gradoracle.backends.kit.loop import (
    LOOP_OPTIONS,
    NO_SCALER,
    NO_SKIPPING,
    OTHER_WORK,
    OWN_ACCUMULATION,
    Loop,
)
from gradoracle.backends.kit.probe import probe_for, scheduler_for
from gradoracle.backends.kit.releases import require, unsupported_without
from gradoracle.cases import Observation, Only, Scalar, Variant
from gradoracle.cases.flat_shards import node_size, wraps_each_module
from gradoracle.cases.training import StepsCase
from gradoracle.errors import Unsupported

_OPTIONS: dict[int, dict[str, tuple[Scalar, ...]]] = {
    1: flat_shards.FLAT_OPTIONS,
    2: {
        "reshard_after_forward": (True, False),
        "shard_each_module": (False, True),
        "hybrid_shard": (False, False, True),
        **LOOP_OPTIONS,
    },
}
_OFFERS = {
    # Its checkpoint moves gathered weights to the CPU and frees the device's: here the same ones.
    1: tuple(extra for extra in OTHER_WORK if extra not in ("saving", "resuming")),
    2: (*OTHER_WORK, "several_backwards"),
}
_FLAT_FIELDS = ("sharding_strategy", "use_orig_params", "backward_prefetch")
_HAS_VERSION_2 = any(f.name == "fsdp_version" for f in fields(FullyShardedDataParallelPlugin))
_CLIPS_VERSION_2_BY_VALUE = "is_fsdp2" in getsource(accelerate.Accelerator.clip_grad_value_)


class PluginLoop(AcceleratedLoop):
    def __init__(self, case: StepsCase, context: Context, version: int) -> None:
        # Mixed precision keeps the weights in float32.
        Loop.__init__(self, case, context, probe_for(case, context, "float32"))
        self._flat = version == 1
        self._on_cpu = context.device == "cpu"
        self.notes: list[str] = []
        forget_state()
        if self._on_cpu:
            state = PartialState(cpu=True)
            state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
            self.notes.append("Accelerate was told that the CPU ranks are GPUs, so that it shards")
        self.accelerator = accelerate.Accelerator(
            cpu=self._on_cpu,
            fsdp_plugin=self._plugin(),
            mixed_precision=PRECISIONS[case.dtype],
            gradient_accumulation_steps=case.microbatches,
            **self._replicas(),
        )
        if case.dtype == "float16":
            kind = ShardedGradScaler if self._flat else torch.amp.GradScaler
            self.notes.append(install_scaler(self.accelerator, case, kind))
        if self._flat:
            self.model = self._wrapped()
            optimizer = flat_shards.flat_sgd(self.model, self.probe, case)
            scheduler = scheduler_for(optimizer, getattr(case, "scheduled", False))
            self.optimizer, self.scheduler = self.accelerator.prepare(optimizer, scheduler)
            sharded = isinstance(self.model, FullyShardedDataParallel)
        else:
            self.prepare()
            sharded = all(hasattr(weight, "full_tensor") for weight in self.probe.weights)
        if not sharded or self.accelerator.num_processes != context.world_size:
            raise RuntimeError("Accelerate did not shard the model over these ranks")

    def fresh(self) -> Loop:
        return PluginLoop(self.case, self.context, 1 if self._flat else 2)  # type: ignore[arg-type]

    def weights(self) -> list[Any]:
        if self._flat:
            return flat_shards.whole_weights(self.model, self.probe)
        return super().weights()

    def gradients(self) -> list[Any]:
        return [] if self._flat or self.accelerator.scaler else super().gradients()

    def _plugin(self) -> Any:
        options = self.case.options
        each = options.get("shard_each_module")
        if self._flat:
            each = wraps_each_module(self.case)
            own = {name: options.get(name) for name in _FLAT_FIELDS}
            own["forward_prefetch"] = flat_shards.prefetches_forward(self.case)
        else:
            own = {"fsdp_version": 2, "reshard_after_forward": options.get("reshard_after_forward")}
        return FullyShardedDataParallelPlugin(
            auto_wrap_policy="TRANSFORMER_BASED_WRAP" if each else "NO_WRAP",
            transformer_cls_names_to_wrap=[type(self.probe.terms[0]).__name__],
            activation_checkpointing=bool(each and options.get("activation_checkpointing")),
            **own,
        )

    def _replicas(self) -> dict[str, Any]:
        ranks = self.context.world_size
        if not (self.case.options.get("hybrid_shard") and node_size(self.case) < ranks):
            return {}
        require(hasattr(accelerate, "ParallelismConfig"), "ParallelismConfig")
        return {"parallelism_config": _two_replicas(ranks)}

    def _wrapped(self) -> Any:
        if "HYBRID" not in str(self.case.options.get("sharding_strategy")):
            return self.accelerator.prepare(self.probe)
        if not wraps_each_module(self.case):
            raise Unsupported("FSDP 1 refuses hybrid sharding without a wrap policy or a mesh")
        if self._on_cpu:
            self.notes.append("for hybrid sharding, torch was told how many CPU ranks make a node")
        with patch.object(torch.cpu, "device_count", return_value=node_size(self.case)):
            return self.accelerator.prepare(self.probe)


@cache
def _two_replicas(ranks: int) -> Any:
    """It keeps its mesh, whose process groups are slow to make."""
    return accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=ranks // 2)


def _run(version: int, operation: str, case: StepsCase, context: Context) -> Observation:
    loop = PluginLoop(case, context, version)
    return Observation(getattr(loop, operation)(case), notes=tuple(loop.notes))


def plugin_variants(operation: str) -> Iterator[Variant]:
    for version in (1, 2):
        for dtypes in (("float64", "float32", "bfloat16"), ("float16",)):
            limits = {
                "unused": Only(("never", "on-all-ranks"), "every rank must run the same modules")
            }
            options = _OPTIONS[version] | {"activation_checkpointing": (False, False, True)}
            unobserved = {"local": "FSDP2 keeps an unsynced gradient private"}
            conventions = {}
            if operation == "accumulate":
                limits |= OWN_ACCUMULATION
                limits["communication_dtype"] = Only((None,), "mixed_precision sets that dtype")
                conventions["scheduler_steps"] = "one-per-rank"
            elif version == 1 or not _CLIPS_VERSION_2_BY_VALUE:
                reason = f"this release refuses to clip FSDP {version} by value"
                limits["clip"] = Only(("norm", "none"), reason)
            if "float16" in dtypes:
                options |= {"growing_scale": (False, True)} if operation != "accumulate" else {}
                unobserved = dict.fromkeys(flat_shards.GRADIENTS, "they carry the loss scale")
            else:
                limits |= NO_SCALER | (NO_SKIPPING if operation != "accumulate" else {})
            unsupported = {"float64": "Accelerate's precisions are float32, bfloat16 and float16"}
            unsupported |= unsupported_without(version == 1 or _HAS_VERSION_2, "FSDP2 plugin")
            if version == 2 and not hasattr(torch.cpu.Stream, "wait_event"):
                unsupported["cpu"] = "this release of torch has no FSDP2 on a CPU"
            yield Variant(
                name=f"fsdp{version}-plugin",
                operation=operation,
                run=partial(_run, version, operation),
                max_ranks=None,
                dtypes=dtypes,
                unsupported=unsupported,
                limits=limits,
                offers=_OFFERS[version] if operation == "accumulate" else ("other_norm",),
                unobserved=flat_shards.FLAT_UNOBSERVED if version == 1 else unobserved,
                conventions=conventions,
                options=options,
                cost="heavy",
            )
