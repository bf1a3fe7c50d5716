"""Accumulation by the Trainer, in a `training_step` of one's own, and with Fabric."""

from gradoracle.backends.kit.loop import NO_SCALER, OWN_ACCUMULATION
from gradoracle.backends.kit.quick import quick_in
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.lightning import fabric, facts, release
from gradoracle.backends.lightning.settings import DDP_OPTIONS, WITHOUT_HALF
from gradoracle.backends.lightning.trainer import trainer_variant
from gradoracle.cases import Only, Variant

_LIMITS = {
    **NO_SCALER,
    **OWN_ACCUMULATION,
    "communication_dtype": Only((None,), "communication hooks are checked on torch's DDP"),
}
_LAST_SYNCS = "the Trainer syncs a window's last batch, and no other"
_AUTOMATIC_LIMITS = _LIMITS | {"early_sync": Only((False,), _LAST_SYNCS)}
_TRAINER_WORK = ("evaluation", "logging", "saving", "count_change")
_PARTS = ("physical_batches", "several_backwards")
_TRAINER: facts.Options = facts.TRAINER_OPTIONS | {"sanity_check": (False, True)}
_AUTOMATIC = _TRAINER | facts.AUTOMATIC_OPTIONS
_CHECKPOINTS: facts.Options = {"save_distributed_checkpoint": (False, True)}
_FABRIC_WORK = (
    *("evaluation", "logging", "idle_forward", "count_change", "physical_batches"),
    *("saving", "resuming") * release.IS_VERSION_2,
)

_VARIANTS = (
    trainer_variant(
        "trainer",
        "accumulate",
        max_ranks=1,
        unsupported=WITHOUT_HALF,
        limits=_AUTOMATIC_LIMITS,
        offers=(*_TRAINER_WORK, "resuming"),
        options=_AUTOMATIC | facts.ONE_RANK_OPTIONS,
    ),
    trainer_variant(
        "trainer-ddp",
        "accumulate",
        min_ranks=2,
        unsupported=WITHOUT_HALF,
        limits=_AUTOMATIC_LIMITS,
        offers=(*_TRAINER_WORK, "resuming"),
        options=_AUTOMATIC | DDP_OPTIONS,
    ),
    trainer_variant(
        "trainer-manual",
        "accumulate",
        manual=True,
        unsupported=WITHOUT_HALF,
        limits=_LIMITS,
        offers=(*_TRAINER_WORK, "resuming", *_PARTS),
        options=_TRAINER | DDP_OPTIONS | {"optimizers": ("one", "several", "toggled")},
    ),
    trainer_variant(
        "trainer-model-parallel",
        "accumulate",
        sharded=True,
        **facts.model_parallel(
            _AUTOMATIC_LIMITS,
            _AUTOMATIC | _CHECKPOINTS,
            offers=(*_TRAINER_WORK, "resuming"),
            unobserved={"local": "the Trainer lets FSDP2 reduce in every backward"},
        ),
    ),
    trainer_variant(
        "trainer",
        "accumulate_over_loader",
        unsupported=WITHOUT_HALF,
        limits={
            "sync_each_batch": Only((False,), _LAST_SYNCS),
            "sync_at_epoch_end": Only((True,), "an epoch's last batch always ends a window"),
            "even_batches": Only((True,), "the Trainer's sampler always pads"),
            "inner_loop": Only((False,), "the Trainer's inner loop is `evaluation`"),
            "abandoned_epoch": Only((False,), "the Trainer owns the loop, so there is no `break`"),
        },
        offers=_TRAINER_WORK,
        options={
            **release.PACKAGE_OPTION,
            **facts.AUTOMATIC_OPTIONS,
            "data": ("ordered", "shuffled"),
        },
        cost="heavy",
    ),
    fabric.FabricLoop.variant(
        "fabric",
        "accumulate",
        unsupported=WITHOUT_HALF | facts.WITHOUT_FABRIC,
        limits=_LIMITS,
        offers=_FABRIC_WORK,
        options=facts.FABRIC_DDP_OPTIONS,
    ),
    fabric.ShardedFabricLoop.variant(
        "fabric-model-parallel",
        "accumulate",
        **facts.model_parallel(
            _LIMITS,
            facts.FABRIC_OPTIONS | _CHECKPOINTS,
            offers=("evaluation", "logging", "saving", "resuming", "count_change"),
            unobserved={"local": "FSDP2 keeps an unsynced gradient private"},
        ),
    ),
    Variant(
        name="fabric",
        operation="token_mean",
        run=fabric.token_mean,
        min_ranks=2,
        max_ranks=None,
        unsupported=WITHOUT_HALF | unsupported_without(release.IS_VERSION_2, "Fabric.all_reduce"),
        options={**release.PACKAGE_OPTION, "data": ("ordered", "shuffled")},
        cost="heavy",
    ),
)

_PROPERTIES = ("accumulation/window", "accumulation/loader", "accumulation/token-mean")
# The first stands for them all in checking each precision plugin.
VARIANTS = (
    _VARIANTS[0],
    *(each for variant in _VARIANTS[1:] for each in quick_in(variant, _PROPERTIES, "float32")),
)
