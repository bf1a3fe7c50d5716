"""DP-SGD by one backward pass for each example, on torch's kernels."""

import math
from typing import Any

import numpy as np
import torch

from benchmarks.machine import Machine, on_every_rank
from gradoracle.backends import Context
from gradoracle.backends.kit.private import PrivateNetwork
from gradoracle.cases import Array, Observation
from gradoracle.cases.private_steps import Examples, PrivateStepsCase


def steps(case: PrivateStepsCase, machine: Machine) -> list[Observation]:
    network, limits = PrivateNetwork(case, Context()), list(case.limits)
    outputs: dict[str, Any] = {}
    for step, batches in enumerate(case.batches):
        examples = [example for own in batches for example in _kept(case, machine, own)]
        each = [_clipped(_gradients(network, case, machine, n), limits, machine) for n in examples]
        divisor = case.expected_batch_size if case.reduction == "mean" else 1
        if machine.has("a private sum is averaged over ranks") and case.reduction == "sum":
            divisor = case.world_size
        for index, (name, weight) in enumerate(case.network.trained.items()):
            terms = np.stack([np.zeros_like(weight), *(gradients[index] for gradients, _ in each)])
            mean = machine.divide(machine.temporary(machine.sum(terms, 0)), divisor)
            outputs[f"grad/step{step}/{name}"] = machine.typed(mean)
        outputs[f"updates/step{step}"] = 1
        if rule := case.adaptation:
            share = np.mean([whole for _, whole in each])
            moved = limits[0] * math.exp(-rule.rate * (share - rule.quantile))
            limits[0] = outputs[f"limit/step{step}"] = min(max(moved, rule.lowest), rule.highest)
        if not machine.has("a scheduled limit stays where it began"):
            limits = [limit * case.limit_decay for limit in limits]
    return on_every_rank(outputs, case.world_size)


def _kept(case: PrivateStepsCase, machine: Machine, batch: Examples) -> Examples:
    return case.parts(batch)[-1] if machine.has("a skipped step loses its part") else batch


def _gradients(
    network: PrivateNetwork, case: PrivateStepsCase, machine: Machine, example: int
) -> list[Array]:
    inputs, labels = network.batch([example])
    loss = network.losses(network(inputs), labels).sum()
    if machine.has("an example's mean counts its ignored labels") and case.reduction == "mean":
        loss = loss * (labels >= 0).sum() / labels.numel()
    found = torch.autograd.grad(loss, list(network.trained.values()))
    return [gradient.double().numpy() for gradient in found]


def _clipped(
    gradients: list[Array], limits: list[float], machine: Machine
) -> tuple[list[Array], bool]:
    """The gradients, and whether they were left whole."""
    squares = [machine.sum(gradient.ravel() ** 2) for gradient in gradients]
    if len(limits) == 1:
        squares, limits = [machine.sum(squares)] * len(squares), limits * len(squares)
    norms = [machine.store(np.sqrt(each)) + 1e-6 for each in squares]
    factors = [
        np.minimum(machine.temporary(c / norm), 1) for c, norm in zip(limits, norms, strict=True)
    ]
    clipped = [machine.store(g * factor) for g, factor in zip(gradients, factors, strict=True)]
    return clipped, bool(factors[0] == 1)
