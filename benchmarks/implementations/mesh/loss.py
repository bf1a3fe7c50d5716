"""Cross-entropy over a vocabulary that ranks share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.implementations.mesh.wires import ByRank, Wires
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.mesh_pieces import ParallelLossCase
from gradoracle.cases.mesh_steps import MeshStepsCase


def token_losses(
    wires: Wires,
    case: ParallelLossCase | MeshStepsCase,
    logits: ByRank,
    labels: ByRank,
    classes: int,
    axes: Sequence[str],
) -> ByRank:
    """Each token's loss, times its label's class weight. The ranks along `axes` share classes."""
    has, dtype = wires.machine.has, next(iter(logits.values())).dtype
    weights = torch.tensor([1.0] * classes if case.class_weights is None else case.class_weights)
    weights = weights.to(dtype)
    own = {rank: wires.part(classes, rank, *axes) for rank in logits}

    def total(terms: ByRank, over: Sequence[str] = axes) -> ByRank:
        return wires.exchange(
            {r: each.sum(-1) for r, each in terms.items()}, over, wires.all_reduce
        )

    def at_label(values: ByRank) -> ByRank:
        terms = {}
        for rank, each in values.items():
            first, count = own[rank].start, each.shape[-1]
            if has("a shard's first class is its index times its own size"):
                first = wires.mesh.peers(rank, *axes).index(rank) * count
            hit = labels[rank][..., None] == torch.arange(first, first + count)
            terms[rank] = (each * weights[own[rank]]).where(hit, 0)
        return total(terms)

    if isinstance(case, MeshStepsCase) and case.linear_loss:
        return {rank: -each for rank, each in at_label(logits).items()}
    peaks = {
        r: functional.pad(z.detach(), (0, 1), value=-torch.inf).amax(-1) for r, z in logits.items()
    }
    if not has("each shard subtracts its own largest logit"):
        peaks = wires.exchange(peaks, axes, _largest)
    shifted = {rank: each - peaks[rank][..., None] for rank, each in logits.items()}
    local_softmax = has("the softmax is over the local vocabulary")
    sums = total({r: each.exp() for r, each in shifted.items()}, () if local_softmax else axes)
    picked, spread = at_label(shifted), total({r: z * weights[own[r]] for r, z in shifted.items()})
    losses = {}
    for rank, targets in labels.items():
        log_sum, counts = sums[rank].log(), targets != IGNORED_LABEL
        loss = log_sum * weights[targets * counts] - picked[rank]
        if alpha := case.label_smoothing:
            local = has("smoothing is spread over the local vocabulary")
            over = max(1, logits[rank].shape[-1]) if local else classes
            loss = (1 - alpha) * loss + alpha / over * (log_sum * weights.sum() - spread[rank])
        losses[rank] = loss.where(counts, 0)
    return losses


def label_weight(case: ParallelLossCase | MeshStepsCase, labels: Tensor) -> float:
    """What a mean over these labels divides by."""
    counted = labels[labels != IGNORED_LABEL].tolist()
    return float(len(counted) if case.class_weights is None else case.class_weights[counted].sum())


def _largest(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.stack(list(tensors)).amax(0)] * len(tensors)
