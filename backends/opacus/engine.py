"""Training through `PrivacyEngine.make_private`, on one rank or several, with the noise off."""

from collections.abc import Iterator
from functools import partial
from inspect import signature
from typing import Any

import opacus
import torch
from opacus import optimizers
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.schedulers import ExponentialGradClip
from opacus.utils import fast_gradient_clipping_utils as two_passes
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from gradoracle.backends import Context
from gradoracle.backends.kit.private import PrivateNetwork
from gradoracle.backends.kit.releases import require
from gradoracle.backends.kit.tensors import snapshot
from gradoracle.backends.opacus import losses, release
from gradoracle.cases.private_steps import PrivateStepsCase
from gradoracle.errors import Unsupported

HAS_BARE_HOOKS = "wrap_model" in signature(opacus.PrivacyEngine.make_private).parameters
_FAINT = 1e-30


class PrivateTraining:
    """With each example's gradient in memory: the modes `hooks`, `functorch` and `ew`."""

    def __init__(self, case: PrivateStepsCase, context: Context) -> None:
        self.case, self.context = case, context
        if self.mode() == "ew" and "empty-batch" in case.traits:
            raise Unsupported("expanded weights refuse an empty batch")
        self.network = PrivateNetwork(case, context)
        module = self.distributed() if context.world_size > 1 else self.network
        # With a rate of 0 the weights stay as they are, which the operation asks for.
        self._inner = torch.optim.SGD(self.network.trained.values(), lr=0.0)
        self._received: list[dict[str, Any]] = []
        self._inner.register_step_pre_hook(self._receive)
        own = [list(step[context.rank]) for step in case.batches]
        examples: Any = range(len(case.inputs))
        self.loader: Any = DataLoader(examples, batch_sampler=own, collate_fn=list)
        self.model, self.optimizer = self.make_private(module, self._inner)
        if getattr(self.optimizer, "world_size", 1) != context.world_size:
            raise RuntimeError(f"Opacus made a {type(self.optimizer).__name__} on several ranks")

    @classmethod
    def run(cls, case: PrivateStepsCase, context: Context) -> dict[str, Any]:
        return cls(case, context).train()

    def train(self) -> dict[str, Any]:
        case, decay = self.case, self.case.limit_decay
        outputs: dict[str, Any] = {}
        scheduler = ExponentialGradClip(self.optimizer, gamma=decay) if decay != 1 else None
        passes = self._physical_batches()
        for step, batches in enumerate(case.batches):
            for _ in case.parts(batches[self.context.rank]):
                self._take_pass(*self.network.batch(next(passes)))
                self._other_work()
            received, self._received = self._received, []
            outputs[f"updates/step{step}"] = len(received)
            for name, gradient in received[-1].items() if received else ():
                outputs[f"grad/step{step}/{name}"] = gradient
            if case.adaptation:
                outputs[f"limit/step{step}"] = float(self.optimizer.max_grad_norm)
            if scheduler:
                scheduler.step()
        return outputs

    def distributed(self) -> Any:
        case = self.case
        # DDP's own reduction makes each rank wait for the others in every backward pass.
        in_step = all(len({len(case.parts(own)) for own in step}) == 1 for step in case.batches)
        needs_ddp = release.PER_LAYER_NEEDS_DDP and case.per_layer and self.mode() == "hooks"
        require(in_step or not needs_ddp, "per-layer clipping on ranks with unequal passes")
        if (needs_ddp or case.options.get("torch_ddp")) and in_step and self.mode() != "ew":
            return DistributedDataParallel(self.network)
        return DifferentiallyPrivateDistributedDataParallel(self.network)

    def mode(self) -> Any:
        mode = self.case.options.get("grad_sample_mode", "hooks")
        # `make_private` refuses that pair. The two modes differ in the module alone.
        refused = mode == "functorch" and self.case.per_layer and self.context.world_size > 1
        return "hooks" if refused else mode

    def make_private(self, module: Any, optimizer: Any) -> tuple[Any, Any]:
        model, private, self.loader = self.through_engine(module, optimizer, **self._clipping())
        return model, private

    def through_engine(
        self, module: Any, optimizer: Any, engine: Any = opacus.PrivacyEngine, **settings: Any
    ) -> tuple[Any, ...]:
        case = self.case
        bare = HAS_BARE_HOOKS and case.options.get("wrap_model") is False and self.mode() != "ew"
        # Where 0 would raise, the noise is turned off afterwards, as a noise scheduler does.
        noise = _FAINT if case.adaptation and not release.ADAPTS_WITHOUT_NOISE else 0.0
        model, private, *others = engine().make_private(
            module=module,
            optimizer=optimizer,
            data_loader=self.loader,
            noise_multiplier=noise,
            max_grad_norm=list(case.limits) if case.per_layer else case.limits[0],
            loss_reduction=case.reduction,
            poisson_sampling=False,
            grad_sample_mode=self.mode(),
            **settings | ({"wrap_model": False} if bare else {}),
        )
        if noise:
            private.noise_multiplier = 0.0
        return module if bare else model, private, *others

    def backward(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        each = self.network.losses(logits, labels)
        torch.autograd.backward(each.mean() if self.case.reduction == "mean" else each.sum())

    def _clipping(self) -> dict[str, Any]:
        if not (rule := self.case.adaptation):
            return {"clipping": "per_layer" if self.case.per_layer else "flat"}
        return {
            "clipping": "adaptive",
            "target_unclipped_quantile": rule.quantile,
            "clipbound_learning_rate": rule.rate,
            "min_clipbound": rule.lowest,
            "max_clipbound": rule.highest,
            "unclipped_num_std": _FAINT,  # It refuses 0.
        }

    def _physical_batches(self) -> Iterator[Any]:
        case, size = self.case, self.case.physical_batch_size
        if size and case.options.get("split_by") != "signal_skip_step":
            given = {"data_loader": self.loader, "optimizer": self.optimizer}
            with BatchMemoryManager(**given, max_physical_batch_size=size) as loader:
                yield from loader
            return
        for batch in self.loader:
            *earlier, last = case.parts(tuple(batch))
            for part in earlier:
                self.optimizer.signal_skip_step(True)
                yield part
            yield last

    def _take_pass(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        clearing = self.case.options.get("zero_grad", "before")
        if clearing == "before":
            self.optimizer.zero_grad()
        if self.case.options.get("closure"):
            self.optimizer.step(lambda: self.backward(self.model(inputs), labels))
        else:
            self.backward(self.model(inputs), labels)
            self.optimizer.step()
        if clearing != "before":
            self.optimizer.zero_grad(set_to_none=clearing == "to-none")

    def _other_work(self) -> None:
        """What users do between two passes, and so also inside a batch that is split."""
        work = self.case.options.get("between_passes")
        if work == "state_dict":
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        elif work:
            if self.mode() == "ew":
                self.optimizer.zero_grad()  # It refuses any forward while it holds gradients.
            self.model.train(work == "no_grad")
            # DDP would wait for the backward of a pass that keeps its graph.
            with torch.set_grad_enabled(work == "eval" and self.context.world_size == 1):
                self.model(self.network.batch([0])[0])
            self.model.train()

    def _receive(self, *_: Any) -> None:
        self._received.append({name: snapshot(w.grad) for name, w in self.network.trained.items()})


class GhostTraining(PrivateTraining):
    """Two backward passes: one for each example's norm, and one of the reweighted loss."""

    def mode(self) -> Any:
        return "ghost"

    def make_private(self, module: Any, optimizer: Any, **settings: Any) -> tuple[Any, Any]:
        if not losses.WRAPS_LOSS:
            return self._without_engine(module, optimizer)
        case = self.case
        plain = self.network.criterion(
            reduction=case.reduction, ignore_index=losses.ignore_index(case)
        )
        made = self.through_engine(module, optimizer, criterion=plain, **settings)
        model, private, self._criterion, self.loader = made
        return model, private

    def backward(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        if losses.WRAPS_LOSS:
            losses.criterion_loss(self._criterion, logits, labels, self.case).backward()
        else:
            each = self.network.losses(logits, labels)
            two_passes.double_backward(self.model, self.optimizer, each)

    def _without_engine(self, module: Any, optimizer: Any) -> tuple[Any, Any]:
        case, ranks = self.case, self.context.world_size
        kind = optimizers.get_optimizer_class("ghost", ranks > 1)
        private = partial(kind, optimizer, noise_multiplier=0.0, loss_reduction=case.reduction)
        return (
            GradSampleModuleFastGradientClipping(module, max_grad_norm=case.limits[0]),
            private(
                max_grad_norm=case.limits[0], expected_batch_size=case.expected_batch_size / ranks
            ),
        )
