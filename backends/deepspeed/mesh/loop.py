"""Training steps of an engine on a mesh. Each layout says how its model is built."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import _set_pg_timeout

from gradoracle.backends import Context
from gradoracle.backends.deepspeed import engine as engines
from gradoracle.backends.deepspeed.engine import deepspeed
from gradoracle.backends.deepspeed.mesh.groups import REUSED_NOTE, own_groups
from gradoracle.backends.deepspeed.options import ABSENT
from gradoracle.backends.deepspeed.settings import write_settings
from gradoracle.backends.deepspeed.steps import SgdAsFusedAdam, loss_scale_of, step_config
from gradoracle.backends.kit.mesh_steps import MeshLoop, Named
from gradoracle.backends.kit.tensors import snapshot
from gradoracle.cases import Observation
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.errors import Unsupported

_PATIENCE = timedelta(seconds=5)


class EngineLoop(MeshLoop):
    """The engine clips inside its step, so the gradient is read just before that."""

    refusals: ClassVar[tuple[str, ...]] = ()
    """Words of the checks by which DeepSpeed turns a case down."""

    def __init__(self, case: MeshStepsCase, context: Context) -> None:
        self.engine: Any = None
        self.trained: dict[str, Any] = {}
        self.witnesses: dict[str, Any] = {}
        self.cleanup = ExitStack()
        super().__init__(case, context)

    @classmethod
    def observe(cls, case: MeshStepsCase, context: Context) -> Observation:
        with own_groups():
            try:
                return cls(case, context).run()
            except (AssertionError, ValueError) as error:
                if not any(words in str(error) for words in cls.refusals):
                    raise
                refusal = Unsupported(f"DeepSpeed refuses it: {error}")
        raise refusal

    def build(self) -> None:
        self.notes = (*engines.notes(self.case.dtype), REUSED_NOTE)
        model = self.model()
        self.engine = self.start(model, self.config())
        self.confirm()
        self.plant_overflow(self.trained)

    def model(self) -> nn.Module:
        """It sets `trained`."""
        self.stages = self.plain_stages()
        self.trained = self.stages[0].trained()
        model: nn.Module = self.stages[0]
        return model

    def config(self) -> dict[str, Any]:
        config = step_config(self.case, self.context)
        # `check-config` passes further settings. Stages 2 and 3 may have had prescaling turned off.
        further = self.case.options.keys() - config.keys() - ABSENT
        write_settings(config, {name: self.case.options[name] for name in further})
        config["gradient_clipping"] = self.case.limit if self.case.clip == "norm" else 0.0
        return config

    def start(self, model: nn.Module, config: dict[str, Any], **arguments: Any) -> Any:
        running = engines.running_engine(model, self.make_optimizer, config, **arguments)
        return self.cleanup.enter_context(running)

    def make_optimizer(self, _: object) -> Any:
        """The engine calls it once the model is sharded."""
        groups = self.groups(self.trained) or [{"params": []}]
        return (SgdAsFusedAdam if self.case.options.get("fused_adam") else torch.optim.SGD)(groups)

    def confirm(self) -> None:
        """Raise unless the engine has taken on the case's mesh."""
        raise NotImplementedError

    def run(self) -> Observation:
        seen = super().run()
        self.cleanup.close()
        return Observation(seen.outputs, {**seen.witnesses, **self.witnesses}, seen.notes)

    def take_step(self) -> dict[str, Any]:
        skipped_before = self.engine.skipped_steps
        self.witnesses[f"loss_scale/step{self.step_index}"] = loss_scale_of(self.engine)
        seen = self.train()
        if self.case.clip == "norm":
            seen["norm"] = self.engine.get_global_grad_norm()
        return seen | {"skipped": self.engine.skipped_steps > skipped_before}

    def train(self) -> dict[str, Any]:
        """One step. It returns the loss and the gradient."""
        losses = []
        for index, (inputs, labels) in enumerate(self.batches()):
            if index:
                self.engine.step()
            losses.append(self.forward(inputs, labels, index))
            self.engine.backward(losses[-1], scale_wrt_gas=self.case.reduction != "sum")
        seen = {"loss": losses, "gradient": self.gradients()}
        with self.limited_wait():
            self.engine.step()
        return seen

    def forward(self, inputs: Tensor, labels: Tensor, microbatch: int) -> Tensor:
        return self.loss(self.engine(inputs), labels, microbatch)

    @contextmanager
    def limited_wait(self) -> Iterator[None]:
        """A step may hang if ranks have unequal numbers of groups. In here it raises instead."""
        case, optimizer = self.case, self.engine.optimizer
        counts: list[Any] = [None] * case.world_size
        # Stage 3 calls its sub-groups so.
        groups = getattr(optimizer, "fp16_groups", [g["params"] for g in optimizer.param_groups])
        own = len(groups), sum(map(bool, groups))
        dist.all_gather_object(counts, own)
        if len(set(counts)) == 1 or case.mesh.pipeline == case.mesh.tensor == 1:
            yield
            return
        peers = self.engine.mpu.get_model_parallel_group()
        _set_pg_timeout(_PATIENCE, peers)
        yield
        _set_pg_timeout(default_pg_timeout, peers)

    def whole(self, name: str, part: Tensor) -> Tensor:
        """From this rank's part along `tensor`."""
        return part

    def gradients(self) -> Named:
        scale = loss_scale_of(self.engine)
        held = {name: self._gradient(each) for name, each in self.trained.items()}
        return {name: snapshot(self.whole(name, g.double() / scale)) for name, g in held.items()}

    def weights(self) -> Named:
        masters = {} if self.context.zero_stage else dict(_stage0_masters(self.engine.optimizer))
        return {
            name: self.whole(name, masters.get(each, engines.master_weight(each)).detach())
            for name, each in self.trained.items()
        }

    def _gradient(self, parameter: Tensor) -> Tensor:
        get = deepspeed.utils.safe_get_full_grad
        is_wide = isinstance(self.engine.optimizer, deepspeed.runtime.bf16_optimizer.BF16_Optimizer)
        # The optimizer leaves out an empty shard.
        if is_wide and hasattr(parameter, "_hp_mapping"):
            # There the getter of earlier releases gives the last microbatch's gradient.
            get = deepspeed.utils.get_full_hp_grad
        gradient: Tensor | None = get(parameter)
        return torch.zeros_like(parameter) if gradient is None else gradient


def _stage0_masters(optimizer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The float32 copies in stage 0's 16-bit wrappers, which the engine's getter does not know."""
    for index, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        if hasattr(optimizer, "fp32_groups"):
            yield from zip(group, optimizer.fp32_groups[index], strict=True)
        else:
            parts = optimizer.fp32_groups_flat[index].split([each.numel() for each in group])
            yield from ((w, part.view(w.shape)) for w, part in zip(group, parts, strict=True))
