"""The preference objectives, stated apart from any trainer, as sums over a microbatch.

docs/real-models.md gives each formula. A term that is a mean over the microbatch's tokens is
multiplied by the number of its samples, since the oracle divides by that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from gradoracle.backends.kit.objectives import model_inputs
from gradoracle.cases import IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import PAD
from gradoracle.cases.preference_steps import GROUP, PreferenceCase

_DISCOPOP_TAU = 0.05
_SAPO_TAUS = (1.05, 1.0)
"""For a negative and for a positive advantage."""
_SIMPO_GAMMA = 0.5
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    # f′(π / π₀) from log(π / π₀), as in Wang et al. 2023, Beyond Reverse KL, table 1.
    "reverse_kl": lambda ratio: ratio,
    "forward_kl": lambda ratio: 1 - (-ratio).exp(),
    "js_divergence": lambda ratio: math.log(2) + logsigmoid(ratio),
    "alpha_divergence": lambda ratio: (1 - (-0.5 * ratio).exp()) / 0.5,
}


@dataclass(frozen=True)
class _Scored:
    """A model on some rows. Position s is about token s + 1."""

    outputs: Any
    distributions: Tensor
    """[rows, S − 1, vocabulary], as logarithms."""
    tokens: Tensor
    """[rows, S − 1]: each token's log-probability, and 0 for padding."""
    real: Tensor
    completion: Tensor

    @property
    def total(self) -> Tensor:
        return (self.tokens * self.completion).sum(1)

    @property
    def lengths(self) -> Tensor:
        return self.completion.sum(1)

    def chosen_nll(self, where: Tensor) -> Tensor:
        tokens, counted = self.tokens.chunk(2)[0], where.chunk(2)[0]
        return -(tokens * counted).sum() / counted.sum()


def preference_terms(
    case: PreferenceCase, model: Any, anchor: Any, samples: Sequence[int]
) -> dict[str, Tensor]:
    """`anchor` is the frozen model π₀, which the papers call the reference."""
    rows = list(samples)
    tokens, prompts = case.tokens[rows], case.prompt_lengths[rows]
    if case.is_paired:
        tokens, prompts = np.concatenate([tokens, case.rejected[rows]]), np.tile(prompts, 2)
    if case.method == "reward":
        scores = model(**model_inputs(tokens, next(model.parameters()).device)).logits
        chosen, rejected = scores[:, 0].chunk(2)
        ranked = -logsigmoid(chosen - rejected - chosen.new_tensor(case.rewards[rows]))
        return {"items": (ranked + case.term_weight * (chosen + rejected) ** 2).sum()}
    policy = _scored(case, model, tokens, prompts)
    if case.method in ("orpo", "cpo"):
        losses = _without_anchor(case, policy)
    else:
        with torch.no_grad():
            fixed = _scored(case, anchor, tokens, prompts)
        if case.method == "dpo":
            losses = _dpo(case, policy, fixed)
        elif case.method == "kto":
            baseline = 0 if case.loss_type else _mismatched(case, model, anchor, tokens, prompts)
            losses = _kto(case, policy.total - fixed.total - baseline, case.rewards[rows] > 0)
        else:
            losses = _grpo(case, policy, fixed, rows)
    terms = {"items": losses.sum()}
    return terms | ({"auxiliary": policy.outputs.aux_loss} if case.auxiliary else {})


def _scored(case: PreferenceCase, model: Any, tokens: IntArray, prompts: IntArray) -> _Scored:
    inputs = model_inputs(tokens, next(model.parameters()).device)
    outputs, following = model(**inputs), inputs["input_ids"][:, 1:]
    distributions = (outputs.logits[:, :-1] / case.temperature).log_softmax(-1)
    real = following != PAD
    past_prompt = real.new_tensor(np.arange(1, tokens.shape[1]) >= prompts[:, None])
    each = distributions.gather(2, following[..., None])[..., 0] * real
    return _Scored(outputs, distributions, each, real, real & past_prompt)


def _dpo(case: PreferenceCase, policy: _Scored, fixed: _Scored) -> Tensor:
    shared = torch.minimum(*policy.lengths.chunk(2)).repeat(2)
    in_tail = policy.completion.cumsum(1) > shared[:, None]
    own, anchors = (
        (torch.where(in_tail, each * case.tail_weight, each) * policy.completion).sum(1)
        for each in (policy.tokens, fixed.tokens)
    )
    scores = _SCORES[case.divergence](own - anchors)
    if case.loss_type in ("ipo", "sigmoid_norm"):
        scores = scores / policy.lengths
    chosen, rejected = (case.beta * scores).chunk(2)
    if case.loss_type == "aot":
        chosen, rejected = (case.beta * torch.sub(*x.chunk(2)).sort()[0] for x in (own, anchors))
    elif case.loss_type == "aot_unpaired":
        chosen, rejected = chosen.sort()[0], rejected.sort()[0]
    losses = _pair_loss(case, chosen, rejected)
    losses = losses + case.term_weight * policy.chosen_nll(policy.completion)
    if not case.pair_weights:
        return losses
    aligned = policy.tokens - (2 * policy.distributions).logsumexp(-1)
    likelihoods = ((aligned * policy.completion).sum(1) / policy.lengths).exp().detach()
    return losses * torch.mul(*likelihoods.chunk(2))


