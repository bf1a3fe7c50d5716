"""Fill in what a DeepSpeed config leaves open, and say what becomes of its other keys."""

import math
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from itertools import product

from gradoracle.backends.deepspeed.settings import (
    CLIPPING,
    DATA_SIZE,
    FITTED,
    KEPT,
    MICROBATCHES,
    OFFLOADS,
    PARALLEL,
    SEQUENCE_SIZE,
    SIZES,
    STAGE,
    TENSOR_SIZE,
)
from gradoracle.backends.kit.reading import Refusal
from gradoracle.cases import Scalar
from gradoracle.cases.case import counted
from gradoracle.configs.document import Data, edited, settings_in
from gradoracle.configs.engine_config import EngineConfig
from gradoracle.configs.mesh_config import MeshConfig, parallel_sizes
from gradoracle.configs.model import ANY_RANKS, AUTO, Ask, Change, Given, Reading, Remark
from gradoracle.names import ZERO_STAGES

_BATCH, _MICROBATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
_SWITCHES = ("bf16.enabled", "bfloat16.enabled", "fp16.enabled")
_SECTIONS = (
    "fp16 bf16 bfloat16 data_types zero_optimization offload_optimizer offload_param "
    "tensor_parallel"
)
_USED = (*KEPT, *SIZES, *FITTED, *PARALLEL, *OFFLOADS.values(), _BATCH, _MICROBATCH)
_USED_KEYS = {setting.rpartition(".")[2].removeprefix("stage3_") for setting in _USED}
_NOT_EXERCISED = {
    "plain SGD stands in, so that no wrong factor is hidden": "optimizer",
    "a constant learning rate stands in": "scheduler",
    "the tiny model has no layer that it acts on": (
        "activation_checkpointing leaf_module keep_in_fp32_modules buffer_dtype param_dtype "
        "torch_autocast hybrid_engine weight_quantization quantization"
    ),
    "only data, tensor and sequence parallelism are checked": (
        "pipeline expert_parallel zero_hpz_partition_size"
    ),
    "the tiny network has a plan of its own": "partition_config preset_model",
    "it needs compiled kernels or an accelerator": (
        "compile zenflow reflow super_offload ratio zero_quantized_weights "
        "zero_quantized_gradients fp16_master_weights_and_grads bf16_master_weights_and_grads "
        "bf16_optimizer_states"
    ),
}
_REASONS = {key: reason for reason, keys in _NOT_EXERCISED.items() for key in keys.split()}
_IDLE_AT_ONE = ("ratio", "zero_hpz_partition_size")
_NO_EFFECT = (
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
    "tensorboard wandb comet csv_monitor comms_logger flops_profiler checkpoint datastates aio "
    "vocabulary_size dataloader_drop_last disable_python_gc zero_allow_untested_optimizer "
    "zero_force_ds_cpu_optimizer nvme_path pin_memory buffer_count buffer_size max_in_cpu "
    "fast_init pipeline_read pipeline_write cpuadam_cores_perc cpu_offload_use_pin_memory "
    "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save elastic_checkpoint "
    "load_from_fp32_weights pipeline_loading_checkpoint log_trace_cache_warnings "
    "keep_module_on_host"
)
_WHEN_AUTO = {
    **dict.fromkeys((*KEPT, *FITTED), "DeepSpeed takes its default"),
    **dict.fromkeys(_SWITCHES, "tried on and off; --precision picks one"),
    **dict.fromkeys(OFFLOADS.values(), "tried with and without offload"),
    CLIPPING: "tried with several limits, and with none",
    MICROBATCHES: "tried 1 to 4, or what the batch sizes give; --accumulation picks one",
    STAGE: "tried each stage",
}


def read_deepspeed(data: Data, given: Given, ask: Ask) -> Reading:
    """Each way to fill in the open values that DeepSpeed accepts. It must accept one."""
    if given.accumulation:
        data = {**data, MICROBATCHES: given.accumulation}
    written = {".".join(keys): value for keys, value in settings_in(data)}
    automatic = [setting for setting, value in written.items() if value == AUTO]
    stages = [{STAGE: stage} for stage in ZERO_STAGES] if STAGE in automatic else [{}]
    defaults = {stage: ask("deepspeed", _plainest(stage), 1) for stage in ZERO_STAGES}
    # With both batch sizes given, the number of ranks settles the accumulation.
    settled = all(isinstance(data.get(size), int) for size in (_BATCH, _MICROBATCH))
    drawn = {CLIPPING, *OFFLOADS.values(), *[MICROBATCHES] * (not settled)} & {*automatic}
    configs: dict[tuple[str, int], EngineConfig] = {}
    refusals = []
    counts = [given.ranks] if given.ranks else _possible_ranks(data)
    for precision, stage, ranks in product(_precisions(automatic, given), stages, counts):
        try:
            read = _read_on(ranks, _filled(data, {**precision, **stage}), ask)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        steps = AUTO if MICROBATCHES in drawn else read.pop(MICROBATCHES)
        # A default is left unsaid, since it may change with the stage.
        usual = {
            s for s in KEPT if s not in written and read.get(s) == defaults[read[STAGE]].get(s)
        }
        settings = {s: value for s, value in read.items() if s not in {*usual, MICROBATCHES}}
        settings |= dict.fromkeys(drawn - {MICROBATCHES}, AUTO)
        kind = MeshConfig if parallel_sizes(settings) else EngineConfig
        config = kind(settings=settings, defaults=defaults, accumulation={})
        config = configs.get((config.dtype, config.stage), config)
        accumulation = {**config.accumulation, ranks: steps}
        configs[config.dtype, config.stage] = replace(config, accumulation=accumulation)
    if not configs:
        raise refusals[0]
    chosen = (s for s in automatic if s in _WHEN_AUTO and not (given.precision and s in _SWITCHES))
    remarks = [Remark("assumed", s, f'"auto": {_WHEN_AUTO[s]}') for s in chosen]
    if CLIPPING not in written:
        text = f"is not set, and this release's default is {defaults[0][CLIPPING]}"
        remarks.append(Remark("assumed", CLIPPING, text))
    if "tensor" in _written_sizes(data) and TENSOR_SIZE not in defaults[0]:
        text = "this release cannot train the tiny network with it"
        remarks.append(Remark("not exercised", TENSOR_SIZE, text))
    return Reading(list(configs.values()), remarks)


