"""What the specification leaves open for an operation, and what a backend declares about it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, Scalar
from gradoracle.cases.formats import FORMATS, Format, resolve_format
from gradoracle.cases.mesh import AXES, Mesh, meshes_along
from gradoracle.cases.shortcuts import SHORTCUTS, TF32, with_shortcuts
from gradoracle.errors import BadInput, require_one_of
from gradoracle.names import DTYPES

Cost = Literal["light", "medium", "heavy"]

AUTOCAST_DTYPES = ("bfloat16", "float16")
AUTOCAST_SUFFIX = "-autocast"
_FACTS_OF_A_DEVICE = ("unsupported", "limits", "unobserved", "conventions", "formats", "orders")


@dataclass(frozen=True)
class Only:
    """The values of a choice that a variant can run, and why it cannot run the others."""

    values: tuple[Scalar, ...]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way in which a backend carries out one operation. It holds facts, never tolerances."""

    name: str
    operation: str
    run: Callable[[Any, Any], Any] | None = None
    """`(case, context) -> observation`. By default, the backend's method named `operation`."""
    prepare: Callable[[Any], None] | None = None
    """`(context) -> None`, for slow set-up such as a build. It may raise `Unsupported`."""
    builds: str | None = None
    """What `prepare` compiles, as a reason for the quick profile to leave the variant out."""
    slow_for: Mapping[str, str] = field(default_factory=dict)
    """Why the quick profile leaves out a property, by its id."""
    zero_stage: int | None = None
    min_ranks: int = 1
    max_ranks: int | None = 1
    axes: tuple[str, ...] = ("data",)
    """Of the mesh. With others than these, each has at least two ranks: see `meshes_on`."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """Why a dtype or a device cannot run, by its name."""
    gaps: Mapping[str, str] = field(default_factory=dict)
    """Release 0.1's name for `unsupported`."""
    limits: Mapping[str, Only] = field(default_factory=dict)
    """Restrictions on the operation's choices."""
    offers: tuple[str, ...] = ()
    """The operation's extras that the adapter knows how to run."""
    unobserved: Mapping[str, str] = field(default_factory=dict)
    """Why the library does not expose a quantity, by its name."""
    options: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """Library settings to generate, the plainest value first. Repeat a value to favour it."""
    conventions: Mapping[str, Scalar] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    """The format of each of the operation's roles, where it is finer than the weakest allowed."""
    orders: tuple[str, ...] = ()
    """The operation's named evaluation orders that the library uses. Each widens allowances."""
    cost: Cost = "light"
    """One case takes about 1 ms, 30 ms or 300 ms. Profiles set their number of cases by it."""
    dtypes: tuple[str, ...] = DTYPES
    """Lets several entries of one name state different facts for different dtypes."""
    autocast: bool = False
    """Weights are float32, and passes run under autocast in the cell's 16-bit dtype.

    The name then ends in `-autocast`, and each case has `autocast` set.
    """
    on_device: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Further facts on one type of device, such as `{"cuda": {"orders": ("split-sums",)}}`."""

    def __post_init__(self) -> None:
        if self.autocast:
            implied = {
                "name": self.name.removesuffix(AUTOCAST_SUFFIX) + AUTOCAST_SUFFIX,
                "options": {**self.options, "autocast": (True,)},
                "dtypes": AUTOCAST_DTYPES if self.dtypes == DTYPES else self.dtypes,
            }
            for name, value in implied.items():
                object.__setattr__(self, name, value)

    def on(self, device: str) -> "Variant":
        """With the facts of a device, such as `cuda` or `cuda:1`, added to its own."""
        merged: dict[str, Any] = {}
        for name, more in self.on_device.get(device.partition(":")[0], {}).items():
            own = getattr(self, name)
            merged[name] = {**own, **more} if isinstance(own, Mapping) else (*own, *more)
        return replace(self, **merged, on_device={}) if merged else self

    @property
    def shortcuts(self) -> set[str]:
        """Those among its orders. The format `tf32`, in any role, stands for both uses of TF32."""
        implied = TF32 if "tf32" in self.formats.values() else ()
        return {*self.orders, *implied} & set(SHORTCUTS)

    def runs_on(self, world_size: int) -> bool:
        within = self.min_ranks <= world_size <= (self.max_ranks or world_size)
        return within and bool(self.meshes_on(world_size))

    @property
    def has_mesh(self) -> bool:
        """Whether its ranks are more than plain replicas."""
        return self.axes != ("data",)

    def meshes_on(self, world_size: int) -> list[Mesh]:
        """Those that its cases may draw."""
        return meshes_along(self.axes, world_size, self.zero_stage)

    def mesh_on(self, world_size: int) -> Mesh:
        """The one that stands for them all in a cell."""
        return self.meshes_on(world_size)[0]


@dataclass(frozen=True)
class Convention:
    """A documented point on which correct libraries differ. The first value is the default."""

    values: tuple[Scalar, ...]
    departures: Mapping[Scalar, str] = field(default_factory=dict)
    """How a value departs from the plain mathematical result, for the report."""

    @property
    def is_number(self) -> bool:
        """Then it takes any finite value from 0 up, and `values` are only the usual ones."""
        return isinstance(self.values[0], float)

    def validate(self, name: str, value: Scalar) -> None:
        if not self.is_number:
            require_one_of(f"value of convention {name}", value, self.values)
        elif not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise BadInput(f"convention {name} must be a finite number from 0 up, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that an oracle may know beside the case."""

    conventions: Mapping[str, Scalar] = field(default_factory=dict)
    witnesses: Sequence[Mapping[str, Array]] = ()
    """One mapping for each rank."""
    orders: Collection[str] = ()

    def number(self, convention: str) -> float:
        value = self.conventions[convention]
        assert value is not None
        return float(value)