def _pair_loss(case: PreferenceCase, chosen: Tensor, rejected: Tensor) -> Tensor:
    """From each completion's reward, which is β times its score."""
    margin, beta, flipped = chosen - rejected, case.beta, case.label_smoothing
    right, wrong = logsigmoid(margin), logsigmoid(-margin)
    match case.loss_type:
        case "hinge":
            return (1 - margin).relu()
        case "ipo":
            return ((margin - 0.5) / beta) ** 2
        case "robust":
            return (flipped * wrong - (1 - flipped) * right) / (1 - 2 * flipped)
        case "exo_pair":
            first, second = right - math.log(1 - flipped), wrong - math.log(flipped)
            return right.exp() * first + wrong.exp() * second
        case "udpo":
            odds = flipped / (1 - flipped)
            scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
            return -scale * (right.exp() + odds * wrong.exp()).log()
        case "discopop":
            blend = sigmoid(margin / _DISCOPOP_TAU)
            return blend * (-margin).exp() - (1 - blend) * right
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5) / beta) ** 2 + ((rejected + 0.5) / beta) ** 2
        case "apo_zero":
            return sigmoid(rejected) - sigmoid(chosen)
        case "apo_down":
            return sigmoid(chosen) - sigmoid(margin)
    return -(1 - flipped) * right - flipped * wrong


def _without_anchor(case: PreferenceCase, policy: _Scored) -> Tensor:
    scores = policy.total if case.objective == "cpo" else policy.total / policy.lengths
    if case.method == "orpo":
        chosen, rejected = (scores - (-scores.exp()).log1p()).chunk(2)
        return policy.chosen_nll(policy.real) - case.beta * logsigmoid(chosen - rejected)
    chosen, rejected = (case.beta * scores).chunk(2)
    losses = _pair_loss(case, chosen - _SIMPO_GAMMA * (case.loss_type == "simpo"), rejected)
    return losses + case.term_weight * policy.chosen_nll(policy.completion)


def _kto(case: PreferenceCase, gains: Tensor, desirable: Any) -> Tensor:
    wanted, unwanted = 1 - sigmoid(case.beta * gains), sigmoid(case.beta * gains)
    return torch.where(gains.new_tensor(desirable) > 0, wanted, case.term_weight * unwanted)


@torch.no_grad()
def _mismatched(
    case: PreferenceCase, model: Any, anchor: Any, tokens: IntArray, prompts: IntArray
) -> Any:
    """KTO's estimate of the divergence, from each prompt with the previous row's completion."""
    rows = np.full((len(tokens), 2 * tokens.shape[1]), PAD)
    for n, length in enumerate(prompts):
        joined = [*tokens[n, :length], *tokens[n - 1, prompts[n - 1] :]]
        rows[n, : len(joined)] = joined
    own, anchors = (_scored(case, each, rows, prompts).total for each in (model, anchor))
    mean = (own - anchors).mean() / case.world_size
    if case.world_size > 1:
        dist.all_reduce(mean)
    return mean.clamp(min=0)


def _grpo(case: PreferenceCase, policy: _Scored, fixed: _Scored, rows: list[int]) -> Tensor:
    """With bounds so wide that no ratio is clipped."""
    groups = case.rewards.reshape(-1, GROUP)
    centred = groups - groups.mean(1, keepdims=True)
    if case.scale_rewards:
        centred = centred / (groups.std(1, ddof=1, keepdims=True) + 1e-4)
    advantages = policy.tokens.new_tensor(centred.reshape(-1, 1)[rows])
    drawn_by = fixed.tokens if case.is_off_policy else policy.tokens.detach()
    ratio, gap = (policy.tokens - drawn_by).exp(), fixed.tokens - policy.tokens
    gate = ratio
    if case.loss_type == "sapo":
        tau = advantages.new_tensor(_SAPO_TAUS)[(advantages > 0).long()]
        gate = sigmoid(tau * (ratio - 1)) * 4 / tau
    each = ratio * case.beta * (gap.exp() - gap - 1) - gate * advantages
    counted = policy.real.new_tensor(case.targets[rows, 1:] != IGNORED_LABEL)
    sums: Tensor = (each * counted).sum(1)
    if case.loss_type == "dr_grpo":
        return sums / int(case.tokens.shape[1])
    return sums / counted.sum(1).clamp(min=1) if case.loss_type in ("", "sapo") else sums
