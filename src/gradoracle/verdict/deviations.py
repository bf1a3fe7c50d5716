"""Known deviations: real faults that are on record, and exactly what each excuses."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, Field

from gradoracle.cases import Cell, DType
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.facts import AUTOCAST_SUFFIX
from gradoracle.cases.files import read_toml
from gradoracle.cases.former_names import current_signature
from gradoracle.cases.shortcuts import GPU_DEFAULTS_SUFFIX
from gradoracle.errors import BadInput
from gradoracle.verdict.mismatch import OPEN_KINDS, WHOLE_RUN, Mismatch, faults_in

_BAD_WITNESS = "bad witness"


def _version_range(versions: str) -> str:
    SpecifierSet(versions)
    return versions


_Text = Annotated[str, Field(min_length=1)]
_Signature = Annotated[str, Field(pattern=r"(?s)^.+: .+$")]
_Versions = Annotated[str, AfterValidator(_version_range)]


class _Symptom(BaseModel, frozen=True, extra="forbid"):
    """Where and how a fault shows. An empty list of cells' attributes means any."""

    requirements: tuple[_Text, ...] = Field(min_length=1)
    signatures: tuple[_Signature, ...] = Field(min_length=1)
    messages: tuple[_Text, ...] = ()
    """If given, a raise, a crash or a bad witness is excused only if its message holds one."""
    traits: tuple[_Text, ...] = ()
    """All must hold. `a|b` means either, and `!a` the absence."""
    variants: tuple[str, ...] = ()
    dtypes: tuple[DType, ...] = ()
    zero_stages: tuple[int, ...] = ()
    world_sizes: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    counterexample: _Text
    intermittent: bool = False
    """The counterexample does not fail every time, so a pass does not make the entry stale."""

    def open_signatures(self) -> Iterator[str]:
        """Those that predict no result, so that a second fault would be excused as well."""
        for signature in self.signatures:
            quantity, _, kind = signature.rpartition(": ")
            by_message = quantity == WHOLE_RUN or kind == _BAD_WITNESS
            if not self.messages if by_message else kind in OPEN_KINDS:
                yield signature


class _Record(_Symptom, frozen=True):
    """What a file says about a fault, beside its first symptom."""

    id: _Text
    aliases: tuple[_Text, ...] = ()
    """Ids that the fault had before, which stored reports still hold."""
    backend: _Text
    versions: _Versions
    library: _Text | None = None
    """The library that is at fault, if it is not `backend` but one that it calls."""
    summary: _Text
    cause: _Text
    workaround: _Text
    upstream: str | None = None


class Entry(_Record, frozen=True):
    """One symptom of one fault. All the symptoms of a fault share its id and its words."""

    blind_spots: tuple[str, ...] = ()
    """The open signatures of all the fault's symptoms."""

    def selects(self, cell: Cell) -> bool:
        # A fault of a variant is there at its other precisions too.
        plain = cell.variant.removesuffix(AUTOCAST_SUFFIX).removesuffix(GPU_DEFAULTS_SUFFIX)
        variant = plain if plain in self.variants else cell.variant
        selectors: list[tuple[object, Collection[object]]] = [
            (cell.backend, (self.backend,)),
            (variant, self.variants),
            (cell.dtype, self.dtypes),
            (cell.zero_stage, self.zero_stages),
            (cell.world_size, self.world_sizes),
            (cell.device, self.devices),
        ]
        return all(not allowed or value in allowed for value, allowed in selectors)

    def covers(self, cell: Cell, version: str) -> bool:
        return self.selects(cell) and self.covers_version(version)

    def covers_version(self, version: str) -> bool:
        try:
            return SpecifierSet(self.versions).contains(Version(version), prereleases=True)
        except InvalidVersion:
            return not self.versions

    def is_fixed_in(self, version: str) -> bool:
        """Whether the release lies past an upper bound of the entry's versions."""
        bounds = [each for each in SpecifierSet(self.versions) if each.operator in ("<", "<=")]
        try:
            return not all(each.contains(Version(version), prereleases=True) for each in bounds)
        except InvalidVersion:
            return False

    def excuses(self, mismatch: Mismatch, requirement: str, traits: Collection[str]) -> bool:
        return (
            requirement in self.requirements
            and any(current_signature(each) in mismatch.signatures for each in self.signatures)
            and self._expects_the_message_of(mismatch)
            and self.is_triggered_by(traits)
        )

    def has_part_in(self, mismatch: Mismatch, requirement: str, traits: Collection[str]) -> bool:
        """Whether the fault shows, alone or together with others."""
        parts = (part for kind in mismatch.kinds for part in (kind, *faults_in(kind)))
        return self.excuses(replace(mismatch, kinds=tuple(parts)), requirement, traits)

    def is_triggered_by(self, traits: Collection[str]) -> bool:
        def holds(term: str) -> bool:
            return term[1:] not in traits if term.startswith("!") else term in traits

        # The value of an option may itself hold a bar.
        clauses = (clause for clause in self.traits if clause not in traits)
        return all(any(holds(term.strip()) for term in clause.split("|")) for clause in clauses)

    def _expects_the_message_of(self, mismatch: Mismatch) -> bool:
        if not (self.messages and (mismatch.output == WHOLE_RUN or _BAD_WITNESS in mismatch.kinds)):
            return True
        return any(part in mismatch.message for part in self.messages)


