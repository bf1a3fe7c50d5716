"""Custom autograd functions: recording them, and running them in the twin."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch

from gradoracle.audit.sites import library_of
from gradoracle.audit.sketch import sketch
from gradoracle.audit.tape import operations, shards
from gradoracle.audit.tape.nodes import (
    Constant,
    Custom,
    Node,
    Value,
    is_inexact,
    mapped,
    tensors_in,
)
from gradoracle.audit.tape.traces import Scope
from gradoracle.audit.tape.widening import in_float64, narrowed, widened

if TYPE_CHECKING:
    from gradoracle.audit.tape.tracer import Tracer

# Their functions checkpoint, shard or tile other code, and the twin must do none of that.
_PLUMBING = ("torch", "deepspeed", "fairscale")
_ACROSS_RANKS = (
    "{} passes activations between ranks, as SyncBatchNorm, gathered contrastive losses and "
    "hand-written parallel layers do. Audit the script on one rank, or without that"
)
GAP = "not judged: "
"""How a note begins if it names something that the twin could not check."""


def record(
    tracer: "Tracer",
    unseen: Callable[[], Any],
    function: Any,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run `function.apply`. `unseen` gives a context in which torch calls are not recorded."""
    if shards.follows(function):
        return _record_passage(tracer, unseen, function, partial(run, *args, **kwargs), args)
    with unseen():
        given = list(tensors_in((args, kwargs)))
        file = inspect.unwrap(function.forward).__code__.co_filename
        node = tracer.prepare("custom", function.apply, args, kwargs)
    with tracer.inside(scope := Scope(file)):
        output = run(*args, **kwargs)
    with unseen():
        outputs = list(tensors_in(output))
        for tensor in outputs:
            if tracer.known_value(tensor) is None:
                _link_to_input(tracer, tensor, given)
        called = Custom(
            function,
            tuple(map(tracer.known_value, outputs)),
            frozenset(scope.operations),
            tuple(scope.draws),
        )
        hides_parameters = bool(scope.parameters - {id(tensor) for tensor in given})
        runs_other_code = any(isinstance(arg, torch.nn.Module) for arg in args)
        is_plumbing = library_of(file) in _PLUMBING and not called.communicates
        if node.inputs and not (hides_parameters or runs_other_code or is_plumbing):
            node.custom = called
            if called.communicates:
                node.obstacle = _ACROSS_RANKS.format(function.__name__)
            tracer.finish(node, (args, kwargs), output)
            for tensor in outputs:
                if not (tensor.requires_grad or tracer.scopes):
                    tracer.forget(tensor)
    return output


def _record_passage(
    tracer: "Tracer", unseen: Callable[[], Any], function: Any, run: Any, args: tuple[Any, ...]
) -> Any:
    """A passage between a whole tensor and its shards goes on the tape as what it means."""
    with tracer.deaf():
        output = run()
    with unseen():
        source = next(tensors_in(args))
        if not tracer.is_live(source):
            tracer.mark_cut(function.__name__, [source], output)
            return output
        if passage := shards.passage_of(function, args, output):
            node = tracer.prepare(
                passage.name, passage.function, (source, *passage.args), dict(passage.kwargs)
            )
            node.group = passage.group
            if passage.replicated is not None:
                node.replicated = (sketch(shards.local(passage.replicated)),)
        else:
            node = tracer.prepare("custom", function.apply, (source,), {})
            node.obstacle = _ACROSS_RANKS.format(function.__name__)
        tracer.finish(node, (), output)
    return output


def _link_to_input(tracer: "Tracer", output: torch.Tensor, given: list[torch.Tensor]) -> None:
    """Autograd hands back a new view in place of an input that is returned as it is."""
    for tensor in given:
        if operations.is_plain(output) and operations.share_memory(output, tensor):
            place = (tensor.shape, tensor.stride(), tensor.storage_offset())
            if place == (output.shape, output.stride(), output.storage_offset()):
                tracer.alias(output, tensor)
                return


@dataclass
class Probe:
    """A call in the twin, with the gradient that reached its results."""

    node: Node
    args: Any
    kwargs: Any
    upstream: dict[int, torch.Tensor]


def call_as_run(node: Node, args: Any, kwargs: Any) -> Any:
    assert node.function is not None
    # A fused function may write over its inputs.
    args, kwargs = mapped((args, kwargs), torch.Tensor, torch.clone)
    return node.function(*args, **kwargs)


def call_exactly(node: Node, args: Any, kwargs: Any, probes: list[Probe], notes: set[str]) -> Any:
    assert node.custom is not None
    try:
        output = call_in_float64(node, args, kwargs)
    except Exception:
        dtypes = iter([_dtype_of(held) for held in _held_tensors((node.args, node.kwargs))])
        narrow = mapped((args, kwargs), torch.Tensor, lambda tensor: tensor.to(next(dtypes)))
        notes.add(f"{GAP}{name_of(node)} runs only in 16 bits, so it is untested. Audit without it")
        return mapped(call_as_run(node, *narrow), torch.Tensor, widened)
    kind = (node.custom.function, node.results)
    seen = [(p.node.custom.function, p.node.results) for p in probes if p.node.custom]
    if kind not in seen:
        kept = mapped((args, kwargs), torch.Tensor, _detached_copy)
        probes.append(probe := Probe(node, kept[0], kept[1], {}))
        for position, tensor in enumerate(tensors_in(output)):
            if tensor.requires_grad:
                tensor.register_hook(lambda g, at=position: probe.upstream.update({at: g}))
    return mapped(output, torch.Tensor, widened)


def call_in_float64(node: Node, args: Any, kwargs: Any) -> Any:
    """Or in float32, which is still enough to test it, if its kernel goes no further."""
    assert node.custom is not None
    function = node.custom.function
    wide = _wide_version(node.custom).apply if isinstance(function, type) else function
    copies, named = mapped((args, kwargs), torch.Tensor, torch.clone)
    try:
        return wide(*copies, **named)
    except Exception:
        output = call_as_run(node, *mapped((args, kwargs), torch.Tensor, narrowed))
        return mapped(output, torch.Tensor, widened)


def _wide_version(called: Custom) -> Any:
    function = called.function

    def wide(method: Callable[..., Any]) -> Any:
        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            # `custom_fwd` and `custom_bwd` would cast, but only under autocast, which is off.
            with in_float64(called.draws):
                return method(*args, **kwargs)

        return staticmethod(run)

    methods = {"forward": wide(function.forward), "backward": wide(function.backward)}
    return type(function)(function.__name__, (function,), methods)


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and is_inexact(tensor))


def _held_tensors(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(tree, Value | Constant, found.append)
    return found


def _dtype_of(held: Any) -> torch.dtype:
    is_value = isinstance(held, Value)
    dtype: torch.dtype = held.node.results[held.position].dtype if is_value else held.tensor.dtype
    return dtype


def name_of(node: Node) -> str:
    return str(node.custom.function.__name__).removesuffix(".default") if node.custom else node.name
