"""Run a tiny language model through bergson's own loop: padding, loss, hooks and index."""

import math
import re
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import bergson
import numpy as np
import torch
from bergson.collector.collector import CollectorComputer
from bergson.gradients import AdafactorNormalizer, AdamNormalizer
from datasets import Dataset
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Phi3Config, Phi3ForCausalLM

from gradoracle.backends import Context
from gradoracle.backends.bergson import processor as processors
from gradoracle.backends.bergson import release
from gradoracle.backends.bergson.batches import BATCHING, Watcher
from gradoracle.backends.bergson.collecting import (
    Blocks,
    attention_config,
    by_block,
    layer_blocks,
    token_settings,
)
from gradoracle.backends.kit.releases import require
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.cases import Observation
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.projection_sketches import LAYERS_PER_BLOCK, TransformerCase

_LAYERS = {
    "gpt2": ("h.{}.attn.c_attn", "h.{}.attn.c_proj", "h.{}.mlp.c_fc", "h.{}.mlp.c_proj"),
    "phi3": (
        "layers.{}.self_attn.qkv_proj",
        "layers.{}.self_attn.o_proj",
        "layers.{}.mlp.gate_up_proj",
        "layers.{}.mlp.down_proj",
    ),
}

OPTIONS = {
    **release.SCALES,
    "loss_reduction": ("sum", "mean"),
    "batches": BATCHING,
    "index": ("disk",) * 7 + ("memory",) * hasattr(bergson, "InMemoryCollector"),
}


def sketch(case: TransformerCase, context: Context) -> Observation:
    sink, notes = case.options.get("index", "disk"), []
    if context.device == "cpu" and _index_needs_cuda():
        sink, notes = "scorer", ["this release's index needs CUDA, so a scorer took the gradients"]
    if release.PER_TOKEN and case.per_token and "prompts" in case.traits:
        require(_keeps_prompt_rows(), "per-token rows for a prompt")
    torch.manual_seed(case.seed)
    model = _build_model(case).to(context.device, torch_dtype(case.dtype)).eval()
    names = [
        name.format(block) for block in range(case.blocks) for name in _LAYERS[case.architecture]
    ]
    watcher = Watcher(case)
    watcher.watch_head(model.get_output_embeddings())
    witnesses: dict[str, Any] = {}
    blocks: Blocks = {}
    heads, moments = {}, {}
    for index, name in enumerate(names):
        layer = model.base_model.get_submodule(name)
        watcher.watch_layer(layer, index)
        rows, columns = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
        split = case.heads if case.split_heads and index % LAYERS_PER_BLOCK == 0 else None
        bias = layer.bias is not None
        blocks |= layer_blocks(index, name, split, rows, columns + (bias and case.include_bias))
        if split:
            heads[name] = attention_config(rows, split)
        if case.normalizer:
            require(release.BIAS_MOMENTS or not (bias and case.include_bias), "moments of a bias")
            drawn = _draw_moments(case, rows, columns, bias, context)
            witnesses |= {f"{kind}/l{index}": values for kind, values in drawn.items()}
            if not release.BIAS_MOMENTS:
                drawn.pop("bias_moments", None)
            kind = AdamNormalizer if case.normalizer == "adam" else AdafactorNormalizer
            moments[name] = kind(*drawn.values())
    if moments and release.CHECKPOINTS:
        prefixed = {f"{model.base_model_prefix}.{name}": own for name, own in moments.items()}
        moments = processors.through_checkpoint(model, prefixed)
    processor = processors.build_processor(
        case, case.projection, normalizers=moments, include_bias=case.include_bias
    )
    collected = _run(model, processor, heads, case, watcher.batches, sink)
    outputs = by_block("sketch", *collected, blocks) | watcher.gradients()
    witnesses |= watcher.by_document()
    if case.loss:
        outputs["loss_gradient"] = witnesses.pop("loss_gradient")
    witnesses |= processors.block_matrices(processor, case.projection, blocks, case.dtype, context)
    return Observation(outputs, witnesses, tuple(notes))


@cache
def _index_needs_cuda() -> bool:
    if not hasattr(bergson, "PreprocessConfig"):
        return True
    rows = Dataset.from_dict({"input_ids": [[0]]})
    try:
        bergson.Builder(rows, {"l0": 1}, torch.float32, bergson.PreprocessConfig())
    except (AssertionError, RuntimeError) as error:
        if not re.search("CUDA|NVIDIA", str(error)):
            raise
        return True
    return False


