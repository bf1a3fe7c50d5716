"""AutoTP: the engine replaces the linear layers that a plan names by parallel ones."""

import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradoracle.backends.deepspeed.engine import deepspeed
from gradoracle.backends.deepspeed.mesh.groups import module_of
from gradoracle.backends.deepspeed.mesh.layout import Layout
from gradoracle.backends.deepspeed.mesh.loop import EngineLoop
from gradoracle.backends.deepspeed.options import Options
from gradoracle.backends.kit.mesh_network import Stage
from gradoracle.backends.kit.mesh_steps import Named
from gradoracle.backends.kit.releases import limit_without, require, unsupported_without
from gradoracle.backends.preloading import preload
from gradoracle.cases import Only, Shape
from gradoracle.cases.mesh_network import Attention
from gradoracle.errors import Unsupported

preload("transformers.cache_utils")  # AutoTP asks whether an input is one of its caches.

_CONFIG = module_of("runtime.tensor_parallel.config")
SETTINGS = set(_CONFIG.TPTrainingConfig.model_fields) if _CONFIG else set()
"""Those that this release's `tensor_parallel` section has."""
NEEDS_PLANS = unsupported_without("partition_config" in SETTINGS, "AutoTP training by a plan")
# The release that first shards a vocabulary also first trains uneven shards, and at stage 3.
SHARDS_FREELY = "vocab_parallel_embedding" in SETTINGS
_HEADS = ("vocabulary", "fused_linear", "gathered", "row")
_UNEVEN = {"uneven-width", "uneven-heads", "empty-tensor-shard"}
_PLAN_STYLES = {"column": "colwise", "row": "rowwise"}


def gathered(part: Tensor, shape: Shape, group: Any) -> Tensor:
    """A whole tensor from shards of any sizes. One that each rank has whole stays this rank's."""
    sent: list[Any] = [None] * dist.get_world_size(group)
    # As an array, since a tensor takes far longer to pickle than to send.
    dist.all_gather_object(sent, (part.detach().cpu().double().numpy(), part.dtype), group)
    parts = [torch.tensor(values, dtype=dtype) for values, dtype in sent]
    cut = [axis for axis, size in enumerate(shape) if any(p.shape[axis] != size for p in parts)]
    return torch.cat(parts, cut[0]) if cut else part


class _LanguageModel(nn.Module):
    """A stage, with the names and methods by which AutoTP finds its way in a transformers model."""

    def __init__(self, stage: Stage, config: SimpleNamespace) -> None:
        super().__init__()
        self.model, self.lm_head, stage.head = stage, stage.head, None
        self.config = config
        self.loss_function: Any = None
        """AutoTP sets it, if each rank has only some of the logits."""

    def get_input_embeddings(self) -> Any:
        return self.model.embedding

    def forward(self, inputs: Tensor, labels: Tensor, divisor: Tensor) -> Any:
        logits = self.lm_head(self.model(inputs))
        if self.loss_function is None:
            return logits
        return self.loss_function(logits, shift_labels=labels, num_items_in_batch=divisor)


