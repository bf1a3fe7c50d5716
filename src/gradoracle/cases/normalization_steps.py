"""Cases in which an optimizer takes several steps on given gradients."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, counted
from gradoracle.cases.formats import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class Parameter:
    initial: Array
    gradients: tuple[Array | None, ...]
    """For each step [ranks, *shape], to be averaged over the ranks; None if it has none."""
    group: int = 0
    """An index into the case's `groups`."""
    dtype: DType | None = None
    """Where it differs from the case's."""


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    lr: float
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class AdamGroup(ParameterGroup):
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class AdafactorGroup(ParameterGroup):
    decay_exponent: float = -0.8
    """τ."""
    epsilon: float | None = None
    """ε₁. None leaves it to the convention `default_epsilon`."""
    least_scale: float = 1e-3
    """ε₂."""
    clip: float = 1.0
    """d. Infinity turns the clipping of updates off."""
    step_rule: Literal["given", "relative", "warmup"] = "given"
    """Whether the rate ρ is `lr`, min(0.01, 1/√t) or min(10⁻⁶ t, 1/√t)."""
    scale_parameter: bool = True
    """Whether the step size α is ρ · max(ε₂, RMS(w)), and not ρ."""
    momentum: float | None = None
    """β₁, if the step is a running mean."""
    momentum_dtype: DType | None = None
    """In which that mean is kept, if not as the other moments."""
    cautious: bool = False
    """Whether that mean is dropped where its sign is not g's, and divided by the share left."""
    least_factored: int = 0
    """The length from which the convention `factored_axes` factors two axes."""
    decay_offset: int = 0
    """How many steps β = 1 − t^τ lags behind."""
    largest_decay: float = 1.0
    """A cap on β."""
    unscaled_decay: bool = False
    """Whether λ is not multiplied by a rate."""
    corrected_decay: bool = False
    """Whether λ is multiplied by the rate over the first group's `lr`."""

    def variations(self) -> dict[str, bool]:
        return {
            "zero-rate": self.lr == 0,
            "relative-step": self.step_rule != "given",
            "warmup": self.step_rule == "warmup",
            "unscaled-step": not self.scale_parameter,
            "momentum": self.momentum is not None,
            "narrow-momentum": self.momentum_dtype is not None,
            "cautious": self.cautious,
            "short-axes-unfactored": self.least_factored > 1,
            "decay-offset": self.decay_offset > 0,
            "capped-decay": self.largest_decay < 0.9,
            "unclipped": self.clip == math.inf,
            "unscaled-decay": self.unscaled_decay and self.weight_decay > 0,
            "corrected-decay": self.corrected_decay and self.weight_decay > 0,
        }


