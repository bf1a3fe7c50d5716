"""Each backward pass against its float64 twin, on the layers that make a twin hard."""

import numpy as np
import pytest
import torch
from audit.loops import WIDTH, Language, Loop, around, check, details
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

PRECISIONS = pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["fp32", "bf16"])


def swish(slip):
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x.float() * x.float().sigmoid()).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            x = ctx.saved_tensors[0].float()
            return (upstream * x.sigmoid() * (1 + slip * x * (1 - x.sigmoid()))).to(upstream.dtype)

    return lambda h, linear: Swish.apply(linear(h))


def kernel(slip):
    class Tanh(torch.autograd.Function):
        """Out of torch's sight, and with no float64."""

        @staticmethod
        def forward(ctx, x):
            assert x.dtype == torch.float32
            ctx.y = torch.from_numpy(np.tanh(x.detach().numpy()))
            return ctx.y.clone()

        backward = staticmethod(lambda ctx, upstream: upstream * (1 - slip * ctx.y**2))

    apply = Tanh.apply
    return lambda h, linear: apply(linear(h).float())


def registered(name, slope):
    @torch.library.custom_op(f"audit_tests::{name}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(
        lambda ctx, upstream: slope * ctx.saved_tensors[0] * upstream,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return lambda h, linear: square(linear(h))


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 4).round() / 4)
    backward = staticmethod(lambda ctx, upstream: upstream)


class Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = torch.rand_like(x) > 0.3
        return x * ctx.kept

    backward = staticmethod(lambda ctx, upstream: upstream * ctx.kept)


def experts(h, linear):
    flat = h.flatten(0, 1)
    gates, chosen = linear(flat)[:, :3].float().softmax(-1).topk(2)
    mixed = torch.zeros_like(flat)
    for expert, function in enumerate((torch.sin, torch.tanh, F.gelu)):
        rows, slot = torch.where(chosen == expert)
        mixed.index_add_(0, rows, (function(flat[rows]) * gates[rows, slot, None]).to(flat.dtype))
    return mixed.view_as(h)


def written_in_place(h, linear):
    out = linear(h).clone()
    out[..., :4] *= 2
    out[:, 0] = h[:, 1]
    return F.relu(out, inplace=True)


def checkpointed(**options):
    return lambda h, linear: checkpoint(lambda x: F.dropout(linear(x), 0.3), h, **options)


def hooked(h, linear):
    h.register_hook(lambda gradient: gradient * 0.5)
    return linear(h)


def overwritten(h, linear):
    out = linear(h.float())
    linear.weight.data.mul_(0.5)
    return out


def penalized(h, linear):
    (slope,) = torch.autograd.grad(linear(h).tanh().sum(), h, create_graph=True)
    return h + slope


class Recurrent(nn.LSTM):
    def forward(self, hidden):
        return super().forward(hidden.float())[0]


class Image(nn.Sequential):
    def __init__(self):
        convolution = nn.Conv2d(1, 2, 3, padding=1)
        super().__init__(convolution, nn.BatchNorm2d(2), nn.ReLU(True), nn.Dropout2d(0.2))

    def forward(self, hidden):
        return F.max_pool2d(super().forward(hidden[:, None]), 3, 1, 1).mean(1)


def tied(s):
    model = Language()
    model.head.weight = model.embedding.weight
    return model


RIGHT = {
    "dropout": around(lambda h, linear: F.dropout(linear(h), 0.3)),
    "attention": {"build": lambda s: Language(nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.2))},
    "batch norm": {"build": lambda s: Language(Image())},
    "recurrent": {"build": lambda s: Language(Recurrent(WIDTH, WIDTH, 2, dropout=0.2))},
    "tied": {"build": tied},
    "experts": around(experts),
    "in place": around(written_in_place),
    "noise": around(lambda h, linear: h + linear(h).exp() * torch.randn_like(h)),
    "checkpoint": around(checkpointed(use_reentrant=False)),
    "reentrant checkpoint": around(checkpointed(use_reentrant=True)),
    "custom": around(swish(1)),
    "custom dropout": around(lambda h, linear: Dropped.apply(linear(h))),
    "custom kernel": around(kernel(1)),
    "custom operator": around(registered("right", 2)),
    "straight through": around(lambda h, linear: Rounded.apply(linear(h))),
    "straight through by detach": around(lambda h, linear: linear(h + (h.round() - h).detach())),
    "gradient penalty": around(penalized),
    "weight norm": {
        "build": lambda s: Language(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))
    },
    "spectral norm": {"build": lambda s: Language(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)))},
}
WRONG = {
    "gradient: wrong backward": swish(0.97),
    "gradient: wrong backward, of an operator": registered("wrong", 1.9),
    "gradient: wrong backward, of a kernel": kernel(0.9),
    "gradient: changed by a hook": hooked,
    "gradient: weights changed before backward": overwritten,
    "gradient: checkpoint recomputes differently": checkpointed(
        use_reentrant=True, preserve_rng_state=False
    ),
    "gradient: not finite": lambda h, linear: torch.where(h > 0, linear(h).sqrt(), h).nan_to_num(),
    "flow: cut from graph": lambda h, linear: linear(h.detach()),
    "flow: cut from graph, by no_grad": lambda h, linear: h + torch.no_grad()(linear)(h),
    "flow: cut from graph, by numpy": lambda h, linear: linear(
        torch.from_numpy(h.detach().float().numpy())
    ),
}


