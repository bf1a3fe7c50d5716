"""Watching one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradoracle.audit import sums
from gradoracle.audit.recording import refusals
from gradoracle.audit.recording.comparison import Observed, compare
from gradoracle.audit.recording.inventory import Inventory
from gradoracle.audit.recording.together import Together
from gradoracle.audit.records import Backward, Comparison, Crossing, Sketches, Unjudgeable
from gradoracle.audit.sites import Site, is_users, place_of
from gradoracle.audit.sketch import dtype_name, sketch
from gradoracle.audit.tape import shards
from gradoracle.audit.tape.cuts import slips
from gradoracle.audit.tape.nodes import Node, tensors_in
from gradoracle.audit.tape.replay import Graph, require_no_obstacle
from gradoracle.audit.tape.terms import read_loss
from gradoracle.audit.tape.tracer import Tracer


@dataclass
class Circumstances:
    """What happened around the forward pass that may explain a wrong gradient."""

    hooks: list[Site] = field(default_factory=list)
    compiled: bool = False
    stale_autocast: str | None = None
    in_pipeline: bool = False
    """Whether this rank has sent or received a tensor."""


@dataclass(frozen=True)
class Request:
    """The arguments of `Tensor.backward`, `autograd.backward` or `autograd.grad`."""

    losses: list[torch.Tensor]
    upstream: list[torch.Tensor]
    inputs: list[torch.Tensor] | None
    keeps_graph: bool
    accumulates: bool

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Request":
        is_grad = function is torch.autograd.grad
        losses = list(tensors_in(args[0]))
        names = ("gradient", "grad_tensors", "grad_outputs")
        given = next((kwargs[name] for name in names if kwargs.get(name) is not None), None)
        given = [given] if isinstance(given, torch.Tensor) else given or [None] * len(losses)
        inputs = args[1] if is_grad else kwargs.get("inputs")
        return cls(
            losses,
            [
                torch.ones_like(shards.whole(loss))
                if gradient is None
                else shards.whole(gradient).clone()
                for loss, gradient in zip(losses, given, strict=False)
            ],
            list(tensors_in(inputs)) if inputs is not None and len(inputs) else None,
            bool(kwargs.get("retain_graph") or kwargs.get("create_graph")),
            not is_grad,
        )


class Pass:
    """Made just before the script's backward pass, and judged just after it."""

    def __init__(
        self, request: Request, tracer: Tracer, inventory: Inventory, around: Circumstances
    ) -> None:
        self._request, self._tracer, self._inventory = request, tracer, inventory
        self._around = around
        wanted = None if request.inputs is None else frozenset(map(id, request.inputs))
        roots = [tracer.value_of(loss) for loss in request.losses]
        self._graph = Graph.of(roots, request.upstream, wanted)
        require_no_obstacle(self._graph)
        self._names = {node: self._name(node.parameter) for node in self._graph.starts}
        self._together = Together(self._graph.nodes)
        self._losses = [shards.whole(loss).double() for loss in request.losses]
        self._inputs: dict[Node, str] = {}
        if around.in_pipeline:
            refusals.check_schedule()
            leaves = [node for node in self._graph.nodes if node.leaf and wanted is None]
            self._inputs = {node: f"input {at}" for at, node in enumerate(leaves)}
            self._graph = replace(self._graph, inputs=tuple(leaves))
        self._sketches: Sketches = {}
        self._dtypes: set[str] = set()

    @property
    def reaches_parameters(self) -> bool:
        return bool(self._names)

    def run(self, backward: Callable[[], Any]) -> Any:
        """A hook on a leaf sees its gradient before any accumulation or reduction."""
        held = {id(n.parameter): (n.parameter, name) for n, name in self._names.items()}
        held |= {id(n): (n.leaf(), name) for n, name in self._inputs.items() if n.leaf}
        hooks = [
            parameter.register_hook(self._listener(name))
            for parameter, name in held.values()
            if parameter is not None and parameter.requires_grad
        ]
        try:
            return backward()
        finally:
            for hook in hooks:
                hook.remove()

    def judged(self, number: int) -> Backward:
        graph, site = self._graph, Site.here()
        self._sketches = self._together.of_run(self._sketches, sums.coarsest(self._dtypes))
        results = (result for node in graph.nodes for result in node.results)
        formats = {result.dtype for result in results} | {
            node.conditions.autocast for node in graph.nodes if node.conditions
        }
        inexact = (each for each in formats if each and (each.is_floating_point or each.is_complex))
        precision = sums.coarsest(map(dtype_name, inexact))
        reading = read_loss(graph, self._tracer.escaped)
        record = Backward(
            number=number,
            statement=site.statement,
            where=str(site),
            sketches={n: s for n, s in self._sketches.items() if n not in self._inputs.values()},
            dtype=sums.coarsest(self._dtypes),
            precision=precision,
            pieces=reading.pieces,
            comparison=self._compared(precision),
            cuts=self._places(self._cuts()),
            exports=self._places(self._tracer.exported),
            constant_terms=reading.constant_terms,
            slips=tuple(dict.fromkeys(map(str, slips(graph, self._tracer.since)))),
            forgotten=self._forgotten(),
            accumulates=self._request.accumulates,
            shared_with=self._together.ranks,
            takes=tuple(self._taken()),
            gives=tuple(self._given()) if self._around.in_pipeline else (),
            has_loss=any(loss.numel() == 1 for loss in self._losses),
        )
        self._tracer.backward_ran()
        if not self._request.keeps_graph:
            for node in graph.nodes:
                node.release()
        return record

    def _taken(self) -> Iterator[Crossing]:
        for node, name in self._inputs.items():
            yield Crossing(sketch(shards.whole(node.start)), sums.table(self._sketches, [name])[0])

    def _given(self) -> Iterator[Crossing]:
        for output, upstream in zip(self._losses, self._request.upstream, strict=True):
            yield Crossing(sketch(output), sketch(upstream))

    def _compared(self, precision: str) -> Comparison:
        if not sums.is_finite(self._sketches):
            return Comparison()
        if fault := self._together.differing_input():
            return Comparison(faults=(fault,))
        self._together.require_one_loss(self._losses)
        around = self._around
        refusals.check_graph(self._graph)
        observed = Observed(
            sketches=self._sketches,
            losses=self._together.agreed(self._losses),
            precision=precision,
            together=self._together,
            suspects=lambda: self._suspects(around),
            compiled=around.compiled,
            stale_autocast=around.stale_autocast,
        )
        try:
            return compare(self._graph, self._inputs | self._names, observed)
        except (torch.OutOfMemoryError, MemoryError):
            raise refusals.out_of_memory() from None
        except Unjudgeable as reason:
            return Comparison(unjudged=str(reason))

    def _listener(self, name: str) -> Callable[[torch.Tensor | None], None]:
        def listen(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                sums.add_to(self._sketches, {name: sketch(shards.whole(gradient))})
                self._dtypes.add(dtype_name(gradient.dtype))

        return listen

    def _name(self, parameter: Any) -> str:
        return self._inventory.name_of(parameter) or ""

    def _forgotten(self) -> tuple[str, ...]:
        waiting, nodes = self._tracer.waiting_losses, self._graph.nodes
        began = next((node.order for node in nodes if node.uses_data), 0)
        sites = {node.site for node in nodes if node.order in waiting}
        return tuple(
            str(site) for order, site in waiting.items() if order < began and site in sites
        )

    def _cuts(self) -> dict[Site, int]:
        reach_by_site: dict[Site, int] = {}
        for node in self._graph.nodes:
            for reach, site, _ in node.cuts:
                reach_by_site[site] = reach_by_site.get(site, 0) | reach
        return reach_by_site

    def _places(self, reach_by_site: dict[Site, int]) -> dict[str, str]:
        cuts: dict[str, str] = {}
        for site, reach in reach_by_site.items():
            names = map(self._name, self._tracer.parameters_in(reach))
            cuts = dict.fromkeys(names, str(site)) | cuts
        return cuts

    def _suspects(self, around: Circumstances) -> Iterator[tuple[str, str, str]]:
        hook = ("gradient: changed by a hook", "a hook that changes the gradient on its way")
        for place in (*map(str, around.hooks), *self._standing_hooks()):
            yield (*hook, place)
        for start, name in self._names.items():
            if _was_overwritten(start):
                changed = f"{name} was changed between the forward and the backward pass"
                yield "gradient: weights changed before backward", changed, str(start.site)
        if node := _checkpointed(self._graph.nodes):
            yield (
                "gradient: checkpoint recomputes differently",
                "activation checkpointing whose second forward pass differs from the first, as "
                "with preserve_rng_state=False, or state that changed in between",
                str(node.site),
            )
        if around.compiled:
            yield "gradient: compiled code differs", "a fault in what torch.compile made", ""

    def _standing_hooks(self) -> Iterator[str]:
        modules = [module for model in self._inventory.models for module in model.modules()]
        tables = [getattr(node.parameter, "_backward_hooks", None) for node in self._names]
        tables += [hooks for m in modules for hooks in (m._backward_hooks, m._backward_pre_hooks)]
        for hook in (hook for hooks in tables if hooks for hook in hooks.values()):
            if (code := getattr(hook, "__code__", None)) and is_users(code.co_filename):
                yield place_of(code)


def _checkpointed(nodes: Sequence[Node]) -> Node | None:
    inside = [node for node in nodes if any("checkpoint" in c.code.co_name for c in node.site)]
    random = (
        node for node in inside if node.conditions and node.conditions.random_state is not None
    )
    return next(random, inside[0] if inside else None)


def _was_overwritten(start: Node) -> bool:
    now, then = start.parameter, start.start
    assert now is not None and then is not None  # noqa: PT018
    now, then = shards.local(now), shards.local(then)
    # FSDP and ZeRO-3 take a parameter's memory away once they are done with it.
    is_there = now.shape == then.shape and now.untyped_storage().size() > 0
    return is_there and not torch.equal(now.detach().to(then), then)
