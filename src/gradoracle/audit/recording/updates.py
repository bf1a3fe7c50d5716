"""An optimizer's update against the oracle's formula, on a sample of the weights.

The oracle keeps its own moments from step to step, so an optimizer that stores wrong ones fails.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gradoracle.audit import sums
from gradoracle.audit.recording.formulas import Apply, Rule, formula_of, promises_formula, rule_for
from gradoracle.audit.records import Fault, Update
from gradoracle.audit.sketch import dtype_name, part_of
from gradoracle.cases import FORMATS, Array
from gradoracle.oracle.rounding import SPREADS_PER_ELEMENT, Perturbed, spread
from gradoracle.oracle.rounding.noise import RUNS

_SAMPLES = 2048
"""For each parameter group, but at least `_FEWEST` for each tensor."""
_FEWEST = 8
_WHOLE_TENSORS = 2**15
"""How many elements of a group's smallest tensors go through a rule that is not elementwise."""
_LARGEST_SIMULATED = 2**17


@dataclass
class _History:
    """What the oracle holds for one tensor."""

    tensor: torch.Tensor
    picks: torch.Tensor | None
    steps: int
    moments: dict[str, Array]
    """With the runs of the rounding model as last axis."""

    def read(self, tensor: torch.Tensor) -> Array:
        if self.picks is None:
            values = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        else:
            if not _lies_like(tensor, self.tensor):
                tensor = tensor.redistribute(placements=self.tensor.placements)  # type: ignore[attr-defined]
            values = part_of("", tensor).tensor.to_dense().take(self.picks)
        return np.array(values.detach().double().cpu().numpy())


@dataclass
class _Batch:
    """Tensors whose samples go through the formula together."""

    rule: Rule
    histories: list[_History]
    names: list[str]
    weights: Array
    gradients: Array
    full_rate: float
    """The learning rate after any warm-up, over the present one."""

    def joined(self, arrays: list[Array]) -> Array:
        return np.concatenate(arrays) if self.rule.elementwise else arrays[0]

    def expected(self, apply: Apply) -> tuple[Array, Array, dict[str, Array]]:
        """The new weights, their allowance, and the new moments."""
        first = self.histories[0]
        held = sums.coarsest((dtype_name(first.tensor.dtype), "float32"))
        formats = {"orthogonalize": FORMATS["bfloat16"], "accumulate": FORMATS["float32"]}
        moments = {n: self.joined([h.moments[n] for h in self.histories]) for n in first.moments}
        if not self.rule.elementwise and self.weights.size > _LARGEST_SIMULATED:
            return self._by_conditioning(apply, moments, held)
        rounding = Perturbed(formats | {"store": FORMATS[held]}, seed=first.steps)
        weights: Any = rounding.lift(self.weights)
        state = {name: weights.with_runs(runs) for name, runs in moments.items()}
        after: Any = apply(
            state | {"weight": weights}, rounding.lift(self.gradients), first.steps + 1
        )
        new = after.pop("weight")
        runs = {n: np.broadcast_to(m.runs, (*m.shape, RUNS)) for n, m in after.items()}
        return new.runs[..., 0], SPREADS_PER_ELEMENT * spread(new), runs

    def _by_conditioning(self, apply: Apply, moments: Any, held: str) -> tuple[Array, Array, Any]:
        """For a matrix too large to simulate, the noise is what rounding its gradient does."""
        state = {name: runs[..., 0] for name, runs in moments.items()} | {"weight": self.weights}
        step = self.histories[0].steps + 1
        after = apply(state, self.gradients, step)
        roundoff = sums.roundoff("bfloat16" if self.rule.name == "Muon" else held)
        moves = np.random.default_rng(step).uniform(-1, 1, self.gradients.shape)
        moved = apply(state, self.gradients * (1 + roundoff * moves), step)["weight"]
        new = after.pop("weight")
        # A sum along a side of the matrix rounds once for each term.
        own = max(roundoff, sums.roundoff("float32") * max(new.shape)) * np.abs(new - self.weights)
        noise = np.sqrt(np.mean((moved - new) ** 2)) + own + sums.roundoff(held) * np.abs(new)
        return new, SPREADS_PER_ELEMENT * noise, {n: m[..., None] for n, m in after.items()}

    def keep(self, moments: Mapping[str, Array]) -> None:
        start = 0
        for history in self.histories:
            end = None if history.picks is None else start + len(history.picks)
            history.moments = {name: runs[start:end] for name, runs in moments.items()}
            history.steps, start = history.steps + 1, end or 0


