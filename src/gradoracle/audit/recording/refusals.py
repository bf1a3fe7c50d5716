"""What the audit knows at once that it cannot judge, or has no memory for."""

import math
import os
import re
import resource
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from gradoracle.audit.recording.inventory import elements
from gradoracle.audit.records import Unjudgeable
from gradoracle.audit.sites import frames
from gradoracle.audit.tape.replay import Graph

_QUANTIZED = (
    "{} has quantized weights, whose kernels have no float64 twin. "
    "Audit the same script with the model loaded unquantized"
)
_REFUSED = {
    r"^(bitsandbytes\.nn|torch\.ao\.nn\.quantized|torchao|optimum\.quanto|awq)": _QUANTIZED,
    r"\.FullyShardedDataParallel$": "{} is the first FSDP, whose flat parameters cannot be "
    "followed. Audit the same script with `fully_shard` (FSDP2), or with DDP",
    r"^deepspeed\..*\.MoE$": "{} gives each rank other experts. "
    "Audit a copy of the run without expert parallelism",
    r"^opacus\.": "{} clips each example and adds noise, so the gradient is not that of the loss. "
    "Audit the script without it, and check Opacus with `gradoracle run --backend opacus`",
}
_SHALLOWER = (
    "Audit a shallower copy: the same script with fewer layers (num_hidden_layers=2 in a "
    "transformers config), or with shorter microbatches. A fault of the loop shows at any depth"
)


def check_model(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        for pattern, reason in _REFUSED.items():
            if re.search(pattern, f"{kind.__module__}.{kind.__name__}"):
                raise Unjudgeable(reason.format(kind.__name__))
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    for weight in weights:
        if weight.ndim > 1 and weight.element_size() == 1 and weight.dtype != torch.bool:
            raise Unjudgeable(_QUANTIZED.format(type(model).__name__))
        if any("ReplicatedKv" in repr(hook) for hook in (weight._backward_hooks or {}).values()):
            raise Unjudgeable(
                "AutoTP copies key and value heads to several ranks. Audit the script with no "
                "more tensor-parallel ranks than it has such heads"
            )
    if weights:
        count = sum(map(elements, weights))
        # A copy as it ran, the twin's in float64, and the gradient that the script will make.
        own = sum(elements(w) * w.element_size() * (1 + w.requires_grad) for w in weights)
        needed = own + 8 * count + 16 * max(map(elements, weights))
        _require(needed, weights[0].device, f"a model of {count:,} parameters")


def check_schedule() -> None:
    if any(frame.f_code.co_name == "stage_backward_input" for frame in frames()):
        raise Unjudgeable(
            "a zero-bubble schedule splits each backward pass in two. Audit the script with "
            "GPipe, 1F1B or Interleaved1F1B. `gradoracle run --match pipeline` checks the others"
        )


def check_graph(graph: Graph) -> None:
    shapes = (r.shape for node in graph.nodes for r in node.results if not r.is_alias)
    _require(8 * _total(shapes), graph.upstream[0].device, "the float64 twin of one microbatch")


def out_of_memory() -> Unjudgeable:
    return Unjudgeable(f"the float64 twin ran out of memory. {_SHALLOWER}")


def _total(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _require(needed: int, device: torch.device, what: str) -> None:
    if needed > 2**24 and needed > (free := free_memory(device)):
        raise Unjudgeable(
            f"{what} needs about {needed / 1e9:.2f} GB more on {device} to be audited, "
            f"and {free / 1e9:.2f} GB is free. {_SHALLOWER}"
        )


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    page = os.sysconf("SC_PAGE_SIZE")
    machine = _number("/proc/meminfo", r"MemAvailable: *(\d+)") * 1024
    in_container = _number("/sys/fs/cgroup/memory.max", r"(\d+)")
    if math.isfinite(in_container):
        in_container -= _number("/sys/fs/cgroup/memory.stat", r"anon (\d+)", 0)
    shared = min(machine, in_container, os.sysconf("SC_PHYS_PAGES") * page)
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    own = limit - _number("/proc/self/statm", r"(\d+)", 0) * page if limit > 0 else math.inf
    return min(shared / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), own)


def _number(path: str, pattern: str, default: float = math.inf) -> float:
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return int(found[1]) if found else default
