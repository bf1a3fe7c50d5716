"""A network with the parts that model parallelism treats apart, and where each of them lies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gradoracle.cases.arrays import Array
from gradoracle.cases.network import Block, Dense, require_shape

_COLUMN_PARALLEL = ("up", "gate", "query", "key", "value", "embedding", "head")
_ROW_PARALLEL = ("down", "out")


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """A token embedding, with `weight` [vocabulary, width]."""

    weight: Array
    padding_row: int | None = None
    """Looking it up gives it no gradient."""
    frozen: bool = False

    def __post_init__(self) -> None:
        if self.weight.ndim != 2:
            raise ValueError(f"a table must have two axes, not the shape {self.weight.shape}")
        if self.padding_row not in (None, *range(len(self.weight))):
            raise ValueError(f"the table has no row {self.padding_row}")


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenNorm:
    """RMSNorm over each token's features with the gain `weight`, or LayerNorm if it has a bias."""

    weight: Array
    bias: Array | None = None
    epsilon: float = 2.0**-4
    frozen: bool = False
    """Whether the gain needs no gradient."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """out(softmax(q kᵀ / √size) v) for each head. Neighbouring heads may share a key and value."""

    query: Dense
    key: Dense
    value: Dense
    out: Dense
    heads: int
    causal: bool = False

    @property
    def head_size(self) -> int:
        return len(self.query.weight) // self.heads

    @property
    def key_heads(self) -> int:
        return len(self.key.weight) // self.head_size

    @property
    def layers(self) -> dict[str, Dense]:
        return {"query": self.query, "key": self.key, "value": self.value, "out": self.out}

    def width_after(self, width: int) -> int:
        queries, keys = self.query.width_after(width), self.key.width_after(width)
        require_shape("value", self.value.weight, self.key.weight.shape)
        if self.heads < 1 or queries % self.heads or keys % self.head_size or queries % keys:
            raise ValueError(f"{queries} queries and {keys} keys do not make {self.heads} heads")
        return self.out.width_after(queries)


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    """Each token goes to the `top_k` experts with the largest router logits. None is dropped."""

    router: Dense
    experts: tuple[Block, ...]
    """The ranks along `expert` hold equally many, in order."""
    top_k: int = 1
    renormalized: bool = False
    """Whether the chosen experts' softmax weights are divided by their sum."""

    @property
    def layers(self) -> dict[str, Dense]:
        return {"router": self.router} | {
            f"expert{index}.{name}": layer
            for index, expert in enumerate(self.experts)
            for name, layer in expert.layers.items()
        }

    def width_after(self, width: int) -> int:
        require_shape("router", self.router.weight, (len(self.experts), width))
        if not 1 <= self.top_k <= len(self.experts):
            raise ValueError(f"top_k must be from 1 to the number of experts, not {self.top_k}")
        if any(each.residual or each.width_after(width) != width for each in self.experts):
            raise ValueError("an expert must keep the width, and have no residual")
        return width


Layer = Dense | TokenNorm | Table


@dataclass(frozen=True, eq=False, kw_only=True)
class Unit:
    """body(norm(x)), or x plus that."""

    body: Block | Attention | Experts
    norm: TokenNorm | None = None
    residual: bool = False
    split: bool = False
    """Whether the ranks along `tensor` share its hidden units or heads. If not, each has all."""
    stage: int = 0

    @property
    def layers(self) -> dict[str, Layer]:
        return {**({"norm": self.norm} if self.norm else {}), **self.body.layers}

    def require_width(self, width: int) -> None:
        for values in (self.norm.weight, self.norm.bias) if self.norm else ():
            require_shape("norm's gain or bias", values, (width,))
        if self.body.width_after(width) != width or getattr(self.body, "residual", False):
            raise ValueError("a unit's body must keep the width, and have no residual of its own")


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshNetwork:
    """Units of one width between an embedding, on the first stage, and a head, on the last."""

    embedding: Table | None = None
    blocks: tuple[Unit, ...] = ()
    head: Dense | None = None
    """None if it is tied to the embedding's table."""
    split_vocabulary: bool = False
    """Whether the ranks along `tensor` share the rows of the embedding and of the head."""

    def __post_init__(self) -> None:
        if self.embedding:
            require_shape("embedding", self.embedding.weight, self.output.weight.shape)
        for unit in self.blocks:
            unit.require_width(self.width)

    @property
    def tied(self) -> bool:
        return self.head is None

    @property
    def output(self) -> Dense:
        """The head, tied or not."""
        if self.head:
            return self.head
        if self.embedding is None:
            raise ValueError("a network without a head needs an embedding")
        return Dense(weight=self.embedding.weight, frozen=self.embedding.frozen)

    @property
    def width(self) -> int:
        return int(self.output.weight.shape[1])

    @property
    def classes(self) -> int:
        return len(self.output.weight)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """By names such as `embedding`, `block0.norm`, `block1.expert0.up` and `head`."""
        named: dict[str, Layer] = {"embedding": self.embedding} if self.embedding else {}
        for index, unit in enumerate(self.blocks):
            named |= {f"block{index}.{name}": layer for name, layer in unit.layers.items()}
        return named | ({"head": self.head} if self.head else {})

    @cached_property
    def trained(self) -> dict[str, Array]:
        """The parameters that need a gradient, by names such as `head.weight`."""
        return trained_of(self.layers)

    def unit_of(self, name: str) -> Unit | None:
        """That of a layer or a parameter; None for the embedding and the head."""
        first = name.partition(".")[0]
        return self.blocks[int(first.removeprefix("block"))] if first.startswith("block") else None

    def split_axis(self, name: str) -> int | None:
        """The axis of a parameter that the ranks along `tensor` share; None if each has it all."""
        unit = self.unit_of(name)
        *_, layer, kind = name.split(".")
        if not (unit.split if unit else self.split_vocabulary):
            return None
        if layer in _COLUMN_PARALLEL:
            return 0
        return 1 if layer in _ROW_PARALLEL and kind == "weight" else None

    def with_weights(self, values: Mapping[str, Array]) -> "MeshNetwork":
        """With other values for its trained parameters."""

        def changed(name: str, layer: Any) -> Any:
            kinds = [kind for kind in ("weight", "bias") if f"{name}.{kind}" in values]
            return layer and replace(layer, **{kind: values[f"{name}.{kind}"] for kind in kinds})

        blocks = tuple(
            replace(
                unit,
                norm=changed(f"block{index}.norm", unit.norm),
                body=_with_layers(unit.body, f"block{index}", changed),
            )
            for index, unit in enumerate(self.blocks)
        )
        embedding, head = changed("embedding", self.embedding), changed("head", self.head)
        return replace(self, embedding=embedding, blocks=blocks, head=head)


def trained_of(layers: Mapping[str, Layer]) -> dict[str, Array]:
    return {
        f"{name}.{kind}": values
        for name, layer in layers.items()
        for kind in (("bias",) if getattr(layer, "frozen", False) else ("weight", "bias"))
        if (values := getattr(layer, kind, None)) is not None
    }


def _with_layers(body: Any, prefix: str, changed: Callable[[str, Any], Any]) -> Any:
    if not isinstance(body, Experts):
        return replace(body, **{n: changed(f"{prefix}.{n}", x) for n, x in body.layers.items()})
    experts = (
        _with_layers(expert, f"{prefix}.expert{index}", changed)
        for index, expert in enumerate(body.experts)
    )
    return replace(body, router=changed(f"{prefix}.router", body.router), experts=tuple(experts))