def excusing(
    entries: Sequence[Entry],
    mismatch: Mismatch,
    requirement: str,
    traits: Collection[str],
    in_force: Callable[[Entry], bool] = lambda entry: True,
) -> list[Entry]:
    """The entries that excuse a mismatch. Faults that act together each need one."""

    def listing(*kinds: str) -> list[Entry]:
        shown = replace(mismatch, kinds=kinds)
        return [e for e in entries if e.excuses(shown, requirement, traits) and in_force(e)]

    found = listing(*mismatch.kinds)
    for faults in map(faults_in, mismatch.kinds):
        if len(faults) > 1 and all(own := [listing(fault) for fault in faults]):
            found += [entry for each in own for entry in each if entry not in found]
    return found


class _FurtherSymptom(_Symptom, frozen=True):
    """A `[[deviation.also]]` table. It names a backend if the fault shows through another one."""

    backend: _Text | None = None
    versions: _Versions | None = None


class _Fault(_Record, frozen=True):
    """A `[[deviation]]` table."""

    also: tuple[_FurtherSymptom, ...] = ()

    def entries(self) -> Iterator[Entry]:
        blind = (each for symptom in (self, *self.also) for each in symptom.open_signatures())
        first: dict[str, Any] = self.model_dump(exclude={"also"}) | {
            "library": self.library or self.backend,
            "blind_spots": tuple(dict.fromkeys(blind)),
        }
        yield Entry(**first)
        for symptom in self.also:
            yield Entry(**first | symptom.model_dump(exclude_none=True))


class _DeviationFile(BaseModel, frozen=True, extra="forbid"):
    schema_version: int = Field(default=1, alias="schema")
    deviation: tuple[_Fault, ...] = ()


@dataclass(frozen=True)
class Deviation:
    entry: Entry
    counterexample: Counterexample
    counterexample_path: Path
    built_in: bool = False

    def may_hold_on(self, version: str) -> bool:
        """A built-in entry holds wherever its counterexample reproduces, up to the fix."""
        return self.entry.covers_version(version) or (
            self.built_in and not self.entry.is_fixed_in(version)
        )


def read_deviations(paths: Iterable[Path], built_in: Collection[Path] = ()) -> list[Deviation]:
    """Each symptom of each fault in some files, with its counterexample."""
    faults = [
        (fault, path)
        for path in dict.fromkeys([*built_in, *paths])
        for fault in read_toml(path, _DeviationFile, "deviation file").deviation
    ]
    names = Counter(name for fault, _ in faults for name in (fault.id, *fault.aliases))
    for name, uses in names.items():
        if uses > 1:
            raise BadInput(f"{uses} known deviations have the id {name!r}; each needs its own")
    return [
        _with_counterexample(entry, path, path in built_in)
        for fault, path in faults
        for entry in fault.entries()
    ]


def _with_counterexample(entry: Entry, source: Path, built_in: bool) -> Deviation:
    path = source.parent / entry.counterexample
    try:
        counterexample = Counterexample.read(path)
    except BadInput as error:
        raise BadInput(f"{source}: deviation {entry.id!r}: {error}") from error
    # Otherwise it would never be replayed, and the entry could never go stale.
    if not entry.selects(counterexample.cell):
        raise BadInput(
            f"{source}: deviation {entry.id!r} does not cover the cell of its own "
            f"counterexample, {counterexample.cell.id}; compare its backend, variants, dtypes, "
            "zero_stages, world_sizes and devices with that"
        )
    return Deviation(entry, counterexample, path, built_in)