@dataclass
class UpdateCheck:
    """The state just before a step."""

    optimizer: Any
    batches: list[_Batch] = field(default_factory=list)
    unjudged: str | None = None

    @np.errstate(all="ignore")
    def after(self) -> Update:
        updates = [self._judged(batch) for batch in self.batches]
        faults = [fault for update in updates for fault in update.faults]
        unjudged = self.unjudged
        if faults and not promises_formula(self.optimizer):
            faults, unjudged = [], _no_formula(self.optimizer)
        return Update(
            formula=updates[0].formula if updates else "",
            ratio=max((update.ratio for update in updates), default=0.0),
            faults=tuple(faults[:1]),
            unjudged=unjudged,
            intended=sum(update.intended for update in updates),
            rounded_away=sum(update.rounded_away for update in updates),
        )

    def _judged(self, batch: _Batch) -> Update:
        real = batch.joined([history.read(history.tensor) for history in batch.histories])
        tried = []
        for apply in batch.rule.right:
            expected, allowance, moments = batch.expected(apply)
            tried.append((_ratios(real, expected, allowance), expected, moments))
            if tried[-1][0].max() <= 1:
                break
        ratios, expected, moments = min(tried, key=lambda each: each[0].max())
        update = Update(formula=batch.rule.name, ratio=float(ratios.max()))
        if update.ratio > 1:
            update = replace(update, faults=(_wrong(batch, real, expected, ratios),))
        batch.keep(moments)
        return replace(update, **_rounded_away(batch, expected))


