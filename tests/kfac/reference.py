"""K-FAC written again in torch, from autograd and dense Kronecker products, with faults to plant.

It shares no code with the oracle, and follows the default conventions.
"""

from functools import cache
from itertools import islice

import torch
from torch import nn

from gradoracle.backends import Context
from gradoracle.backends.layers import build_module
from gradoracle.backends.tensors import snapshot, torch_dtype
from gradoracle.cases import Observation, Variant
from gradoracle.conformance.generation import Generator
from gradoracle.conformance.kfac import PROPERTIES

CHECKS = {checks.name: checks for checks in PROPERTIES}


def variant_of(name, **facts):
    return Variant(name="reference", operation=CHECKS[name].operation.name, **facts)


@cache
def cases_of(name, dtype="float32", world_size=1, count=30):
    space = CHECKS[name].space(variant_of(name), dtype, world_size)
    drawn = Generator(CHECKS[name].cases(space), "tests", count)
    return [one.case for one in islice(drawn, count)]


def verdict_of(name, case, outputs, witnesses=None, **facts):
    """Judge one rank's tensors as if every rank held them."""
    arrays = ({k: snapshot(v) for k, v in part.items()} for part in (outputs, witnesses or {}))
    observations = [Observation(*arrays)] * getattr(case, "world_size", 1)
    return CHECKS[name].judge(variant_of(name, **facts), case.dtype)(case, observations)


def rows_of(layer, examples, dtype):
    """a [N, S, n] by torch's own padding and unfold, and g [N, S, m]."""
    inputs, upstream = (
        torch.tensor(x[examples], dtype=dtype) for x in (layer.inputs, layer.upstream)
    )
    if layer.kind == "linear":
        return tuple(x.reshape(len(x), -1, x.shape[-1]) for x in (inputs, upstream))
    window, module = layer.window, build_module(layer, "float64", Context())
    mode = "constant" if window.padding_mode == "zeros" else window.padding_mode
    padded = nn.functional.pad(inputs, module._reversed_padding_repeated_twice, mode)
    patches = nn.functional.unfold(padded, window.kernel, window.dilation, stride=window.stride)
    return patches.mT.unflatten(-1, (layer.groups, -1)).mean(-2), upstream.flatten(2).mT


def with_ones(rows):
    return nn.functional.pad(rows, (0, 1), value=1.0)


def as_matrix(parts):
    return torch.cat([part.reshape(len(part), -1) for part in parts], dim=1)


def dense_solve(a, g, gradient, damping):
    matrix = (
        torch.kron(g.contiguous(), a.contiguous()) + damping * torch.eye(gradient.numel()).double()
    )
    return torch.linalg.solve(matrix, gradient.flatten()).reshape(gradient.shape)


def factored_solve(a, g, gradient, damping_a, damping_g):
    a, g = (f + d * torch.eye(len(f)).double() for f, d in ((a, damping_a), (g, damping_g)))
    return dense_solve(a, g, gradient, 0.0)


def run_steps(case, fault=None):
    """The outputs of a program, and those among them that later stages go on from."""
    hyper, held = case.hyperparameters, torch_dtype(case.factor_dtype or case.dtype)
    factors, frozen, stages, results = {}, {}, {}, {}
    for t, step in enumerate(case.steps):
        passes = step.kept("train", "eval") if fault == "counts eval" else step.kept("train")
        if fault == "rank 0 alone":
            ranges = [one.examples[0] for one in passes]
        else:
            ranges = [ends for one in passes for ends in one.examples]
        if step.resume == "decompose" and fault != "resume keeps the old inverses":
            frozen = {"factors": dict(factors), "damping": hyper.damping.at(t)}
        if step.resume == "no-factors":
            factors = {}
        if hyper.factor_interval.is_due(t) or fault == "factors never stale":
            for i, layer in case.treated.items():
                for side, new in _moments(layer, ranges, held).items():
                    if fault == f"{side} 0.1% off":
                        new = new * 1.001
                    if fault == "loss scale kept" and side == "G":
                        new = new * step.loss_scale**2
                    old = factors.get((side, i), torch.eye(len(new), dtype=held))
                    decay = hyper.decay.at(0 if fault == "schedule ignored" else t)
                    factors[side, i] = decay * old + (1 - decay) * new
        if hyper.inverse_interval.is_due(t) or fault == "inverses never stale":
            frozen = {"factors": dict(factors), "damping": hyper.damping.at(t)}

        plain = [_autograd(case, layer, step) for layer in case.layers]
        live = case.method == "eigen" or fault == "damping never stale"
        damping = hyper.damping.at(t) if live else frozen["damping"]
        solved = {}
        for i in case.treated:
            operands = *(frozen["factors"][side, i].double() for side in "AG"), plain[i].double()
            if case.method == "inverse" or fault == "factored damping":
                solved[i] = factored_solve(*operands, damping, damping)
            else:
                solved[i] = dense_solve(*map(_semidefinite, operands[:2]), operands[2], damping)
        product = sum(float((solved[i] * plain[i]).sum()) for i in solved)
        product *= hyper.lr.at(t) ** (1 if fault == "lr not squared" else 2)
        scale = min(1, (hyper.kl_clip.at(t) / abs(product)) ** 0.5) if product else 1
        stages |= {f"{side}/step{t}/l{i}": factor for (side, i), factor in factors.items()}
        for i, gradient in enumerate(plain):
            stages[f"plain/step{t}/l{i}"] = gradient
            result = scale * solved[i] if i in solved else gradient
            results[f"grad/step{t}/l{i}"] = result.to(gradient.dtype)
    return stages | results, stages


def _semidefinite(factor):
    values, vectors = torch.linalg.eigh(factor)
    return vectors * values.clamp(min=0) @ vectors.T


def _moments(layer, ranges, dtype):
    moments = {"A": [], "G": []}
    for ends in ranges:
        a, g = rows_of(layer, slice(*ends), torch.float64)
        for side, rows in zip("AG", (with_ones(a) if layer.bias else a, g), strict=True):
            rows = rows.flatten(end_dim=1).to(dtype)
            moments[side].append(rows.T @ rows / len(rows))
    return {side: torch.stack(own).mean(0) for side, own in moments.items()}


def _autograd(case, layer, step):
    module = build_module(layer, "float64", Context())
    for one in step.kept("train"):
        for ends in one.examples:
            output = module(torch.tensor(layer.inputs[slice(*ends)]))
            output.backward(torch.tensor(layer.upstream[slice(*ends)]) / case.world_size)
    return as_matrix([p.grad for p in module.parameters()]).to(torch_dtype(case.dtype))
