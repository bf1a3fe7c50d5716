"""A run whose model is split over ranks. Words choose the layout, and vary it."""

import sys
from contextlib import nullcontext

import torch
from audit.loops import VOCABULARY, WIDTH, K, batches, entropy, targets
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel

words = sys.argv[1:]
distributed.init_process_group("gloo")
sizes = {name: 2 if name in words else 1 for name in ("pipeline", "data", "tensor")}
mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
stage, replica, part = mesh.get_coordinate()
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(())) if "gain" in words else None

    def forward(self, x):
        hidden = torch.tanh(self.up(self.norm(x)))
        return x + self.down(hidden if self.gain is None else hidden * self.gain)


layers = [nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)]
embedding, *blocks, head = layers
if "tied" in words:
    head.weight = nn.Parameter(embedding.weight.detach().clone())
if "bf16" in words:
    nn.ModuleList(layers).bfloat16()
if "tensor" in words:
    along = Shard(1) if "sequence" in words else Replicate()
    plan = {
        "up": parallel.ColwiseParallel(input_layouts=along),
        "down": parallel.RowwiseParallel(output_layouts=along),
    }
    if "sequence" in words:
        plan["norm"] = parallel.SequenceParallel()
        rows = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=along)
        columns = parallel.ColwiseParallel(input_layouts=along, use_local_output=False)
        parallel.parallelize_module(embedding, mesh["tensor"], rows)
        parallel.parallelize_module(head, mesh["tensor"], columns)
    for block in blocks:
        parallel.parallelize_module(block, mesh["tensor"], plan)
count = sizes["pipeline"] * (2 if "interleaved" in words else 1)
length = len(layers) // count
chunks = {
    at: nn.Sequential(*layers[at * length : (at + 1) * length])
    for at in range(stage, count, sizes["pipeline"])
}
for chunk in chunks.values() if "data" in words else ():
    fully_shard(chunk, mesh=mesh["data"])
weights = [weight for chunk in chunks.values() for weight in chunk.parameters()]
optimizer = torch.optim.AdamW(weights, lr=0.05, foreach=False)


def loss_of(logits, labels):
    if "own-means" in words:
        return entropy(logits, labels, "mean") / K
    return entropy(logits, labels) * sizes["data"] / targets(step, sizes["data"])


if "pipeline" in words:
    cpu, group = torch.device("cpu"), mesh["pipeline"].get_group()
    stages = [pipelining.PipelineStage(m, at, count, cpu, group=group) for at, m in chunks.items()]
    kinds = {
        "interleaved": pipelining.ScheduleLoopedBFS,
        "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
        "1f1b": pipelining.Schedule1F1B,
    }
    kind = next((kinds[word] for word in words if word in kinds), pipelining.ScheduleGPipe)
    given = stages if "interleaved" in words else stages[0]
    schedule = kind(
        given, 2 if "zero-bubble" in words else K, loss_of, scale_grads="scales" in words
    )


def halve_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient / 2)


if "halves" in words and not stage:
    chunks[0].register_forward_hook(halve_gradient)


def clip():
    if "own-norm" in words:
        return nn.utils.clip_grad_norm_(weights, 0.1)
    counted = (w.grad for w in weights if not ("tied" in words and w is head.weight))
    whole = (g.full_tensor() if hasattr(g, "full_tensor") else g for g in counted)
    square = sum(gradient.float().square().sum() for gradient in whole)
    distributed.all_reduce(square, group=mesh["pipeline"].get_group())
    return nn.utils.clip_grads_with_norm_(weights, 0.1, square.sqrt(), foreach=False)


for step in range(100):
    own = batches(step, part if "own-data" in words else replica)
    if "sequence" in words:
        own = [(tokens[:, :8], labels[:, :8]) for tokens, labels in own]
    if "pipeline" in words:
        tokens, labels = map(torch.cat, zip(*own, strict=True))
        schedule.step(target=labels) if stage else schedule.step(tokens)
    else:
        with parallel.loss_parallel() if "sequence" in words else nullcontext():
            for tokens, labels in own:
                loss_of(chunks[0](tokens), labels).backward()
    if "tied" in words:
        distributed.all_reduce((head if stage else embedding).weight.grad)
    for block in blocks if "sums-gain" in words else ():
        distributed.all_reduce(block.gain.grad)
    if "clip" in words:
        clip()
    optimizer.step()
    optimizer.zero_grad()
