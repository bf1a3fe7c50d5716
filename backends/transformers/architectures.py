"""Tiny models of the library's own classes, built from a config with no download."""

import os
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import huggingface_hub.constants
import torch
import transformers
import transformers.pytorch_utils
from packaging.version import Version
from transformers.models.auto import modeling_auto

from gradoracle.backends import Context
from gradoracle.backends.kit.model_training import output_width, randomize
from gradoracle.backends.kit.releases import require
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.cases.model_steps import END, PAD, ModelCase, SamplesCase
from gradoracle.errors import Unsupported

# Otherwise TRL reports its use, and a package that peft imports looks for kernels on the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"
huggingface_hub.constants.HF_HUB_OFFLINE = True

RELEASE = Version(Version(transformers.__version__).base_version)
HAS_PEFT = find_spec("peft") is not None
if HAS_PEFT and find_spec("bitsandbytes"):
    # peft imports it at its first use, which would take seconds on every new rank.
    import_module("bitsandbytes")

# Each class has its own code for the loss, so the table is wide. The commonest come first.
_KINDS = {
    "causal": (
        "CAUSAL_LM",
        "llama gpt2 qwen2 qwen3 gemma2 gemma3_text phi3 opt gpt_neox bloom falcon gptj granite "
        "cohere olmo2 starcoder2 gpt_bigcode codegen xglm mpt biogpt ctrl",
    ),
    "packing": ("CAUSAL_LM", "llama qwen3 gemma2 gpt_neox"),
    "experts": ("CAUSAL_LM", "mixtral qwen3_moe qwen2_moe olmoe granitemoe gpt_oss"),
    "seq2seq": (
        "SEQ_TO_SEQ_CAUSAL_LM",
        "t5 bart t5gemma mt5 longt5 marian pegasus m2m_100 blenderbot",
    ),
    "masked": ("MASKED_LM", "bert modernbert roberta distilbert electra deberta-v2"),
    "tagging": ("TOKEN_CLASSIFICATION", "bert llama roberta modernbert gpt2 distilbert"),
    "classification": (
        "SEQUENCE_CLASSIFICATION",
        "llama bert gpt2 roberta modernbert distilbert qwen3 deberta-v2",
    ),
    "span": ("QUESTION_ANSWERING", "bert llama roberta distilbert"),
}
_EXPERTS = 3
_SIZES = {
    8: "hidden_size n_embd d_model dim embedding_size pooler_hidden_size word_embed_proj_dim "
    "intermediate_size ffn_dim n_inner d_ff dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size",
    1: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers",
    2: "num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok rotary_dim",
    4: "head_dim d_kv query_pre_attn_scalar",
    _EXPERTS: "num_local_experts num_experts",
    # Above and below any vocabulary here: an embedding of that many rows is taken for the tokens'.
    300: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
    6: "relative_attention_num_buckets",
    # A model may treat its first token apart.
    None: "bos_token_id forced_eos_token_id",
}
_OTHERWISE: dict[str, dict[str, Any]] = {
    # Rounding can carry a ReLU's input across zero, which no allowance covers.
    "t5": {"feed_forward_proj": "gated-gelu"},
    "longt5": {"feed_forward_proj": "gated-gelu", "local_radius": 4},
    "opt": {"activation_function": "gelu"},
    "m2m_100": {"activation_function": "gelu"},
    # At their usual sizes, these would hardly touch such small logits.
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 2.0},
    "cohere": {"logit_scale": 0.5},
    "gpt_neox": {"rotary_pct": 0.5},
    "codegen": {"n_embd": 16, "n_head": 4},
    "modernbert": {
        "cls_token_id": END,
        "sep_token_id": END,
        "reference_compile": False,
        # Some releases take only a model that has both kinds of attention.
        "num_hidden_layers": 2,
    },
}
_ROUTER = re.compile(r"\.(gate|router|router\.layer)\.weight$")
_HEADS = re.compile(r"head|embed_out|score|classifier|qa_outputs|predictions|vocab_|router|gate$")
_PEFT_TASKS = {"seq2seq": "SEQ_2_SEQ_LM", "masked": None, "tagging": "TOKEN_CLS"}
_PEFT_TASKS |= {"classification": "SEQ_CLS", "span": "QUESTION_ANS"}