class Updates:
    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, dict[int, _History]]
        self._histories = weakref.WeakKeyDictionary()

    def before(self, optimizer: Any, divisor: float, name_of: Callable[[Any], Any]) -> UpdateCheck:
        check = UpdateCheck(optimizer)
        if (formula := formula_of(optimizer)) is None:
            return replace(check, unjudged=_no_formula(optimizer))
        for group in optimizer.param_groups:
            tensors = {id(t): t for t in group["params"] if t.grad is not None and t.numel()}
            try:
                check.batches += self._batches(
                    optimizer, formula, group, [*tensors.values()], name_of
                )
            except KeyError:
                check.unjudged = _no_formula(optimizer)
            sign = -1 if group.get("maximize") else 1
            for batch in (
                batch for batch in check.batches if id(batch.histories[0].tensor) in tensors
            ):
                batch.gradients *= sign / divisor
        return check

    def _batches(
        self, optimizer: Any, formula: str, group: Any, tensors: list[Any], name_of: Any
    ) -> Iterator[_Batch]:
        if not tensors:
            return
        if any(tensor.is_complex() for tensor in tensors):
            raise KeyError("real weights")
        rule = rule_for(formula, optimizer, group, tensors[0].dtype)
        known = self._histories.setdefault(optimizer, {})
        alike: dict[object, list[_History]] = {}
        for tensor in tensors if rule.elementwise else _smallest(tensors):
            is_empty = rule.elementwise and not part_of("", tensor).tensor.numel()
            if is_empty and _lies_like(tensor.grad, tensor):
                continue
            if id(tensor) not in known:
                known[id(tensor)] = _begun(optimizer, rule, tensor, _SAMPLES // len(tensors))
            history = known[id(tensor)]
            key = (
                (history.steps, tensor.dtype, *history.moments) if rule.elementwise else id(tensor)
            )
            alike.setdefault(key, []).append(history)
        rate = float(group["lr"] or 0)
        for histories in alike.values():
            join: Any = np.concatenate if rule.elementwise else lambda arrays: arrays[0]
            yield _Batch(
                rule_for(formula, optimizer, group, histories[0].tensor.dtype),
                histories,
                [name_of(history.tensor) or "a flat partition" for history in histories],
                join([history.read(history.tensor) for history in histories]),
                join([history.read(history.tensor.grad) for history in histories]),  # type: ignore[arg-type]
                max(float(group.get("max_lr", group.get("initial_lr", rate))) / rate, 1)
                if rate
                else 0,
            )


def _begun(optimizer: Any, rule: Rule, tensor: torch.Tensor, samples: int) -> _History:
    """A run that resumes has moments already."""
    local, picks = part_of("", tensor).tensor, None
    if rule.elementwise:
        count = min(max(samples, _FEWEST), local.numel())
        chosen = np.random.default_rng(0).choice(local.numel(), count, replace=False)
        picks = torch.as_tensor(chosen, device=local.device)
    state = optimizer.state.get(tensor, {})
    history = _History(tensor, picks, int(state.get("step", 0)), {})
    for name, key in rule.state.items():
        if isinstance(state.get(key), torch.Tensor):
            values = history.read(state[key])
            axis = {"row_var": -1, "col_var": -2}.get(key)
            values = values if axis is None else values.squeeze(axis)
            history.moments[name] = np.broadcast_to(values[..., None], (*values.shape, RUNS))
    return history


def _lies_like(tensor: Any, weight: Any) -> bool:
    """Under tensor parallelism, a gradient may be spread in another way than its weight."""
    return bool(getattr(tensor, "placements", None) == getattr(weight, "placements", None))


def _smallest(tensors: list[Any]) -> list[Any]:
    """The smallest vector and the smallest matrix, and more while they are cheap."""
    chosen: list[Any] = []
    for tensor in sorted(tensors, key=torch.numel):
        is_first = all((each.ndim > 1) != (tensor.ndim > 1) for each in chosen)
        is_cheap = sum(each.numel() for each in (*chosen, tensor)) <= _WHOLE_TENSORS
        if is_first or (is_cheap and len(chosen) < 6):
            chosen.append(tensor)
    return chosen


def _ratios(real: Array, expected: Array, allowance: Array) -> Array:
    """A gradient that is not finite is another check's matter."""
    ratios = np.nan_to_num(np.abs(real - expected), nan=np.inf) / allowance
    return np.where(np.isfinite(expected + allowance) & (real != expected), ratios, 0)


def _wrong(batch: _Batch, real: Array, expected: Array, ratios: Array) -> Fault:
    moved, meant = real - batch.weights, expected - batch.weights
    fits = (words for words, apply in batch.rule.wrong.items()
            if _ratios(real, *batch.expected(apply)[:2]).max() <= 1)  # fmt: skip
    factor = sums.multiple(moved, meant)
    is_multiple = sums.size(moved - factor * meant) <= 0.01 * sums.size(moved - meant)
    lengths = [1 if h.picks is None else len(h.picks) for h in batch.histories]
    owners = np.repeat(batch.names, lengths)
    return Fault(
        signature="update: wrong formula",
        title=f"the update is not that of {batch.rule.name}",
        rows=(
            ("error", f"{sums.size(moved - meant) / (sums.size(meant) or 1):.3%} of the update"),
        ),
        looks_like=next(fits, f"the right update × {factor:.4g}" if is_multiple else None),
        layer=str(owners[int(np.argmax(ratios > 1)) if batch.rule.elementwise else 0]),
        ratio=float(ratios.max()),
    )


def _rounded_away(batch: _Batch, expected: Array) -> dict[str, Any]:
    held = dtype_name(batch.histories[0].tensor.dtype)
    if sums.roundoff(held) <= sums.roundoff("float32"):
        return {}
    moves = np.nan_to_num(expected - batch.weights, posinf=0, neginf=0) * batch.full_rate
    sizes = np.abs(moves)
    if batch.rule.elementwise:
        counts = [len(history.picks) for history in batch.histories if history.picks is not None]
        stands_for = [h.tensor.numel() / n for h, n in zip(batch.histories, counts, strict=True)]
        sizes = sizes * np.repeat(stands_for, counts)
    stays = FORMATS[held].round(batch.weights + moves) == batch.weights
    return {"intended": float(sizes.sum()), "rounded_away": float(sizes[stays].sum())}


def _no_formula(optimizer: Any) -> str:
    return (
        f"{type(optimizer).__name__} follows no formula that the audit knows (SGD, Adam, AdamW, "
        "Adafactor, Muon). To have the update judged too, audit the script with one of those"
    )
