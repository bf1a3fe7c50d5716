"""DeepSpeed's pipeline engine or AutoTP. The words are the layout, the ZeRO stage, and more."""

import sys

import deepspeed
import torch
from audit.loops import VOCABULARY, WIDTH, K, batches, entropy
from deepspeed.ops import __compatible_ops__
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn

_, layout, stage, *words = sys.argv[1:]
__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": K,
    "gradient_clipping": 0.1 if "clip" in words else 0,
    "zero_optimization": {"stage": int(stage)},
    "bf16": {"enabled": "bf16" in words},
    "fp16": {"enabled": "fp16" in words, "initial_scale_power": 8},
}
hidden = [nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)]


def loss_of(logits, labels):
    return entropy(logits, labels, "mean") / (K if "twice" in words else 1)


def head(embedding, values):
    return values @ embedding.weight.T


if layout == "pipeline":
    shared = ("table", nn.Embedding, VOCABULARY, WIDTH)
    layers = [TiedLayerSpec(*shared), *hidden, TiedLayerSpec(*shared, forward_fn=head)]
    model = PipelineModule(layers, num_stages=2, loss_fn=loss_of, partition_method="uniform")
else:
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *hidden, nn.Linear(WIDTH, VOCABULARY))
    kinds = {r"1\.weight": "column", r"3\.weight": "row"}
    specs = [{"patterns": [f".*{name}"], "partition_type": kind} for name, kind in kinds.items()]
    plan = {"use_default_specs": False, "layer_specs": specs}
    config["tensor_parallel"] = {"autotp_size": 2, "partition_config": plan}
engine = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), optimizer=torch.optim.AdamW, config=config
)[0]
for step in range(100):
    own = batches(step, engine.mpu.get_data_parallel_rank())
    if layout == "pipeline":
        engine.train_batch(iter(own))
        continue
    for tokens, labels in own:
        engine.backward(loss_of(engine(tokens), labels))
        engine.step()
