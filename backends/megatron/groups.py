"""Megatron's process groups for a mesh."""

from collections import Counter
from datetime import timedelta
from functools import cache
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from megatron.core import parallel_state

from gradoracle.cases import Mesh

_new_group = dist.new_group
_PATIENCE = timedelta(seconds=5)


def lay_out(
    mesh: Mesh, *, chunks: int = 1, splits_experts: bool = True, impatient: bool = False
) -> tuple[str, ...]:
    """It gives what a report must say. The ranks along `shard` are one distributed optimizer.

    `impatient` stages raise after a short wait for a message, which is cheaper than a hang.
    """
    uses: Counter[tuple[int, ...]] = Counter()

    def reused(ranks: list[int], **options: object) -> Any:
        members = tuple(ranks)
        uses[members] += len(members) > 1
        is_pipeline = options.get("group_desc") == "PIPELINE_MODEL_PARALLEL_GROUP"
        return _group(members, uses[members], _PATIENCE if impatient and is_pipeline else None)

    parallel_state.destroy_model_parallel()
    # Each layout has some twenty groups, and a wrapped model keeps their threads alive for good.
    with patch.object(dist, "new_group", reused):
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=mesh.tensor,
            pipeline_model_parallel_size=mesh.pipeline,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            expert_model_parallel_size=mesh.expert,
            expert_tensor_parallel_size=mesh.tensor if splits_experts else 1,
            num_distributed_optimizer_instances=optimizer_instances(mesh),
            # In either order, the ranks along `tensor` hold the same experts, as a case says.
            order="tp-cp-ep-dp-pp" if splits_experts else "tp-cp-dp-ep-pp",
            # These serve checkpoints alone.
            create_gloo_process_groups=False,
        )
    return ("new_group was patched to give Megatron the process groups of earlier cases",)


def optimizer_instances(mesh: Mesh) -> int:
    return mesh.data if mesh.shard > 1 else 1


@cache
def _group(members: tuple[int, ...], copy: int, timeout: timedelta | None) -> Any:
    """Within one layout, groups of several ranks stay distinct, as Megatron made them."""
    return _new_group(list(members), timeout)
