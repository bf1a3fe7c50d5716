"""How a case's options lay the probe out under FSDP 1."""

from gradoracle.cases.network_steps import AnyStepsCase


def wraps_each_module(case: AnyStepsCase) -> bool:
    """Without `use_orig_params`, weights that train differently cannot share a flat parameter."""
    options = case.options
    unlike = len(case.learning_rates) > 1 or options.get("frozen_parameter")
    return bool(options.get("shard_each_module") or (unlike and not options.get("use_orig_params")))


def node_size(case: AnyStepsCase) -> int:
    """Hybrid sharding shards within a node. There are two nodes, if each then has several ranks."""
    ranks = case.world_size
    if case.options.get("one_device_per_node"):
        return 1
    return ranks // 2 if ranks > 2 and ranks % 2 == 0 else ranks
