"""What megatron-core needs to run on a CPU, since it names CUDA outright.

The patches change torch, never Megatron's code. They last for one case, and CUDA gets none.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from gradoracle.backends import Context

NOTES = (
    "the device was patched: torch.cuda.current_device() gives the CPU",
    "the device was patched: torch.cuda's synchronize() and its streams do nothing",
    'the device was patched: device="cuda" and Tensor.cuda() give a tensor on the CPU',
    "the device was patched: Tensor.type() says torch.cuda.*",
    "the device was patched: all_to_all_single takes its sizes in a tensor",
    "what Megatron gives to torch.compile ran eagerly",
)


class _NoStream:
    """It also stands for an event. On a CPU, all work is done once its call returns."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def wait_stream(self, other: object) -> None:
        pass

    def record_event(self) -> "_NoStream":
        return self

    def synchronize(self) -> None:
        pass


_STAND_INS: dict[str, Any] = {
    "current_device": lambda: "cpu",
    "synchronize": lambda device=None: None,
    "Stream": _NoStream,
    "current_stream": _NoStream,
    "default_stream": _NoStream,
    "stream": nullcontext,
}


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")) == "cuda":
            kwargs = kwargs | {"device": "cpu"}
        result = func(*args, **kwargs)
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def _taking_tensor_sizes(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns the sizes into arrays only as it copies them from a GPU."""

    def call(*tensors: Any, **options: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if torch.is_tensor(options.get(name)):
                options[name] = options[name].tolist()
        return all_to_all(*tensors, **options)

    return call


@contextmanager
def patched_for(context: Context) -> Iterator[tuple[str, ...]]:
    """It gives what a report must say about the patches."""
    if context.device != "cpu":
        yield ()
        return
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **_STAND_INS))
        all_to_all = _taking_tensor_sizes(dist.all_to_all_single)
        patches.enter_context(patch.object(dist, "all_to_all_single", all_to_all))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.enter_context(_CudaMeansCpu())
        yield NOTES
