"""What is true of Lightning in several families."""

from typing import Any

from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.lightning import release
from gradoracle.backends.lightning.settings import DDP_OPTIONS, WITHOUT_HALF
from gradoracle.cases import Only, Scalar

Options = dict[str, tuple[Scalar, ...]]

TRAINER_OPTIONS: Options = {
    **release.PACKAGE_OPTION,
    "data": ("sized", "stream"),
    "epoch_for_each_window": (False, True),
}
AUTOMATIC_OPTIONS: Options = {
    "returns_dict": (False, True),
    "accumulation_scheduler": (False, False, True),
}
# On several ranks the Trainer refuses a step that returns None.
ONE_RANK_OPTIONS: Options = {"returns_none": (None, None, "before", "after")}
FABRIC_OPTIONS: Options = {
    **release.PACKAGE_OPTION,
    "no_backward_sync": ("disabled", "left-out", "left-out-at-last"),
    "zero_in_place": (False, True),
}
FABRIC_DDP_OPTIONS: Options = {
    **FABRIC_OPTIONS,
    **DDP_OPTIONS,
    "set_up_apart": (False, True),
    "several_optimizers": (False, True),
}
WITHOUT_FABRIC = unsupported_without(release.HAS_FABRIC, "Fabric")


def model_parallel(limits: dict[str, Only], options: Options, **facts: Any) -> dict[str, Any]:
    """The declarations of a variant under `ModelParallelStrategy`, with FSDP2."""
    same_modules = Only(("never", "on-all-ranks"), "every rank must run the same sharded modules")
    return {
        "min_ranks": 2,
        "unsupported": WITHOUT_HALF
        | {"float64": "ModelParallelStrategy refuses 64-true"}
        | unsupported_without(release.HAS_MODEL_PARALLEL, "ModelParallelStrategy"),
        "limits": limits | {"unused": same_modules},
        "options": options | {"shard_each_module": (False, True)},
        "cost": "heavy",
        **facts,
    }
