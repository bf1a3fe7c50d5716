"""Ulysses: each rank has some tokens, and in attention all tokens of some heads.

The engine sums gradients over those ranks, so each backpropagates its tokens' share of the loss.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import CONFIG_DTYPES
from gradoracle.backends.deepspeed.mesh.groups import module_of
from gradoracle.backends.deepspeed.mesh.layout import Layout
from gradoracle.backends.deepspeed.mesh.loop import EngineLoop
from gradoracle.backends.deepspeed.settings import DATA_SIZE, SEQUENCE_FORMAT, SEQUENCE_SIZE
from gradoracle.backends.kit.mesh_network import attend
from gradoracle.backends.kit.releases import require, unsupported_without
from gradoracle.cases import Only
from gradoracle.cases.mesh_network import Attention
from gradoracle.names import DTYPES

_LAYER: Any = module_of("sequence.layer")
_MPU: Any = module_of("runtime.sequence_parallel.parallel_state_sp")


class SequenceLoop(EngineLoop):
    """With `DistributedAttention`. The groups come from the config's two sizes, or from an mpu."""

    def config(self) -> dict[str, Any]:
        mesh = self.case.mesh
        config = super().config() | {SEQUENCE_SIZE: mesh.sequence}
        if self.case.options.get("narrow_communication"):
            config[SEQUENCE_FORMAT] = CONFIG_DTYPES[self.case.dtype]
        return config if self._has_mpu else config | {DATA_SIZE: mesh.data}

    def start(self, model: nn.Module, config: dict[str, Any], **arguments: Any) -> Any:
        if self._has_mpu:
            require(_MPU, "mpu for Ulysses")
            _MPU.initialize_sequence_parallel(self.case.mesh.sequence)
            arguments["mpu"] = _MPU
        engine = super().start(model, config, **arguments)
        for module, attention in self._attention():
            module.attend = self._distributed(attention, engine.seq_parallel_group)
        return engine

    def confirm(self) -> None:
        peers = self.case.mesh.peers(self.context.rank, "sequence")
        assert dist.get_process_group_ranks(self.engine.seq_parallel_group) == peers

    @property
    def _has_mpu(self) -> bool:
        return self.case.options.get("groups", "mpu") == "mpu"

    def _attention(self) -> list[tuple[Any, Attention]]:
        stage = self.stages[0]
        bodies = ((stage.get_submodule(name).body, unit.body) for name, unit in stage.units.items())
        return [(module, body) for module, body in bodies if isinstance(body, Attention)]

    def _distributed(self, attention: Attention, group: Any) -> Any:
        local = partial(attend, causal=attention.causal)
        if not self.case.options.get("sequence_first"):
            return partial(_LAYER.DistributedAttention(local, group, 2, 1), batch_dim_idx=0)
        inner = _LAYER.DistributedAttention(partial(_swapped, local), group, 2, 0)
        return partial(_swapped, partial(inner, batch_dim_idx=1))


def _swapped(function: Any, *heads: Tensor) -> Tensor:
    """The function, on tensors whose examples and tokens have changed places."""
    output: Tensor = function(*(each.transpose(0, 1) for each in heads))
    return output.transpose(0, 1)


class TransformersLoop(SequenceLoop):
    """With the function that `UlyssesSPAttentionHF` registers as transformers' `sdpa`."""

    refusals = ("is not divisible by SP size",)

    def _distributed(self, attention: Attention, group: Any) -> Any:
        case = self.case
        sizes = SimpleNamespace(
            num_attention_heads=attention.heads,
            num_key_value_heads=attention.key_heads,
            head_dim=attention.head_size,
            hidden_size=case.network.width,
            num_hidden_layers=1,
        )
        sizes.get_text_config = lambda: sizes
        functions = import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
        ulysses: Any = module_of("runtime.sequence_parallel.ulysses_sp")
        # It expects to be called once in a process, and a case's layers differ in their heads.
        with (
            patch.dict(functions._local_mapping),
            patch.multiple(_MPU, _SEQUENCE_PARALLEL_GROUP=None, _SEQUENCE_DATA_PARALLEL_GROUP=None),
        ):
            ulysses.UlyssesSPAttentionHF.register_with_transformers(
                SimpleNamespace(config=sizes),
                core_attn_implementation="sdpa",
                sequence_parallel_size=case.mesh.sequence,
                micro_batch_size=case.labels.shape[3],
                seq_length=case.tokens,
                seq_length_is_variable=bool(case.options.get("seq_length_is_variable")),
            )
            registered = functions["sdpa"]
        layer = SimpleNamespace(
            training=True,
            is_causal=attention.causal,
            num_key_value_groups=attention.heads // attention.key_heads,
        )
        own = torch.arange(case.tokens, device=self.context.device)
        positions = own[None, case.tokens_of(self.context.rank)]

        def attend_over_ranks(*heads: Tensor) -> Any:
            heads_first = (each.transpose(1, 2) for each in heads)
            return registered(layer, *heads_first, None, position_ids=positions)[0]

        return attend_over_ranks


def _import_transformers(context: Context) -> None:
    import_module("transformers.modeling_utils")


_EVEN_LENGTHS = {"lengths": Only(("even",), "each rank must have equally many tokens")}
_NO_TRANSFORMERS = dict.fromkeys(DTYPES, "transformers is not installed")

ULYSSES = Layout(
    name="ulysses",
    axis="sequence",
    loop=SequenceLoop,
    options=lambda stage: {
        "groups": ("mpu", "config") if _MPU else ("config",),
        "narrow_communication": (False, True),
        "sequence_first": (False, True),
    },
    quick={(0, "float32"), (1, "bfloat16"), (2, "float16")},
    quick_in_full=(3, "float32"),
    limits={**_EVEN_LENGTHS, "heads": Only(("even", "uneven"), "each rank needs a key head")},
    offers=("label_smoothing", "class_weights", "several_groups", "frozen"),
    facts={"orders": ("predivided",)},
)
ULYSSES_IN_TRANSFORMERS = Layout(
    name="ulysses-transformers",
    axis="sequence",
    loop=TransformersLoop,
    options=lambda stage: {"seq_length_is_variable": (True, False)},
    quick=(),
    unsupported=unsupported_without(_MPU, "UlyssesSPAttentionHF")
    or ({} if find_spec("transformers") else _NO_TRANSFORMERS),
    limits={**_EVEN_LENGTHS, "heads": Only(("even", "empty"), "it refuses uneven shares of heads")},
    facts={"prepare": _import_transformers, "orders": ("flash-attention", "predivided")},
)
