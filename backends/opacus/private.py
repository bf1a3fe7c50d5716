"""The variants of `private_steps`: one for each kind of optimizer that `make_private` returns."""

from collections.abc import Iterator
from importlib import import_module, util
from typing import Any

from gradoracle.backends.kit.quick import quick_in
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.opacus import losses
from gradoracle.backends.opacus.engine import HAS_BARE_HOOKS, GhostTraining, PrivateTraining
from gradoracle.cases import Only, Scalar, Variant


def _optional(name: str, *inner: str) -> Any:
    found = util.find_spec(f"opacus.utils.{name}")
    return found and import_module(".".join((found.name, *inner)))


_ADAPTIVE = _optional("adaptive_clipping", "adaptive_clipping_utils")
_FSDP = _optional("fsdp_utils")


class _AdaptiveGhost(GhostTraining):
    """Its count of unclipped examples always has noise, so only a rate of 0 has one result."""

    def make_private(self, module: Any, optimizer: Any, **settings: Any) -> tuple[Any, Any]:
        fixed = {"clipbound_learning_rate": 0.0, "min_clipbound": 0.0}
        engine = _ADAPTIVE.PrivacyEngineAdaptiveClipping
        return super().make_private(module, optimizer, engine=engine, **fixed)


class _ShardedGhost(GhostTraining):
    def distributed(self) -> Any:
        return _FSDP.FSDP2Wrapper(self.network)

    def mode(self) -> Any:
        return "ghost_fsdp"


_LOOP: dict[str, tuple[Scalar, ...]] = {
    "split_by": ("BatchMemoryManager", "signal_skip_step"),
    "zero_grad": ("before", "after", "to-none"),
    "closure": (False, False, True),
    "between_passes": (None, "no_grad", "eval", "state_dict"),
    **({"wrap_model": (True, True, False)} if HAS_BARE_HOOKS else {}),
}
_DDP: dict[str, tuple[Scalar, ...]] = {"torch_ddp": (False, True)}
_MODES: dict[str, tuple[Scalar, ...]] = {"grad_sample_mode": ("hooks", "hooks", "functorch", "ew")}
_GHOST_OPTIONS = _LOOP | losses.CRITERION_OPTIONS | losses.ARITHMETIC_OPTIONS
_GHOST_LIMITS = {
    "per_layer": Only((False,), "ghost clipping is flat only"),
    "limit_rule": Only(("fixed", "scheduled"), "its adaptive limit always has noise"),
    **losses.CRITERION_LIMITS,
}


def _variants(
    name: str, training: type[PrivateTraining], *more_quick: str, **facts: Any
) -> Iterator[Variant]:
    orders = ("norm-by-gram",) if issubclass(training, GhostTraining) else ()
    usual: dict[str, Any] = {"orders": orders, "cost": "medium"}
    variant = Variant(name=name, operation="private_steps", run=training.run, **usual | facts)
    return quick_in(variant, ("clipping/private-step",), "float32", *more_quick)


PRIVATE_VARIANTS = (
    *_variants("engine", PrivateTraining, "bfloat16", options=_LOOP | _MODES),
    *_variants(
        "engine-ddp",
        PrivateTraining,
        min_ranks=2,
        max_ranks=None,
        limits={"limit_rule": Only(("fixed", "scheduled"), "its adaptive limit needs one rank")},
        options=_LOOP | _MODES | _DDP,
    ),
    *_variants(
        "engine-ghost",
        GhostTraining,
        max_ranks=None,
        limits=_GHOST_LIMITS,
        options=_GHOST_OPTIONS | _DDP,
    ),
    *_variants(
        "engine-ghost-adaptive",
        _AdaptiveGhost,
        unsupported=unsupported_without(_ADAPTIVE, "adaptive ghost clipping"),
        limits=_GHOST_LIMITS
        | {
            "limit_rule": Only(("fixed",), "its adaptive limit always has noise"),
            "token_loss": Only((False,), "its criterion takes no `shape`"),
            "loss_weight": Only((1.0,), "arithmetic gives a loss that does not adapt"),
            "batch_sizes": Only(("equal", "unequal"), "it refuses an empty batch"),
        },
        conventions={"epsilon": 0.0},
        options=_LOOP,
        cost="heavy",
    ),
    *_variants(
        "engine-ghost-fsdp2",
        _ShardedGhost,
        min_ranks=2,
        max_ranks=None,
        unsupported=unsupported_without(_FSDP, "ghost clipping under FSDP2"),
        limits=_GHOST_LIMITS
        | {"batch_sizes": Only(("equal",), "every rank must make the same number of passes")},
        options=_GHOST_OPTIONS,
        cost="heavy",
    ),
)
