"""Cases of the accumulation family. docs/operations/accumulation.md has their outputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import Case, counted
from gradoracle.cases.facts import Convention, Operation, UnderAutocast
from gradoracle.cases.formats import FORMATS, DType
from gradoracle.cases.training import STEP_CHOICES, STEP_FORMATS, StepsCase
from gradoracle.cases.window import RARELY, WORK_EXTRAS, Place, WindowCase

IGNORED_LABEL = -100


def rate_multiplier(scheduler_steps: int) -> float:
    """The schedule of every scheduled case. Each count gives another rate, and none is small."""
    return 1 + scheduler_steps / 4


@dataclass(frozen=True, kw_only=True)
class RunOut:
    """From `window` on, the last rank has no data, and shows only its final weights. It still
    counts in the mean over ranks if `counted`."""

    window: int
    counted: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class AccumulationCase(WindowCase, StepsCase):
    """Each window ends with a sync and an update. The last window may be short."""

    early_syncs: tuple[int, ...] = ()
    """Positions within a window at which gradients are synced as well."""
    inspect: bool = False
    """Whether gradients are read after each backward. Reading can change a library's path."""
    scheduled: bool = False
    """Whether the learning rate follows the schedule lr · (1 + steps / 4)."""
    accumulation_dtype: DType | None = None
    """In which microbatches are summed; None leaves it to the library."""
    communication_dtype: DType | None = None
    """In which gradients travel between ranks; None leaves it to the library."""
    sum_over_ranks: bool = False
    """Whether the ranks' gradients are summed, and not averaged."""
    shares: tuple[float, ...] = (1.0,)
    """A microbatch goes through in parts, whose losses are these shares of its loss."""
    one_forward: bool = False
    """Whether the parts are backward calls on one graph, and not physical batches."""
    run_out: RunOut | None = None
    """A rank whose data ends early."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(self.shares) != 1 or min(self.shares) <= 0:
            raise ValueError(f"shares must be positive and add up to 1, not {self.shares}")
        if self.run_out and not (
            self.world_size > 1 and 0 < self.run_out.window < len(self.windows)
        ):
            raise ValueError("run_out needs several ranks, and a window after the first")
        if self.run_out and (self.early_syncs or self.interruptions):
            raise ValueError("run_out allows no early sync or interruption: those need every rank")

    def places(self) -> list[list[Place]]:
        return [[(step, n) for n in range(len(window))] for step, window in enumerate(self.windows)]

    def extra_fields(self) -> tuple[str, ...]:
        return (*super().extra_fields(), "shares", "one_forward", "run_out")

    def describe(self) -> str:
        parts = "backward calls" if self.one_forward else "physical batches"
        split = f", each microbatch in {len(self.shares)} {parts}" * (len(self.shares) > 1)
        if self.run_out:
            split += f", the last rank without data from window {self.run_out.window}"
        return super().describe() + split + self.work_in_words()

    def syncs(self, position: int, window_length: int) -> bool:
        return position == window_length - 1 or position in self.early_syncs

    def trait_table(self) -> dict[str, bool]:
        traits = super().trait_table()
        if self.dtype in ("bfloat16", "float16"):
            traits["wide-sum-is-visible"] = self._shows_a_wide_sum()
        if len(self.shares) > 1:
            traits["several-backwards" if self.one_forward else "physical-batches"] = True
        if self.run_out:
            traits |= {"uneven-inputs": True, "mean-over-active-ranks": not self.run_out.counted}
        traits["accumulation"] |= len(self.shares) > 1 or bool(self.count_change)
        last = len(self.windows) - 1
        return traits | {
            **self.work_traits(),
            "five-or-more-microbatches": self.microbatches > 4,
            "short-last-window": len(self.windows[last]) < self.microbatches_in(last),
            "early-sync": bool(self.early_syncs),
            "inspected": self.inspect,
            "scheduled": self.scheduled,
            "float32-accumulation": self.accumulation_dtype == "float32",
            "float32-communication": self.communication_dtype == "float32",
            "bfloat16-communication": self.communication_dtype == "bfloat16",
            "float16-communication": self.communication_dtype == "float16",
            "sum-over-ranks": self.sum_over_ranks,
        }

    def _shows_a_wide_sum(self) -> bool:
        """Whether a sum that the dtype cannot hold is read, with no other rounding to hide it."""
        wide = self.accumulation_dtype == self.communication_dtype == "float32"
        if not (wide and self.inspect and self.microbatches in (2, 4, 8)):
            return False
        columns = zip(*(microbatch[0] for microbatch in self.windows[0]), strict=True)
        sums = (np.sum([g for g in column if g is not None], axis=0) for column in columns)
        return any((FORMATS[self.dtype].round(total) != total).any() for total in sums)


@dataclass(frozen=True, eq=False, kw_only=True)
class Epochs(Case):
    """A loop in which the library shards the data and decides when to update."""

    world_size: int
    """W, the number of ranks."""
    batch_size: int
    """For each rank."""
    microbatches: int
    """K, the batches in a window."""
    epochs: int = 1
    """How many."""
    drop_last: bool = False
    """Whether a last batch that is not full is dropped."""
    scheduled: bool = False
    """Whether the learning rate follows the schedule lr · (1 + steps / 4)."""

    @property
    def sample_count(self) -> int:
        raise NotImplementedError

    @property
    def batches_per_epoch(self) -> int:
        full, rest = divmod(self.sample_count, self.batch_size * self.world_size)
        return full + (rest > 0 and not self.drop_last)

    def describe(self) -> str:
        samples = f"{counted(self.sample_count, 'sample')} in batches of {self.batch_size}"
        return f"{samples}, K = {self.microbatches}, {counted(self.epochs, 'epoch')}"

    def trait_table(self) -> dict[str, bool]:
        return {
            "accumulation": self.microbatches > 1,
            "three-or-more-microbatches": self.microbatches > 2,
            "several-epochs": self.epochs > 1,
            "several-windows": self.batches_per_epoch > self.microbatches,
            "short-last-window": self.batches_per_epoch % self.microbatches > 0,
            "uneven-data": self.sample_count % (self.batch_size * self.world_size) > 0,
            "drop-last": self.drop_last,
            "scheduled": self.scheduled,
        }

    def factors(self) -> dict[str, float]:
        return {
            "the number of ranks": self.world_size,
            "the number of microbatches": self.microbatches,
        }


_Epochs = Epochs  # Its name in release 0.1.


@dataclass(frozen=True, kw_only=True)
class InnerLoop:
    """A pass over another prepared loader, such as an evaluation, after one batch of each epoch."""

    after_batch: int
    ending: Literal["exhausted", "abandoned"]


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderCase(WindowCase, Epochs):
    samples: Array
    """[N, P]. A batch's gradient is the sum of its rows."""
    sync_each_batch: bool = False
    """Whether every backward syncs."""
    sync_at_epoch_end: bool = True
    """Whether an epoch's last batch ends a window."""
    even_batches: bool = True
    """Whether the last batch is padded with repeats."""
    inner_loop: InnerLoop | None = None
    """It must have no effect."""
    abandon_after: int | None = None
    """The first epoch is left with `break` after this batch."""

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    def places(self) -> list[list[Place]]:
        """The last window is the one that training leaves unfinished. It may be empty."""
        windows: list[list[Place]] = [[]]
        for epoch, length in enumerate(self.epoch_lengths):
            for batch in range(length):
                windows[-1].append((epoch, batch))
                ends_epoch = self.sync_at_epoch_end and batch == self.batches_per_epoch - 1
                if ends_epoch or len(windows[-1]) == self.microbatches_in(len(windows) - 1):
                    windows.append([])
        return windows

    @property
    def epoch_lengths(self) -> list[int]:
        first = self.batches_per_epoch if self.abandon_after is None else self.abandon_after + 1
        return [first] + [self.batches_per_epoch] * (self.epochs - 1)

    def describe(self) -> str:
        return super().describe() + self.work_in_words()

    def trait_table(self) -> dict[str, bool]:
        ending = self.inner_loop.ending if self.inner_loop else None
        traits = super().trait_table() | self.work_traits()
        if self.count_change:
            lengths = [(len(w), self.microbatches_in(n)) for n, w in enumerate(self.places()[:-1])]
            traits["accumulation"] = True
            traits["short-last-window"] = any(length < count for length, count in lengths)
        return traits | {
            "sync-each-batch": self.sync_each_batch,
            "windows-span-epochs": not self.sync_at_epoch_end,
            "no-padding": not self.even_batches,
            "nested-loader": ending == "exhausted",
            "abandoned-inner-loader": ending == "abandoned",
            "abandoned-epoch": self.abandon_after is not None,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenCase(Epochs):
    """A causal language model whose head starts at zero. Position s predicts label s + 1."""

    tokens: IntArray
    """[N, S]. The first token of each sequence is its row number."""
    labels: IntArray
    """[N, S], with −100 where there is no target."""
    vocabulary: int
    """Its size."""
    average_across_ranks: bool = True
    """Whether the mean is over all ranks' tokens, and not a mean of each rank's."""
    label_smoothing: float = 0.0
    """As for `torch.nn.functional.cross_entropy`."""

    @property
    def sample_count(self) -> int:
        return len(self.tokens)

    def describe(self) -> str:
        counts = (self.labels[:, 1:] != IGNORED_LABEL).sum(1).tolist()
        return f"{super().describe()}, {self.tokens.shape[1]} tokens each, targets {counts}"

    def trait_table(self) -> dict[str, bool]:
        counts = (self.labels[:, 1:] != IGNORED_LABEL).sum(1)
        traits = super().trait_table()
        whole = traits["accumulation"] and not traits["short-last-window"]
        return traits | {
            "unequal-token-counts": len(set(counts)) > 1,
            "unequal-counts-in-whole-windows": whole and len(set(counts)) > 1,
            "sequence-without-labels": bool((counts == 0).any()),
            "first-label-ignored": bool((self.labels[:, 0] == IGNORED_LABEL).all()),
            "mean-of-rank-means": not self.average_across_ranks,
            "label-smoothing": self.label_smoothing > 0,
        }


_CONVENTIONS = {
    "short_window": Convention(
        ("divided-by-k", "divided-by-length"),
        {"divided-by-k": "a short window is still divided by K, so its gradient is too small"},
    ),
    "scheduler_steps": Convention(
        ("one-per-update", "one-per-rank"),
        {"one-per-rank": "the scheduler advances once for each rank at every update"},
    ),
}

ACCUMULATE = Operation(
    name="accumulate",
    case_type=AccumulationCase,
    choices={
        **STEP_CHOICES,
        "early_sync": (False, False, True),
        "short_window": (False, False, False, True),
        "accumulation_dtype": (None, None, "float32"),
        "communication_dtype": (None, None, None, "float32", "float32", "bfloat16", "float16"),
        "sum_over_ranks": (False,) * 5 + (True,),
    },
    extras=WORK_EXTRAS
    | dict.fromkeys(("physical_batches", "several_backwards", "uneven_inputs"), RARELY),
    conventions=_CONVENTIONS | {"accumulates_in": Convention(("own", "communication"))},
    formats=STEP_FORMATS,
)
ACCUMULATE_OVER_LOADER = Operation(
    name="accumulate_over_loader",
    case_type=LoaderCase,
    choices={
        "sync_each_batch": (False, True),
        "sync_at_epoch_end": (True,) * 4 + (False,),
        "even_batches": (True, True, False),
        "inner_loop": (False, False, True),
        "abandoned_epoch": RARELY,
    },
    extras=WORK_EXTRAS | {"count_change_in_epoch": (False, True)},
    conventions=_CONVENTIONS,
    formats=STEP_FORMATS,
)
TOKEN_MEAN = Operation(
    name="token_mean",
    case_type=TokenCase,
    formats={**STEP_FORMATS, "loss": "float32"},
    autocast=UnderAutocast(formats=dict.fromkeys(STEP_FORMATS, "float32")),
)

OPERATIONS = (ACCUMULATE, ACCUMULATE_OVER_LOADER, TOKEN_MEAN)
