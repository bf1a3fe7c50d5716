"""Building the tape from the torch calls of a running script.

A tensor is *live* if a gradient can flow through it. Calls on live tensors become nodes. Everything
else, such as data, masks, indices and detached values, enters as a copy of what the run really had.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

from gradoracle.audit.sites import Site
from gradoracle.audit.sketch import sketch
from gradoracle.audit.tape import losses, operations, shards
from gradoracle.audit.tape.cuts import is_derivative, may_be_meant
from gradoracle.audit.tape.nodes import (
    Constant,
    Cut,
    Node,
    Result,
    Value,
    is_inexact,
    mapped,
    next_order,
    tensors_in,
)
from gradoracle.audit.tape.traces import ByIdentity, Memory, Scope, Trace
from gradoracle.audit.tape.widening import DRAWS

_UNSEEN = (
    "part of the forward pass ran where torch calls cannot be seen: in TorchScript, torch.func, "
    "a C++ extension, another thread (as in DataParallel), or before the audit began. Audit an "
    "eager, single-threaded version of it"
)
_WRAPPED = (
    "the forward pass computes with {} tensors, as quantization, torch.func and a mesh of "
    "several axes do. Audit a copy of the run without that"
)


class Tracer:
    def __init__(self, on_use: Callable[[torch.Tensor], bool]) -> None:
        """`on_use` hears of each leaf that enters a graph, and says whether it is a parameter."""
        self._on_use = on_use
        self._traces = ByIdentity()
        self._bits = ByIdentity()
        self._next_bit = 1
        self._starts = ByIdentity()
        self._frozen = ByIdentity()
        self._is_deaf = False
        self.scopes: list[Scope] = []
        self.escaped: list[tuple[float, int, Site]] = []
        """Live numbers that `item` turned into Python's."""
        self.waiting_losses: dict[int, Site] = {}
        """The calls of loss functions since the last backward pass, by their order."""
        self.since = 0
        """The order of the first node after that pass."""
        self.exported: dict[Site, int] = {}
        """Where values left torch since the last backward pass, and their reach."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_deaf:
            return function(*args, **kwargs)
        name = operations.name_of(function)
        if self.scopes:
            self.scopes[-1].operations.add(name)
            if name == "_set_grad_enabled":
                self._follow_no_grad(self.scopes[-1])
            if name in DRAWS:
                self.scopes[-1].draws.append((drawn := function(*args, **kwargs)).clone())
                return drawn
        if name in operations.EXPORTS | operations.ESCAPES and torch.is_grad_enabled():
            self._note_export(name, args[0])
        if name in operations.WITHOUT_GRADIENT or name == "requires_grad_":
            return function(*args, **kwargs)
        target = operations.written_by(name, args, kwargs)
        sources = operations.sources_of(name, args, kwargs)
        if self._gradient_flows(name) and any(self.is_live(tensor) for tensor in sources):
            if name in operations.ESCAPES:
                return self._escape(function(*args, **kwargs), args[0])
            if target is None or not (target.is_leaf and target.requires_grad):
                return self.record(name, function, args, kwargs, target)
        if target is not None and (trace := self._traces.get(target)):
            self._write_unseen_by_autograd(trace.alias_of or trace, name, function, args, kwargs)
        output = function(*args, **kwargs)
        self.mark_cut(name, sources, output if target is None else target)
        return output

    def record(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: torch.Tensor | None = None,
    ) -> Any:
        if target is not None and not is_inexact(target):
            return function(*args, **kwargs)
        if target is not None and not self.is_live(target):
            self._adopt(target)
        node = self.prepare(name, function, args, kwargs)
        output = function(*args, **kwargs)
        if target is not None:
            node.in_place = True
            trace = self._trace(target)
            trace.memory.last_write = node
            node.results = (Result(tuple(target.shape), target.dtype, True),)
            self._traces.set(target, Trace(node.reach, node, 0, trace.memory))
        else:
            self.finish(operations.with_choices_fixed(node, output), (args, kwargs), output)
        if name in losses.NAMES and not self.scopes:
            self.waiting_losses[node.order] = node.site
        if custom_operator := operations.as_custom(function, node):
            node.custom = custom_operator
        return output

    def prepare(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Node:
        """A node for a call that is about to run."""
        inputs: list[Value] = []
        cuts: list[Cut] = []
        tensors = list(tensors_in((args, kwargs)))
        sources = {id(tensor) for tensor in operations.sources_of(name, args, kwargs)}
        reach, uses_data, obstacle = 0, False, None

        def stand_in(tensor: torch.Tensor) -> Any:
            nonlocal reach, uses_data, obstacle
            if not (operations.is_plain(tensor) or shards.is_followed(tensor)):
                obstacle = _WRAPPED.format(type(tensor).__name__)
                return None
            if id(tensor) in sources and self.is_live(tensor):
                inputs.append(value := self._trace(tensor).value)
                reach |= value.node.reach | (value.last_write.reach if value.last_write else 0)
                uses_data |= value.node.uses_data or value.last_write is not None
                return value
            uses_data |= tensor.numel() > 1 and not isinstance(tensor, torch.nn.Parameter)
            trace = self._traces.get(tensor) if id(tensor) in sources else None
            if trace and trace.cut:
                cuts.append(Cut(trace.reach, trace.cut, trace.source))
            return Constant(self._copy(tensor), trace.cut if trace else None)

        held_args, held_kwargs = mapped((args, kwargs), torch.Tensor, stand_in)
        spread = [t for t in tensors if shards.is_spread(t) and shards.is_followed(t)]
        data = (t for t in spread if not (self.is_live(t) or isinstance(t, torch.nn.Parameter)))
        return Node(
            name=name,
            site=Site.here(),
            function=function,
            args=held_args,
            kwargs=held_kwargs,
            inputs=tuple(inputs),
            conditions=operations.conditions_of(name, args, kwargs, tensors),
            reach=reach,
            uses_data=uses_data,
            cuts=tuple(cuts),
            obstacle=obstacle,
            group=shards.group_of(spread[0]) if spread else None,
            replicated=tuple(sketch(shards.local(t)) for t in data if shards.is_replicated(t)),
        )

    def finish(self, node: Node, arguments: Any, output: Any) -> None:
        """Make the call's results live."""
        given = [t for t in tensors_in(arguments) if t.layout == torch.strided]
        results = []
        for position, tensor in enumerate(tensors_in(output)):
            plain = operations.is_plain(tensor) and tensor.layout == torch.strided
            shared = [t for t in given if plain and operations.share_memory(tensor, t)]
            if followed := shards.is_followed(tensor):
                shared = [t for t in given if t is tensor]
            shape = tuple(tensor.shape) if plain or followed else ()
            results.append(Result(shape, tensor.dtype, bool(shared)))
            if is_inexact(tensor) and (node.custom or not any(tensor is t for t in shared)):
                source = self._traces.get(shared[0]) if shared else None
                memory = source.memory if source and source.node else Memory()
                self._traces.set(tensor, Trace(node.reach, node, position, memory))
        node.results = tuple(results)

    def is_live(self, tensor: torch.Tensor) -> bool:
        if tensor.requires_grad:
            return True
        trace = self._traces.get(tensor)
        return trace is not None and trace.node is not None

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self._trace(tensor).value

    def known_value(self, tensor: torch.Tensor) -> Value | None:
        trace = self._traces.get(tensor)
        return trace.value if trace and trace.node else None

    def alias(self, tensor: torch.Tensor, same: torch.Tensor) -> None:
        """Let `tensor` stand for the same value as `same`."""
        if self.is_live(same):
            self._traces.set(tensor, self._trace(same))

    def forget(self, tensor: torch.Tensor) -> None:
        self._traces.set(tensor, None)

    def parameters_in(self, reach: int) -> list[torch.Tensor]:
        return [tensor for tensor, bit in self._bits.items() if bit & reach]

    def weights_as_used(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter that entered a graph, with its values then."""
        trained = [(tensor, trace.node.start) for tensor, trace in self._starts.items()]
        return trained + self._frozen.items()

    def backward_ran(self) -> None:
        self.exported.clear()
        self.waiting_losses.clear()
        self.since = next_order()

    def weights_changed(self) -> None:
        self._starts.clear()

    def clear(self) -> None:
        for table in (self._traces, self._bits, self._starts, self._frozen):
            table.clear()
        self.escaped.clear()

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()
            if self.scopes:
                self.scopes[-1].operations |= scope.operations
                self.scopes[-1].parameters |= scope.parameters
                self.scopes[-1].draws += scope.draws

    @contextmanager
    def deaf(self) -> Iterator[None]:
        """For calls whose meaning is put on the tape in another way."""
        self._is_deaf = True
        try:
            yield
        finally:
            self._is_deaf = False

    def gradient_flows(self) -> bool:
        in_function = bool(self.scopes) and not self.scopes[-1].no_grad_depth
        return not self._is_deaf and (torch.is_grad_enabled() or in_function)

    def _gradient_flows(self, name: str) -> bool:
        if name not in operations.CUTS:
            return self.gradient_flows()
        # A custom function detaches for its own bookkeeping. The code that it calls means it.
        return bool(self.scopes) and self.gradient_flows() and self._in_scopes_own_file()

    def _follow_no_grad(self, scope: Scope) -> None:
        """Gradients are off in a custom function anyway. The code that it calls means it."""
        site = Site.here()
        for call, caller in pairwise(site[:4]):
            if call.code.co_qualname.startswith("no_grad.") and caller.file != scope.file:
                scope.no_grad_depth += 1 if call.code.co_name == "__enter__" else -1

    def _in_scopes_own_file(self) -> bool:
        return Site.here()[0].file == self.scopes[-1].file

    def _trace(self, tensor: torch.Tensor) -> Trace:
        trace: Trace | None = self._traces.get(tensor)
        is_leaf = tensor.requires_grad and tensor.grad_fn is None
        if trace and trace.node and (self.scopes or not is_leaf or trace.node.start is not None):
            return trace
        base = tensor._base
        if base is not None and (not is_leaf or base.requires_grad) and self.is_live(base):
            return self._view_of(base, tensor)
        if is_leaf:
            return self._start(tensor)
        results = (Result(tuple(tensor.shape), tensor.dtype),)
        return Trace(0, Node(name="unseen", site=Site.here(), results=results, obstacle=_UNSEEN))

    def _start(self, tensor: torch.Tensor) -> Trace:
        if self.scopes:
            self.scopes[-1].parameters.add(id(tensor))
        trace: Trace | None = self._starts.get(tensor)
        # Writes through `.data` leave no other sign, so the values are compared.
        if trace and trace.node and operations.same_values(trace.node.start, tensor):
            return trace
        is_parameter = self._on_use(tensor)
        node = Node(
            name="leaf",
            site=Site.here(),
            start=tensor.detach().clone(),
            parameter=tensor if is_parameter else None,
            results=(Result(tuple(tensor.shape), tensor.dtype),),
            reach=self._bit(tensor) if is_parameter else 0,
            uses_data=not is_parameter,
            leaf=None if is_parameter else weakref.ref(tensor),
        )
        self._starts.set(tensor, trace := Trace(node.reach, node))
        return trace

    def _adopt(self, target: torch.Tensor) -> None:
        """Put a constant on the tape, since live values are about to be written into it."""
        base = target if target._base is None else target._base
        if not self.is_live(base):
            results = (Result(tuple(base.shape), base.dtype),)
            node = Node(name="buffer", site=Site(), start=base.detach().clone(), results=results)
            old = self._traces.get(base)
            node.cuts = (Cut(old.reach, old.cut, None),) if old and old.cut else ()
            self._traces.set(base, Trace(0, node))
        if base is not target:
            self._view_of(base, target)

    def _view_of(self, base: torch.Tensor, view: torch.Tensor) -> Trace:
        place = (base, view.shape, view.stride(), view.storage_offset())
        self.finish(self.prepare("as_strided", torch.as_strided, place, {}), place, view)
        trace: Trace = self._traces.get(view)
        return trace

    def _write_unseen_by_autograd(
        self, trace: Trace, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if trace.node is None or trace.node.parameter is not None or "out" in kwargs:
            return
        rest = mapped((args[1:], kwargs), torch.Tensor, lambda t: Constant(t.detach().clone()))
        value = trace.value
        trace.memory.last_write = Node(
            name="unseen write",
            site=Site.here(),
            function=lambda tensor, *more, **named: function(tensor.data, *more, **named),
            args=(value, *rest[0]),
            kwargs=rest[1],
            inputs=(value,),
            conditions=operations.conditions_of(name, args, kwargs, [args[0]]),
            in_place=True,
            results=(trace.node.results[trace.position],),
        )

    def mark_cut(self, name: str, sources: list[torch.Tensor], output: Any) -> None:
        reach, cut, live, source = 0, None, None, None
        for tensor in sources:
            if trace := self._traces.get(tensor):
                reach, cut = reach | trace.reach, cut or trace.cut
                live = trace if trace.node else live
                is_plain = trace.node and (name == "grad" or not may_be_meant(trace.node.name))
                source = trace.node.order if trace.node and is_plain else trace.source or source
            elif tensor.requires_grad and type(tensor) is torch.nn.Parameter:
                reach |= self._bit(tensor)
        is_slope = cut is not None and is_derivative(cut)
        if name == "detach" if is_slope else may_be_meant(name):
            source = None
        for tensor in tensors_in(output) if reach else ():
            is_value = is_inexact(tensor) and not isinstance(tensor, torch.nn.Parameter)
            if is_value and (name == "detach_" or not self.is_live(tensor)):
                cut = cut or Site.here()
                alias_of = live if name in ("detach", "data") else None
                self._traces.set(tensor, Trace(reach, cut=cut, source=source, alias_of=alias_of))

    def _note_export(self, name: str, tensor: torch.Tensor) -> None:
        trace = self._traces.get(tensor)
        reach = trace.reach if trace else 0
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
            reach = self._bit(tensor)
        # A single number is as a rule only logged, unless it is a parameter's own value.
        if reach and (name in operations.EXPORTS or reach.bit_count() == 1):
            site = trace.cut if trace and trace.cut else Site.here()
            self.exported[site] = self.exported.get(site, 0) | reach

    def _escape(self, number: Any, tensor: torch.Tensor) -> Any:
        if isinstance(number, float) and (value := self.known_value(tensor)):
            self.escaped = [*self.escaped[-15:], (number, value.node.order, Site.here())]
        return number

    def _bit(self, parameter: torch.Tensor) -> int:
        bit: int | None = self._bits.get(parameter)
        if bit is None:
            bit, self._next_bit = self._next_bit, self._next_bit << 1
            self._bits.set(parameter, bit)
        return bit

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return operations.compact_copy(tensor)
        copy: torch.Tensor | None = self._frozen.get(tensor)
        if copy is None or not operations.same_values(copy, tensor):
            self._frozen.set(tensor, copy := tensor.detach().clone())
        return copy
