"""The graph of a forward pass. A node lives as long as some tensor that came from it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch

from gradoracle.audit.sites import Site
from gradoracle.cases import Array

_ORDER = count()


class Value(NamedTuple):
    """A result of a node, as it was when another node read it."""

    node: "Node"
    position: int = 0
    last_write: "Node | None" = None
    """The latest in-place change to its memory, which may have come through another view."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.results[self.position].shape


class Constant(NamedTuple):
    """A copy of a tensor through which no gradient flows: data, a mask, a frozen weight."""

    tensor: torch.Tensor
    cut: Site | None = None
    """Where it left the graph, if it depends on trainable parameters."""


class Cut(NamedTuple):
    """An input that depends on parameters, and through which no gradient flows."""

    reach: int
    site: Site
    source: int | None
    """The order of the live node that it came from. None if the cut looks meant."""


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_alias: bool = False


class Conditions(NamedTuple):
    """What an operation's result depends on beside its arguments."""

    device: torch.device
    autocast: torch.dtype | None = None
    random_state: torch.Tensor | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class Node:
    """One torch call. Without `function` it is a start: a copy of a tensor."""

    name: str
    site: Site
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: tuple[Value, ...] = ()
    results: tuple[Result, ...] = ()
    conditions: Conditions | None = None
    in_place: bool = False
    start: torch.Tensor | None = None
    parameter: torch.Tensor | None = None
    """The trainable tensor that a start stands for."""
    reach: int = 0
    """One bit for each parameter on which it depends."""
    uses_data: bool = False
    cuts: tuple[Cut, ...] = ()
    obstacle: str | None = None
    """Why it cannot be run again."""
    custom: "Custom | None" = None
    group: Any = None
    """The tensor-parallel group that computes it."""
    replicated: tuple[Array, ...] = ()
    """Sketches of inputs that should be the same on all ranks of that group."""
    leaf: "weakref.ref[torch.Tensor] | None" = None
    """For a start that is no parameter, the tensor that asks for a gradient."""
    order: int = field(default_factory=_ORDER.__next__)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def release(self) -> None:
        """Drop the data, as autograd does, so that a loss kept for logging holds no memory."""
        # Autograd keeps nothing for these, so a later backward pass may go through them again.
        is_reusable = self.name in ("leaf", "to", "float", "add", "cat") or all(
            result.is_alias and not self.in_place for result in self.results
        )
        if not is_reusable and (self.start is not None or self.uses_data):
            self.args, self.kwargs, self.start, self.custom = (), {}, None, None
            self.inputs, self.conditions, self.site = (), None, Site()
            self.obstacle = "the loss reuses part of a graph after its backward pass"


class Custom(NamedTuple):
    """A call of a `torch.autograd.Function`, with a backward pass of its author's."""

    function: Any
    results: tuple[Value | None, ...]
    """What its forward pass computed, where torch calls show that."""
    operations: frozenset[str]
    draws: tuple[torch.Tensor, ...] = ()

    @property
    def communicates(self) -> bool:
        return any(name.startswith(("all_", "_all_", "reduce_scatter")) for name in self.operations)


def next_order() -> int:
    return next(_ORDER)


def ancestors(roots: Iterable[Value]) -> list[Node]:
    """All nodes that the roots depend on, in the order in which they ran."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        for node in (value.node, value.last_write):
            if node is not None and node not in found:
                found.add(node)
                pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.order)


def mapped(tree: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments with each leaf of those kinds changed."""
    if isinstance(tree, kinds):
        return change(tree)
    if type(tree) in (tuple, list):
        return type(tree)([mapped(item, kinds, change) for item in tree])
    if type(tree) is dict:
        return {key: mapped(item, kinds, change) for key, item in tree.items()}
    if (
        isinstance(tree, tuple)
        and hasattr(tree, "_make")
        and not isinstance(tree, Value | Constant)
    ):
        return tree._make(mapped(item, kinds, change) for item in tree)
    if isinstance(tree, tuple) and hasattr(tree, "n_fields"):
        return tuple(mapped(item, kinds, change) for item in tree)
    return tree


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            yield from tensors_in(item)
    elif isinstance(tree, dict):
        for item in tree.values():
            yield from tensors_in(item)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