class TensorLoop(EngineLoop):
    refusals = (
        "requires a vocabulary of at least",
        "requires nonempty vocabulary shards",
        "does not support ZeRO stage 3",
    )

    def model(self) -> nn.Module:
        require(SHARDS_FREELY or not _UNEVEN & self.case.traits, "uneven shards")
        stage: Any = super().model()
        network = self.case.network
        self._head = self._kind_of_head()
        self._plan = {
            f"model.{stage.path_of(layer)}": ("column", "row")[axis]
            for layer in network.layers
            if network.unit_of(layer)
            and (axis := network.split_axis(f"{layer}.weight")) is not None
        }
        config = SimpleNamespace(num_key_value_heads=self._key_heads())
        if self._plan_is_the_models:
            config.base_model_tp_plan = {n: _PLAN_STYLES[kind] for n, kind in self._plan.items()}
        return _LanguageModel(stage, config)

    def config(self) -> dict[str, Any]:
        section: dict[str, Any] = {
            "autotp_size": self.case.mesh.tensor,
            "tp_overlap_comm": bool(self.case.options.get("tp_overlap_comm")),
        }
        specs = [_spec(path, kind) for path, kind in self._plan.items()]
        if self._head == "gathered":
            specs.append(_spec("lm_head", "column") | {"gather_output": True})
        elif self._head == "row":
            specs.append(_spec("lm_head", "row"))
        elif self._head:
            section["vocab_parallel_lm_head"] = True
            section["vocab_parallel_embedding"] = self.case.network.embedding is not None
            if self._head == "fused_linear":
                section["vocab_parallel_ce_backend"] = self._head
        if not self._plan_is_the_models:
            section["partition_config"] = {"use_default_specs": False, "layer_specs": specs}
        return super().config() | {"tensor_parallel": section}

    def confirm(self) -> None:
        model, parallel = self.engine.module, deepspeed.module_inject.layers.TensorParallel_Layer
        paths = [*self._plan, *["lm_head"] * bool(self._head)]
        assert all(isinstance(model.get_submodule(path), parallel) for path in paths)
        self._group = deepspeed.utils.groups.get_tensor_model_parallel_group()
        assert dist.get_process_group_ranks(self._group) == self._peers
        own = {name: tuple(getattr(p, "ds_shape", p.shape)) for name, p in self.trained.items()}
        self._shapes: list[Any] = [None] * self.case.mesh.tensor
        dist.all_gather_object(self._shapes, own, self._group)
        self.witnesses |= {f"shard/{name}": torch.tensor(shape) for name, shape in own.items()}

    def plant_overflow(self, parameters: Named) -> None:
        if overflow := self.case.overflow:
            # AutoTP cuts otherwise than the case expects, and may leave the chosen rank nothing.
            place = self.case.mesh.place(overflow.rank)["tensor"]
            if 0 in self._shapes[place][overflow.parameter]:
                moved = replace(overflow, rank=overflow.rank - place)
                self.case = replace(self.case, overflow=moved)
        super().plant_overflow(parameters)

    def forward(self, inputs: Tensor, labels: Tensor, microbatch: int) -> Tensor:
        divisor = torch.tensor(self.case.divisors[self.step_index, self.replica, microbatch])
        # DeepSpeed's loss divides by at least 1, and a mean of token counts may be less.
        whole = divisor.ceil().to(inputs.device)
        output: Tensor = self.engine(inputs, labels, whole)
        if self.engine.module.loss_function is None:
            return self.loss(output, labels, microbatch)
        return output * (self.case.loss_weight * whole.item() / divisor.item())

    def whole(self, name: str, part: Tensor) -> Tensor:
        return gathered(part, self.case.trained[name].shape, self._group)

    @property
    def _peers(self) -> list[int]:
        return self.case.mesh.peers(self.context.rank, "tensor")

    @property
    def _plan_is_the_models(self) -> bool:
        by_spec = self._head in ("gathered", "row") or not self._plan
        return self.case.options.get("plan") == "tp_plan" and not by_spec

    def _kind_of_head(self) -> str | None:
        case, kind = self.case, str(self.case.options.get("head", _HEADS[0]))
        if not case.network.split_vocabulary:
            return None
        require(SHARDS_FREELY, "parallel head")
        if kind == "gathered" and case.network.tied:
            kind = "vocabulary"  # AutoTP would leave such a head whole.
        # A head that keeps its logits apart brings its own loss, which is cross-entropy.
        return "row" if case.linear_loss and kind in _HEADS[:2] else kind

    def _key_heads(self) -> int | None:
        """AutoTP keeps heads whole by this number, which it needs only for uneven shards."""
        split = [unit.body for unit in self.case.network.blocks if unit.split]
        counts = {body.key_heads for body in split if isinstance(body, Attention)}
        if not any(count % self.case.mesh.tensor for count in counts):
            return None
        if len(counts) > 1:
            raise Unsupported("AutoTP takes one number of key heads for the whole model")
        return counts.pop()


def _spec(path: str, kind: str) -> dict[str, Any]:
    return {"patterns": [re.escape(f"{path}.weight")], "partition_type": kind}


def _options(stage: int) -> Options:
    heads = tuple(head for head in _HEADS if (head, stage) != ("fused_linear", 3))
    options: Options = {"head": heads, "plan": ("partition_config", "tp_plan")}
    return (options if SHARDS_FREELY else {}) | {"sub_group_size": ()}


def _edge_options(stage: int) -> Options:
    sub_groups = (10**9, 4) if stage == 3 else ()
    return _options(stage) | {"tp_overlap_comm": (False, True), "sub_group_size": sub_groups}


_EVEN = limit_without(SHARDS_FREELY, "uneven shards", widths=("even",), heads=("even",))
_NOT_EMPTY = Only(("even", "uneven"), "empty shards are in the variant autotp-edges")

AUTOTP = Layout(
    name="autotp",
    axis="tensor",
    loop=TensorLoop,
    options=_options,
    quick={(0, "float32"), (0, "float16"), (3, "bfloat16")},
    quick_in_full=(2, "float32"),
    refused={} if SHARDS_FREELY else {3: "this release refuses AutoTP at ZeRO stage 3"},
    unsupported=NEEDS_PLANS,
    limits={"widths": _NOT_EMPTY, "heads": _NOT_EMPTY} | _EVEN,
    offers=("frozen", "several_groups", *["split_vocabulary"] * SHARDS_FREELY),
)
# Many of these cases raise, and then show no gradient. So they are kept apart from the others.
AUTOTP_EDGES = replace(
    AUTOTP,
    name="autotp-edges",
    options=_edge_options,
    quick=(),
    quick_in_full=None,
    limits=_EVEN,
)