@cache
def _keeps_prompt_rows() -> bool:
    """Earlier releases document that only a position with a target has a row."""
    rows = Dataset.from_dict({"length": [2], "labels": [[IGNORED_LABEL] * 2]})
    return bool(bergson.data.compute_num_token_grads(rows)[0])


def _run(
    model: Any,
    processor: Any,
    heads: dict[str, Any],
    case: TransformerCase,
    batches: list[list[int]],
    sink: object,
) -> tuple[dict[str, Any], Any]:
    """`sink` says where the gradients go: to "disk", to "memory" or to a "scorer"."""
    data = _dataset(case)
    scored: list[tuple[list[int], dict[str, Any]]] = []

    def score(numbers: list[int], gradients: dict[str, Any]) -> None:
        scored.append((numbers, dict(gradients)))

    scorer = {"scorer": score} if sink == "scorer" else {}
    with TemporaryDirectory() as folder:
        settings = bergson.IndexConfig(
            run_path=f"{folder}/index",
            **_loss_settings(case),
            **token_settings(case.per_token),
        )
        settings.partial_run_path.mkdir()
        collector = (bergson.InMemoryCollector if sink == "memory" else bergson.GradientCollector)(
            model=model.base_model,
            data=data,
            cfg=settings,
            processor=processor,
            attention_cfgs=heads,
            **scorer,
        )
        computer = CollectorComputer(
            model, data, collector=collector, batches=batches, cfg=settings
        )
        computer.run_with_collector_hooks()
        shapes = collector.shapes()
        if sink != "disk":
            return _in_order(scored, case) if scorer else collector.gradients, shapes
        rows = np.array(collector.builder.grad_buffer)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    return dict(zip(shapes, np.split(rows, ends[:-1], axis=1), strict=True)), shapes


def _in_order(
    scored: list[tuple[list[int], dict[str, Any]]], case: TransformerCase
) -> dict[str, Any]:
    """A scorer gets each batch's rows, with the numbers of its documents."""
    numbers = [number for batch, _ in scored for number in batch]
    counts = [len(case.documents[number]) - 1 if case.per_token else 1 for number in numbers]
    order = np.argsort(np.repeat(numbers, counts), kind="stable")
    rows = {name: torch.cat([each[name] for _, each in scored]) for name in scored[0][1]}
    return {name: each[order] if len(each) == len(order) else each for name, each in rows.items()}


def _dataset(case: TransformerCase) -> Any:
    documents = list(map(list, case.documents))
    columns: dict[str, Any] = {"input_ids": documents, "length": list(map(len, documents))}
    if case.loss and case.loss.prompts:
        columns["labels"] = case.labels
    if case.loss and case.loss.weights:
        columns["advantage"] = list(case.loss.weights)
    return Dataset.from_dict(columns)


def _loss_settings(case: TransformerCase) -> dict[str, Any]:
    if not (loss := case.loss):
        return {"loss_reduction": case.options.get("loss_reduction", "sum")}
    settings: dict[str, Any] = {"loss_reduction": loss.reduction}
    if loss.function == "log-odds":
        require(release.LOG_ODDS, "log-odds loss")
        settings["loss_fn"] = "log_odds"
    if loss.label_smoothing:
        require(release.SMOOTHING, "label_smoothing")
        settings["label_smoothing"] = loss.label_smoothing
    return settings


def _draw_moments(
    case: TransformerCase, rows: int, columns: int, bias: bool, context: Context
) -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {"moments": (rows, columns)}
    if case.normalizer == "adafactor":
        shapes = {"row_moments": (rows,), "col_moments": (columns,)}
    if bias:
        shapes["bias_moments"] = (rows,)
    dtype = torch.float64 if case.dtype == "float64" else torch.float32
    return {
        name: torch.empty(shape, dtype=dtype).uniform_(-6, 0).exp2().to(context.device)
        for name, shape in shapes.items()
    }


def _build_model(case: TransformerCase) -> Any:
    width = case.heads * case.head_size
    # At the usual 0.02, most of so small a model's gradients would underflow in float16.
    common = {
        "vocab_size": case.vocabulary,
        "initializer_range": 0.4,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    longest = max(map(len, case.documents))
    if case.architecture == "gpt2":
        sizes = {"n_embd": width, "n_layer": case.blocks, "n_head": case.heads}
        return GPT2LMHeadModel(
            GPT2Config(**common, **sizes, n_inner=case.hidden, n_positions=longest)
        )
    return Phi3ForCausalLM(
        Phi3Config(
            **common,
            hidden_size=width,
            num_hidden_layers=case.blocks,
            num_attention_heads=case.heads,
            intermediate_size=case.hidden,
        )
    )
