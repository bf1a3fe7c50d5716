"""The pipeline engine, with its 1F1B and DualPipeV schedules and a table tied across stages."""

from dataclasses import replace
from inspect import getsource
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.nn import functional

from gradoracle.backends.deepspeed.engine import deepspeed
from gradoracle.backends.deepspeed.mesh.layout import Layout
from gradoracle.backends.deepspeed.mesh.loop import EngineLoop
from gradoracle.backends.deepspeed.options import Options
from gradoracle.backends.kit.mesh_network import Stage, embedding_of
from gradoracle.backends.kit.releases import require
from gradoracle.cases import Only

_MODULES = {
    "1f1b": deepspeed.pipe.PipelineModule,
    "dualpipe-v": getattr(deepspeed.pipe, "DualPipeVModule", None),
}
_SWITCHES = ("dynamic_shape", "tuple_between_stages", "eval_batch_first")
# Earlier releases make a stream for each checkpoint, and a CPU has none.
_CHECKPOINTS = bool(deepspeed.get_accelerator().Stream) or (
    ".Stream(" not in getsource(deepspeed.checkpointing)
)
_SETTINGS: Options = {
    "activation_checkpoint_interval": (0, 0, 1, 2) if _CHECKPOINTS else (0,),
    "use_reentrant": (False,),
}
_OPTIONS = _SETTINGS | dict.fromkeys(_SWITCHES, (False, False, True))


def _pass_on(x: Tensor) -> Tensor:
    return x


def _as_head(table: nn.Embedding, x: Tensor) -> Tensor:
    return functional.linear(x, table.weight)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x / 2, x / 2


def _joined(halves: tuple[Tensor, Tensor]) -> Tensor:
    return halves[0] + halves[1]


class PipelineLoop(EngineLoop):
    def model(self) -> nn.Module:
        case, module_type = self.case, _MODULES[self.case.schedule]
        require(module_type, f"{case.schedule} schedule")
        assert module_type
        stages = [Stage(case, self.context, index) for index in range(case.stages)]
        layers: list[list[Any]] = [stage.parts() for stage in stages]
        if case.network.tied:
            layers[0][0], layers[-1][-1] = self._tied(None), self._tied(_as_head)
        if case.options.get("tuple_between_stages"):
            for sender, receiver in pairwise(layers):
                sender.append(_halves)
                receiver.insert(0, _joined)
        # Stages of equal length make the uniform partition the case's.
        longest = max(map(len, layers))
        model: Any = module_type(
            [layer for own in layers for layer in own + [_pass_on] * (longest - len(own))],
            num_stages=case.mesh.pipeline,
            loss_fn=self.loss,
            partition_method="uniform",
            # DualPipeV refuses it.
            dynamic_shape=bool(case.options.get("dynamic_shape")) and case.schedule == "1f1b",
        )
        self.stages = [stages[index] for index in case.stages_of(self.context.rank)]
        self.trained = dict(self.parameters())
        if case.network.tied and "embedding.weight" in self.trained:
            self.trained["embedding.weight"] = model.tied_modules["table"].weight
        built: nn.Module = model
        return built

    def config(self) -> dict[str, Any]:
        own = {name: self.case.options.get(name, values[0]) for name, values in _SETTINGS.items()}
        return super().config() | {"pipeline": own}

    def confirm(self) -> None:
        held = {id(each) for each in self.engine.module.parameters() if each.requires_grad}
        assert held == set(map(id, self.trained.values())), "the stages are not the case's"
        assert self.engine.grid.get_data_parallel_rank() == self.replica

    def train(self) -> dict[str, Any]:
        seen, step = {}, self.engine._take_model_step

        def read_and_step(*arguments: Any) -> None:
            seen["gradient"] = self.gradients()
            with self.limited_wait():
                step(*arguments)

        if self.case.options.get("eval_batch_first"):
            self.engine.eval_batch(iter(self.batches()))
        # The engine has no hook between its reductions and its step.
        with patch.object(self.engine, "_take_model_step", read_and_step):
            loss = self.engine.train_batch(iter(self.batches()))
        return seen | {"loss": loss}

    def _tied(self, forward: Any) -> Any:
        assert self.case.network.embedding
        table = embedding_of(self.case.network.embedding, self.case, self.context)
        return deepspeed.pipe.TiedLayerSpec(
            "table",
            nn.Embedding,
            *table.weight.shape,
            table.padding_idx,
            _weight=table.weight.detach(),
            _freeze=not table.weight.requires_grad,
            forward_fn=forward,
        )


PIPELINE = Layout(
    name="pipeline-engine",
    axis="pipeline",
    loop=PipelineLoop,
    options=lambda stage: _OPTIONS,
    quick={(0, "float32"), (0, "float16"), (1, "float32"), (1, "float16")},
    quick_in_full=(1, "bfloat16"),
    refused=dict.fromkeys((2, 3), "the pipeline engine refuses ZeRO stages 2 and 3"),
    limits={
        "schedule": Only(
            tuple(name for name, module in _MODULES.items() if module),
            "this release has no other schedule",
        ),
        "reduction": Only(("mean", "token-mean"), "the engine averages its microbatches"),
    },
    offers=("label_smoothing", "class_weights"),
    facts={"conventions": {"reported_loss": "objective"}},
)
# Many of these cases raise, and then show no gradient. So they are kept apart from the others.
PIPELINE_EDGES = replace(
    PIPELINE,
    name="pipeline-engine-edges",
    options=lambda stage: _OPTIONS | {"use_reentrant": (True, False)},
    quick={(0, "bfloat16")},
    quick_in_full=None,
    offers=(*PIPELINE.offers, "frozen", "frozen_norm", "several_groups"),
)
