"""What each rank of any mesh should report, from autograd on the whole network in one process."""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch

from gradoracle.backends import Context
from gradoracle.backends.kit.mesh_network import Stage
from gradoracle.backends.kit.mesh_steps import MeshLoop
from gradoracle.cases import Mesh, Observation, Variant
from gradoracle.cases.mesh_steps import MESH_STEPS
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.generation import Generator

EXTRAS = tuple(name for name in MESH_STEPS.extras if name != "overflow")


def variant_on(*axes, offers=EXTRAS, **facts):
    return Variant(name="test", operation="mesh_steps", axes=axes, offers=offers, **facts)


@cache
def cases_on(property_id, axes, world_size, dtype="float32", count=8):
    prop = all_properties()[property_id]
    options = {"sequence_parallel": (False, True)} if "tensor" in axes else {}
    strategy = prop.cases(prop.space(variant_on(*axes, options=options), dtype, world_size))
    return [drawn.case for drawn in islice(Generator(strategy, "0", count), count)]


class Whole(MeshLoop):
    """It runs each replica's passes in turn."""

    def build(self):
        network = self.case.network
        network = replace(network, blocks=tuple(replace(u, stage=0) for u in network.blocks))
        mesh = Mesh(data=self.case.mesh.replicas)
        self.case = replace(self.case, mesh=mesh, network=network, stages=1, schedule="gpipe")
        self.stages = [Stage(self.case, self.context)]
        self.optimizer = self.sgd(self.parameters())

    def passes(self):
        losses = []
        for replica in range(self.case.mesh.replicas):
            self.replica = replica
            for inputs, labels in self.batches():
                losses.append(self.loss(self.stages[0](inputs), labels))
                share = self.case.loss_scale / self.case.passes_averaged / self.case.mesh.replicas
                (losses[-1] * share).backward()
        for parameter in self.parameters().values():
            parameter.grad /= self.case.loss_scale
        return torch.stack(losses).view(self.case.mesh.replicas, -1)


def observed_on_ranks(case):
    """Its losses are those of whole examples, so they do not serve along `sequence`."""
    whole, ranks = Whole(case, Context()).run(), []
    for rank in range(case.world_size):
        replica, held = case.mesh.replica_of(rank), case.held_by(rank)
        outputs = {
            name: values[replica] if name.startswith("loss") else values
            for name, values in whole.outputs.items()
            if name.count("/") == 1 or name.rpartition("/")[2] in held
        }
        routing = {
            name: np.split(values.float().numpy(), case.mesh.replicas)[replica]
            for name, values in whole.witnesses.items()
        }
        ranks.append(Observation(outputs, routing))
    return ranks


def verdict_of(property_id, case, observations=None, **facts):
    unobserved = {"loss": "whole examples"} if case.mesh.sequence > 1 else {}
    variant = variant_on("data", unobserved=unobserved | facts.pop("unobserved", {}), **facts)
    judge = all_properties()[property_id].judge(variant, case.dtype)
    return judge(case, observations or observed_on_ranks(case))