def model_options(*kinds: str, most: int | None = None) -> dict[str, tuple[str, ...]]:
    """For each kind of model, or all, the first `most` architectures that this release has."""
    return {
        f"{kind}-model": tuple(n for n in _KINDS[kind][1].split() if n in _classes(kind))[:most]
        for kind in kinds or _KINDS
    }


def build_model(case: SamplesCase, context: Context) -> Any:
    """By the options `KIND-model`, `tied`, `eager_attention` and `lora`."""
    options = case.options
    if not (name := options.get(f"{case.kind}-model")):
        raise Unsupported(f"the case has no option {case.kind}-model")
    settings = _settings(str(name), case)
    settings |= {"use_cache": False, "num_labels": output_width(case)}
    # An encoder and its decoder always share their embedding. The experts' is made to route by.
    tied = case.kind == "seq2seq" or (bool(options.get("tied")) and not case.auxiliary)
    settings["tie_word_embeddings"] = tied
    if case.auxiliary:
        settings |= {"output_router_logits": True, "router_aux_loss_coef": case.auxiliary}
    if isinstance(case, ModelCase) and case.task == "multilabel":
        settings["problem_type"] = "multi_label_classification"
    config = tiny_config(str(name), **settings)
    attention = {"attn_implementation": "eager"} if options.get("eager_attention") else {}
    model = getattr(transformers, _classes(case.kind)[name])._from_config(config, **attention)
    model = model.to(context.device, torch_dtype(case.weight_dtype)).train()
    for module in model.modules():
        # Some heads have a dropout of their own.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if options.get("lora"):
        model = _with_lora(model, case)
    randomize(model, case.seed)
    if case.auxiliary:
        _settle_routing(model, case)
    return model


def tiny_config(name: str, **settings: Any) -> Any:
    """The sizes are the adapter's choice, so a release that rejects them is not at fault."""
    try:
        return transformers.AutoConfig.for_model(name, **settings)
    except Exception as error:
        raise RuntimeError(f"this release rejects the tiny config of {name}: {error}") from error


def _settings(name: str, case: SamplesCase) -> dict[str, Any]:
    tokens = {"vocab_size": case.vocabulary, "eos_token_id": END}
    if name != "t5gemma":
        return _tiny(name) | tokens
    # Each half has a config of its own, like Gemma 2's.
    half = _tiny("gemma2") | tokens | {"bos_token_id": PAD}
    return tokens | {"pad_token_id": PAD, "encoder": dict(half), "decoder": dict(half)}


def _classes(kind: str) -> Any:
    return getattr(modeling_auto, f"MODEL_FOR_{_KINDS[kind][0]}_MAPPING_NAMES")


@cache
def _tiny(name: str) -> dict[str, Any]:
    usual = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in usual}
    no_dropout = {key: 0.0 for key, value in usual.items() if "drop" in key and value}
    tokens = {"pad_token_id": PAD, "decoder_start_token_id": PAD}
    return sizes | no_dropout | tokens | _OTHERWISE.get(name, {})


def _with_lora(model: Any, case: SamplesCase) -> Any:
    require(HAS_PEFT, "peft beside it")
    import peft

    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    linear = (name for name, module in model.named_modules() if isinstance(module, kinds))
    targets = [name for name in linear if not _HEADS.search(name) and "expert" not in name]
    task = _PEFT_TASKS.get(case.kind, "CAUSAL_LM")
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, task_type=task)
    return peft.get_peft_model(model, config)


@torch.no_grad()
def _settle_routing(model: Any, case: SamplesCase) -> None:
    """Each token ranks the experts by a wide margin, so that no rounding can change its choice."""
    routers = [weight for name, weight in model.named_parameters() if _ROUTER.search(name)]
    if not routers:
        raise RuntimeError(f"found no router in {type(model).__name__}")
    for router in routers:
        router.copy_(torch.eye(*router.shape))
    random = torch.Generator().manual_seed(case.seed)
    ranks = torch.rand(case.vocabulary, _EXPERTS, generator=random).argsort(1)
    model.get_input_embeddings().weight[:, :_EXPERTS] = 12 * (ranks - 1)
