"""The trainers on preferences and rewards: DPO, KTO, reward models, ORPO, CPO and GRPO."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, get_args

from datasets import Dataset

from gradoracle.backends import Context
from gradoracle.backends.kit.model_training import ModelTraining
from gradoracle.backends.kit.releases import limit_without, require
from gradoracle.backends.transformers.architectures import build_model, model_options
from gradoracle.backends.transformers.session import MODEL_OPTIONS, barrier, train
from gradoracle.backends.trl.configs import config_for, has, mentions, part
from gradoracle.backends.trl.text import tokenizer_for, words
from gradoracle.cases import Observation, Variant
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import PAD
from gradoracle.cases.preference_steps import GROUP, Objective, PreferenceCase


def preference_steps(case: PreferenceCase, context: Context) -> Observation:
    new_model = partial(build_model, case, context)
    model = new_model()
    run = ModelTraining(case, context, model, _implied_anchor(case, model))
    return train(case, context, run, new_model, partial(_trainer, case, context, run))


def _implied_anchor(case: PreferenceCase, model: Any) -> Any:
    """What the trainer takes for its reference when it is given none."""
    if not case.options.get("lora"):
        return copy.deepcopy(model).requires_grad_(False) if case.method == "grpo" else None
    anchor = copy.deepcopy(model)
    # Later releases keep a copy of the adapter as it was, where earlier ones switch it off.
    if not mentions(case.method, 'add_adapter("ref"'):
        require(not case.is_off_policy, "copy of the adapter for a reference")
        anchor.base_model.disable_adapter_layers()
    return anchor.requires_grad_(False)


def _trainer(
    case: PreferenceCase, context: Context, run: ModelTraining, usual: dict[str, Any]
) -> Any:
    rows, parts = _rows(case), dict[str, Any]()
    if case.method in ("dpo", "kto") and not case.options.get("lora"):
        parts["ref_model"] = copy.deepcopy(run.anchor)
    if case.method == "grpo":
        parts = {"reward_funcs": _reward, "rollout_func": partial(_rollout, case, context)}
        # It loads its reference by the model's name, from where it was saved.
        run.model.config.name_or_path = start = f"{usual['output_dir']}/start"
        if case.beta and not case.options.get("lora"):
            run.anchor.save_pretrained(start, is_main_process=context.rank == 0)
            barrier(context)
    dataset, precomputed = Dataset.from_list(rows), case.options.get("precompute_ref_log_probs")
    if precomputed == "on-disk":
        dataset = _from_disk(dataset, context, f"{usual['output_dir']}/samples")
    evaluated = dataset.select([0] * GROUP * context.world_size)
    config = config_for(
        case.method,
        usual | _settings(case) | {"per_device_eval_batch_size": GROUP},
        remove_unused_columns=case.method == "dpo",
        max_length=128,
        max_prompt_length=64,
        pad_to_multiple_of=case.options.get("pad_to_multiple_of"),
        precompute_ref_log_probs=bool(precomputed),
        router_aux_loss_coef=case.auxiliary or None,
    )
    return part(case.method, "Trainer")(
        model=run.model,
        args=config,
        train_dataset=dataset,
        eval_dataset=evaluated if case.interruption == "evaluation" else None,
        processing_class=tokenizer_for(case),
        optimizers=(run.optimizer, run.scheduler),
        **parts,
    )


def _from_disk(dataset: Any, context: Context, folder: str) -> Any:
    if context.rank == 0 and not Path(folder).exists():
        dataset.save_to_disk(folder)
    barrier(context)
    return Dataset.load_from_disk(folder)


def _rows(case: PreferenceCase) -> list[dict[str, Any]]:
    rows = []
    for n, length in enumerate(case.prompt_lengths):
        prompt, reward = words(case.tokens[n, :length]), int(case.rewards[n])
        chosen, rejected = words(case.tokens[n, length:]), words(case.rejected[n, length:])
        row: dict[str, Any] = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        if case.method == "kto":
            row = {"prompt": prompt, "completion": chosen, "label": reward > 0}
        elif case.method == "reward":
            whole = (words(each[n], with_end=True) for each in (case.tokens, case.rejected))
            row = dict(zip(("chosen", "rejected"), whole, strict=True), margin=float(reward))
        elif case.method == "grpo":
            # The rollout looks up the prompt's tokens and completions by this number.
            row = {"prompt": str(n)}
        rows.append(row)
    return rows[::GROUP] if case.method == "grpo" else rows


def _settings(case: PreferenceCase) -> dict[str, Any]:
    if case.method == "reward":
        return {"center_rewards_coefficient": case.term_weight or None}
    settings: dict[str, Any] = {"beta": case.beta}
    if case.loss_type or case.method == "grpo":
        settings["loss_type"] = case.loss_type or "grpo"
    if case.label_smoothing:
        settings["label_smoothing"] = case.label_smoothing
    match case.method:
        case "dpo":
            return settings | _dpo_settings(case)
        case "kto":
            return settings | {"undesirable_weight": case.term_weight}
        case "cpo":
            return settings | {"cpo_alpha": case.term_weight}
        case "grpo":
            return settings | {
                "num_generations": GROUP,
                "max_completion_length": case.tokens.shape[1],
                "steps_per_generation": case.generation_batches or case.microbatches,
                "mask_truncated_completions": case.mask_truncated,
                # So wide that no ratio is clipped.
                "epsilon": 1.0,
                "epsilon_high": 1000.0,
                "temperature": case.temperature,
                "scale_rewards": "group" if case.scale_rewards else "none",
                **({"use_bias_correction_kl": True} if case.beta else {}),
            }
    return settings


def _dpo_settings(case: PreferenceCase) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if case.term_weight:
        settings["loss_type"] = [case.loss_type or "sigmoid", "sft"]
        settings["loss_weights"] = [1.0, case.term_weight]
    if case.divergence != "reverse_kl":
        settings |= {"f_divergence_type": case.divergence, "f_alpha_divergence_coef": 0.5}
    if case.tail_weight != 1:
        settings["ld_alpha"] = case.tail_weight
    return settings | ({"use_weighting": True} if case.pair_weights else {})


def _rollout(case: PreferenceCase, context: Context, prompts: list[str], trainer: Any) -> Any:
    """Fixed completions. Each prompt comes once for each of them, and may span two ranks."""
    places = enumerate(prompts, context.rank * len(prompts))
    samples = [int(prompt) + place % GROUP for place, prompt in places]
    rows = [(case.tokens[n].tolist(), case.prompt_lengths[n]) for n in samples]
    masks = [
        (case.labels[n, length:] != IGNORED_LABEL)[case.tokens[n, length:] != PAD].tolist()
        for n, (_, length) in zip(samples, rows, strict=True)
    ]
    has_mask = "masked-tokens" in case.traits
    require(not has_mask or mentions("grpo", "env_mask"), "env_mask")
    return {
        **({"env_mask": [list(map(int, mask)) for mask in masks]} if has_mask else {}),
        "prompt_ids": [row[:length] for row, length in rows],
        "completion_ids": [[t for t in row[length:] if t != PAD] for row, length in rows],
        "logprobs": None,
        "given_reward": [float(case.rewards[n]) for n in samples],
    }


def _reward(given_reward: list[float], **others: Any) -> list[float]:
    return given_reward


def _is_present(objective: str) -> bool:
    method, _, loss_type = objective.partition("-")
    if method == "grpo" and not mentions(method, "if self.rollout_func is not None"):
        return False
    # Earlier releases centre BCO's rewards on a running mean.
    if loss_type == "bco_pair" and mentions(method, "RunningMoments"):
        return False
    return mentions(method, f'"{loss_type}"' if loss_type else "Trainer")


_DIVERGENCES = ("reverse_kl", "js_divergence", "alpha_divergence")
_PRESENT = tuple(filter(_is_present, get_args(Objective)))
PREFERENCES = Variant(
    name="preferences",
    operation="preference_steps",
    run=preference_steps,
    max_ranks=None,
    offers=("generations", "completion_mask"),
    limits={
        **limit_without(get_args(Objective) == _PRESENT, "other objective", objective=_PRESENT),
        **limit_without(has("dpo", "loss_weights"), "sum of DPO losses", dpo_with_sft=(False,)),
        **limit_without(has("dpo", "ld_alpha"), "LD-DPO", tail_weight=(1.0,)),
        **limit_without(mentions("dpo", "forward_kl"), "forward KL", divergence=_DIVERGENCES),
    },
    options={
        **model_options("causal", "classification", "experts", most=1),
        "lora": MODEL_OPTIONS["lora"],
        "checkpointing": (False, False, "non-reentrant"),
        "precompute_ref_log_probs": (False,) * 8 + ("on-disk",) * 3 + ("in-memory",),
        "pad_to_multiple_of": (None, None, 8),
    },
    cost="heavy",
)
