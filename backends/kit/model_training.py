"""Any real model, handed to a trainer. Hooks record what it does, and twins what it should."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradoracle.backends.kit.language import LanguageModel
from gradoracle.backends.kit.objectives import auxiliary_with_padding, supervised_terms
from gradoracle.backends.kit.preferences import preference_terms
from gradoracle.backends.kit.probe import scheduler_for
from gradoracle.backends.kit.tensors import snapshot, torch_dtype
from gradoracle.backends.kit.twin import Twins
from gradoracle.backends.protocol import Context
from gradoracle.cases import Observation
from gradoracle.cases.model_steps import (
    CLASSES,
    FIRST_NAME,
    LEARNING_RATE,
    PAD,
    ModelCase,
    SamplesCase,
)
from gradoracle.cases.preference_steps import PreferenceCase
from gradoracle.errors import Unsupported

MOST_WEIGHTS = 100_000


@dataclass
class _Microbatch:
    case: Any
    samples: list[int] = field(default_factory=list)
    padding: int = 0
    """How many such tokens the model was given."""

    def terms(self, model: Any, anchor: Any) -> dict[str, Tensor]:
        case, samples = self.case, self.samples
        if isinstance(case, PreferenceCase):
            return preference_terms(case, model, anchor, samples)
        terms = supervised_terms(case, model, samples)
        if case.auxiliary and case.batching in ("flattened", "packed"):
            terms["padded_auxiliary"] = auxiliary_with_padding(case, model, samples, self.padding)
        return terms


class ModelTraining:
    """Train `model` with `optimizer` and `scheduler`, and return `observation()`.

    `loader` gives batches of sample numbers, and `terms` their losses. A trainer may as well
    batch the case's tokens by itself: the samples are read from what the embedding is given.
    """

    def __init__(
        self, case: SamplesCase, context: Context, model: Any = None, anchor: Any = None
    ) -> None:
        model = PlainModel(case, context) if model is None else model
        if (size := sum(each.numel() for each in model.parameters())) > MOST_WEIGHTS:
            raise Unsupported(f"the model has {size:,} weights; the limit is {MOST_WEIGHTS:,}")
        if anchor is None and isinstance(case, PreferenceCase):
            anchor = anchor_for(model, case)
        self.anchor = anchor
        samples: Any = range(case.sample_count)
        self.loader = DataLoader(samples, case.batch_size, drop_last=case.drop_last)
        self._case = case
        self._twins = Twins(case, context, model, anchor)
        self._names = [name for name, each in model.named_parameters() if each.requires_grad]
        self._outputs: dict[str, Any] = {}
        self._windows: list[list[_Microbatch]] = [[]]
        self._batch_is_over = True
        self.restart(model)
        self._start = self._copies()
        self._weights: list[list[Tensor]] = []

    def restart(self, model: nn.Module) -> None:
        """Go on with a new model, optimizer and scheduler, for a trainer to load a checkpoint."""
        self.model: Any = model
        self._trained = [model.get_parameter(name) for name in self._names]
        self.optimizer = torch.optim.SGD(self._trained, lr=LEARNING_RATE)
        self.scheduler = scheduler_for(self.optimizer, self._case.scheduled)
        self.optimizer.register_step_pre_hook(lambda *_: self._weights.append(self._copies()))
        # After the step, since a trainer may run the last backward inside it, as a closure.
        self.optimizer.register_step_post_hook(self._after_update)
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.num_embeddings == self._case.vocabulary:
                module.register_forward_hook(self._on_tokens)
        for parameter in self._trained:
            parameter.register_hook(self._on_backward)

    @property
    def updates(self) -> int:
        """How many the optimizer has made."""
        return len(self._windows) - 1

    def terms(self, samples: Sequence[int] | Tensor, model: Any = None) -> dict[str, Tensor]:
        """`items`, the sum of the samples' losses; and `auxiliary`, if the case has that term."""
        model = self.model if model is None else model
        return _Microbatch(self._case, list(map(int, samples))).terms(model, self.anchor)

    def record(self, output: str, value: Any, update: int | None = None) -> None:
        """Add an output that no hook can see, such as `norm`; by default, of the coming update."""
        update = self.updates if update is None else update
        self._outputs[f"{output}/update{update}"] = snapshot(value)

    def observation(self) -> Observation:
        starts = zip(self._names, self._start, strict=True)
        witnesses: dict[str, Any] = {f"start/{name}": value for name, value in starts}
        for update, window in enumerate(self._windows[:-1]):
            found = self._twins.gradients(self._weights[update], [each.terms for each in window])
            for batch, terms in enumerate(found):
                named = {"samples": window[batch].samples, **terms}.items()
                witnesses |= {f"{name}/update{update}/batch{batch}": value for name, value in named}
        return Observation(self._outputs, {name: snapshot(v) for name, v in witnesses.items()})

    def _on_tokens(self, module: nn.Module, arguments: Any, output: Any) -> None:
        tokens = arguments[0]
        samples = (tokens[tokens >= FIRST_NAME] - FIRST_NAME).tolist()
        # A decoder's input names no sample.
        if samples and torch.is_grad_enabled():
            if self._batch_is_over or not self._windows[-1]:
                self._windows[-1].append(_Microbatch(self._case))
            self._windows[-1][-1].samples += samples
            self._windows[-1][-1].padding += int((tokens == PAD).sum())
            self._batch_is_over = False

    def _on_backward(self, gradient: Tensor) -> None:
        is_paired = isinstance(self._case, PreferenceCase) and self._case.is_paired
        if is_paired and not self._batch_is_over:
            # Both completions of a pair start with its name.
            seen = self._windows[-1][-1].samples
            seen[:] = sorted(seen)[::2]
        self._batch_is_over = True

    def _after_update(self, *_: Any) -> None:
        update = self.updates
        for name, parameter in zip(self._names, self._trained, strict=True):
            self._outputs[f"gradient/update{update}/{name}"] = snapshot(parameter.grad)
            self._outputs[f"weight/update{update}/{name}"] = snapshot(parameter)
        self._windows.append([])

    def _copies(self) -> list[Tensor]:
        return [each.detach().clone() for each in self._trained]


