"""An Accelerate config without DeepSpeed. Accumulation and clipping are then up to the script."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gradoracle.cases import DType
from gradoracle.configs.model import LOADER, STEP, WINDOW, Change, Config, Remark, Setup

PRECISION = "mixed_precision"
RESHARD = "fsdp_config.fsdp_reshard_after_forward"

_DTYPES: dict[object, DType] = {"bf16": "bfloat16", "fp16": "float16", "no": "float32"}


@dataclass(frozen=True, kw_only=True)
class TorchConfig(Config):
    sharded: bool = False

    @property
    def libraries(self) -> Mapping[str, tuple[str, ...]]:
        return {
            "accelerate": ("accelerator", "no-sync", "trigger-sync", "accumulate", "split-batches"),
            "torch": ("fsdp2" if self.sharded else "ddp", "grad-scaler"),
        }

    def describe(self) -> str:
        wrapper = "FSDP2" if self.sharded else "one process" if self.ranks == 1 else "DDP"
        return f"{wrapper}, {PRECISION} {self.settings[PRECISION]}"

    def setups(self) -> list[Setup]:
        # Mixed precision leaves weights and gradients in float32.
        step = Setup(property_id=STEP, spec="accelerate", variant="accelerator", dtype="float32")
        found = [
            step,
            replace(step, property_id=WINDOW, variant="no-sync"),
            replace(step, property_id=LOADER, variant="accumulate"),
        ]
        if self.sharded:
            sharded = Setup(
                property_id=STEP,
                spec="torch",
                variant="fsdp2",
                dtype=_DTYPES[self.settings[PRECISION]],
                options={
                    "float32_master": (True,),
                    "reshard_after_forward": (self.settings[RESHARD],),
                    "shard_each_module": (False, True),
                },
            )
            found = [found[-1], sharded, replace(sharded, property_id=WINDOW)]
        if self.settings[PRECISION] == "fp16":
            scaler = replace(step, spec="torch", variant="grad-scaler", loss_scale=2.0**16)
            found.append(replace(scaler, overflows=True, options={"growing_scale": (False, True)}))
        return found

    def changes(self) -> Iterator[Change]:
        if self.sharded:
            yield {RESHARD: not self.settings[RESHARD]}
        yield from ({PRECISION: p} for p in ("bf16", "no") if p != self.settings[PRECISION])

    def scaling_remarks(self) -> Iterator[Remark]:
        yield from super().scaling_remarks()
        yield Remark("assumed", "accumulation and clipping", "are up to your script; tried several")
        if self.sharded:
            text = "Accelerate's FSDP plugin needs an accelerator, so FSDP2 ran without it"
            yield Remark("not exercised", "distributed_type", text)
        elif self.settings[PRECISION] != "no":
            text = "autocast does not act on the tiny model, whose gradients are float32"
            yield Remark("not exercised", PRECISION, text)
