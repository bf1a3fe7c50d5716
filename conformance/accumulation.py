"""The properties of the accumulation family. docs/accumulation.md states their requirements."""

from gradoracle.cases import accumulation as operations
from gradoracle.conformance.mesh import MESH_ACCUMULATION
from gradoracle.conformance.model_steps import MODEL_PROPERTIES
from gradoracle.conformance.network_steps import network_property
from gradoracle.conformance.properties import Property
from gradoracle.oracle.accumulation import expect as oracle
from gradoracle.oracle.accumulation.tokens import expect_token_mean
from gradoracle.oracle.faults import steps as faults
from gradoracle.oracle.faults.counters import LOADER_SUSPECTS
from gradoracle.strategies import accumulation as strategies
from gradoracle.strategies.network_steps import network_cases

PROPERTIES = (
    Property(
        id="accumulation/window",
        operation=operations.ACCUMULATE,
        cases=strategies.accumulation_cases,
        against=oracle.expect_accumulation,
        requires={"weight": "ACC-3", "local": "ACC-1", "synced": "ACC-2", "lr": "ACC-4"},
        evidence=("weight",),
        suspects=faults.WINDOW_SUSPECTS,
        effort=1.3,
    ),
    Property(
        id="accumulation/loader",
        operation=operations.ACCUMULATE_OVER_LOADER,
        cases=strategies.loader_cases,
        against=oracle.expect_loader,
        requires={
            "weight": "ACC-3",
            "held": "ACC-1",
            "lr": "ACC-4",
            "updates": "ACC-5",
            "samples": "ACC-6",
        },
        evidence=("weight",),
        suspects=LOADER_SUSPECTS,
    ),
    Property(
        id="accumulation/token-mean",
        operation=operations.TOKEN_MEAN,
        cases=strategies.token_cases,
        against=expect_token_mean,
        requires={
            "gradient": "ACC-7",
            "weight": "ACC-3",
            "lr": "ACC-4",
            "updates": "ACC-5",
            "samples": "ACC-6",
        },
        evidence=("gradient",),
        suspects=faults.TOKEN_SUSPECTS,
    ),
    network_property(
        id="accumulation/network",
        cases=network_cases,
        requires={"update": "ACC-3", "gradient": "ACC-2", "logits": "ACC-8", "backward": "ACC-8"},
    ),
    MESH_ACCUMULATION,
    *MODEL_PROPERTIES,
)
