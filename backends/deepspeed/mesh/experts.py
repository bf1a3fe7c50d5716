"""`MoE` layers whose experts are spread over ranks. No token is dropped, or routed at random."""

from dataclasses import replace
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, nn

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import deepspeed
from gradoracle.backends.deepspeed.mesh.layout import Layout
from gradoracle.backends.deepspeed.mesh.loop import EngineLoop
from gradoracle.backends.deepspeed.options import Options
from gradoracle.backends.kit.mesh_network import ExpertsModule
from gradoracle.backends.kit.mesh_steps import Named
from gradoracle.cases import Observation, Only
from gradoracle.cases.mesh_network import Experts
from gradoracle.cases.mesh_steps import MeshStepsCase

_DATA_FIRST = "use_data_before_expert_parallelism"
# Some releases compile the gate's helpers, which would outlast the watchdog on new ranks.
_GATE_COMPILES = hasattr(deepspeed.moe.sharded_moe._capacity, "_torchdynamo_orig_callable")


class _Routed(nn.Module):
    """In the place of an `ExpertsModule`, with the same names for this rank's layers."""

    def __init__(self, plain: ExpertsModule, top_k: int, case: MeshStepsCase, place: int) -> None:
        super().__init__()
        count = len(plain.experts)
        self.moe = deepspeed.moe.layer.MoE(
            case.network.width,
            plain.experts[0],
            count,
            ep_size=case.mesh.expert,
            k=top_k,
            capacity_factor=count,  # There is room for every token at each expert.
            min_capacity=0,
            drop_tokens=bool(case.options.get("drop_tokens")),
            use_rts=bool(case.options.get("use_rts")),
            top2_2nd_expert_sampling=False,
        )
        gate, local = self.moe.deepspeed_moe.gate, self.moe.deepspeed_moe.experts.deepspeed_experts
        gate.wg = plain.router
        self.layers = {"router": gate.wg}
        for index, expert in enumerate(local, place * len(local)):
            expert.load_state_dict(plain.experts[index].state_dict())
            self.layers[f"expert{index}"] = expert
        self.routing: list[Tensor] = []
        gate.register_forward_hook(self._note_choices)

    def forward(self, x: Tensor) -> Any:
        output = self.moe(x)[0]
        self.routing[-1] = self.routing[-1].unflatten(0, x.shape[:2])
        return output

    def _note_choices(self, gate: Any, inputs: object, output: tuple[Any, ...]) -> None:
        if len(output) == 4:  # Earlier releases give a mask of [tokens, experts, slots].
            self.routing.append(output[2].any(-1).float())
        else:
            experts = torch.arange(gate.wg.out_features, device=output[3].device)
            self.routing.append((output[3][..., None] == experts).any(0).float())


class ExpertsLoop(EngineLoop):
    @classmethod
    def observe(cls, case: MeshStepsCase, context: Context) -> Observation:
        if not case.options.get(_DATA_FIRST):
            return super().observe(case, context)
        # DeepSpeed then numbers the ranks the other way round, so they swap their parts.
        expert, data = divmod(context.rank, case.mesh.data)
        plays = data * case.mesh.expert + expert
        by_rank: list[Any] = [None] * context.world_size
        dist.all_gather_object(
            by_rank, (plays, super().observe(case, replace(context, rank=plays)))
        )
        own: Observation = dict(by_rank)[context.rank]
        return own

    def model(self) -> nn.Module:
        model: Any = super().model()
        held = self.case.held_by(self.context.rank)
        self.trained = {name: self.trained[name] for name in held}
        for block, unit in model.units.items():
            if isinstance(unit.body, Experts):
                module = model.get_submodule(block)
                module.body = _Routed(module.body, unit.body.top_k, self.case, self.place["expert"])
                for layer, part in module.body.layers.items():
                    named = part.named_parameters(f"{block}.{layer}")
                    self.trained |= {name: each for name, each in named if name in held}
        built: nn.Module = model
        return built

    def config(self) -> dict[str, Any]:
        return super().config() | {_DATA_FIRST: bool(self.case.options.get(_DATA_FIRST))}

    def groups(self, parameters: Named) -> list[dict[str, Any]]:
        named = [each | {"name": f"rate {each['lr']}"} for each in super().groups(parameters)]
        largest = self.case.options.get("max_group_size")
        split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
        return [group for group in split(named, largest) if group["params"]]

    def confirm(self) -> None:
        (group,) = self.engine.expert_parallel_group.values()
        assert dist.get_world_size(group) == self.case.mesh.expert
        assert dist.get_rank(group) == self.place["expert"]

    def run(self) -> Observation:
        with torch._dynamo.config.patch(disable=_GATE_COMPILES):
            seen = super().run()
        notes = (*seen.notes, *["the gate's compiled helpers ran eagerly"] * _GATE_COMPILES)
        # They may be sent to another rank.
        witnesses = {name: torch.as_tensor(each).cpu() for name, each in seen.witnesses.items()}
        return replace(seen, witnesses=witnesses, notes=notes)


def _options(stage: int) -> Options:
    own: Options = {
        "drop_tokens": (False, True),
        "use_rts": (False, True),
        # In place of the case's groups, since all ranks must group their experts alike.
        "max_group_size": (None, None, 8),
        _DATA_FIRST: (False, True),
    }
    refused = ["reduce_scatter", *["contiguous_gradients"] * (stage == 2)]
    return own | dict.fromkeys(refused, ())


EXPERTS = Layout(
    name="moe",
    axis="expert",
    loop=ExpertsLoop,
    options=_options,
    quick={(0, "float32"), (0, "bfloat16"), (1, "float16")},
    quick_in_full=(2, "bfloat16"),
    refused={3: "ZeRO stage 3 refuses MoE layers"},
    limits={
        "routing_weights": Only(("renormalized-from-two",), "only top-1 keeps the softmax weight")
    },
    offers=("experts", "frozen"),
)
