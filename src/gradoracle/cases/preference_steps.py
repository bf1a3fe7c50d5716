"""Training a language model on preferences or rewards. docs/real-models.md has the objectives."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.arrays import IntArray
from gradoracle.cases.facts import Operation
from gradoracle.cases.model_steps import (
    END,
    FLOAT32_SUMS,
    PAD,
    SAMPLES_CHOICES,
    SHORT_WINDOW,
    SamplesCase,
)
from gradoracle.cases.training import STEP_FORMATS

Objective = Literal[
    "dpo",
    "dpo-hinge",
    "dpo-ipo",
    "dpo-sigmoid_norm",
    "dpo-robust",
    "dpo-exo_pair",
    "dpo-udpo",
    "dpo-discopop",
    "dpo-nca_pair",
    "dpo-bco_pair",
    "dpo-sppo_hard",
    "dpo-apo_zero",
    "dpo-apo_down",
    "dpo-aot",
    "dpo-aot_unpaired",
    "kto",
    "kto-apo_zero_unpaired",
    "reward",
    "orpo",
    "cpo",
    "cpo-simpo",
    "cpo-ipo",
    "grpo",
    "grpo-dapo",
    "grpo-bnpo",
    "grpo-dr_grpo",
    "grpo-cispo",
    "grpo-sapo",
    "grpo-luspo",
]
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]

GROUP = 2
"""GRPO's samples 2n and 2n + 1 complete one prompt."""
_TOKEN_MEANS = ("grpo-dapo", "grpo-cispo", "grpo-bnpo")


@dataclass(frozen=True, eq=False, kw_only=True)
class PreferenceCase(SamplesCase):
    """A sample is a prompt, whose labels are ignored, and its chosen or only completion."""

    objective: Objective = "dpo"
    """The method, and after a hyphen any loss type but its first."""
    rejected: IntArray
    """[N, S]. The same prompts with the other completion, for the methods that take pairs."""
    rewards: IntArray
    """[N]. GRPO's reward, a reward model's margin, or above 0 for KTO's desirable samples."""
    beta: float = 0.5
    """β."""
    label_smoothing: float = 0.0
    """ε, the chance that a preference is flipped."""
    term_weight: float = 0.0
    """λ, the weight of the method's further term."""
    divergence: Divergence = "reverse_kl"
    """Of f-DPO, with α = 0.5."""
    tail_weight: float = 1.0
    """Of a completion's tokens past the length of the pair's other one (LD-DPO)."""
    pair_weights: bool = False
    """Whether each pair is weighted by its likelihood (WPO)."""
    temperature: float = 1.0
    """GRPO divides the logits by it."""
    scale_rewards: bool = True
    """Whether GRPO divides a group's advantages by their standard deviation plus 1e-4."""
    generation_batches: int = 0
    """The microbatches for which GRPO draws completions at once, if not K. A divisor of K; or
    all of a single epoch's, which the anchor has then drawn."""
    mask_truncated: bool = False
    """Whether GRPO ignores a completion that lacks token 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = (self.labels.shape, self.rejected.shape, self.rewards.shape)
        if shapes != (self.tokens.shape, self.tokens.shape, self.tokens.shape[:1]):
            raise ValueError("labels and rejected must be [N, S], as tokens is, and rewards [N]")

    @property
    def method(self) -> str:
        return self.objective.partition("-")[0]

    @property
    def loss_type(self) -> str:
        """Empty for the method's first."""
        return self.objective.partition("-")[2]

    @property
    def is_paired(self) -> bool:
        return self.method not in ("kto", "grpo")

    @property
    def prompt_lengths(self) -> IntArray:
        return np.asarray((self.labels != IGNORED_LABEL).argmax(1))

    @property
    def kind(self) -> str:
        if self.auxiliary:
            return "experts"
        return "classification" if self.method == "reward" else "causal"

    @property
    def targets(self) -> IntArray:
        """The labels that count. GRPO's may also be ignored inside a completion."""
        is_dropped = self.mask_truncated & ~(self.tokens == END).any(1, keepdims=True)
        return np.where(is_dropped, IGNORED_LABEL, self.labels)

    @property
    def counted_together(self) -> int:
        return self.generation_batches

    @property
    def is_off_policy(self) -> bool:
        return self.generation_batches > self.microbatches

    @property
    def items(self) -> IntArray:
        tokens = (self.targets != IGNORED_LABEL).sum(1)
        return np.asarray(tokens if self.objective in _TOKEN_MEANS else np.ones_like(tokens))

    @property
    def mean_over(self) -> Literal["window", "rank", "microbatch"]:
        return "window" if self.objective in ("grpo-dapo", "grpo-cispo") else "microbatch"

    def describe(self) -> str:
        return f"{self.objective} with β = {self.beta}, {super().describe()}"

    def trait_table(self) -> dict[str, bool]:
        methods = {name.partition("-")[0] for name in get_args(Objective)} - {"dpo"}
        completions = (self.tokens != PAD).sum(1) - self.prompt_lengths
        adds_up = min(self.microbatches, self.batches_per_epoch) > 1
        return super().trait_table() | {
            "several-generations-in-a-window": 0 < self.generation_batches < self.microbatches,
            "off-policy": self.is_off_policy,
            "truncated-completion-masked": (self.targets != self.labels).any().item(),
            "masked-tokens": ((self.labels != IGNORED_LABEL).sum(1) < completions).any().item(),
            **{name: self.objective == name for name in get_args(Objective) if "-" in name},
            **{name: self.method == name for name in sorted(methods)},
            # Each method scales its own loss, so each must meet a window of several microbatches.
            **{
                f"{name}-accumulated": self.method == name and adds_up
                for name in ("dpo", *sorted(methods))
            },
            "further-term": self.term_weight > 0,
            "other-divergence": self.divergence != "reverse_kl",
            "weighted-tail": self.tail_weight != 1,
            "weighted-pairs": self.pair_weights,
            "temperature": self.temperature != 1,
        }


PREFERENCE_STEPS = Operation(
    name="preference_steps",
    case_type=PreferenceCase,
    choices={
        "objective": get_args(Objective),
        "dpo_with_sft": (False, False, True),
        "divergence": ("reverse_kl", "reverse_kl", *get_args(Divergence)),
        "tail_weight": (1.0, 1.0, 1.0, 0.25),
        "pair_weights": (False, False, False, True),
        **SAMPLES_CHOICES,
    },
    extras={
        "generations": ("each-window", "more-often", "once"),
        "completion_mask": ("none", "truncated", "tokens"),
    },
    conventions={"short_window": SHORT_WINDOW},
    formats=STEP_FORMATS,
    autocast=FLOAT32_SUMS,
)

OPERATIONS = (PREFERENCE_STEPS,)
