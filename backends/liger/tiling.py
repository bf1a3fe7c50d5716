"""Liger's fused linear cross-entropy, `apply_tiled_mlp` and `LigerTiledSwiGLUMLP`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradoracle.backends import Context
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.tiled import (
    LossModel,
    Mlp,
    MlpModel,
    run_alone,
    run_with_dropout,
)
from gradoracle.backends.liger import loss
from gradoracle.backends.liger.interpreter import INTERPRETED, NOTES
from gradoracle.cases import Observation, Only, Scalar, Variant
from gradoracle.cases.tiling import TILED_LOSS, TILED_MLP, LossCase, MlpCase

_NEEDS_TILED_MLP = unsupported_without(find_spec("liger_kernel.ops.tiled_mlp"), "tiled MLP")
if not _NEEDS_TILED_MLP:
    from liger_kernel.ops.tiled_mlp import apply_tiled_mlp
    from liger_kernel.transformers.tiled_mlp import LigerTiledSwiGLUMLP


def tiled_loss(case: LossCase, context: Context) -> Observation:
    return loss.observed(run_alone(LossModel(case, context, loss.fused_loss), case))


def tiled_mlp(case: MlpCase, context: Context) -> dict[str, Any]:
    return run_alone(MlpModel(case, context, _any_block), case)


def tiled_swiglu(case: MlpCase, context: Context) -> Observation:
    return Observation(run_alone(MlpModel(case, context, _swiglu), case), notes=NOTES)


def tiled_mlp_step(case: MlpCase, context: Context) -> dict[str, Any]:
    model = MlpModel(case, context, _any_block)
    replica = DistributedDataParallel(model)
    for microbatch in range(case.microbatches):
        with replica.no_sync() if microbatch < case.microbatches - 1 else nullcontext():
            (replica(microbatch) * case.loss_scale / case.microbatches).backward()
    scaled = {name: parameter.grad for name, parameter in model.trained().items()}
    return model.pass_outputs() | {
        name: None if gradient is None else gradient.double() / case.loss_scale
        for name, gradient in scaled.items()
    }


def _any_block(mlp: Mlp, x: Tensor) -> Any:
    trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    return apply_tiled_mlp(Mlp.untiled, mlp, x, mlp.case.tiles, trained)


def _swiglu(mlp: Mlp, x: Tensor) -> Any:
    sizes = SimpleNamespace(hidden_size=1, intermediate_size=1)
    module = LigerTiledSwiGLUMLP(sizes, num_shards=mlp.case.tiles)
    module.gate_proj, module.up_proj, module.down_proj = mlp.gate, mlp.up, mlp.down
    return module(x)


_CALLS: dict[str, tuple[Scalar, ...]] = {
    "autograd_grad": (False, False, False, True),
    "weight_layout": ("contiguous", "contiguous", "contiguous", "transposed"),
}
_SUMS: dict[str, tuple[Scalar, ...]] = (
    {"accum_dtype": (None, "float32")} if loss.HAS_ACCUM_DTYPE else {}
)
_ABSENT_EXTRAS = () if loss.HAS_TOKEN_SCALING else ("token_scaling",)
_SLOW = dict.fromkeys(
    ("tiling/long-loss", "tiling/long-mlp") * INTERPRETED,
    "the interpreter takes seconds for a long sequence",
)
_SAME_WIDTH = {"changes_width": Only((False,), "it maps hidden states to hidden states")}
_MLP = Variant(
    name="tiled-mlp",
    operation="tiled_mlp",
    run=tiled_mlp,
    unsupported=_NEEDS_TILED_MLP,
    limits=_SAME_WIDTH,
    offers=tuple(TILED_MLP.extras),
    conventions={"split": "sequence"},
    options=_CALLS,
    cost="medium",
)

VARIANTS = (
    Variant(
        name="fused-linear-cross-entropy",
        operation="tiled_loss",
        run=tiled_loss,
        unsupported=loss.FLOAT32_KERNELS,
        slow_for=_SLOW,
        limits=loss.LIMITS,
        offers=tuple(name for name in TILED_LOSS.extras if name not in _ABSENT_EXTRAS),
        conventions={"mean_of_nothing": "zero"},
        orders=("smoothing-added-back", "upstream-last"),
        options=_CALLS | _SUMS | loss.METRICS_OPTION,
        # Slower than most of its class, but it has more options than fewer cases could pair.
        cost="light",
    ),
    _MLP,
    replace(
        _MLP,
        operation="tiled_dropout",
        run=partial(run_with_dropout, _any_block),
        offers=(),
        options={},
    ),
    replace(
        _MLP,
        operation="tiled_mlp_step",
        run=tiled_mlp_step,
        min_ranks=2,
        max_ranks=None,
        offers=(),
        options={},
    ),
    replace(
        _MLP,
        name="tiled-swiglu",
        run=tiled_swiglu,
        slow_for=_SLOW,
        unsupported=loss.FLOAT32_KERNELS | _NEEDS_TILED_MLP,
        limits=_SAME_WIDTH | {"block": Only(("swiglu",), "it is a gated SiLU block with no bias")},
    ),
)
