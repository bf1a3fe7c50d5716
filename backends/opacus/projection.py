"""Per-example gradients from Opacus, in each of its `grad_sample_mode`s that gives them."""

from functools import partial
from typing import Any

from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights
from torch import nn

from gradoracle.backends import Context
from gradoracle.backends.kit.autocast import under_autocast
from gradoracle.backends.kit.per_example import (
    DEPTHWISE_ON_CUDA,
    SideBySide,
    batch,
    layers_without,
    named,
    weighted_sum,
)
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.opacus import release
from gradoracle.cases import Only, Variant
from gradoracle.cases.layers import Convolution, Embedding
from gradoracle.cases.projection import PerExampleCase
from gradoracle.errors import Unsupported


class _BatchFirstArgument(nn.Module):
    """Expanded weights take the batch size from a model's first argument."""

    def __init__(self, layers: SideBySide) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, _: Any, *calls: Any) -> Any:
        return self.layers(*calls)


def per_example_gradients(mode: str, case: PerExampleCase, context: Context) -> dict[str, Any]:
    layers = SideBySide(case, context)
    settings: dict[str, Any] = {
        "batch_first": not case.sequence_first,
        "loss_reduction": "mean" if case.mean_loss else "sum",
    }
    if mode == "ew":
        _refuse_as_expanded_weights_do(case)
        model = GradSampleModuleExpandedWeights(_BatchFirstArgument(layers), **settings)
    else:
        functorch = mode == "functorch"
        model = GradSampleModule(_BatchFirstArgument(layers), force_functorch=functorch, **settings)

    def collect(first: int) -> list[tuple[str, Any]]:
        model.zero_grad(set_to_none=True)
        calls, upstream = batch(case, context, first)
        weighted_sum(model(upstream[0], *calls), upstream).backward()
        return read("grad_sample")

    def read(attribute: str) -> list[tuple[str, Any]]:
        return [(name, getattr(value, attribute)) for name, value in layers.named_parameters()]

    outputs = named("grad", collect(0))
    if mode != "ew":
        outputs |= named("batch", read("grad"))
    return outputs | named("alone", collect(case.examples - 1))


def _refuse_as_expanded_weights_do(case: PerExampleCase) -> None:
    for layer in case.layers:
        if isinstance(layer, Embedding) and layer.inputs.ndim == 1:
            raise Unsupported("expanded weights refuse an embedding input with one axis")
        if (
            isinstance(layer, Convolution)
            and layer.inputs.ndim == 5
            and max(layer.window.dilation) > 1
        ):
            raise Unsupported("expanded weights refuse a dilated Conv3d")


def _variant(mode: str, **facts: Any) -> Variant:
    run = partial(per_example_gradients, mode)
    return Variant(
        name=mode, operation="per_example_gradients", run=run, on_device=DEPTHWISE_ON_CUDA, **facts
    )


_NO_RULE = "expanded weights refuse an operation for which they have no rule"

_MODES = (
    _variant("hooks"),
    _variant(
        "functorch",
        limits={"layer": layers_without("functorch mode refuses EmbeddingBag", "embedding-bag")},
    ),
    _variant(
        "ew",
        limits={
            "layer": layers_without(_NO_RULE, "embedding-bag", "rms-norm"),
            "transposed": Only((False,), _NO_RULE),
            "sequence_first": Only((False,), "expanded weights refuse batch_first=False"),
        },
        unobserved={"batch": "expanded weights compute no batch gradient"},
    ),
)

_NO_AUTOCAST = unsupported_without(release.HOOKS_MIX_DTYPES, "samplers for mixed precision")

VARIANTS = (*_MODES, under_autocast(_MODES[0], unsupported=_NO_AUTOCAST), under_autocast(_MODES[1]))
