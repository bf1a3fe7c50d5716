"""Training steps on a mesh, with a loss, a rate and a limit that are fitted to the gradient."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, Facts, IntArray, Mesh, Shape, Variant
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.clipping import norm_of
from gradoracle.cases.mesh import shard_of
from gradoracle.cases.mesh_network import Experts, MeshNetwork, Table
from gradoracle.cases.mesh_steps import (
    MESH_STEPS,
    ONE_STAGE_EACH,
    V_SCHEDULES,
    MeshStepsCase,
    Overflow,
)
from gradoracle.oracle.mesh.passes import Passes
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import EXACT, map_arrays
from gradoracle.strategies.mesh_network import UnitDrawer, draw_size, with_frozen_weights
from gradoracle.strategies.mesh_pieces import draw_loss_options
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.tiling_layers import SignFiller
from gradoracle.strategies.values import Filler, draw_filler

_PATTERNS = ("integers", "normal", "normal", "normal", "wide")
_LIMIT_RATIOS = (2.0, 0.5, 0.5, 0.25, 0.8, 1.25, 2.0**-6)
_PLAIN_FACTS = Facts(conventions=MESH_STEPS.conventions_of(Variant(name="", operation="")))


@st.composite
def mesh_step_cases(
    draw: st.DrawFn,
    space: Space,
    clipped: bool = False,
    microbatches: tuple[int, ...] = (1, 2, 2, 3, 4),
) -> MeshStepsCase:
    """Only `clipped` steps have overflows. A pipeline has its own numbers of microbatches."""
    mesh, options = space.draw_mesh(draw), space.draw_options(draw)
    pipeline = _draw_pipeline(draw, space, mesh, microbatches)
    token_ranks = mesh.sequence * (mesh.tensor if options.get("sequence_parallel") else 1)
    tokens = draw_size(draw, space, "lengths", token_ranks)
    steps = pick(draw, (2, 2, 3)) if space.choose(draw, "several_steps") else 1
    shape = (steps, mesh.replicas, pipeline.pop("microbatches"), between(draw, 1, 2), tokens)
    linear_loss = not clipped and mesh.expert == 1 and space.choose(draw, "linear_loss")
    fill = draw_filler(draw, space.format, _PATTERNS)
    if linear_loss:
        fill = SignFiller("one-hot", int(fill.random.integers(2**16)), space.format)
    drawer = UnitDrawer(draw, space, mesh, fill, space.choose(draw, "bias"))
    drawer = replace(drawer, activations=("identity",)) if linear_loss else drawer
    network, inputs = _draw_network(drawer, pipeline["stages"], shape)
    if steps > 1 and any(isinstance(unit.body, Experts) for unit in network.blocks):
        for values in inputs.values() if sometimes(draw) else ():
            # Equal tokens choose the same experts, and the others fall idle.
            values[1] = values[1, 0, 0, 0, 0]
    reduction = space.choose(draw, "reduction")
    case = MeshStepsCase(
        dtype=space.dtype,
        options=options,
        mesh=mesh,
        network=network,
        labels=_draw_labels(draw, fill, shape, network.classes, reduction),
        reduction=reduction,
        linear_loss=linear_loss,
        loss_scale=space.choose(draw, "loss_scale"),
        **inputs,
        **pipeline,
        **({} if linear_loss else draw_loss_options(draw, space, fill, network.classes)),
    )
    if space.choose(draw, "several_groups"):
        case = replace(case, second_group=tuple(case.trained)[1 :: between(draw, 2, 3)])
    if clipped and case.loss_scale != 1 and space.choose(draw, "overflow"):
        case = replace(case, overflow=_draw_overflow(draw, case))
    case, gradients = _with_fitted_loss(case)
    if not clipped:
        return replace(case, learning_rate=_fitted_rate(case, gradients))
    by_value = space.choose(draw, "by_value")
    norm_type = 2.0 if by_value else space.choose(draw, "norm_type")
    norm = norm_of(gradients.values(), math.inf if by_value else norm_type) or 1.0
    ratio = pick(draw, _LIMIT_RATIOS)
    return replace(
        case,
        clip="value" if by_value else "norm",
        norm_type=norm_type,
        limit=float(space.format.round(norm * ratio)) or 1.0,
        first_norm=norm,
        learning_rate=_fitted_rate(case, gradients) * (32 if ratio < 0.1 and not by_value else 1),
    )


def _draw_pipeline(
    draw: st.DrawFn, space: Space, mesh: Mesh, microbatches: tuple[int, ...]
) -> dict[str, Any]:
    ranks = mesh.pipeline
    if ranks == 1:
        return {"stages": 1, "microbatches": pick(draw, microbatches)}
    schedule = space.choose(draw, "schedule")
    each = 1 if schedule in ONE_STAGE_EACH else 2
    if each > 1 and ranks == 2 and schedule not in V_SCHEDULES and sometimes(draw, 4):
        each = 3
    counts = {
        "multiple": (ranks, ranks, 2 * ranks) if ranks < 4 else (ranks,),
        "more": range(ranks + 1, 2 * ranks),
        "fewer": range(1, ranks),
    }
    in_a_call = pick(draw, counts[space.choose(draw, "microbatches")])
    if schedule == "dualpipe-v":
        in_a_call = 2 * ranks + in_a_call % ranks  # It is defined for no fewer than its stages.
    calls = space.choose(draw, "calls")
    return {
        "schedule": schedule,
        "stages": ranks * each,
        "calls": calls,
        "microbatches": in_a_call * calls,
    }


def _draw_network(drawer: UnitDrawer, stages: int, shape: Shape) -> tuple[MeshNetwork, Any]:
    draw, space, mesh, fill = drawer.draw, drawer.space, drawer.mesh, drawer.fill
    split = mesh.tensor > 1 and space.choose(draw, "split_vocabulary")
    classes = draw_size(draw, space, "vocabulary", mesh.tensor if split else 1, least=2)
    width, embedding = between(draw, 2, 4), None
    inputs: dict[str, Any] = {}
    if space.choose(draw, "embedding"):
        padding_row = between(draw, 0, classes - 1) if space.choose(draw, "padding_row") else None
        embedding = Table(
            weight=_at_most_one(fill((classes, width)), space), padding_row=padding_row
        )
        inputs["token_ids"] = fill.random.integers(0, classes, shape)
        hidden = embedding.weight[inputs["token_ids"]]
    else:
        inputs["inputs"] = hidden = _at_most_one(fill((*shape, width)), space)
    # The head fills the last stage, and an embedding the first.
    places = list(range(bool(embedding), stages - 1))
    more = pick(draw, (1, 1, 2) if stages < 3 else (0, 1))
    more = max(more, (mesh.expert > 1) + (mesh.sequence > 1))
    places += [between(draw, 0, stages - 1) for _ in range(more)]
    blocks, hidden = drawer.units(sorted(places), hidden)
    tied = embedding and space.choose(draw, "tied")
    head = None if tied else drawer.dense(hidden, classes)
    network = MeshNetwork(embedding=embedding, blocks=blocks, head=head, split_vocabulary=split)
    network = map_arrays(space.format.round, network)
    return _draw_frozen(draw, network) if space.choose(draw, "frozen") else network, inputs


def _at_most_one(values: Array, space: Space) -> Array:
    return space.format.round(values / 2 ** math.ceil(math.log2(np.abs(values).max(initial=1))))


def _draw_frozen(draw: st.DrawFn, network: MeshNetwork) -> MeshNetwork:
    """One weight, or all of those on the first stage that the head does not need."""
    names = [name for name in network.layers if not name.endswith("norm")]
    first = [n for n in names if n != "head" and getattr(network.unit_of(n), "stage", 0) == 0]
    chosen = first if sometimes(draw) else [pick(draw, names)]

    def frozen(name: str, layer: Any) -> Any:
        return replace(layer, frozen=True) if name in chosen else layer

    blocks = tuple(
        with_frozen_weights(unit, {name.removeprefix(f"block{index}.") for name in chosen})
        for index, unit in enumerate(network.blocks)
    )
    embedding, head = frozen("embedding", network.embedding), frozen("head", network.head)
    changed = replace(network, embedding=embedding, blocks=blocks, head=head)
    return changed if changed.trained else network


def _draw_labels(
    draw: st.DrawFn, fill: Filler, shape: Shape, classes: int, reduction: str
) -> IntArray:
    labels = fill.random.integers(0, classes, shape)
    if sometimes(draw):
        ignored = fill.random.random(shape) < fill.random.uniform(0, 0.7, (*shape[:3], 1, 1))
        # Each mean keeps a label.
        if reduction == "mean":
            ignored[..., 0, 0] = False
        else:
            ignored[:, -1, -1] |= sometimes(draw, 3)
            ignored[:, 0, 0, 0, 0] = False
        labels[ignored] = IGNORED_LABEL
    return labels


def _draw_overflow(draw: st.DrawFn, case: MeshStepsCase) -> Overflow:
    name = pick(draw, list(case.trained))
    axis, tensor = case.network.split_axis(name), case.mesh.tensor

    def has_a_part(rank: int) -> bool:
        size = tensor if axis is None else case.trained[name].shape[axis]
        return bool(range(size)[shard_of(size, tensor, case.mesh.place(rank)["tensor"])])

    rank = pick(draw, list(filter(has_a_part, case.holders[name])))
    return Overflow(step=between(draw, 0, case.steps - 1), rank=rank, parameter=name)


def _with_fitted_loss(case: MeshStepsCase) -> tuple[MeshStepsCase, Tensors]:
    """A first gradient whose largest element is about 1, so that its powers fit float16."""
    passes = Passes(case, 0, case.trained, EXACT, _PLAIN_FACTS)
    gradients = {name: passes.gradient(name) for name in case.trained}
    peak = norm_of(gradients.values(), math.inf)
    weight = 2.0 ** -np.clip(round(math.log2(peak or 1)), -3, 8)
    idle = any(not chosen.any(tuple(range(4))).all() for chosen in passes.router.choices)
    case = replace(case, loss_weight=float(weight), idle_expert=idle)
    return case, {name: each * weight for name, each in gradients.items()}


def _fitted_rate(case: MeshStepsCase, gradients: Tensors) -> float:
    """It moves some weight by about a quarter, so that a pass on stale weights shows."""
    share = max(
        np.abs(gradients[name]).max() / max(np.abs(values).max(), 2.0**-2)
        for name, values in case.trained.items()
    )
    return float(2.0 ** math.floor(math.log2(0.25 / max(share, 0.25))))