@PRECISIONS
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_passes_and_computes_what_it_would_have(name, autocast, monkeypatch):
    if name == "recurrent" and autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # On such a CPU, autocast still sends an LSTM to oneDNN, which raises. torch's own runs.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    plain = Loop(**RIGHT[name], autocast=autocast, steps=2 if autocast else 1)
    plain.run()
    next_draw = torch.rand(1)
    audited = Loop(**RIGHT[name], autocast=autocast, steps=2 if autocast else 1)
    check(audited.audited())
    torch.testing.assert_close(audited.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert torch.rand(1) == next_draw


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_gradient_is_named(name):
    # Autocast differentiates with its own copy of a weight, so a write to it does no harm.
    autocast = None if "weights changed" in name else torch.bfloat16
    audit = Loop(**around(WRONG[name]), autocast=autocast, steps=1).audited()
    check(audit, name.partition(",")[0])


def test_two_percent_in_one_layer_shows_in_bfloat16():
    loop = Loop(autocast=torch.bfloat16, steps=1)
    loop.model.first.weight.register_hook(lambda gradient: gradient * 0.98)
    audit = loop.audited()
    check(audit, "gradient: changed by a hook")
    assert (details(audit)["first layer"], details(audit)["its gradient"]) == (
        "first.weight",
        "× 0.98",
    )


def test_a_fault_names_the_layer_where_it_starts_and_the_line():
    found = details(Loop(**around(hooked), steps=1).audited())
    assert found["first layer"] in ("first.weight", "first.bias")
    assert found["its gradient"] == "× 0.5"
    assert "h.register_hook" in found["where"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_of_other_formats_pass(dtype):
    check(Loop(dtype=dtype).audited())


def test_autocast_around_the_step_keeps_stale_weights():
    with torch.autocast("cpu", torch.bfloat16):
        audit = Loop().audited()
    check(audit, "gradient: stale autocast weights")


def test_float16_without_a_loss_scale_underflows():
    loop = Loop(autocast=torch.float16, steps=1, backward=lambda s, loss: (loss * 1e-6).backward())
    check(loop.audited(objective="as-written"), "gradient: float16 underflow")


def test_a_checkpoint_whose_input_needs_no_gradient_cuts_its_layers():
    def build(s):
        model = Language(around(checkpointed(use_reentrant=True))["build"](s).middle)
        model.embedding.requires_grad_(False), model.first.requires_grad_(False)
        return model

    with pytest.warns(UserWarning, match="requires_grad"):
        check(Loop(build=build, steps=1).audited(), "flow: cut from graph")


def compiled(backend, function):
    def build(s):
        torch.compiler.reset()
        return torch.compile(Language(around(function)["build"](s).middle), backend=backend)

    return build


def with_a_break(h, linear):
    h = F.dropout(linear(h), 0.2)
    torch._dynamo.graph_break()
    return swish_of(h, linear)


swish_of = swish(1)


def test_compiled_code_is_followed_across_a_graph_break():
    check(Loop(build=compiled("aot_eager", with_a_break), autocast=torch.bfloat16).audited())


def test_a_compiler_that_changes_the_gradient_is_caught():
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = torch.sin if node.target is torch.tanh else node.target
        return torch.fx.GraphModule(graph, graph.graph)

    audit = Loop(
        build=compiled(backend, lambda h, linear: torch.tanh(linear(h))), steps=1
    ).audited()
    check(audit, "gradient: compiled code differs")
