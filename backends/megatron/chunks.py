"""A stage of a case's network as Megatron's schedules take it: a model chunk."""

from types import SimpleNamespace
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from gradoracle.backends import Context
from gradoracle.backends.kit.mesh_network import Stage, reduced_loss
from gradoracle.backends.megatron import layers
from gradoracle.backends.megatron.experts import ExpertLayer
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.mesh_network import Attention, Experts, Unit
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.network import Dense


class Chunk(LanguageModule):  # type: ignore[misc]
    """Megatron's own code ties its embedding. A part that is not split stays plain torch."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, case: MeshStepsCase, context: Context, config: Any, index: int) -> None:
        super().__init__(config)
        network, self._case = case.network, case
        self.stage = stage = Stage(case, context, index)
        self.pre_process, self.post_process = index == 0, index == case.stages - 1
        self.vp_stage = index // case.mesh.pipeline if case.stages > case.mesh.pipeline else None
        self.share_embeddings_and_output_weights = network.tied
        self._splits_vocabulary = network.split_vocabulary or case.mesh.tensor == 1
        self._received: Any = None
        if stage.embedding and network.embedding and self._splits_vocabulary:
            stage.embedding = layers.embedding(network.embedding, config)
        for name, unit in stage.units.items():
            self._parallelize(stage.get_submodule(name), unit)
        if stage.head and self._splits_vocabulary:
            stage.head = self._column(network.output)
        stage.tie()
        self.to(context.device)
        if network.tied:
            self.setup_embeddings_and_output_layer()

    @property
    def embedding(self) -> Any:
        return SimpleNamespace(word_embeddings=self.stage.embedding)

    @property
    def output_layer(self) -> Any:
        return self.stage.head

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self._received,) = tensors

    def forward(self, inputs: Tensor) -> Any:
        """From a batch's inputs, [examples, tokens, ...], which only the first stage reads."""
        stage, x = self.stage, self._received
        if stage.embedding and self._splits_vocabulary:
            x = stage.embedding(inputs)
        elif self.pre_process:
            x = stage.embedding(inputs) if stage.embedding else inputs
            x = self._own_tokens(x.transpose(0, 1).contiguous())
        for name in stage.units:
            x = stage.get_submodule(name)(x)
        if not self.post_process:
            return make_viewless_tensor(x.contiguous(), x.requires_grad, keep_graph=True)
        return stage.head(x if self._splits_vocabulary else self._all_tokens(x))

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Any:
        case, labels = self._case, labels.transpose(0, 1).contiguous()
        if self._splits_vocabulary and not case.linear_loss:
            each = tensor_parallel.vocab_parallel_cross_entropy(
                logits, labels, case.label_smoothing
            )
            return (each * (labels != IGNORED_LABEL)).sum()
        if self._splits_vocabulary:
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
        return reduced_loss(case, logits, labels, "sum")

    def trained(self, names: list[str]) -> dict[str, Any]:
        """Those of the named parameters that this stage has."""
        found = {}
        for name in names:
            if self.stage.index in self._case.stages_with(name):
                layer, _, kind = name.rpartition(".")
                found[name] = getattr(self._layer(layer), kind)
        return found

    def _layer(self, name: str) -> nn.Module:
        unit, _, part = name.partition(".")
        body = self.stage.get_submodule(unit).body if part not in ("", "norm") else None
        if isinstance(body, ExpertLayer):
            return body.parts[part]
        return self.stage.get_submodule(self.stage.path_of(name))

    def _parallelize(self, module: Any, unit: Unit) -> None:
        body, replicated = module.body, list(module.norm.parameters())
        if isinstance(unit.body, Attention):
            attend = body.attend
            body.attend = lambda *heads: attend(*(h.transpose(0, 1) for h in heads)).transpose(0, 1)
        if isinstance(unit.body, Experts):
            module.body = ExpertLayer(unit.body, self._case)
        elif unit.split or self._case.mesh.tensor == 1:
            for name, layer in unit.body.layers.items():
                setattr(body, name, (self._row if name in ("down", "out") else self._column)(layer))
        elif isinstance(unit.body, Attention):
            body.register_forward_pre_hook(lambda _, given: self._all_tokens(*given))
            body.register_forward_hook(lambda _, given, output: self._own_tokens(output))
        else:
            replicated += body.parameters()
        for parameter in replicated:
            # As Megatron's own norms ask for a sum over the ranks that share the tokens.
            parameter.sequence_parallel = self.config.sequence_parallel

    def _column(self, layer: Dense) -> nn.Module:
        # A frozen layer loses the gradient of a bias that it adds itself: see the known deviations.
        return layers.returning_one(layers.column(layer, self.config, skip_bias_add=layer.frozen))

    def _row(self, layer: Dense) -> nn.Module:
        return layers.returning_one(layers.row(layer, self.config))

    def _own_tokens(self, x: Tensor) -> Any:
        shares = self.config.sequence_parallel
        return tensor_parallel.scatter_to_sequence_parallel_region(x) if shares else x

    def _all_tokens(self, x: Tensor) -> Any:
        """For a layer that every rank computes in full."""
        shares = self.config.sequence_parallel
        return tensor_parallel.gather_from_sequence_parallel_region(x, False) if shares else x
