"""torch's layer normalization stays well within the allowance, however its terms cancel."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from in_process import judge_of

from gradoracle.cases import Facts
from gradoracle.cases.mesh_network import TokenNorm
from gradoracle.oracle.model.units import token_norm
from gradoracle.verdict.judge import expectations

EPSILON = 2.0**-4


def share_of_allowance(dtype, seed):
    random = np.random.default_rng(seed)
    width, offset = random.choice([2, 3, 8]), random.choice([0, 2, 32])
    drawn = random.normal(offset, 0.5, width), random.normal(size=width), random.random(width) + 0.5
    inputs, upstream, weight = (torch.tensor(each).to(getattr(torch, dtype)) for each in drawn)
    x, g, gain = (each.double().numpy() for each in (inputs, upstream, weight))
    norm = TokenNorm(weight=gain, bias=np.zeros(width), epsilon=EPSILON)
    torch.layer_norm(inputs.requires_grad_(), [width], weight, None, EPSILON).backward(upstream)

    def oracle(case, rounding, facts):
        gradient, _ = token_norm(norm, rounding.lift(x))[1](rounding.lift(g))
        assert gradient.precision.store.name == dtype
        return {"gradient": gradient}

    formats, case = judge_of("clipping/mesh", dtype).formats, SimpleNamespace(digest=f"{seed:016x}")
    (target,) = expectations(oracle, case, Facts(), formats, 1)["gradient"].targets
    return target.ratio(inputs.grad.double().numpy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_input_gradient(dtype):
    assert 0.05 < max(share_of_allowance(dtype, seed) for seed in range(400)) < 0.6
