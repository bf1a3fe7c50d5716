"""Training any real model. docs/real-models.md specifies the outputs."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from gradoracle.cases.accumulation import IGNORED_LABEL, Epochs
from gradoracle.cases.arrays import IntArray
from gradoracle.cases.facts import Convention, Operation, UnderAutocast
from gradoracle.cases.training import STEP_FORMATS

PAD, END, FIRST_WORD, FIRST_NAME = 0, 1, 2, 8
"""Token FIRST_NAME + n occurs once, in sample n. So any batch shows which samples it holds."""
CLASSES = 3
LEARNING_RATE = 2.0**-6
MOST_SAMPLES, MOST_TOKENS = 256, 32

Task = Literal[
    "causal", "seq2seq", "masked", "tagging", "classification", "regression", "multilabel", "span"
]
Loss = Literal["built-in", "own-mean", "counted"]
Batching = Literal["padded", "flattened", "packed", "rebalanced"]
Interruption = Literal["none", "evaluation", "resume"]


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplesCase(Epochs):
    """What the operations on a real model share."""

    tokens: IntArray
    """[N, S]. A whole row ends with token 1, and is padded with 0. Only row n has token 8 + n."""
    labels: IntArray
    """[N, T], with −100 where there is no target."""
    seed: int = 0
    """Of the model's weights."""
    auxiliary: float = 0.0
    """The coefficient of the model's `aux_loss`, such as a mixture of experts' balance."""
    limit: float = 0.0
    """The gradient is clipped to this 2-norm; 0 for no clipping."""
    interruption: Interruption = "none"
    """An evaluation inside each window, or a new start from a checkpoint of the first update."""

    def __post_init__(self) -> None:
        if not (self.tokens.ndim == self.labels.ndim == 2 and len(self.labels) == len(self.tokens)):
            raise ValueError("tokens and labels must each have one row for each sample")
        if len(self.tokens) > MOST_SAMPLES or self.tokens.shape[1] > MOST_TOKENS:
            raise ValueError(f"the limit is {MOST_SAMPLES} samples of {MOST_TOKENS} tokens")
        if min(self.world_size, self.batch_size, self.microbatches, self.epochs) < 1:
            raise ValueError("world_size, batch_size, microbatches and epochs must be at least 1")
        rows, columns = np.nonzero(self.tokens >= FIRST_NAME)
        names = self.tokens[rows, columns] - FIRST_NAME
        if not rows.tolist() == names.tolist() == list(range(len(self.tokens))):
            raise ValueError(f"row n must hold token {FIRST_NAME} + n once, and no other above 7")

    @property
    def sample_count(self) -> int:
        return len(self.tokens)

    @property
    def vocabulary(self) -> int:
        return FIRST_NAME + self.sample_count

    @property
    def kind(self) -> str:
        """The kind of model that it needs. An option `KIND-model` is drawn only for that kind."""
        raise NotImplementedError

    @property
    def items(self) -> IntArray:
        """For each sample, how many of the terms that the loss is a mean of."""
        raise NotImplementedError

    @property
    def mean_over(self) -> Literal["window", "rank", "microbatch"]:
        """The items that are averaged together. Those means then count alike."""
        raise NotImplementedError

    @property
    def counted_together(self) -> int:
        """If not 0, so many microbatches take the place of the window in `mean_over`."""
        return 0

    @property
    def is_regrouped(self) -> bool:
        """Whether the library decides how many samples a batch holds."""
        return False

    @property
    def window_lengths(self) -> list[int]:
        """Of one epoch, unless samples are regrouped."""
        whole, rest = divmod(self.batches_per_epoch, self.microbatches)
        return [self.microbatches] * whole + [rest] * (rest > 0)

    def trait_table(self) -> dict[str, bool]:
        return super().trait_table() | {
            "unequal-token-counts": len(set((self.labels != IGNORED_LABEL).sum(1))) > 1,
            "auxiliary-term": self.auxiliary > 0,
            "clipped": self.limit > 0,
            "evaluation-inside-window": self.interruption == "evaluation",
            "resumed": self.interruption == "resume",
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelCase(SamplesCase):
    """Supervised training of any model. Each label that is not ignored is one item."""

    task: Task = "causal"
    """What the labels are: see the table of tasks."""
    loss: Loss = "built-in"
    """Who computes it: the library; the user, as the microbatch's own mean; or the user, as a
    sum over the count of items that the trainer supplies."""
    label_smoothing: float = 0.0
    """As for `torch.nn.functional.cross_entropy`."""
    weighted_by_probability: bool = False
    """Whether each token's loss is multiplied by its probability, as a constant (DFT)."""
    average_across_ranks: bool = True
    """Whether the mean is over all ranks' items, and not a mean of each rank's."""
    batching: Batching = "padded"
    """Rows are padded; or joined into one without padding; or packed into rows of up to 2·S
    tokens; or dealt out by their cost. No sample may see another."""

    @property
    def kind(self) -> str:
        if self.auxiliary:
            return "experts"
        if self.batching in ("flattened", "packed"):
            return "packing"
        return "classification" if self.task in ("regression", "multilabel") else self.task

    @property
    def targets(self) -> IntArray:
        """The labels, each at the position that predicts it."""
        if self.task != "causal":
            return self.labels
        return np.pad(self.labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_LABEL)

    @property
    def items(self) -> IntArray:
        return np.asarray((self.targets != IGNORED_LABEL).sum(1))

    @property
    def mean_over(self) -> Literal["window", "rank", "microbatch"]:
        if self.loss == "own-mean":
            return "microbatch"
        return "window" if self.average_across_ranks else "rank"

    @property
    def is_regrouped(self) -> bool:
        return self.batching in ("packed", "rebalanced")

    def describe(self) -> str:
        return f"{self.task}, {self.loss} loss, {super().describe()}, items {self.items.tolist()}"

    def trait_table(self) -> dict[str, bool]:
        counted_first = self.task == "causal" and (self.labels[:, 0] != IGNORED_LABEL).any()
        return super().trait_table() | {
            **{f"{task}-task": self.task == task for task in get_args(Task)[1:]},
            **{f"{loss}-loss": self.loss == loss for loss in get_args(Loss)[1:]},
            **{name: self.batching == name for name in get_args(Batching)[1:]},
            "own-means-in-short-window": self.loss == "own-mean"
            and self.batches_per_epoch % self.microbatches > 0,
            "sequence-without-labels": not self.items.all(),
            "first-label-ignored": self.task == "causal" and not counted_first,
            "mean-of-rank-means": not self.average_across_ranks,
            "label-smoothing": self.label_smoothing > 0,
            "weighted-by-probability": self.weighted_by_probability,
        }


SAMPLES_CHOICES = {
    "auxiliary": (0.0, 0.0, 0.0, 0.0, 0.0, 2.0),
    "clipped": (False, False, False, True),
    "interruption": ("none", "none", "none", "none", "evaluation", "resume"),
}
SHORT_WINDOW = Convention(
    ("divided-by-length", "divided-by-k"),
    {"divided-by-k": "a short window is still divided by K, so its gradient is too small"},
)
FLOAT32_SUMS = UnderAutocast(formats=dict.fromkeys(STEP_FORMATS, "float32"))

MODEL_STEPS = Operation(
    name="model_steps",
    case_type=ModelCase,
    choices={
        "task": ("causal",) * 5 + ("seq2seq", "tagging", "classification", *get_args(Task)[1:]),
        "loss": ("built-in", "built-in", "built-in", "own-mean", "counted"),
        "label_smoothing": (0.0, 0.0, 0.0, 0.0, 0.25),
        "average_across_ranks": (True, True, True, False),
        "unlabelled_sample": (False,) * 5 + (True,),
        **SAMPLES_CHOICES,
    },
    extras={
        "flattened": (False, False, False, True),
        "packed": (False, False, False, True),
        "rebalanced": (False,) * 7 + (True,),
        "weighted_by_probability": (False,) * 5 + (True,),
    },
    conventions={"short_window": SHORT_WINDOW},
    formats=STEP_FORMATS,
    autocast=FLOAT32_SUMS,
)

OPERATIONS = (MODEL_STEPS,)
