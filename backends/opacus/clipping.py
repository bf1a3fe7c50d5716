"""Opacus's per-example clipping with the noise off, by hooks and by ghost norms."""

from functools import partial
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping, DPPerLayerOptimizer
from opacus.utils import fast_gradient_clipping_utils as two_passes
from torch import nn

from gradoracle.backends import Context
from gradoracle.backends.kit.layers import build_module, layer_input
from gradoracle.backends.kit.per_example import DEPTHWISE_ON_CUDA
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.opacus.losses import WRAPS_LOSS
from gradoracle.backends.opacus.private import PRIVATE_VARIANTS
from gradoracle.cases import Only, Variant
from gradoracle.cases.clipping import ExampleClipCase


class _SideBySide(nn.ModuleList):
    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [layer(each) for layer, each in zip(self, inputs, strict=True)]


class _InnerProduct:
    """A criterion whose gradient with respect to each output is that output's target."""

    def __init__(self, reduction: str) -> None:
        self.reduction = reduction

    def __call__(self, outputs: list[torch.Tensor], targets: list[torch.Tensor]) -> Any:
        pairs = zip(outputs, targets, strict=True)
        losses: Any = sum((output * target).flatten(1).sum(1) for output, target in pairs)
        return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[self.reduction]


def clip_per_example(case: ExampleClipCase, context: Context, *, two_pass: bool) -> dict[str, Any]:
    network = _SideBySide([build_module(layer, case.dtype, context) for layer in case.layers])
    reduction = "sum" if case.expected_batch_size is None else "mean"
    limit = list(case.limits) if case.per_layer else case.limits[0]
    if two_pass:
        kind: Any = DPOptimizerFastGradientClipping
        model = GradSampleModuleFastGradientClipping(
            network,
            loss_reduction=reduction if WRAPS_LOSS else "mean",
            max_grad_norm=limit,
            use_ghost_clipping=case.options.get("use_ghost_clipping", True),
        )
    else:
        kind = DPPerLayerOptimizer if case.per_layer else DPOptimizer
        model = GradSampleModule(network, loss_reduction=reduction)
    optimizer = kind(
        torch.optim.SGD(network.parameters(), lr=1.0),
        noise_multiplier=0.0,
        max_grad_norm=limit,
        expected_batch_size=case.expected_batch_size or case.examples,
        loss_reduction=reduction,
    )
    criterion: Any = _InnerProduct(reduction)
    if two_pass and WRAPS_LOSS:
        criterion = two_passes.DPLossFastGradientClipping(model, optimizer, criterion, reduction)
    inputs = [layer_input(layer, case.dtype, context) for layer in case.layers]
    targets = [to_tensor(layer.upstream, case.dtype, context) for layer in case.layers]
    size = case.examples // case.passes
    # A first step on the same batch leaves state behind that must not reach the second.
    for _ in range(2 if case.options.get("second_step") else 1):
        optimizer.zero_grad()
        for start in range(0, case.examples, size):
            part = slice(start, start + size)
            given = model([x[part] for x in inputs]), [t[part] for t in targets]
            if two_pass and not WRAPS_LOSS:
                two_passes.double_backward(model, optimizer, _InnerProduct("none")(*given))
            else:
                criterion(*given).backward()
            if case.virtual_steps and part.stop < case.examples:
                optimizer.signal_skip_step(True)
                optimizer.step()
                optimizer.zero_grad()
        optimizer.step()
    return {f"grad/p{index}": weight.grad for index, weight in enumerate(network.parameters())}


VARIANTS = (
    Variant(
        name="hooks",
        operation="clip_per_example",
        run=partial(clip_per_example, two_pass=False),
        options={"second_step": (False, True)},
    ),
    Variant(
        name="ghost",
        operation="clip_per_example",
        run=partial(clip_per_example, two_pass=True),
        limits={
            "per_layer": Only((False,), "ghost clipping is flat only"),
            "passes": Only(("one", "virtual"), "each backward clears the gradient"),
        },
        orders=("norm-by-gram",),
        on_device=DEPTHWISE_ON_CUDA,
        options={"second_step": (False, True), "use_ghost_clipping": (True, True, False)},
    ),
    *PRIVATE_VARIANTS,
)
