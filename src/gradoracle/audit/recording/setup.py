"""Whether an optimizer holds the parameters that the model really uses."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from gradoracle.audit.recording.inventory import parameters_of
from gradoracle.audit.records import Fault, listed
from gradoracle.audit.sites import Site

if TYPE_CHECKING:
    from gradoracle.audit.recording.recorder import Recorder


def examine(
    recorder: "Recorder",
    optimizer: Any,
    held: list[torch.Tensor],
    named: Mapping[str, torch.Tensor],
    site: Site,
    is_new: bool,
) -> tuple[tuple[Fault, ...], tuple[str, ...]]:
    """Faults and notes. `is_new` says that another optimizer stepped these parameters before."""
    inventory, faults, notes = recorder.inventory, [], []
    used = dict.fromkeys(name for each in recorder.ledger.pending for name in each.sketches)
    others = (p for each in inventory.optimizers for p in parameters_of(each))
    optimized = {*named, *map(inventory.known_name, others)}
    left_out = [name for name in used if not (name in optimized or inventory.is_anothers(name))]
    own_models = {inventory.model_of(name) for name in named}
    idle = [name for name in named if name not in used]
    # Another model in eval mode is a fixed judge, as in a perceptual loss.
    models = {name: inventory.model_of(name) for name in left_out}
    lost = [name for name, m in models.items() if m in own_models or m is None or m.training]
    if lost := lost or (left_out if len(idle) == len(named) else []):
        faults.append(_left_out(lost, idle, site))
    elif left_out:
        notes.append(f"no optimizer holds {listed(left_out)}, of another model")
    if (place := recorder.ledger.barren) and not used:
        faults.append(
            Fault(
                signature="flow: cut from graph",
                title="the backward pass reaches no parameter",
                looks_like="a loss made anew, as by torch.tensor(loss, requires_grad=True)",
                where=place,
            )
        )
    counts = Counter(inventory.known_name(parameter) for parameter in held)
    if twice := [name for name in named if counts[name] > 1]:
        faults.append(
            Fault(
                signature="update: parameter listed twice",
                title=f"the optimizer holds {listed(twice)} twice, and so steps it twice",
                looks_like="tied weights, collected module by module",
                where=str(site),
                layer=twice[0],
            )
        )
    if is_new and not optimizer.state and _keeps_state(optimizer.param_groups):
        faults.append(
            Fault(
                signature="update: optimizer state lost",
                title="a new optimizer makes this step, so the moments start again from zero",
                looks_like="an optimizer that is built inside the loop",
                where=str(site),
            )
        )
    return tuple(faults), tuple(notes)


def _left_out(lost: list[str], idle: list[str], site: Site) -> Fault:
    replaced = "a layer or model that was replaced or copied after the optimizer was built"
    forgotten = "a group that was forgotten. To freeze it on purpose, call requires_grad_(False)"
    return Fault(
        signature="flow: not in optimizer",
        title=f"{listed(lost)} gets a gradient, but no optimizer holds it",
        rows=(("held but unused", listed(idle)),) if idle else (),
        looks_like=replaced if idle else forgotten,
        where=str(site),
        layer=lost[0],
    )


def _keeps_state(groups: Iterable[Mapping[str, Any]]) -> bool:
    return any("betas" in group or group.get("momentum") for group in groups)
