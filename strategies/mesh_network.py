"""Networks for a mesh: sizes that fit its ranks or do not, and weights fitted to the data."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, Mesh
from gradoracle.cases.mesh import has_empty_shard
from gradoracle.cases.mesh_network import Attention, Experts, TokenNorm, Unit
from gradoracle.cases.network import Activation, Block, Dense
from gradoracle.oracle.model import units
from gradoracle.oracle.model.network import linear
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.tiling_layers import SMOOTH, draw_block, fitted_dense
from gradoracle.strategies.values import Filler


def draw_size(draw: st.DrawFn, space: Space, choice: str, ranks: int, least: int = 1) -> int:
    """A small size that fits `ranks` as a choice says. Where none does, one that they divide."""
    fit = space.choose(draw, choice)
    sizes = range(least, max(2 * ranks + 1, least + 3) + 1)
    by_fit = {
        "even": [size for size in sizes if size % ranks == 0],
        "uneven": [size for size in sizes if size % ranks and not has_empty_shard(size, ranks)],
        "empty": [size for size in sizes if has_empty_shard(size, ranks)],
    }
    if not by_fit[fit] and "uneven" in space.choices[choice]:
        fit = "uneven"
    return pick(draw, by_fit[fit] or by_fit["even"] or [ranks * least])


@dataclass(frozen=True)
class UnitDrawer:
    draw: st.DrawFn
    space: Space
    mesh: Mesh
    fill: Filler
    bias: bool
    activations: tuple[Activation, ...] = SMOOTH
    """No ReLU: after an update, nothing keeps its input clear of the kink."""

    def units(self, stages: list[int], hidden: Array) -> tuple[tuple[Unit, ...], Array]:
        """One on each of `stages`, and what leaves the last. One has what the mesh is for."""
        draw, space, mesh = self.draw, self.space, self.mesh
        plain = self.activations != SMOOTH
        offered = [kind for kind in ("attention", "experts") if not plain and self._has(kind)]
        kinds = [pick(draw, ["block", *offered, *offered]) for _ in stages]
        needed = ["experts"] * (mesh.expert > 1)
        needed += ["attention"] * (mesh.sequence > 1 and True in space.choices["attention"])
        first = between(draw, 0, len(stages) - 1) if stages else 0
        for offset, kind in enumerate(needed[: len(stages)]):
            kinds[(first + offset) % len(stages)] = kind
        mixed, norms, drawn = self._has("replicated_blocks"), not plain and self._has("norm"), []
        for index, (stage, kind) in enumerate(zip(stages, kinds, strict=True)):
            split = mesh.tensor > 1 and (not mixed or index == first or sometimes(draw, 3))
            norm = self._norm(hidden.shape[-1]) if norms and not sometimes(draw, 4) else None
            normed = units.token_norm(norm, hidden)[0] if norm else hidden
            body = getattr(self, f"_{kind}")(normed, mesh.tensor if split else 1)
            # Without residuals, a deep network's gradient is lost in 16 bits.
            residual = len(stages) > 3 or sometimes(draw)
            drawn.append(Unit(body=body, norm=norm, residual=residual, split=split, stage=stage))
            if residual and not plain:
                drawn[-1] = replace(drawn[-1], body=_damped(body, 0.5 if len(stages) < 4 else 0.25))
            hidden = units.unit(drawn[-1], hidden, 1, units.top_choices)[0]
        return tuple(drawn), hidden

    def dense(self, inputs: Array, width: int, largest: float = 2.0) -> Dense:
        held = self.space.format
        return fitted_dense(self.fill, held, inputs, width, bias=self.bias, largest=largest)

    def _has(self, choice: str) -> bool:
        return bool(self.space.choose(self.draw, choice))

    def _norm(self, width: int) -> TokenNorm:
        gain = self.space.format.round(self.fill.random.uniform(0.5, 1.5, width))
        bias = self.fill((width,), 0.25) if self.bias else None
        return TokenNorm(weight=gain, bias=bias, frozen=self._has("frozen_norm"))

    def _block(self, inputs: Array, ranks: int) -> Block:
        block, _ = draw_block(
            self.draw,
            self.fill,
            self.space.format,
            inputs,
            self.activations,
            width=inputs.shape[-1],
            widest=4,
            bias=self.bias,
            hidden_width=draw_size(self.draw, self.space, "widths", ranks),
        )
        return replace(block, residual=False)

    def _attention(self, inputs: Array, ranks: int) -> Attention:
        sharing = ranks * self.mesh.sequence
        key_heads = draw_size(self.draw, self.space, "heads", sharing)
        heads, size = key_heads * (2 if self._has("grouped_heads") else 1), between(self.draw, 1, 2)
        if key_heads < sharing and "uneven" not in self.space.choices["heads"]:
            # Ranks may share a key head, but must all have as many query heads.
            key_heads, heads = math.gcd(key_heads, sharing), sharing
        query, key, value = (self.dense(inputs, n * size) for n in (heads, key_heads, key_heads))
        return Attention(
            query=query,
            key=key,
            value=value,
            # The mixed values are about as large as the queries.
            out=self.dense(linear(query, inputs)[0], inputs.shape[-1], 4.0),
            heads=heads,
            causal=sometimes(self.draw),
        )

    def _experts(self, inputs: Array, ranks: int) -> Experts:
        """All of one shape. Each logit of an idle expert is the mean of the others."""
        draw, held, random = self.draw, self.space.format, self.fill.random
        count = (
            self.mesh.expert * between(draw, 1, 2) if self.mesh.expert > 1 else between(draw, 2, 4)
        )
        first = self._block(inputs, ranks)

        def reshuffled(layer: Dense) -> Dense:
            def other(values: Any) -> Any:
                return random.permuted(values) * random.choice([-1.0, 1.0], values.shape)

            bias = None if layer.bias is None else other(layer.bias)
            return replace(layer, weight=other(layer.weight), bias=bias)

        others = [_each_layer(first, reshuffled) for _ in range(count - 1)]
        normal = Filler("normal", int(random.integers(2**16)), held)
        weight = fitted_dense(normal, held, inputs, count, bias=False).weight
        if count > 2 and sometimes(draw, 3):
            idle = between(draw, 0, count - 1)
            weight[idle] = held.round(np.delete(weight, idle, 0).mean(0))
        top_k = min(self.space.choose(draw, "top_k"), count)
        weighting = self.space.choose(draw, "routing_weights")
        return Experts(
            router=Dense(weight=weight),
            experts=(first, *others),
            top_k=top_k,
            renormalized=weighting == "renormalized" or (weighting != "softmax" and top_k > 1),
        )


def with_frozen_weights(unit: Unit, names: set[str]) -> Unit:
    """Experts stay as they are."""
    if isinstance(unit.body, Experts):
        return unit
    frozen = {n: replace(layer, frozen=True) for n, layer in unit.body.layers.items() if n in names}
    return replace(unit, body=replace(unit.body, **frozen))  # type: ignore[arg-type]


def _each_layer(block: Block, change: Any) -> Block:
    return replace(block, **{name: change(layer) for name, layer in block.layers.items()})


def _damped(body: Any, factor: float) -> Any:
    """With a smaller last layer, so that a sum of residuals stays small."""
    if isinstance(body, Experts):
        return replace(body, experts=tuple(_damped(each, factor) for each in body.experts))
    name = "out" if isinstance(body, Attention) else "down"
    last = body.layers[name]
    bias = None if last.bias is None else last.bias * factor
    return replace(body, **{name: replace(last, weight=last.weight * factor, bias=bias)})
