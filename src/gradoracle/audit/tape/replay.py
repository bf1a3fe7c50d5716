"""Running a tape again: in float64 as the twin, or as it really ran, to measure its noise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradoracle.audit.records import Unjudgeable
from gradoracle.audit.sketch import sketch
from gradoracle.audit.tape import custom, randomness, shards
from gradoracle.audit.tape.nodes import (
    Conditions,
    Constant,
    Node,
    Value,
    ancestors,
    mapped,
    tensors_in,
)
from gradoracle.audit.tape.widening import call_wide, narrowed, widened
from gradoracle.cases import Array

_PLAIN_DROPOUT = frozenset({"dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d"})


@dataclass(frozen=True)
class Graph:
    """All that one backward pass goes through."""

    roots: tuple[Value, ...]
    upstream: tuple[torch.Tensor, ...]
    nodes: tuple[Node, ...]
    wanted: frozenset[int] | None = None
    """The ids of the parameters that were asked for, if not all."""
    inputs: tuple[Node, ...] = ()
    """Starts that are no parameters, and whose gradients are wanted too."""

    @classmethod
    def of(
        cls,
        roots: Sequence[Value],
        upstream: Sequence[torch.Tensor],
        wanted: frozenset[int] | None = None,
    ) -> "Graph":
        return cls(tuple(roots), tuple(upstream), tuple(ancestors(roots)), wanted)

    @property
    def starts(self) -> list[Node]:
        starts = [node for node in self.nodes if node.parameter is not None]
        wanted = (n for n in starts if self.wanted is None or id(n.parameter) in self.wanted)
        return [*self.inputs, *wanted]


@dataclass
class Replayed:
    losses: list[torch.Tensor]
    sketches: dict[Node, Array] = field(default_factory=dict)
    """The gradient of each start that got one."""
    probes: list[custom.Probe] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)


def require_no_obstacle(graph: Graph) -> None:
    if blocked := next((node for node in graph.nodes if node.obstacle), None):
        raise Unjudgeable(f"{blocked.obstacle}\n{blocked.site}".strip())


def replay(
    graph: Graph,
    *,
    exact: bool,
    loss_scale: float = 1.0,
    jitter: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Replayed:
    outcome = Replayed([])
    with torch.enable_grad(), _script_undisturbed(graph):
        roots, leaves = _forward(graph, outcome, exact, jitter)
        outcome.losses = [root.detach().double() for root in roots]
        pairs = [
            (root, upstream.to(root.dtype) * loss_scale)
            for root, upstream in zip(roots, graph.upstream, strict=True)
            if root.requires_grad
        ]
        for node, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(_collector(outcome, node, loss_scale))
        if pairs and leaves:
            with _failing_as("its backward pass"):
                torch.autograd.backward([root for root, _ in pairs], [g for _, g in pairs])
    return outcome


def _collector(outcome: Replayed, node: Node, loss_scale: float) -> Callable[[torch.Tensor], None]:
    def collect(leaf: torch.Tensor) -> None:
        # Each gradient is dropped at once, so that a whole set never exists.
        if leaf.grad is not None:
            outcome.sketches[node] = outcome.sketches.get(node, 0) + sketch(leaf.grad) / loss_scale
            leaf.grad = None

    return collect


def _forward(
    graph: Graph, outcome: Replayed, exact: bool, jitter: Any
) -> tuple[list[torch.Tensor], dict[Node, torch.Tensor]]:
    results: dict[Node, list[torch.Tensor]] = {}
    last_use = {value.node: node for node in graph.nodes for value in node.inputs}
    last_use |= dict.fromkeys((root.node for root in graph.roots), graph.nodes[0])
    wide_constants: dict[int, torch.Tensor] = {}
    leaves: dict[Node, torch.Tensor] = {}
    wanted = set(graph.starts)

    def filled(held: Value | Constant) -> torch.Tensor:
        if isinstance(held, Value):
            return results[held.node][held.position]
        if exact and id(held.tensor) not in wide_constants:
            wide_constants[id(held.tensor)] = widened(held.tensor)
        return wide_constants[id(held.tensor)] if exact else held.tensor

    for node in graph.nodes:
        if node.start is not None:
            start = shards.whole(node.start)
            start = widened(start) if exact else start
            if node.name == "buffer":
                results[node] = [start.clone()]
                continue
            start = jitter(start) if jitter and node.parameter is not None else start
            results[node] = [start.detach().requires_grad_()]
            if node in wanted:
                leaves[node] = results[node][0]
            continue
        args, kwargs = mapped((node.args, node.kwargs), Value | Constant, filled)
        with _failing_as(f"{node.name}", node):
            output = _exactly(node, args, kwargs, outcome) if exact else _as_run(node, args, kwargs)
        results[node] = (
            [kwargs.get("out", args[0] if args else output)]
            if node.in_place
            else list(tensors_in(output))
        )
        for value in node.inputs:
            if last_use[value.node] is node:
                results.pop(value.node, None)
    return [filled(root) for root in graph.roots], leaves


def _as_run(node: Node, args: Any, kwargs: Any) -> Any:
    assert node.function is not None
    assert node.conditions is not None
    with under(node.conditions):
        if node.custom:
            return custom.call_as_run(node, args, kwargs)
        return _call(node.function, args, kwargs)


def _exactly(node: Node, args: Any, kwargs: Any, outcome: Replayed) -> Any:
    assert node.conditions is not None
    with under(node.conditions._replace(autocast=None)):
        if node.custom:
            return custom.call_exactly(node, args, kwargs, outcome.probes, outcome.notes)
        if node.name in _PLAIN_DROPOUT:
            return randomness.exact_dropout(node.function, node.results[0].dtype, *args, **kwargs)
        if node.name == "scaled_dot_product_attention":
            return randomness.exact_attention(node.results[0].dtype, *args, **kwargs)
        try:
            output = call_wide(lambda *a, **k: _call(node.function, a, k), node.name, args, kwargs)
        except (RuntimeError, ValueError):
            if node.in_place:
                raise
            output = _call(node.function, *mapped((args, kwargs), torch.Tensor, narrowed))
            outcome.notes.add(f"{node.name} has no float64 kernel, so the twin ran it in float32")
    if isinstance(output, torch.Tensor) and node.results and not node.results[0].is_alias:
        # A cast that made a copy is no cast here, and a later write must not reach its source.
        output = output.clone() if args and output is args[0] else output
    return output if node.in_place else mapped(output, torch.Tensor, widened)


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    if (out := kwargs.get("out")) is None:
        return function(*args, **kwargs)
    return out.copy_(function(*args, **{k: v for k, v in kwargs.items() if k != "out"}))


@contextmanager
def under(conditions: Conditions) -> Iterator[None]:
    """Autocast is switched directly, as leaving its context would empty its cache of weights."""
    kind = conditions.device.type
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, conditions.autocast is not None)
    torch.set_autocast_dtype(kind, conditions.autocast or dtype)
    try:
        with randomness.in_state(conditions.device, conditions.random_state):
            yield
    finally:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)


@contextmanager
def _script_undisturbed(graph: Graph) -> Iterator[None]:
    device = graph.upstream[0].device
    is_outermost = torch.autocast_increment_nesting() == 1
    try:
        with randomness.in_state(device, randomness.state_of(device)):
            yield
    finally:
        torch.autocast_decrement_nesting()
        if is_outermost:
            torch.clear_autocast_cache()


@contextmanager
def _failing_as(what: str, node: Node | None = None) -> Iterator[None]:
    try:
        yield
    except (Unjudgeable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        place = f"\n{node.site}" if node else ""
        raise Unjudgeable(f"the twin could not run {what} ({cause}){place}") from error