@dataclass(frozen=True, kw_only=True)
class MuonGroup(ParameterGroup):
    momentum: float = 0.95
    """μ."""
    nesterov: bool = True
    coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    """a, b and c of the iteration."""
    iterations: int = 5
    epsilon: float = 1e-7
    lr_rule: Literal["original", "match_rms_adamw"] = "original"
    """It sets the factor s."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OptimizerCase(Case):
    parameters: tuple[Parameter, ...]
    """Each with its first value and all its gradients."""
    groups: tuple[ParameterGroup, ...]
    """Each group's hyperparameters."""
    schedule: tuple[float, ...]
    """For each step, the factor on every group's learning rate."""
    gradient_layout: str = "contiguous"
    """`contiguous`, `transposed` or `strided`."""
    weight_layout: str = "contiguous"
    """`contiguous` or `transposed`."""

    @property
    def ranks(self) -> int:
        return next(len(g) for p in self.parameters for g in p.gradients if g is not None)

    def dtype_of(self, parameter: Parameter) -> DType:
        return parameter.dtype or self.dtype

    def describe(self) -> str:
        shapes = " ".join(str(list(parameter.initial.shape)) for parameter in self.parameters)
        return (
            f"{counted(len(self.schedule), 'step')} on "
            f"{counted(len(self.parameters), 'parameter')} of shape {shapes}"
        )

    def factors(self) -> dict[str, float]:
        return {"the number of ranks": self.ranks, "the number of ranks squared": self.ranks**2}

    def trait_table(self) -> dict[str, bool]:
        parameters = self.parameters
        gradients = [g for parameter in parameters for g in parameter.gradients if g is not None]
        sizes = np.abs(np.concatenate([gradient.ravel() for gradient in gradients]))
        matrices = any(sum(size > 1 for size in p.initial.shape) > 1 for p in parameters)
        transposed = [
            layout == "transposed" for layout in (self.gradient_layout, self.weight_layout)
        ]
        return {
            "five-steps": len(self.schedule) >= 5,
            "several-parameters": len(parameters) > 1,
            "several-groups": len(self.groups) > 1,
            "mixed-dtypes": len(set(map(self.dtype_of, parameters))) > 1,
            "missing-gradient": len(gradients) < len(parameters) * len(self.schedule),
            "changing-lr": len(set(self.schedule)) > 1,
            "weight-decay": any(group.weight_decay for group in self.groups),
            "nonzero-weights": any(parameter.initial.any() for parameter in parameters),
            "zero-gradient-element": bool((sizes == 0).any()),
            "tiny-gradient": bool(sizes.max() < 1e-6),
            "large-gradient": bool(sizes.max() > 1e3),
            "long-parameter": any(parameter.initial.size > 64 for parameter in parameters),
            "strided-gradient": self.gradient_layout == "strided",
            "transposed-weight": matrices and transposed[1],
            "memory-orders-differ": matrices and transposed[0] != transposed[1],
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class AdamCase(OptimizerCase):
    groups: tuple[AdamGroup, ...]
    decoupled: bool = False
    """AdamW: the decay shrinks the weight, and is not added to the gradient."""
    amsgrad: bool = False
    """Whether the divisor uses the largest v so far."""
    maximize: bool = False
    """Whether gradients are negated."""

    def describe(self) -> str:
        name = ("AdamW" if self.decoupled else "Adam") + (" with AMSGrad" if self.amsgrad else "")
        return f"{name}, {super().describe()}"

    def trait_table(self) -> dict[str, bool]:
        return super().trait_table() | {
            "decoupled": self.decoupled,
            "amsgrad": self.amsgrad,
            "maximize": self.maximize,
            "large-epsilon": any(group.epsilon > 0.01 for group in self.groups),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class AdafactorCase(OptimizerCase):
    groups: tuple[AdafactorGroup, ...]
    maximize: bool = False
    """Whether gradients are negated."""

    def describe(self) -> str:
        return f"Adafactor, {super().describe()}"

    def trait_table(self) -> dict[str, bool]:
        in_groups = {
            (parameter.group, self.dtype_of(parameter))
            for parameter in self.parameters
            if self.groups[parameter.group].epsilon is None
        }
        # Only libraries that offer these can reach them, so they are listed only where they hold.
        offered = {name: True for g in self.groups for name, has in g.variations().items() if has}
        return super().trait_table() | {
            **offered,
            "maximize": self.maximize,
            "matrix": any(parameter.initial.ndim == 2 for parameter in self.parameters),
            "stack-of-matrices": any(parameter.initial.ndim > 2 for parameter in self.parameters),
            "given-epsilon": any(group.epsilon is not None for group in self.groups),
            "default-epsilons-differ": len(in_groups) > len({group for group, _ in in_groups}),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class MuonCase(OptimizerCase):
    groups: tuple[MuonGroup, ...]

    def describe(self) -> str:
        return f"Muon, {super().describe()}"

    def trait_table(self) -> dict[str, bool]:
        shapes = [parameter.initial.shape for parameter in self.parameters]
        plain = [p for p in self.parameters if not self.groups[p.group].nesterov]
        return super().trait_table() | {
            "tall-weight": any(rows > columns for rows, columns in shapes),
            "wide-weight": any(rows < columns for rows, columns in shapes),
            "plain-momentum": bool(plain),
            "plain-momentum-in-bfloat16": any(self.dtype_of(p) == "bfloat16" for p in plain),
            "five-iterations": any(group.iterations >= 5 for group in self.groups),
            "match-rms": any(group.lr_rule != "original" for group in self.groups),
        }


# The names in release 0.1.
Group, StepsCase = ParameterGroup, OptimizerCase
