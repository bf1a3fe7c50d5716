"""The network of a DP-SGD case, with its data."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradoracle.backends.kit.network import BlockModule, linear_of
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.private_steps import PrivateStepsCase


class PrivateNetwork(nn.Module):
    """From inputs to logits. Its parameters have the names of the case's."""

    def __init__(self, case: PrivateStepsCase, context: Context) -> None:
        super().__init__()
        assert case.network.head is not None
        for index, block in enumerate(case.network.blocks):
            self.add_module(f"block{index}", BlockModule(block, case, context))
        self.head = linear_of(case.network.head, case, context)
        self._case, self._context = case, context

    @property
    def trained(self) -> dict[str, nn.Parameter]:
        """In the order of the case's `limits`."""
        return {name: self.get_parameter(name) for name in self._case.network.trained}

    def forward(self, x: Tensor) -> Any:
        for index, block in enumerate(self._case.network.blocks):
            output = self.get_submodule(f"block{index}")(x)
            x = x + output if block.residual else output
        return self.head(x)

    def batch(self, examples: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The inputs and labels of these examples."""
        case, rows = self._case, list(examples)
        inputs = to_tensor(case.inputs[rows], case.dtype, self._context)
        return inputs, to_tensor(case.labels[rows], "int64", self._context)

    def criterion(self, **settings: Any) -> nn.CrossEntropyLoss:
        case, weights = self._case, self._case.class_weights
        tensor = None if weights is None else to_tensor(weights, case.dtype, self._context)
        return nn.CrossEntropyLoss(tensor, label_smoothing=case.label_smoothing, **settings)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each example's own."""
        each = self.criterion(reduction="none")(logits.flatten(0, 1), labels.flatten())
        losses: Tensor = each.view_as(labels).sum(1) * self._case.loss_weight
        if self._case.reduction == "sum":
            return losses
        return losses / (labels != IGNORED_LABEL).sum(1).clamp(min=1)
