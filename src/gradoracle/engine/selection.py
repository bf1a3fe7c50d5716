"""What a run is asked to do."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gradoracle.backends.library import builtin_deviation_files
from gradoracle.backends.loading import validate_spec
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.stored import stored_case
from gradoracle.errors import BadInput, require_one_of
from gradoracle.names import (
    DEFAULT_OUT,
    DEFAULT_TIMEOUT,
    DTYPES,
    MOST_SHARDS,
    SELECTABLE_FAMILIES,
    ZERO_STAGES,
)
from gradoracle.plugin import OPTIONS
from gradoracle.reports.folder import report_file
from gradoracle.verdict.deviations import Deviation, read_deviations

_MOST_RANKS = 64
_MOST_EXAMPLES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty filter selects everything."""

    backends: tuple[str, ...] = ()
    families: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    zero_stages: tuple[int, ...] = ()
    matching: tuple[str, ...] = ()
    shard: str | None = None
    """`I/N`."""
    device: str = "cpu"
    share_device: bool = False
    profile: str = "quick"
    examples: int | None = None
    seed: int = 0
    known: tuple[Path, ...] = ()
    no_known: bool = False
    strict_range: bool = False
    baseline: Path | None = None
    optional: bool = False
    """An absent device or backend is not run, where it would be an error."""
    out: Path = Path(DEFAULT_OUT)
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        for spec in self.backends:
            validate_spec(spec)
        for family in self.families:
            require_one_of("family", family, SELECTABLE_FAMILIES)
        for dtype in self.dtypes:
            require_one_of("dtype", dtype, DTYPES)
        for stage in self.zero_stages:
            require_one_of("ZeRO stage", stage, ZERO_STAGES)
        require_one_of("profile", self.profile, PROFILES)
        for size in self.world_sizes:
            if not 1 <= size <= _MOST_RANKS:
                raise BadInput(f"a world size must be from 1 to {_MOST_RANKS}, not {size}")
        require_examples(self.examples)
        if self.shard is not None and not 1 <= self.part[0] <= self.part[1] <= MOST_SHARDS:
            raise BadInput(
                f"--shard takes I/N, with I from 1 to N and N at most {MOST_SHARDS}, "
                f"not {self.shard!r}"
            )
        if not 0 < self.timeout <= 3000:
            raise BadInput(f"the timeout must be above 0 and at most 3000 s, not {self.timeout}")
        if not re.fullmatch("[a-z]+", self.device):
            raise BadInput(f"the device must be a type such as cpu or cuda, not {self.device!r}")
        if self.baseline and report_file(self.baseline).resolve().parent == self.out.resolve():
            raise BadInput(f"the run would write over its baseline in {self.out}; choose --out")

    @classmethod
    def from_flags(cls, value_of: Callable[[str], Any]) -> Self:
        """`value_of` takes a flag of `run`, such as `world-size`. None stands for the default."""
        given = {name: value_of(flag) for name, (flag, _) in OPTIONS.items()}
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def effective_world_sizes(self) -> tuple[int, ...]:
        profile = PROFILES[self.profile]
        return tuple(sorted(set(self.world_sizes or (*profile.world_sizes, *profile.only_for))))

    @property
    def part(self) -> tuple[int, int]:
        """The two numbers of `shard`, or zeros if it is not written so."""
        found = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", self.shard or "")
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def deviations(self) -> list[Deviation]:
        """The entries in force. `no_known` drops the built-in ones, not the user's."""
        builtin = [] if self.no_known else builtin_deviation_files()
        deviations = read_deviations(self.known, builtin)
        for each in deviations:
            if not each.built_in:
                stored_case(each.counterexample, each.counterexample_path)
        return deviations


def require_examples(examples: int | None) -> None:
    if examples is not None and not 1 <= examples <= _MOST_EXAMPLES:
        limits = f"at least 1 and at most {_MOST_EXAMPLES:,}"
        raise BadInput(f"the number of examples must be {limits}, not {examples}")
