"""`Trainer` on tiny causal language models, built from a config with no download."""

import tempfile
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
)

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import confirm_distributed, forget_state
from gradoracle.backends.kit.autocast import confirming_products, under_autocast
from gradoracle.backends.kit.probe import scheduler_for
from gradoracle.backends.kit.tensors import snapshot, torch_dtype
from gradoracle.backends.transformers import models
from gradoracle.backends.transformers.architectures import tiny_config
from gradoracle.backends.transformers.arguments import averaging, training_arguments
from gradoracle.cases import Observation, Variant
from gradoracle.cases.accumulation import TokenCase

_SMALL = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {**_SMALL, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "phi3": {**_SMALL, "num_key_value_heads": 2, "original_max_position_embeddings": 16},
    "qwen2": {**_SMALL, "num_key_value_heads": 1},
    "opt": {**_SMALL, "ffn_dim": 8, "word_embed_proj_dim": 8},
}
# Looked up here, so that the host imports each model once for all ranks.
_MODELS = [
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.for_model(name))]
    for name in _ARCHITECTURES
]


class _Watcher(TrainerCallback):  # type: ignore[misc]
    """Records what reaches the head in each forward, and what the optimizer is given."""

    def __init__(self, model: Any) -> None:
        self.outputs: dict[str, Any] = {"updates": 0}
        self.witnesses: dict[str, Any] = {}
        self._head = model.get_output_embeddings()
        self._epoch = self._batch = -1
        model.get_input_embeddings().register_forward_hook(self._on_tokens)
        self._head.register_forward_hook(self._on_logits)

    def on_epoch_begin(self, *arguments: Any, **named: Any) -> None:
        self._epoch, self._batch = self._epoch + 1, -1

    def before_update(self, optimizer: Any, *arguments: Any) -> None:
        update = self.outputs["updates"]
        self.outputs[f"gradient/update{update}"] = snapshot(self._head.weight.grad)
        self.outputs[f"lr/update{update}"] = optimizer.param_groups[0]["lr"]

    def after_update(self, *arguments: Any) -> None:
        self.outputs[f"weight/update{self.outputs['updates']}"] = snapshot(self._head.weight)
        self.outputs["updates"] += 1

    def _on_tokens(self, module: Any, inputs: Any, output: Any) -> None:
        self._batch += 1
        self._witness("samples", inputs[0][:, 0])

    def _on_logits(self, module: Any, inputs: Any, output: Any) -> None:
        self._witness("hidden", inputs[0])
        self._witness("logits", output)

    def _witness(self, name: str, tensor: torch.Tensor) -> None:
        self.witnesses[f"{name}/epoch{self._epoch}/batch{self._batch}"] = snapshot(tensor)


def token_mean(case: TokenCase, context: Context) -> Observation:
    forget_state()
    model = _model(case, context)
    watcher = _Watcher(model)
    head = model.get_output_embeddings().weight
    body = [weight for weight in model.parameters() if weight is not head]
    # The body takes part in backward and in communication, but stays where it is.
    groups: list[dict[str, Any]] = [{"params": [head]}, {"params": body, "lr": 0.0}]
    optimizer = torch.optim.SGD(groups, lr=1.0)
    optimizer.register_step_pre_hook(watcher.before_update)
    optimizer.register_step_post_hook(watcher.after_update)
    rows = zip(case.tokens.tolist(), case.labels.tolist(), strict=True)
    with tempfile.TemporaryDirectory(prefix="gradoracle-") as scratch:
        trainer = Trainer(
            model=model,
            args=_arguments(case, context, scratch),
            train_dataset=[{"input_ids": tokens, "labels": labels} for tokens, labels in rows],
            optimizers=(optimizer, scheduler_for(optimizer, case.scheduled)),
            callbacks=[watcher],
        )
        with confirming_products(model, case):
            trainer.train()
    confirm_distributed(trainer.model_wrapped, context)
    return Observation(watcher.outputs, watcher.witnesses)


def _model(case: TokenCase, context: Context) -> Any:
    name = str(case.options.get("architecture", "llama"))
    config = tiny_config(
        name,
        **_ARCHITECTURES[name],
        vocab_size=case.vocabulary,
        tie_word_embeddings=False,
        use_cache=False,
        pad_token_id=None,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = AutoModelForCausalLM.from_config(config).to(
        context.device, torch_dtype(case.weight_dtype)
    )
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    return model


def _arguments(case: TokenCase, context: Context, folder: str) -> Any:
    return training_arguments(
        context,
        folder,
        per_device_train_batch_size=case.batch_size,
        gradient_accumulation_steps=case.microbatches,
        num_train_epochs=case.epochs,
        dataloader_drop_last=case.drop_last,
        label_smoothing_factor=case.label_smoothing,
        bf16=case.autocast,
        **averaging(case.average_across_ranks, context),
    )


_TRAINER = Variant(
    name="trainer",
    operation="token_mean",
    run=token_mean,
    max_ranks=None,
    options={"architecture": tuple(_ARCHITECTURES)},
    cost="medium",
)

# Its float16 scaler skips the first steps of a real model, and is checked in `network_steps`.
VARIANTS = (
    _TRAINER,
    under_autocast(_TRAINER, dtypes=("bfloat16",), cost="heavy"),
    *models.VARIANTS,
)
