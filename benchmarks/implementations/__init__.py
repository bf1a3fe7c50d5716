"""Implementations that share no code with the oracles. A `Machine` gives each a style or a fault.

They compute every rank in one process. They exist to measure the suite, and check no library.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.implementations import (
    accumulation,
    clipping,
    influence,
    kfac,
    low_rank,
    models,
    network,
    optimizers,
    private,
    projection,
    sketches,
    tiling,
)
from benchmarks.implementations.mesh import pieces, steps
from benchmarks.machine import Machine
from gradoracle.cases import Observation, Only, Operation
from gradoracle.cases.facts import Cost
from gradoracle.cases.mesh_pieces import PARALLEL_LAYER, PARALLEL_LOSS
from gradoracle.cases.mesh_steps import MESH_STEPS


@dataclass(frozen=True)
class Implementation:
    run: Callable[[Any, Machine], list[Observation]]
    cost: Cost = "light"
    """As most real backends declare for this property, so that it gets as few cases as they do."""
    distributed: bool = False
    limits: Mapping[str, Only] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else its variant declares."""


_LINEAR = {"layer": Only(("linear",), "it forms no patches")}
_UNGROUPED = {"grouped": Only((False,), "it knows no channel groups")}

IMPLEMENTATIONS = {
    "projection/per-example": Implementation(projection.per_example, limits=_LINEAR),
    "projection/sketch": Implementation(sketches.sketches, limits=_LINEAR),
    "projection/matrices": Implementation(projection.matrices, "medium"),
    "projection/low-rank": Implementation(low_rank.projector),
    "projection/low-rank-adam": Implementation(low_rank.adam),
    "projection/low-rank-adafactor": Implementation(low_rank.adafactor),
    "normalization/sketch": Implementation(sketches.sketches),
    "normalization/adam": Implementation(optimizers.adam, distributed=True),
    "normalization/adafactor": Implementation(optimizers.adafactor),
    "normalization/muon": Implementation(optimizers.muon),
    "tiling/mlp": Implementation(tiling.tiled),
    "tiling/long-mlp": Implementation(tiling.tiled),
    "tiling/dropout": Implementation(tiling.tiled),
    "tiling/mlp-step": Implementation(tiling.tiled, "medium", distributed=True),
    "tiling/loss": Implementation(tiling.tiled),
    "tiling/long-loss": Implementation(tiling.tiled),
    "tiling/loss-step": Implementation(tiling.tiled, "medium", distributed=True),
    "clipping/global-norm": Implementation(clipping.by_norm),
    "clipping/by-value": Implementation(clipping.by_value),
    "clipping/adaptive": Implementation(clipping.by_unit),
    "clipping/step": Implementation(clipping.steps, "medium", distributed=True),
    "clipping/edited-step": Implementation(clipping.steps, "medium", distributed=True),
    "clipping/per-example": Implementation(clipping.per_example, limits=_LINEAR),
    "clipping/private-step": Implementation(private.steps, "medium", distributed=True),
    "clipping/network": Implementation(network.steps, "medium", distributed=True),
    "kfac/influence": Implementation(influence.scores, "medium", limits=_LINEAR),
    "kfac/first-step": Implementation(kfac.steps, limits=_UNGROUPED),
    "kfac/steps": Implementation(kfac.steps, distributed=True, limits=_UNGROUPED),
    "accumulation/window": Implementation(accumulation.windows, "medium", distributed=True),
    "accumulation/loader": Implementation(accumulation.loader, "medium", distributed=True),
    "accumulation/network": Implementation(network.steps, "medium", distributed=True),
    "accumulation/model": Implementation(models.steps, "heavy", distributed=True),
    "accumulation/preference": Implementation(models.steps, "heavy", distributed=True),
    "accumulation/token-mean": Implementation(accumulation.token_mean, "medium", distributed=True),
}
"""By the property's id, which may be followed by a space and one of `MODES` or `LAYOUTS`."""

MODES: dict[str, dict[str, Any]] = {
    "autocast": {"autocast": True},
    "tf32": {"orders": ("tf32-products",), "dtypes": ("float32",)},
}
"""The facts that a variant declares in each."""

_BOTH = ("accumulation/network", "projection/per-example", "tiling/mlp", "tiling/loss")
_IN_MODES = {
    "autocast": (*_BOTH, "clipping/network", "tiling/mlp-step"),
    "tf32": (*_BOTH, "projection/sketch", "kfac/first-step"),
}
IMPLEMENTATIONS |= {
    f"{property_id} {mode}": replace(IMPLEMENTATIONS[property_id], cost="medium")
    for mode, property_ids in _IN_MODES.items()
    for property_id in property_ids
}

LAYOUTS = (
    *("tensor", "sequence", "pipeline", "expert"),
    *("shard-tensor", "pipeline-data", "data-expert"),
)
"""The axes of each mesh."""


def _on_mesh(run: Any, operation: Operation, layout: str, cost: Cost) -> Implementation:
    axes = tuple(layout.split("-"))
    # Its experts are not split along `tensor`, and each rank routes whole examples.
    routes = not {"tensor", "sequence"} & set(axes)
    has_tokens = "tensor" in axes and operation is not PARALLEL_LOSS
    facts = {
        "axes": axes,
        "offers": tuple(extra for extra in operation.extras if routes or extra != "experts"),
        "options": {"sequence_parallel": (False, True)} if has_tokens else {},
    }
    return Implementation(run, cost, distributed=True, facts=facts)


IMPLEMENTATIONS |= {
    "tiling/parallel-layer tensor": _on_mesh(pieces.layer, PARALLEL_LAYER, "tensor", "medium"),
    "tiling/parallel-loss tensor": _on_mesh(pieces.loss, PARALLEL_LOSS, "tensor", "medium"),
    **{
        f"{family}/mesh {layout}": _on_mesh(steps.steps, MESH_STEPS, layout, "heavy")
        for family in ("accumulation", "clipping")
        for layout in LAYOUTS
    },
}
