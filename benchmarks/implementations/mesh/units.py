"""Norms, attention and experts, between the split layers.

The fused style calls torch's fused kernels; the others write each formula out.
"""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.implementations.mesh.layers import TENSOR, Layers
from benchmarks.implementations.mesh.wires import TOKENS, ByRank
from gradoracle.cases.mesh_network import Attention, Experts, TokenNorm


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def normalized(layers: Layers, name: str, norm: TokenNorm, x: ByRank) -> ByRank:
    def apply(values: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        if layers.wires.machine.style.fused and values.numel():
            if bias is None:
                return functional.rms_norm(values, gain.shape, gain, norm.epsilon)
            return functional.layer_norm(values, gain.shape, gain, bias, norm.epsilon)
        wide = widened(values)
        wide = wide if bias is None else wide - wide.mean(-1, keepdim=True)
        unit = wide * (wide.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
        return unit.to(values.dtype) * gain + (0 if bias is None else bias)

    own = layers.weights
    return {r: apply(x[r], own[r][f"{name}.weight"], own[r].get(f"{name}.bias")) for r in x}


def attended(layers: Layers, prefix: str, body: Attention, x: ByRank, split: bool) -> ByRank:
    """Ranks that share tokens swap them for heads, as in Ulysses, and swap back."""
    wires, size = layers.wires, body.head_size
    x = layers.enter(x) if split else x
    repeats = {
        "query": 1,
        "key": body.heads // body.key_heads,
        "value": body.heads // body.key_heads,
    }
    projected = [
        {
            rank: values.unflatten(-1, (values.shape[-1] // size, size)).repeat_interleave(
                count, -2
            )
            for rank, values in layers.linear(f"{prefix}{name}", x).items()
        }
        for name, count in repeats.items()
    ]
    axes = ("sequence", *TENSOR * (layers.shares_tokens and not split))
    if layers.has("a token attends only to its own rank's tokens"):
        axes = ()
    mixed: ByRank = {}
    for group in wires.groups(x, *axes):
        whole = [torch.cat([each[rank] for rank in group], TOKENS) for each in projected]
        heads = wires.cut(whole[0].shape[-2], len(group))
        shares = zip(*(each.split(heads, -2) for each in whole), strict=True)
        output = torch.cat([_attend(layers, body.causal, *share) for share in shares], -2)
        lengths = [x[rank].shape[TOKENS] for rank in group]
        mixed |= dict(zip(group, output.flatten(-2).split(lengths, TOKENS), strict=True))
    return (layers.row if split else layers.linear)(f"{prefix}out", mixed)


def _attend(layers: Layers, causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if layers.wires.machine.style.fused and query.numel():
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        return output.transpose(1, 2)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return (widened(scores).softmax(-1).to(value.dtype) @ value).transpose(1, 2)


def routed(layers: Layers, prefix: str, body: Experts, x: ByRank) -> tuple[ByRank, ByRank]:
    """The output, and which experts each token chose. Tokens travel to their expert's rank."""
    logits = {r: widened(each) for r, each in layers.linear(f"{prefix}router", x).items()}
    chosen = {
        rank: torch.zeros_like(each).scatter(-1, each.topk(body.top_k).indices, 1).bool()
        for rank, each in logits.items()
    }
    if body.renormalized:
        logits = {rank: each.where(chosen[rank], -torch.inf) for rank, each in logits.items()}
    shares = {rank: each.softmax(-1).to(x[rank].dtype) for rank, each in logits.items()}
    outputs = {rank: torch.zeros_like(values) for rank, values in x.items()}
    for group in layers.wires.groups(x, "expert"):
        for index, expert in enumerate(body.experts):
            owner = group[index * len(group) // len(body.experts)]
            sent = [x[rank][chosen[rank][..., index]] for rank in group]
            given = {owner: torch.cat(sent)}
            result = layers.block(f"{prefix}expert{index}.", expert, given, False)[owner]
            for rank, back in zip(group, result.split(list(map(len, sent))), strict=True):
                mask = chosen[rank][..., index]
                weighted = back * shares[rank][mask][:, index, None]
                outputs[rank] = outputs[rank].index_put((mask,), weighted, accumulate=True)
    return outputs, chosen
