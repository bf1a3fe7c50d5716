"""Known deviations: real faults that are on record, and exactly what each excuses."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field, field_validator

from gradoracle.cases import Cell, DType
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.files import read_toml
from gradoracle.errors import BadInput
from gradoracle.verdict.mismatch import Mismatch

_Text = Annotated[str, Field(min_length=1)]
_Signature = Annotated[str, Field(pattern=r"^[^:]+: .+$")]


class Entry(BaseModel, frozen=True, extra="forbid"):
    """One `[[deviation]]` table. An empty list of cells' attributes means any."""

    id: _Text
    backend: _Text
    versions: str
    requirements: tuple[_Text, ...] = Field(min_length=1)
    signatures: tuple[_Signature, ...] = Field(min_length=1)
    traits: tuple[_Text, ...] = ()
    """All must hold. `a|b` means either, and `!a` the absence."""
    variants: tuple[str, ...] = ()
    dtypes: tuple[DType, ...] = ()
    zero_stages: tuple[int, ...] = ()
    world_sizes: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    summary: _Text
    cause: _Text
    workaround: _Text
    upstream: str | None = None
    counterexample: _Text

    @field_validator("versions")
    @classmethod
    def _is_a_version_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    def covers(self, cell: Cell, version: str) -> bool:
        selectors: list[tuple[object, Collection[object]]] = [
            (cell.backend, (self.backend,)),
            (cell.variant, self.variants),
            (cell.dtype, self.dtypes),
            (cell.zero_stage, self.zero_stages),
            (cell.world_size, self.world_sizes),
            (cell.device, self.devices),
        ]
        selected = all(not allowed or value in allowed for value, allowed in selectors)
        return selected and self._covers_version(version)

    def excuses(self, mismatch: Mismatch, requirement: str, traits: Collection[str]) -> bool:
        return (
            requirement in self.requirements
            and any(signature in self.signatures for signature in mismatch.signatures)
            and self.is_triggered_by(traits)
        )

    def is_triggered_by(self, traits: Collection[str]) -> bool:
        def holds(term: str) -> bool:
            return term[1:] not in traits if term.startswith("!") else term in traits

        return all(any(holds(t.strip()) for t in clause.split("|")) for clause in self.traits)

    def _covers_version(self, version: str) -> bool:
        try:
            return SpecifierSet(self.versions).contains(Version(version), prereleases=True)
        except InvalidVersion:
            return not self.versions


class _DeviationFile(BaseModel, frozen=True, extra="forbid"):
    schema_version: int = Field(default=1, alias="schema")
    deviation: tuple[Entry, ...] = ()


@dataclass(frozen=True)
class Deviation:
    entry: Entry
    counterexample: Counterexample
    counterexample_path: Path


def read_deviations(paths: Iterable[Path]) -> list[Deviation]:
    """The entries of some files, each with its counterexample."""
    deviations = [
        _with_counterexample(entry, path)
        for path in dict.fromkeys(paths)
        for entry in read_toml(path, _DeviationFile, "deviation file").deviation
    ]
    for name, uses in Counter(deviation.entry.id for deviation in deviations).items():
        if uses > 1:
            raise BadInput(f"{uses} known deviations have the id {name!r}; each needs its own")
    return deviations


def _with_counterexample(entry: Entry, source: Path) -> Deviation:
    path = source.parent / entry.counterexample
    try:
        counterexample = Counterexample.read(path)
    except BadInput as error:
        raise BadInput(f"{source}: deviation {entry.id!r}: {error}") from error
    # Otherwise it would never be replayed, and the entry could never go stale.
    if not entry.model_copy(update={"versions": ""}).covers(counterexample.cell, ""):
        raise BadInput(
            f"{source}: deviation {entry.id!r} does not cover the cell of its own "
            f"counterexample, {counterexample.cell.id}"
        )
    return Deviation(entry, counterexample, path)