class PlainModel(nn.Module):
    """A model for any task, which is called and answers as those of transformers do."""

    def __init__(self, case: SamplesCase, context: Context) -> None:
        super().__init__()
        self._kind = case.kind
        self.body = LanguageModel(case.vocabulary, 2, 8, 8, 1, gated=False)
        self.body.head = nn.Linear(8, output_width(case))
        randomize(self, case.seed)
        self.to(context.device, torch_dtype(case.weight_dtype))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor | None = None
    ) -> Any:
        logits = self.body(input_ids)
        last = logits[torch.arange(len(logits)), attention_mask.sum(1) - 1]
        if self._kind == "span":
            return SimpleNamespace(start_logits=logits[..., 0], end_logits=logits[..., 1])
        if decoder_input_ids is not None:
            return SimpleNamespace(logits=self.body(decoder_input_ids) + last[:, None])
        # Like a mixture of experts' balance, it is no sum over samples.
        balance = logits[attention_mask > 0].softmax(-1).mean(0).square().sum()
        pooled = self._kind == "classification"
        return SimpleNamespace(logits=last if pooled else logits, aux_loss=balance)


def output_width(case: SamplesCase) -> int:
    """How many logits the model gives, for a token or for a sequence."""
    if not isinstance(case, ModelCase):
        return 1 if case.kind == "classification" else case.vocabulary
    widths = dict.fromkeys(("tagging", "classification", "multilabel"), CLASSES)
    return (widths | {"span": 2, "regression": 1}).get(case.task, case.vocabulary)


@torch.no_grad()
def randomize(model: nn.Module, seed: int) -> None:
    """Weights of a size at which every layer of width 8 has a gradient that can be seen."""
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=random)
        is_gain = parameter.ndim == 1 and "bias" not in name
        parameter.copy_(values / 3 if parameter.ndim > 1 else values / 8 + is_gain)


@torch.no_grad()
def anchor_for(model: nn.Module, case: SamplesCase) -> nn.Module:
    """A frozen model near this one, as a policy's reference is after some training."""
    anchor, random = copy.deepcopy(model), torch.Generator().manual_seed(case.seed + 1)
    for parameter in anchor.requires_grad_(False).parameters():
        parameter.mul_(0.75 + torch.rand(parameter.shape, generator=random).to(parameter) / 2)
    return anchor
