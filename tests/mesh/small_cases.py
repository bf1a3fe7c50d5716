"""Cases whose right values can be worked out by hand."""

import numpy as np

from gradoracle.cases.mesh_network import MeshNetwork, Unit
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.network import Block, Dense

ACCUMULATION, CLIPPING = "accumulation/mesh", "clipping/mesh"


def dense(*rows):
    return Dense(weight=np.array(rows, dtype=float))


def unit(stage=0):
    return Unit(body=Block(up=dense([1]), down=dense([1])), stage=stage)


def linear_case(mesh, inputs, labels, blocks=(), dtype="float32", **fields):
    """One token in a pass, whose loss is minus its label's logit."""
    shape = (1, mesh.replicas, -1, 1, 1)
    return MeshStepsCase(
        dtype=dtype,
        mesh=mesh,
        network=MeshNetwork(blocks=blocks, head=dense([1], [1])),
        inputs=np.array(inputs, dtype=float).reshape(*shape, 1),
        labels=np.array(labels).reshape(shape),
        linear_loss=True,
        **fields,
    )
