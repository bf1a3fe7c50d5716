"""The plain torch modules of a `MeshNetwork`. An adapter shards or replaces them.

Tensors are [examples, tokens, width].
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradoracle.backends.kit.network import BlockModule, linear_of
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Case
from gradoracle.cases.mesh_network import Attention, Experts, Table, TokenNorm, Unit
from gradoracle.cases.mesh_pieces import ParallelLayerCase
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.network import Block


def embedding_of(table: Table, case: Case, context: Context) -> nn.Embedding:
    weight = to_tensor(table.weight, case.dtype, context)
    module: nn.Embedding = nn.Embedding.from_pretrained(weight, table.frozen, table.padding_row)
    return module


def norm_of(norm: TokenNorm, case: Case, context: Context) -> nn.Module:
    module = (nn.RMSNorm if norm.bias is None else nn.LayerNorm)(len(norm.weight), norm.epsilon)
    module.weight = nn.Parameter(to_tensor(norm.weight, case.dtype, context), not norm.frozen)
    if norm.bias is not None:
        module.bias = nn.Parameter(to_tensor(norm.bias, case.dtype, context))
    return module


def attend(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    """On [examples, tokens, heads, size]. Neighbouring query heads share a key and a value."""
    copies = query.shape[2] // max(key.shape[2], 1)
    key, value = (each.repeat_interleave(copies, 2) for each in (key, value))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
    if causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


class AttentionModule(nn.Module):
    def __init__(self, attention: Attention, case: Case, context: Context) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            linear_of(layer, case, context) for layer in attention.layers.values()
        )
        self.attend: Any = lambda *heads: attend(*heads, causal=attention.causal)  # type: ignore[misc]
        """A library's own attention may take its place."""
        self._head_size = attention.head_size

    def forward(self, x: Tensor) -> Any:
        rows = (layer(x) for layer in (self.query, self.key, self.value))
        heads = (
            each.unflatten(2, (each.shape[2] // self._head_size, self._head_size)) for each in rows
        )
        return self.out(self.attend(*heads).flatten(2))


class ExpertsModule(nn.Module):
    """Every expert, on one rank. `routing` collects each pass's mask of chosen experts."""

    def __init__(self, experts: Experts, case: Case, context: Context) -> None:
        super().__init__()
        self.router = linear_of(experts.router, case, context)
        self.experts = [BlockModule(each, case, context) for each in experts.experts]
        for index, expert in enumerate(self.experts):
            self.add_module(f"expert{index}", expert)
        self.routing: list[Tensor] = []
        self._top_k, self._renormalized = experts.top_k, experts.renormalized

    def weights(self, x: Tensor) -> Tensor:
        """[examples, tokens, experts], and 0 where a token does not go."""
        logits = self.router(x)
        chosen = torch.zeros_like(logits).scatter(-1, logits.topk(self._top_k).indices, 1.0)
        self.routing.append(chosen)
        weights: Tensor = logits.softmax(-1) * chosen
        return weights / weights.sum(-1, keepdim=True) if self._renormalized else weights

    def forward(self, x: Tensor) -> Tensor:
        answers = torch.stack([expert(x) for expert in self.experts], -2)
        return (answers * self.weights(x)[..., None]).sum(-2)


class UnitModule(nn.Module):
    def __init__(self, unit: Unit, case: Case, context: Context) -> None:
        super().__init__()
        kinds: dict[type, Any] = {Attention: AttentionModule, Experts: ExpertsModule}
        self.norm = norm_of(unit.norm, case, context) if unit.norm else nn.Identity()
        self.body: Any = kinds.get(type(unit.body), BlockModule)(unit.body, case, context)
        self._residual = unit.residual

    def forward(self, x: Tensor) -> Any:
        output = self.body(self.norm(x))
        return x + output if self._residual else output


class Stage(nn.Module):
    """One stage of the pipeline, which without one is the whole network. The last gives logits."""

    def __init__(self, case: MeshStepsCase, context: Context, index: int = 0) -> None:
        super().__init__()
        network = case.network
        self.embedding: Any = None
        if network.embedding and index == 0:
            self.embedding = embedding_of(network.embedding, case, context)
        self.units = {f"block{i}": u for i, u in enumerate(network.blocks) if u.stage == index}
        """What each of the modules named like `block0` stands for."""
        for name, unit in self.units.items():
            self.add_module(name, UnitModule(unit, case, context))
        is_last = index == case.stages - 1
        self.head: Any = linear_of(network.output, case, context) if is_last else None
        self.index = index
        self._tied = network.tied
        self._names = [name for name in case.trained if index in case.stages_with(name)]
        self.tie()

    def tie(self) -> None:
        """Sharding a table unties it, so call this again afterwards."""
        if self._tied and self.embedding and self.head:
            self.head.weight = self.embedding.weight

    def forward(self, x: Tensor) -> Any:
        for module in self.parts():
            x = module(x)
        return x

    def parts(self) -> list[nn.Module]:
        """In the order in which they run."""
        every = [self.embedding, *map(self.get_submodule, self.units), self.head]
        return [module for module in every if module is not None]

    def path_of(self, name: str) -> str:
        """Where a layer or a parameter of the case is in this module."""
        first, _, rest = name.partition(".")
        if first == "embedding" and self.embedding is None:
            return f"head.{rest}".rstrip(".")
        return f"{first}.body.{rest}" if first in self.units and "norm" not in rest else name

    def trained(self) -> dict[str, Any]:
        """Its trained parameters as they are now, by the case's names."""
        places = {name: self.path_of(name).rpartition(".") for name in self._names}
        return {n: getattr(self.get_submodule(path), kind) for n, (path, _, kind) in places.items()}


class LoneLayer(nn.Module):
    """The `layer` of a `ParallelLayerCase`."""

    def __init__(self, case: ParallelLayerCase, context: Context) -> None:
        super().__init__()
        kinds: dict[type, Any] = {Table: embedding_of, Block: BlockModule}
        self.layer = kinds.get(type(case.layer), linear_of)(case.layer, case, context)
        self._case, self._context = case, context

    def inputs(self) -> Tensor:
        case = self._case
        if case.inputs is None:
            return torch.tensor(case.token_ids, device=self._context.device)
        return to_tensor(case.inputs, case.dtype, self._context).requires_grad_(
            not case.frozen_input
        )

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)

    def trained(self) -> dict[str, Any]:
        owner = self.layer if self._case.style == "block" else self
        return {name: owner.get_parameter(name) for name in self._case.trained}


def reduced_loss(case: MeshStepsCase, logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """The sum or the mean of the tokens' losses, in at least float32."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits, labels = logits.to(wide).flatten(0, -2), labels.flatten()
    if case.linear_loss:
        return functional.nll_loss(logits, labels, reduction=reduction)
    weights = case.class_weights
    return functional.cross_entropy(
        logits,
        labels,
        None if weights is None else torch.tensor(weights, dtype=wide, device=labels.device),
        reduction=reduction,
        label_smoothing=case.label_smoothing,
    )
