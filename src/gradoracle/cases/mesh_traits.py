"""The traits of training steps on a mesh."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from gradoracle.cases.clipping import norm_traits
from gradoracle.cases.mesh import has_empty_shard, shard_of
from gradoracle.cases.mesh_network import Attention, Experts
from gradoracle.cases.mesh_pieces import fit_traits, label_weights, loss_traits
from gradoracle.cases.network import Block

if TYPE_CHECKING:
    from gradoracle.cases.mesh_steps import MeshStepsCase


def step_traits(case: "MeshStepsCase") -> dict[str, bool]:
    norms = norm_traits([case.first_norm] * (case.clip != "none"), case.limit, case.norm_type)
    counts = label_weights(case.labels, None).sum((3, 4))
    return {
        **_network_traits(case),
        **_shard_traits(case),
        **_pipeline_traits(case),
        **loss_traits(case.labels, case.label_smoothing, case.class_weights),
        **{name: norms[name] for name in ("1-norm", "inf-norm", "over-limit")},
        "3-norm": case.norm_type == 3,
        "by-value": case.clip == "value",
        "several-steps": case.steps > 1,
        "accumulation": case.microbatches > 1,
        "several-examples": case.labels.shape[3] > 1,
        "unequal-token-counts": bool((counts != counts[:, :1, :1]).any()),
        "token-mean": case.reduction == "token-mean",
        "sum": case.reduction == "sum",
        "linear-loss": case.linear_loss,
        "loss-scale": case.loss_scale != 1,
        "non-finite": case.overflow is not None,
        "several-groups": bool(case.second_group),
        "pass-without-labels": not counts.all(),
    }


def _network_traits(case: "MeshStepsCase") -> dict[str, bool]:
    network = case.network
    bodies = [unit.body for unit in network.blocks]
    attention = [body for body in bodies if isinstance(body, Attention)]
    experts = [body for body in bodies if isinstance(body, Experts)]
    return {
        "embedding": network.embedding is not None,
        "padding-row": network.embedding is not None and network.embedding.padding_row is not None,
        "tied": network.tied,
        "norm": any(unit.norm for unit in network.blocks),
        "frozen-norm": any(unit.norm and unit.norm.frozen for unit in network.blocks),
        "bias": any(name.endswith("bias") for name in case.trained),
        "frozen-weight": any(getattr(each, "frozen", False) for each in network.layers.values()),
        "attention": bool(attention),
        "grouped-heads": any(each.key_heads < each.heads for each in attention),
        "experts": bool(experts),
        "several-experts-a-token": any(each.top_k > 1 for each in experts),
        "idle-expert": case.idle_expert,
        "experts-fall-idle": _has_equal_tokens(case, 1)
        and any(each.top_k < len(each.experts) for each in experts),
    }


def _has_equal_tokens(case: "MeshStepsCase", step: int) -> bool:
    given = case.inputs if case.token_ids is None else case.token_ids
    if given is None or step >= case.steps:
        return False
    return bool((given[step] == given[step, 0, 0, 0, 0]).all())


def _shard_traits(case: "MeshStepsCase") -> dict[str, bool]:
    mesh, network = case.mesh, case.network
    split = [unit.body for unit in network.blocks if unit.split]
    widths = [len(body.up.weight) for body in split if isinstance(body, Block)]
    attending = [unit.body for unit in network.blocks if unit.split or mesh.sequence > 1]
    heads = [body.heads for body in attending if isinstance(body, Attention)]
    weights = {f"{name}.weight": layer.weight for name, layer in network.layers.items()}
    axes = {name: network.split_axis(name) for name in weights | case.trained}
    split_sizes = [each.shape[a] for n, each in weights.items() if (a := axes[n]) is not None]
    token_ranks = mesh.sequence * (mesh.tensor if case.sequence_parallel else 1)
    counts = label_weights(case.labels, None)
    cuts = (shard_of(case.tokens, token_ranks, index) for index in range(token_ranks))
    parts = [counts[..., cut].sum((3, 4)) for cut in cuts]
    # FSDP shards the rows that a rank has left after the tensor axis.
    rows = [
        len(values[shard_of(len(values), mesh.tensor, index)] if axes[name] == 0 else values)
        for name, values in case.trained.items()
        for index in (0, mesh.tensor - 1)
    ]
    return {
        **fit_traits("width", widths, mesh.tensor),
        **fit_traits("vocabulary", [network.classes] * network.split_vocabulary, mesh.tensor),
        **fit_traits("heads", heads, mesh.tensor * mesh.sequence),
        **fit_traits("length", [case.tokens], token_ranks),
        **fit_traits("parameter", list(filter(None, rows)), mesh.shard),
        "empty-tensor-shard": any(has_empty_shard(size, mesh.tensor) for size in split_sizes),
        "split-width-of-one": mesh.tensor > 1 and 1 in split_sizes,
        "mean-of-unequal-parts": case.reduction == "mean" and bool(np.ptp(parts, axis=0).any()),
        "split-vocabulary": network.split_vocabulary,
        "replicated-block": mesh.tensor > 1 and len(split) < len(network.blocks),
    }


def _pipeline_traits(case: "MeshStepsCase") -> dict[str, bool]:
    ranks, in_a_call = case.mesh.pipeline, case.microbatches // case.calls
    tied_across = case.network.tied and case.stages - 1 not in case.stages_of(0)
    blocks = Counter(unit.stage for unit in case.network.blocks)
    return {
        "tied-across-ranks": tied_across,
        "tied-copies-in-a-norm": tied_across and case.clip == "norm" and case.norm_type < np.inf,
        "virtual-stages": case.stages > ranks,
        "uneven-stages": len({blocks[stage] for stage in range(case.stages)}) > 1,
        "fewer-microbatches-than-ranks": in_a_call < ranks,
        "uneven-microbatches": in_a_call > ranks and in_a_call % ranks > 0,
        "frozen-stage": len(set().union(*map(case.stages_with, case.trained))) < case.stages,
        "several-calls": case.calls > 1,
    }
