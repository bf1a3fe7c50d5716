"""Cases that train a real model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import (
    CLASSES,
    END,
    FIRST_NAME,
    FIRST_WORD,
    PAD,
    ModelCase,
    SamplesCase,
)
from gradoracle.cases.preference_steps import GROUP, PreferenceCase
from gradoracle.strategies.space import Space, between, pick, sometimes

CaseT = TypeVar("CaseT", bound=SamplesCase)

_OF_A_MARGIN = ("", "hinge", "robust", "exo_pair", "udpo", "discopop")
"""DPO's losses that see only the difference of a pair's scores, and so take any divergence.

No paper says whether a length divides before or after it, so such losses are not among them.
"""
_POOLED = ("grpo-dapo", "grpo-cispo")
_SORTED = ("aot", "aot_unpaired")
# A rounding can cross a kink or swap a sorted pair, which in 16 bits is likely enough to happen.
_NOT_SMOOTH = ("dpo-hinge", "dpo-aot", "dpo-aot_unpaired")


@st.composite
def model_cases(draw: st.DrawFn, space: Space) -> ModelCase:
    task, loss = space.choose(draw, "task"), space.choose(draw, "loss")
    auxiliary = 0.0
    if "causal" in space.choices["task"] and "built-in" in space.choices["loss"]:
        # Drawn on its own: as one choice among a causal model's, it would be too rare.
        auxiliary = space.choose(draw, "auxiliary")
    if auxiliary:
        task, loss = "causal", "built-in"
    built_in = loss == "built-in"
    offered = ("rebalanced",) + ("flattened", "packed") * (task == "causal")
    drawn = [name for name in offered if built_in and space.choose(draw, name)]
    batching = drawn[-1] if drawn else "padded"
    # Only a microbatch's own mean is divided by the window's length, so it gets more short ones.
    short_in = 2 if loss == "own-mean" else 3
    count, loop = _draw_loop(draw, space, whole_windows=batching == "rebalanced", short_in=short_in)
    if batching == "packed":
        # About three samples share a row, and the number of updates is the library's.
        count, loop = count * 2, loop | {"epochs": 1, "drop_last": False, "interruption": "none"}
    random = np.random.default_rng(loop["seed"])
    tokens = _sequences(random, [[FIRST_NAME + n] for n in range(count)], between(draw, 1, 5))
    labels = _labels(draw, random, task, tokens)
    can_ignore = task not in ("regression", "multilabel", "span") and loss != "own-mean"
    if can_ignore and count > 2 and space.choose(draw, "unlabelled_sample"):
        labels[between(draw, 0, count - 1)] = IGNORED_LABEL
    can_smooth = task not in ("regression", "multilabel", "span")
    by_probability = task == "causal" and space.choose(draw, "weighted_by_probability")
    case = ModelCase(
        **loop,
        tokens=tokens,
        labels=labels,
        task=task,
        loss=loss,
        auxiliary=auxiliary,
        label_smoothing=space.choose(draw, "label_smoothing") * (can_smooth and not by_probability),
        weighted_by_probability=by_probability,
        average_across_ranks=space.choose(draw, "average_across_ranks"),
        batching=batching,  # type: ignore[arg-type]
    )
    # A loss of the user's own runs the same code of the library, whatever the model.
    return _with_options(draw, space, case, None if built_in else 2)


@st.composite
def preference_cases(draw: st.DrawFn, space: Space) -> PreferenceCase:
    objectives = [str(each) for each in space.choices["objective"]]
    if space.dtype != "float32":
        objectives = [each for each in objectives if each not in _NOT_SMOOTH] or objectives
    # The method first, or those with few loss types would be rare.
    methods = list(dict.fromkeys(each.partition("-")[0] for each in objectives))
    method = pick(draw, methods + [each for each in methods if each in ("dpo", "grpo")] * 2)
    own = [each for each in objectives if each.startswith(method)]
    # These divide by a count over several microbatches, which leaves the most to get wrong.
    objective: Any = pick(draw, own + [each for each in own if each in _POOLED] * 2)
    loss_type, dpo, grpo = objective.partition("-")[2], method == "dpo", method == "grpo"
    # These compare the samples of a batch with each other.
    within_batch = grpo or method == "kto" or loss_type in _SORTED
    count, loop = _draw_loop(draw, space, whole_batches=within_batch, whole_windows=grpo)
    random = np.random.default_rng(loop["seed"])
    prompts = [_words(random, 3) for _ in range(count)]
    names = [[FIRST_NAME + n] for n in range(count)]
    if grpo:
        prompts = [prompts[n - n % GROUP] for n in range(count)]
        starts = [prompt + name for prompt, name in zip(prompts, names, strict=True)]
    else:
        starts = prompts = [name + p[1:] for name, p in zip(names, prompts, strict=True)]
    longest = between(draw, 1, 3)
    tokens, rejected = np.split(_sequences(random, starts * 2, longest), 2)
    for chosen, other, start in zip(tokens, rejected, map(len, starts), strict=True):
        # A shared first word would count as part of the prompt, in some libraries.
        if chosen[start] == other[start]:
            other[start] = FIRST_WORD + (chosen[start] == FIRST_WORD)
    in_prompt = np.arange(tokens.shape[1]) < np.array([[len(prompt)] for prompt in prompts])
    further = space.choose(draw, "dpo_with_sft") if dpo else method == "kto" or sometimes(draw)
    takes_divergence = dpo and loss_type in _OF_A_MARGIN
    flips = loss_type in ("robust", "exo_pair", "udpo", *_SORTED) or objective == "cpo"
    case = PreferenceCase(
        **loop,
        objective=objective,
        tokens=tokens,
        labels=np.where(in_prompt | (tokens == PAD), IGNORED_LABEL, tokens),
        rejected=rejected,
        rewards=random.permutation(count) - count // 2,
        auxiliary=space.choose(draw, "auxiliary") * (method != "reward"),
        beta=pick(draw, (0.0, 0.5) if grpo else (0.5, 0.125)),
        label_smoothing=0.25 * flips,
        term_weight=0.5 * (further and method not in ("orpo", "grpo")),
        divergence=space.choose(draw, "divergence") if takes_divergence else "reverse_kl",
        tail_weight=space.choose(draw, "tail_weight") if dpo else 1.0,
        pair_weights=dpo and loss_type not in _SORTED and space.choose(draw, "pair_weights"),
        temperature=pick(draw, (1.0, 2.0)) if grpo else 1.0,
        scale_rewards=not (grpo and sometimes(draw)),
    )
    if grpo:
        case = _masked(draw, space, random, _regenerated(draw, space, case))
    return _with_options(draw, space, case)


def _regenerated(draw: st.DrawFn, space: Space, case: PreferenceCase) -> PreferenceCase:
    when, batches = space.choose(draw, "generations"), case.batches_per_epoch
    if when == "each-window" or batches == 1:
        return case
    if when == "more-often" and case.microbatches > 1:
        return replace(case, generation_batches=1)
    # A new start would draw the completions again.
    interruption = "none" if case.interruption == "resume" else case.interruption
    microbatches = case.microbatches if batches > case.microbatches else 1
    return replace(
        case,
        generation_batches=batches,
        microbatches=microbatches,
        epochs=1,
        interruption=interruption,
    )


def _masked(
    draw: st.DrawFn, space: Space, random: np.random.Generator, case: PreferenceCase
) -> PreferenceCase:
    mask, tokens, labels = space.choose(draw, "completion_mask"), case.tokens, case.labels
    if mask == "tokens":
        is_given = (random.random(tokens.shape) < 0.5) & (tokens < FIRST_NAME)
        return replace(case, labels=np.where(is_given, IGNORED_LABEL, labels))
    if mask == "none":
        return case
    cut = (tokens == END) & (np.arange(len(tokens)) % 3 == 0)[:, None]
    tokens, labels = (np.where(cut, FIRST_WORD, each) for each in (tokens, labels))
    # Whether an ignored completion counts in the auxiliary loss is open.
    return replace(case, tokens=tokens, labels=labels, mask_truncated=True, auxiliary=0.0)


def _draw_loop(
    draw: st.DrawFn,
    space: Space,
    *,
    whole_batches: bool = False,
    whole_windows: bool = False,
    short_in: int = 3,
) -> tuple[int, dict[str, Any]]:
    """The number of samples, and the fields that say how they are gone through."""
    batch_size = 2 if whole_batches else between(draw, 1, 2)
    full_size = batch_size * space.world_size
    microbatches = pick(draw, (1, 2, 2, 2, 2, 2, 3, 3))
    batches = microbatches * pick(draw, (1, 1, 2) if microbatches < 3 else (1,))
    if microbatches > 1 and not whole_windows and sometimes(draw, short_in):
        batches = microbatches * (not sometimes(draw, 4)) + between(draw, 1, microbatches - 1)
    epochs = 1 + (batches <= 3 and sometimes(draw, 4))
    interruption = space.choose(draw, "interruption")
    if interruption == "resume" and batches <= microbatches:
        epochs = 2
    uneven = not (whole_batches or whole_windows) and batches > 1 and sometimes(draw, 3)
    missing = between(draw, 0, full_size - 1) if uneven else 0
    return batches * full_size - missing, {
        "dtype": space.dtype,
        "world_size": space.world_size,
        "batch_size": batch_size,
        "microbatches": microbatches,
        "epochs": epochs,
        "drop_last": missing > 0 and interruption != "resume" and sometimes(draw, 3),
        "scheduled": sometimes(draw, 3),
        "seed": between(draw, 0, 2**16 - 1),
        # Far below most gradients' norms, among them, and far above.
        "limit": pick(draw, (0.125, 2.0, 64.0)) if space.choose(draw, "clipped") else 0.0,
        "interruption": interruption,
    }


def _with_options(draw: st.DrawFn, space: Space, case: CaseT, models: int | None = None) -> CaseT:
    own = f"{case.kind}-model"
    options = {
        name: pick(draw, values[:models] if name == own else values)
        for name, values in space.options.items()
        if name == own or not name.endswith("-model")
    }
    return replace(case, options=options)


def _words(random: np.random.Generator, most: int) -> list[int]:
    return list(random.integers(FIRST_WORD, FIRST_NAME, random.integers(1, most + 1)))


def _sequences(random: np.random.Generator, starts: Sequence[list[int]], most: int) -> IntArray:
    """Each start, followed by up to `most` words and the end."""
    rows = [[*start, *_words(random, most), END] for start in starts]
    return np.array([row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows])


def _labels(draw: st.DrawFn, random: np.random.Generator, task: str, tokens: IntArray) -> IntArray:
    count, lengths = len(tokens), (tokens != PAD).sum(1, keepdims=True)
    match task:
        case "classification" | "regression":
            return random.integers(0, CLASSES, (count, 1))
        case "multilabel":
            return random.integers(0, 2, (count, CLASSES))
        case "span":
            return np.sort(random.integers(0, lengths, (count, 2)))
        case "seq2seq":
            answers = _sequences(random, [[]] * count, 4)
            return np.where(answers == PAD, IGNORED_LABEL, answers)
    labels = random.integers(0, CLASSES, tokens.shape) if task == "tagging" else tokens
    positions = np.arange(tokens.shape[1])
    ignored = positions >= lengths
    match pick(draw, ("none", "none", "prompts", "scattered")):
        case "prompts":
            ignored |= positions < random.integers(1, lengths)
        case "scattered":
            ignored |= (random.random(tokens.shape) < 0.5) & (tokens != END)
    return np.where(ignored, IGNORED_LABEL, labels)
