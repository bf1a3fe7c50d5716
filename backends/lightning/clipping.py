"""Clipping by the Trainer and by Fabric, in true precision and under the MixedPrecision plugin."""

from collections.abc import Iterator

from gradoracle.backends.kit.loop import NO_SCALER, NO_SKIPPING, OWN_PRECISION
from gradoracle.backends.kit.quick import quick_in
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.lightning import fabric, facts, release
from gradoracle.backends.lightning.settings import DDP_OPTIONS, WITHOUT_HALF
from gradoracle.backends.lightning.trainer import trainer_variant
from gradoracle.cases import Variant

_LIMITS = NO_SCALER | NO_SKIPPING
_AUTOMATIC_CLIPS = ("arguments", "configure_gradient_clipping")
_AUTOMATIC = facts.TRAINER_OPTIONS | facts.AUTOMATIC_OPTIONS
_TRAINER: facts.Options = {
    **_AUTOMATIC,
    # The last two are ways to clip under manual optimization.
    "clip_in": ("arguments", *_AUTOMATIC_CLIPS, "training_step", "on_before_optimizer_step"),
    "optimizers": ("one", "several"),
}
_FROZEN: facts.Options = {"frozen_parameter": (False, False, True)}
_ROUNDED = {} if release.IS_VERSION_2 else {"norm": "this release rounds `grad_norm` to 4 places"}
_WITHOUT_CLIPPING = unsupported_without(release.IS_VERSION_2, "Fabric.clip_gradients")


def _mixed_precision() -> Iterator[Variant]:
    """Lightning scales the loss for `16-mixed` alone."""
    for dtype, scaling in (("bfloat16", NO_SCALER), ("float16", {})):
        limits, dtypes = OWN_PRECISION | scaling, (dtype,)
        for name, fewest, most, own in (
            ("trainer", 1, 1, facts.ONE_RANK_OPTIONS),
            ("trainer-ddp", 2, None, DDP_OPTIONS),
        ):
            yield trainer_variant(
                name,
                "network_steps",
                autocast=True,
                dtypes=dtypes,
                limits=limits,
                unobserved=_ROUNDED,
                options=_TRAINER | own | {"no_grad_pass_first": (False, False, True)},
                min_ranks=fewest,
                max_ranks=most,
            )
        yield Variant(
            name="fabric",
            operation="network_steps",
            run=fabric.network_steps,
            autocast=True,
            max_ranks=None,
            dtypes=dtypes,
            unsupported=_WITHOUT_CLIPPING,
            limits=limits,
            unobserved={"gradient": "Fabric unscales as it clips or steps"},
            options=facts.FABRIC_DDP_OPTIONS,
            cost="medium",
        )


_STEPS = (
    trainer_variant(
        "trainer",
        "clipped_steps",
        unsupported=WITHOUT_HALF,
        limits=_LIMITS,
        unobserved=_ROUNDED,
        options=_TRAINER | DDP_OPTIONS | _FROZEN,
    ),
    trainer_variant(
        "trainer-model-parallel",
        "clipped_steps",
        sharded=True,
        **facts.model_parallel(
            _LIMITS,
            _AUTOMATIC | _FROZEN | {"clip_in": _AUTOMATIC_CLIPS},
            unobserved={"norm": "the Trainer keeps it private, and `grad_norm` raises for shards"},
        ),
    ),
    fabric.FabricLoop.variant(
        "fabric",
        "clipped_steps",
        unsupported=WITHOUT_HALF | _WITHOUT_CLIPPING,
        limits=_LIMITS,
        options=facts.FABRIC_DDP_OPTIONS | _FROZEN,
        cost="heavy",
    ),
    fabric.ShardedFabricLoop.variant(
        "fabric-model-parallel",
        "clipped_steps",
        **facts.model_parallel(_LIMITS, release.PACKAGE_OPTION | _FROZEN),
    ),
)
_PROPERTIES = ("clipping/step", "clipping/network", "accumulation/network")
_QUICK_DTYPES = {
    "fabric": ("float32", "bfloat16"),
    "trainer-autocast": ("bfloat16", "float16"),
    "trainer-ddp-autocast": ("float16",),
    "fabric-autocast": ("float16",),
}

VARIANTS = tuple(
    each
    for variant in (*_STEPS, *_mixed_precision())
    for each in quick_in(variant, _PROPERTIES, *_QUICK_DTYPES.get(variant.name, ("float32",)))
)