@dataclass(frozen=True)
class UnderAutocast:
    """What takes the place of an operation's own formats and choices under autocast."""

    formats: Mapping[str, str] = field(default_factory=dict)
    choices: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A contract between adapters and an oracle."""

    name: str
    case_type: type[Case]
    choices: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """Features of a case that a variant may limit, the plainest value first."""
    extras: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """Choices that keep their first value unless a variant offers them."""
    conventions: Mapping[str, Convention] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    """The weakest format allowed for each role, beside `store` (cell) and `accumulate` (wide)."""
    orders: Mapping[str, str] = field(default_factory=dict)
    """Correct ways to evaluate the formula that round more than the plain one, each in words."""
    autocast: UnderAutocast | None = None
    """None if the operation is not specified under autocast."""

    @property
    def weakest_formats(self) -> dict[str, str]:
        return {"store": "cell", "accumulate": "wide", **self.formats}

    def formats_of(self, variant: Variant, dtype: str) -> dict[str, Format]:
        """The declared formats. One weaker than allowed earns no extra allowance."""
        resolved = {}
        for role, weakest in {**self.weakest_formats, **self._changes(variant).formats}.items():
            candidates = (variant.formats.get(role, weakest), weakest)
            formats = (resolve_format(candidate, dtype) for candidate in candidates)
            resolved[role] = max(formats, key=lambda found: found.precision)
        return with_shortcuts(resolved, variant.shortcuts)

    def conventions_of(self, variant: Variant) -> dict[str, Scalar]:
        defaults = {name: convention.values[0] for name, convention in self.conventions.items()}
        return defaults | dict(variant.conventions)

    def orders_of(self, variant: Variant) -> dict[str, str]:
        """The declared evaluation orders, with their words."""
        declared = {*variant.orders, *variant.shortcuts}
        # Release 0.1 spelled this order as a convention.
        if variant.conventions.get("example_norm") == "gram":
            declared.add("norm-by-gram")
        known = {**self.orders, **SHORTCUTS}
        return {name: words for name, words in known.items() if name in declared}

    def choices_of(self, variant: Variant) -> dict[str, tuple[Scalar, ...]]:
        extras = {
            name: values if name in variant.offers else values[:1]
            for name, values in self.extras.items()
        }
        return extras | {
            name: tuple(
                value
                for value in values
                if name not in variant.limits or value in variant.limits[name].values
            )
            for name, values in {**self.choices, **self._changes(variant).choices}.items()
        }

    def validate(self, variant: Variant) -> None:
        """Raise `BadInput` if the variant declares something that this operation does not have."""
        if variant.autocast and self.autocast is None:
            raise BadInput(f"{self.name} is not specified under autocast")
        for axis in variant.axes:
            require_one_of("axis", axis, AXES)
        if not variant.axes or len(set(variant.axes)) < len(variant.axes):
            raise BadInput(f"axes must name at least one axis, and none twice, not {variant.axes}")
        for dtype in variant.dtypes if variant.autocast else ():
            require_one_of("dtype under autocast", dtype, AUTOCAST_DTYPES)
        for device, facts in variant.on_device.items():
            for name, more in facts.items():
                require_one_of(f"fact on {device}", name, _FACTS_OF_A_DEVICE)
                kind = tuple if name == "orders" else dict
                if not isinstance(more, kind):
                    raise BadInput(f"{name} on {device} must be a {kind.__name__}, not {more!r}")
            self.validate(replace(variant.on(device), on_device={}))
        for name, value in variant.conventions.items():
            require_one_of("convention", name, self.conventions)
            self.conventions[name].validate(name, value)
        for extra in variant.offers:
            require_one_of("extra", extra, self.extras)
        for order in variant.orders:
            require_one_of("evaluation order", order, {**self.orders, **SHORTCUTS})
        for role, declared in variant.formats.items():
            require_one_of("name in formats", role, self.weakest_formats)
            require_one_of("format", declared, ["cell", "wide", *FORMATS])
        for name, only in variant.limits.items():
            require_one_of("choice", name, self.choices)
            if not only.values:
                raise BadInput(f"the limit on {name} leaves no value")
            for value in only.values:
                require_one_of(f"value of choice {name}", value, dict.fromkeys(self.choices[name]))
        for name, values in self.choices_of(variant).items():
            if not values:
                raise BadInput(f"the limit on {name} leaves no value under autocast")

    def _changes(self, variant: Variant) -> UnderAutocast:
        return self.autocast if variant.autocast and self.autocast else UnderAutocast()
