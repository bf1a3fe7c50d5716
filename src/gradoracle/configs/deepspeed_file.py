"""Sort every key of a DeepSpeed config: it is kept, or a remark says what became of it."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from gradoracle.backends.deepspeed.settings import DTYPE_NAMES, KEPT, SIZES, ZERO
from gradoracle.cases import Scalar
from gradoracle.configs.document import Document
from gradoracle.configs.engine_config import (
    CLIPPING,
    MICROBATCHES,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGE,
    EngineConfig,
)
from gradoracle.configs.model import Kind, Remark

_BATCH, _MICROBATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
_OFFLOAD_SECTIONS = (ZERO + "offload_optimizer", ZERO + "offload_param")
_SECTIONS = ("fp16", "bf16", "bfloat16", "data_types", "zero_optimization", *_OFFLOAD_SECTIONS)
_OLD_OFFLOAD = {ZERO + "cpu_offload": OFFLOAD_OPTIMIZER, ZERO + "cpu_offload_param": OFFLOAD_PARAM}

# Each with a value of its type.
_READ: dict[str, Scalar] = {
    **KEPT,
    **dict.fromkeys((*SIZES, STAGE, MICROBATCHES, _BATCH, _MICROBATCH), 1),
    **dict.fromkeys(("fp16.initial_scale_power", "fp16.loss_scale_window"), 1),
    **dict.fromkeys((CLIPPING, "fp16.loss_scale"), 1.0),
    **dict.fromkeys(("fp16.enabled", "bf16.enabled", *_OLD_OFFLOAD), False),
    **dict.fromkeys((OFFLOAD_OPTIMIZER, OFFLOAD_PARAM), "none"),
}
_AT_LEAST_ONE = (MICROBATCHES, _BATCH, _MICROBATCH)
_CHOICES = {
    "gradient_allreduce_op": ("mean", "sum"),
    "communication_data_type": tuple(DTYPE_NAMES),
    "data_types.grad_accum_dtype": (*DTYPE_NAMES, *dict.fromkeys(DTYPE_NAMES.values())),
    **dict.fromkeys((OFFLOAD_OPTIMIZER, OFFLOAD_PARAM), ("none", "cpu", "nvme")),
}

# By the last part of the path.
_NOT_EXERCISED = {
    "a constant learning rate stands in": "scheduler",
    "the tiny model has no layer that it acts on": (
        "activation_checkpointing sparse_attention sparse_gradients progressive_layer_drop "
        "compression_training quantize_training weight_quantization quantization eigenvalue "
        "leaf_module keep_in_fp32_modules buffer_dtype param_dtype torch_autocast hybrid_engine"
    ),
    "only data parallelism is checked": (
        "pipeline tensor_parallel expert_parallel sequence_parallel_size data_parallel_size "
        "seq_parallel_communication_data_type use_data_before_expert_parallelism mics_shard_size "
        "mics_hierarchical_params_gather zero_hpz_partition_size"
    ),
    "it needs compiled kernels or an accelerator": (
        "amp compile zenflow reflow super_offload ratio graph_harvesting zero_quantized_weights "
        "zero_quantized_gradients zero_quantized_nontrainable_weights zeropp_loco_param "
        "fp16_master_weights_and_grads bf16_master_weights_and_grads bf16_optimizer_states"
    ),
    "it changes the data or the batch size, which the cases prescribe": (
        "autotuning curriculum_learning data_efficiency elasticity"
    ),
}
_REASONS = {key: reason for reason, keys in _NOT_EXERCISED.items() for key in keys.split()}
_IDLE_AT_ONE = ("ratio", "zero_hpz_partition_size", "sequence_parallel_size")
_NO_EFFECT = (
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
    "tensorboard wandb comet csv_monitor comms_logger flops_profiler checkpoint nebula datastates "
    "aio vocabulary_size dataloader_drop_last disable_python_gc zero_allow_untested_optimizer "
    "zero_force_ds_cpu_optimizer nvme_path pin_memory buffer_count buffer_size max_in_cpu "
    "fast_init pipeline_read pipeline_write cpuadam_cores_perc cpu_offload_use_pin_memory "
    "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
    "gather_16bit_weights_on_model_save elastic_checkpoint load_from_fp32_weights "
    "pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks"
)


def is_deepspeed(document: Document) -> bool:
    return any(key in (*_READ, *_SECTIONS, "optimizer") for key in document.data)


def read_deepspeed(document: Document, given: Mapping[str, Scalar] | None = None) -> EngineConfig:
    """`given` holds what a launcher puts in place of "auto"."""
    return _Reader(document, given or {}).read()


class _Reader:
    def __init__(self, document: Document, given: Mapping[str, Scalar]) -> None:
        self._document = document
        self._given = given
        self._settings: dict[str, Scalar] = {}
        self._automatic: list[str] = []
        self._remarks: list[Remark] = []

    def read(self) -> EngineConfig:
        for written, value in self._leaves("", self._document.data):
            self._sort(written, value)
        settings = self._settings
        for old, new in _OLD_OFFLOAD.items():
            if settings.pop(old, False):
                settings[new] = "cpu"
        if settings.get(STAGE, 0) not in range(4):
            raise self._document.wrong(STAGE, settings[STAGE], "0, 1, 2 or 3")
        # Sorted, so that bf16 has its turn before fp16.
        for setting in sorted(self._automatic):
            self._remark("assumed", setting, f'"auto" {self._assume(setting)}')
        if settings.get("fp16.enabled") and settings.get("bf16.enabled"):
            raise self._document.error("bf16.enabled", "and fp16.enabled cannot both be true")
        ranks = self._read_batch()
        return EngineConfig(settings=settings, ranks=ranks, remarks=tuple(self._remarks))

    def _leaves(self, prefix: str, section: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            setting = f"{prefix}{key}"
            if "." in str(key):
                self._remark("ignored", setting, "DeepSpeed reads sections, not dotted names")
            elif setting == "zero_optimization" and isinstance(value, bool):
                yield STAGE, int(value)  # The oldest spelling.
            elif setting == "bfloat16" and "bf16" in section:
                self._remark("ignored", setting, "DeepSpeed reads bf16 in its place")
            elif setting in _SECTIONS:
                yield from self._leaves(f"{setting}.", self._document.section(setting, value))
            elif value is not None:
                yield setting, value

    def _sort(self, written: str, value: Any) -> None:
        setting, key = _usual_name(written), written.rpartition(".")[2]
        if setting in _READ:
            if value == "auto":
                self._automatic.append(setting)
            else:
                self._settings[setting] = self._typed(setting, written, value)
        elif setting == "optimizer":
            self._read_optimizer(self._document.section(setting, value))
        elif key in _REASONS:
            if not _is_off(value) and not (key in _IDLE_AT_ONE and value == 1):
                self._remark("not exercised", setting, _REASONS[key])
        elif key in _NO_EFFECT.split():
            self._remark("ignored", setting, "no effect on the gradient")
        else:
            names = {name.rpartition(".")[2]: name for name in (*_READ, *_SECTIONS)}
            close = get_close_matches(key, names, 1, 0.8)
            hint = f"; did you mean {names[close[0]]}?" if close else ""
            self._remark("not exercised", setting, f"gradoracle does not know this key{hint}")

    def _typed(self, setting: str, written: str, value: Any) -> Scalar:
        document, example = self._document, _READ[setting]
        if setting in _CHOICES:
            return document.choice(written, value, _CHOICES[setting])
        if isinstance(example, bool):
            if isinstance(value, str) and "." not in setting:
                # Only sections convert text. Here DeepSpeed would take "false" as true.
                raise document.wrong(written, value, "true or false, without quotes")
            return document.flag(written, value)
        if isinstance(example, float):
            return document.number(written, value)
        return document.whole(written, value, setting in _AT_LEAST_ONE)

    def _read_optimizer(self, section: Mapping[str, Any]) -> None:
        if not (name := section.get("type")):
            return
        if not isinstance(name, str):
            raise self._document.wrong("optimizer.type", name, "a name")
        parameters = self._document.section("optimizer.params", section.get("params"))
        fused = name.lower() in ("adam", "adamw") and not parameters.get("torch_adam")
        self._settings["fused_adam"] = fused
        text = f"plain SGD stands in for {name}, so that no wrong factor is hidden"
        self._remark("not exercised", "optimizer", text)

    def _assume(self, setting: str) -> str:
        """Settle an "auto", and say how."""
        settings = self._settings
        if setting in SIZES or setting in (_BATCH, _MICROBATCH):
            return "follows the tiny model"
        if setting == MICROBATCHES:
            settings[setting] = None
            return "is up to your script; tried 1 to 4"
        guesses: dict[str, Scalar] = {
            CLIPPING: 1.0,
            STAGE: 2,
            "bf16.enabled": not settings.get("fp16.enabled"),
            "fp16.enabled": not settings.get("bf16.enabled"),
            **self._given,
        }
        if setting not in guesses:
            return "was taken as DeepSpeed's default"
        settings[setting] = guesses[setting]
        return f"was taken as {str(guesses[setting]).lower()}"

    def _read_batch(self) -> int | None:
        """The number of ranks, where the batch sizes give it."""
        settings = self._settings
        batch, microbatch = settings.pop(_BATCH, None), settings.pop(_MICROBATCH, None)
        if not (isinstance(batch, int) and isinstance(microbatch, int)):
            return None
        steps = settings.get(MICROBATCHES)
        ranks, rest = divmod(batch, microbatch * (steps if isinstance(steps, int) else 1))
        if rest:
            problem = f"is not a multiple of {_MICROBATCH} × {MICROBATCHES}"
            raise self._document.error(_BATCH, problem)
        if MICROBATCHES not in settings and ranks > 1:
            settings[MICROBATCHES] = None
            self._remark("assumed", MICROBATCHES, "follows from the ranks; tried 1 to 4")
        return ranks if steps or ranks == 1 else None

    def _remark(self, kind: Kind, setting: str, text: str) -> None:
        self._remarks.append(Remark(kind, setting, text))


def _usual_name(setting: str) -> str:
    """DeepSpeed also reads `bfloat16`, and stage 3's keys without their prefix."""
    if setting.startswith("bfloat16."):
        return setting.replace("bfloat16.", "bf16.", 1)
    prefixed = setting.replace(ZERO, f"{ZERO}stage3_", 1)
    return prefixed if prefixed in _READ else setting


def _is_off(value: object) -> bool:
    return value is False or (isinstance(value, dict) and value.get("enabled") is False)