def key_remarks(data: Data, prefix: str = "") -> Iterator[Remark]:
    """For each key that does not reach the engine."""
    for key, value in data.items():
        setting, name = prefix + key, key.removeprefix("stage3_")
        off = not value or (isinstance(value, dict) and value.get("enabled") is False)
        if key in _SECTIONS.split():
            yield from key_remarks(value, f"{setting}.") if isinstance(value, dict) else ()
        elif name in _NO_EFFECT.split():
            yield Remark("ignored", setting, "no effect on the gradient")
        elif name in _REASONS:
            if not off and not (name in _IDLE_AT_ONE and value == 1):
                yield Remark("not exercised", setting, _REASONS[name])
        # DeepSpeed refuses a stray key in a section, and passes over one at the top.
        elif not (setting in _USED or (prefix and name in _USED_KEYS) or "cpu_offload" in key):
            close = get_close_matches(key, [*_USED, *_SECTIONS.split()], 1, 0.8)
            hint = f"; did you mean {close[0]}?" if close and not prefix else ""
            yield Remark("not exercised", setting, f"gradoracle does not pass it on{hint}")


def _precisions(automatic: list[str], given: Given) -> list[Change]:
    if given.precision:
        return [{f"{name}.enabled": name == given.precision for name in ("fp16", "bf16")}]
    switches = [s for s in _SWITCHES if s in automatic]
    return [{switch: switch == on for switch in switches} for on in (*switches, None)]


def _written_sizes(data: Data) -> dict[str, int]:
    return parallel_sizes({".".join(keys): value for keys, value in settings_in(data)})


def _possible_ranks(data: Data) -> tuple[int, ...]:
    sizes = _written_sizes(data)
    batch, size, steps = (data.get(name) for name in (_BATCH, _MICROBATCH, MICROBATCHES))
    counted_ranks = data.get(DATA_SIZE) if SEQUENCE_SIZE in data else None
    if isinstance(batch, int) and isinstance(size, int) and isinstance(steps, int):
        counted_ranks = batch // (size * steps or 1)
    if not isinstance(counted_ranks, int):
        return tuple(count * math.prod(sizes.values()) for count in ANY_RANKS)
    ranks, tensor = max(counted_ranks, 1), sizes.get("tensor", 1)
    return (ranks * sizes.get("sequence", 1) * (tensor if ranks % tensor else 1),)


def _read_on(ranks: int, data: Data, ask: Ask) -> Data:
    """The batch size counts the ranks along `tensor`, unless the script passes an mpu."""
    try:
        read: Data = ask("deepspeed", data, ranks)
    except Refusal as refusal:
        tensor = _written_sizes(data).get("tensor", 1)
        if _BATCH not in str(refusal) or ranks % tensor or tensor == 1:
            raise
        read = ask("deepspeed", data, ranks // tensor)
    # The engine would find these out only as it makes its process groups.
    sizes = parallel_sizes(read)
    if ranks % math.prod(sizes.values()):
        shares = " and ".join(f"{size} along {axis}" for axis, size in sizes.items())
        raise Refusal(f"{counted(ranks, 'rank')} cannot be laid out with {shares}")
    if "sequence" in sizes and read[DATA_SIZE] not in (None, ranks // sizes["sequence"]):
        raise Refusal(f"{DATA_SIZE} times {SEQUENCE_SIZE} must be the number of ranks, {ranks}")
    return read


def _filled(data: Data, change: Change) -> Data:
    """As a trainer would hand it over. DeepSpeed works out the batch sizes that are left out."""
    sizes: dict[str, Scalar] = {
        name: None for name in (_BATCH, _MICROBATCH, MICROBATCHES) if data.get(name) == AUTO
    }
    if sizes and all(data.get(name) in (AUTO, None) for name in (_BATCH, _MICROBATCH)):
        sizes[_MICROBATCH] = 1
    limit = {CLIPPING: 1.0} if data.get(CLIPPING) == AUTO else {}
    edits = {**sizes, **limit, **change}.items()
    return reduce(lambda held, edit: edited(held, tuple(edit[0].split(".")), edit[1]), edits, data)


def _plainest(stage: int) -> Data:
    return {_MICROBATCH: 1, "zero_optimization": {"stage": stage}}
