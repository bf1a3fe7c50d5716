"""Clipping. The other split takes one norm of all elements, and not a norm of tensors' norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.implementations.training import Window, descend
from benchmarks.machine import Machine, on_every_rank
from gradoracle.cases import Array, Observation
from gradoracle.cases.clipping import ClippedStepsCase, ExampleClipCase, NormClipCase, ValueClipCase
from gradoracle.cases.clipping_units import UnitClipCase


def by_norm(case: NormClipCase, machine: Machine) -> list[Observation]:
    norm = _global_norm(machine, list(case.present.values()), case.norm_type)
    outputs = {
        f"grad/p{index}": machine.typed(_scaled(machine, gradient, norm, case.max_norm))
        for index, gradient in case.present.items()
    }
    return on_every_rank({"norm": norm} | outputs)


def by_value(case: ValueClipCase, machine: Machine) -> list[Observation]:
    clamped = {f"grad/p{i}": _clamped(machine, g, case.limit) for i, g in case.present.items()}
    return on_every_rank({name: machine.typed(values) for name, values in clamped.items()})


def per_example(case: ExampleClipCase, machine: Machine) -> list[Observation]:
    gradients = []
    for layer in case.layers:
        a, g = (x.reshape(len(x), -1, x.shape[-1]) for x in (layer.inputs, layer.upstream))
        gradients.append(machine.store(machine.matmul(g.swapaxes(1, 2), a)))
        if getattr(layer, "bias", False):
            gradients.append(machine.store(machine.sum(g, 1)))
    divisor = (case.expected_batch_size or 1) * (1 if case.virtual_steps else case.passes)
    if machine.has("a mean is divided by the actual batch size"):
        divisor = case.examples
    outputs = {}
    for index, gradient in enumerate(gradients):
        together = [gradient] if case.per_layer else gradients
        limit = case.limits[index if case.per_layer else 0]
        if machine.has("a fourth tensor gets the third's limit") and case.per_layer:
            limit = case.limits[min(index, 2)]
        clipped = [
            _scaled(machine, own, _global_norm(machine, [g[n] for g in together], 2), limit)
            for n, own in enumerate(gradient)
        ]
        total = machine.temporary(machine.sum(np.stack(clipped), 0))
        mean = machine.divide(total, divisor if case.expected_batch_size else 1)
        outputs[f"grad/p{index}"] = machine.typed(mean)
    return on_every_rank(outputs)


def steps(case: ClippedStepsCase, machine: Machine) -> list[Observation]:
    ranks = [_Rank(case, machine) for _ in range(case.world_size)]
    for step, window in enumerate(case.windows):
        sums = [Window(machine, shape, len(ranks)) for shape in case.shapes]
        for microbatch in window:
            for index, total in enumerate(sums):
                total.add([own[index] for own in microbatch], case.loss_scale, case.microbatches)
        local = [[total.held[rank] for total in sums] for rank in range(len(ranks))]
        if machine.has("each rank clips before the average") and case.clip == "norm":
            for rank, own in enumerate(local):
                norm = _global_norm(machine, own, case.norm_type) / case.loss_scale
                for total, gradient in zip(sums, own, strict=True):
                    total.held[rank] = _scaled(machine, gradient, norm, case.limit)
        for total in sums:
            total.sync()
        for number, rank_state in enumerate(ranks):
            scaled = [total.held[number] for total in sums]
            checked = local[number] if machine.has("only the rank that overflows skips") else scaled
            if machine.has("a NaN after the first step is no overflow") and step:
                checked = [np.where(np.isnan(g), 0, g) for g in checked]
            rank_state.step(step, scaled, not all(np.isfinite(g).all() for g in checked))
    return [on_every_rank(rank.outputs)[0] for rank in ranks]


class _Rank:
    def __init__(self, case: ClippedStepsCase, machine: Machine) -> None:
        self.case, self.machine = case, machine
        self.weights = [np.zeros(shape) for shape in case.shapes]
        self.outputs: dict[str, Any] = {}

    def step(self, step: int, scaled: list[Array], overflowed: bool) -> None:
        case, machine = self.case, self.machine
        skipped = overflowed and not machine.has("no step is skipped")
        gradients = unedited = [machine.register(g / case.loss_scale) for g in scaled]
        if case.inspect:
            self._show(f"gradient/step{step}", gradients)
        if case.edit:
            gradients = [self._edited(index, gradient) for index, gradient in enumerate(gradients)]
            if case.inspect:
                self._show(f"edited/step{step}", gradients)
        measured = unedited if machine.has("the norm is taken before the edit") else gradients
        norm = _global_norm(machine, measured, case.norm_type)
        if machine.has("the inf-norms of groups are added") and case.norm_type == math.inf:
            pairs = list(zip(measured, case.groups, strict=True))
            groups = ([g for g, own in pairs if own == group] for group in set(case.groups))
            norm = machine.sum([_global_norm(machine, group, math.inf) for group in groups])
        self.outputs |= {f"norm/step{step}": norm, f"skipped/step{step}": skipped}
        if machine.has("clipped before unscaling"):
            norm = norm * case.loss_scale
        if case.clip == "norm":
            gradients = [_scaled(machine, gradient, norm, case.limit) for gradient in gradients]
        elif case.clip == "value":
            gradients = [_clamped(machine, gradient, case.limit) for gradient in gradients]
        self._show(f"grad/step{step}", gradients)
        if not skipped:
            self.weights = [
                descend(machine, weight, gradient, case.learning_rates[group])
                for weight, gradient, group in zip(
                    self.weights, gradients, case.groups, strict=True
                )
            ]
        self._show(f"weight/step{step}", self.weights)

    def _edited(self, index: int, gradient: Array) -> Array:
        edit = self.case.edit
        if not edit or index not in edit.parameters:
            return gradient
        clamped = np.clip(gradient, -edit.amount, edit.amount)
        return self.machine.store(clamped if edit.kind == "clamp" else gradient * edit.amount)

    def _show(self, prefix: str, tensors: Sequence[Array]) -> None:
        self.outputs |= {f"{prefix}/p{index}": tensor for index, tensor in enumerate(tensors)}


def _global_norm(machine: Machine, gradients: Sequence[Array], norm_type: float) -> Array:
    if machine.has("the norm leaves out a fourth tensor"):
        gradients = gradients[:3]
    parts = [gradient.ravel() for gradient in gradients]
    if not machine.style.other_split:
        parts = [machine.temporary(_norm(machine, part, norm_type))[None] for part in parts]
    return machine.store(_norm(machine, np.concatenate(parts), norm_type))


def _norm(machine: Machine, values: Array, norm_type: float) -> Array:
    sizes = np.abs(values)
    if machine.has("the norm drops the tail after whole blocks of 256") and len(sizes) > 256:
        sizes = sizes[: len(sizes) // 256 * 256]
    if norm_type == math.inf:
        return np.asarray(sizes.max(initial=0))
    held = "bfloat16" if machine.has("bfloat16 norms are summed in bfloat16") else None
    total = machine.sum(sizes**norm_type, held=held if held == machine.dtype else None)
    return machine.register(total ** (1 / norm_type))


def _scaled(machine: Machine, gradient: Array, norm: Array, limit: float) -> Array:
    padded = machine.register(norm + (1e-8 if machine.has("epsilon is 1e-8") else 1e-6))
    slack = 1.005 if machine.has("a norm within 0.5% of the limit is left alone") else 1
    if padded <= limit * slack and not machine.has("the factor is not clamped to 1"):
        return gradient
    factor = machine.temporary(machine.divide(limit, padded))
    return machine.store(gradient * factor * machine.drift("the factor is 32 roundoffs high"))


def _clamped(machine: Machine, gradient: Array, limit: float) -> Array:
    return np.clip(gradient, -limit, limit)


def by_unit(case: UnitClipCase, machine: Machine) -> list[Observation]:
    outputs = {f"weight/p{index}": weight for index, weight in enumerate(case.weights)}
    for index, gradient in case.present.items():
        axis = -machine.has("units lie along the last axis")
        units, weights = (
            np.moveaxis(each, axis, 0) if each.ndim > 1 else each[None]
            for each in (gradient, case.weights[index])
        )
        clipped = []
        for unit, weight in zip(units, weights, strict=True):
            size, norm = (_global_norm(machine, [each], case.norm_type) for each in (weight, unit))
            floor = 0 if machine.has("weights have no floor") else case.least_weight_norm
            limit = machine.temporary(case.factor * max(float(size), floor))
            share = machine.temporary(machine.divide(limit, max(float(norm), 1e-6)))
            clipped.append(unit if norm < limit else unit * share)
        whole = np.moveaxis(np.stack(clipped), 0, axis).reshape(gradient.shape)
        outputs[f"grad/p{index}"] = machine.typed(whole)
    return on_every_rank(outputs)
