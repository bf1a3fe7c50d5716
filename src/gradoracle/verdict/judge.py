"""Compare what the ranks observed with what the oracle expects."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from gradoracle.cases import Array, Case, Facts, Format, Observation, Scalar, quantity_of
from gradoracle.oracle.expected import BadWitness, Oracle, Suspect
from gradoracle.verdict.allowance import Expectation, Target, Unbounded, expectations
from gradoracle.verdict.diagnosis import Diagnosis, diagnoses, looks_like
from gradoracle.verdict.mismatch import Mismatch, faults_in


@dataclass(frozen=True)
class Verdict:
    mismatches: tuple[Mismatch, ...] = ()
    weak: bool = False
    """Zeros would have passed, so a pass is no evidence."""
    worst_ratio: float = 0.0
    expected: Mapping[str, Expectation] = field(default_factory=dict, repr=False, compare=False)
    unjudged: tuple[str, ...] = ()
    """Outputs that the specification covers, but for which no allowance could be derived."""
    observations: Sequence[Observation] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Judge:
    """Judges the cases of one cell."""

    oracle: Oracle
    formats: Mapping[str, Format]
    conventions: Mapping[str, Scalar] = field(default_factory=dict)
    orders: Collection[str] = ()
    suspects: Sequence[Suspect] = ()
    evidence: Collection[str] = ()
    """The quantities that decide whether a case is weak; all of them if empty."""
    keeps_dtype: Collection[str] = ()
    unobserved: Collection[str] = ()
    stages: Collection[str] = ()
    """Quantities that the oracle also gets as witnesses."""

    def __call__(self, case: Case, observations: Sequence[Observation]) -> Verdict:
        witnesses = [
            {name: _as_float64(value) for name, value in seen.witnesses.items()}
            | self._stages_of(seen)
            for seen in observations
        ]
        facts = Facts(conventions=self.conventions, witnesses=witnesses, orders=self.orders)

        def expect(oracle: Oracle) -> dict[str, Expectation]:
            return expectations(oracle, case, facts, self.formats, len(observations))

        try:
            everything = expect(self.oracle)
        except BadWitness as error:
            bad = Mismatch(output=error.quantity, kinds=("bad witness",), message=str(error))
            return Verdict((bad,), observations=observations)
        expected = {
            name: expectation
            for name, expectation in everything.items()
            if quantity_of(name) not in self.unobserved
        }

        @cache
        def predict(suspect: Suspect) -> dict[str, Expectation]:
            try:
                return expect(suspect.predict)
            except Unbounded:
                return {}

        def accounts_for(name: str, rank: int) -> list[tuple[Suspect, Target]]:
            """The suspects that fit an output, each with no more faults than it needs."""
            observed = _as_float64(observations[rank].outputs[name])
            fitting: list[tuple[Suspect, Target]] = []
            for suspect in sorted(self.suspects, key=lambda each: len(faults_in(each.name))):
                if any(_adds_nothing(suspect, other) for other, _ in fitting):
                    continue
                predicted = predict(suspect).get(name)
                if predicted and (target := predicted.targets[rank]) and target.accepts(observed):
                    fitting.append((suspect, target))
            return fitting

        def with_faults_that_split_ranks(mismatch: Mismatch) -> Mismatch:
            """Where the ranks' parts are nearly equal, such a fault shows only in the last bits."""
            fitting = (suspect for suspect, _ in accounts_for(mismatch.output, mismatch.rank))
            names = [each.name for each in fitting if not predict(each)[mismatch.output].replicated]
            return replace(mismatch, kinds=(*mismatch.kinds, *dict.fromkeys(names)))

        mismatches, worst = [], 0.0
        for name, expectation in expected.items():
            found = []
            holders = {r: observations[r] for r, each in enumerate(expectation.targets) if each}
            for rank, target in enumerate(expectation.targets):
                if target is None:
                    continue
                outputs = observations[rank].outputs
                if malformed := self._malformed(case, name, outputs, target):
                    accounts = accounts_for(name, rank) if malformed.kinds == ("shape",) else []
                    found.append(_accounted(replace(malformed, rank=rank), accounts))
                elif outputs[name] is not None:
                    observed = _as_float64(outputs[name])
                    ratio = target.ratio(observed)
                    worst = max(worst, ratio)
                    if ratio > 1:
                        suspects = accounts_for(name, rank)
                        peers = _on_each_rank(name, holders) if expectation.replicated else []
                        found.append(_wrong(case, name, rank, observed, target, suspects, peers))
            if not found and expectation.replicated:
                found.extend(map(with_faults_that_split_ranks, _disagreements(name, holders)))
            mismatches += found
        mismatches.extend(_unexpected(everything, observations))
        unjudged = tuple(name for name, expectation in expected.items() if expectation.unjudged)
        weak = self._is_weak(expected)
        return Verdict(tuple(mismatches), weak, worst, expected, unjudged, observations)

    def _stages_of(self, seen: Observation) -> dict[str, Array]:
        judged = {*self.stages} - {*self.unobserved}
        return {
            name: _as_float64(value)
            for name, value in seen.outputs.items()
            if value is not None and quantity_of(name) in judged
        }

    def _malformed(
        self, case: Case, name: str, outputs: Mapping[str, Any], target: Target
    ) -> Mismatch | None:
        def mismatch(kind: str, message: str, diagnosis: str | None = None) -> Mismatch:
            return Mismatch(output=name, kinds=(kind,), message=message, looks_like=diagnosis)

        observed = outputs.get(name)
        if observed is None:
            # Autograd says None for a gradient that nothing contributed to.
            if name in outputs and not target.value.any():
                return None
            return mismatch("missing", f"expected {_preview(target.value)}, observed nothing")
        if observed.shape != target.value.shape:
            message = f"expected shape {target.value.shape}, observed {observed.shape}"
            transposed = target.accepts(_as_float64(observed).T)
            return mismatch(
                "shape", message, "the right values, transposed" if transposed else None
            )
        if quantity_of(name) in self.keeps_dtype and observed.dtype.name != case.dtype:
            return mismatch("dtype", f"expected dtype {case.dtype}, observed {observed.dtype.name}")
        return None

    def _is_weak(self, expected: Mapping[str, Expectation]) -> bool:
        return all(
            target.accepts(np.zeros(target.value.shape))
            for name, expectation in expected.items()
            if not self.evidence or quantity_of(name) in self.evidence
            for target in expectation.targets
            if target
        )


def _adds_nothing(suspect: Suspect, fitting: Suspect) -> bool:
    """Models of one name may differ in a size, such as that of an ε, and then each is told."""
    if suspect.name == fitting.name:
        return suspect.looks_like == fitting.looks_like
    return set(faults_in(suspect.name)).issuperset(faults_in(fitting.name))


def _accounted(mismatch: Mismatch, accounts: Sequence[tuple[Suspect, Target]]) -> Mismatch:
    found = [Diagnosis(suspect.name, suspect.looks_like) for suspect, _ in accounts]
    found.insert(0, Diagnosis(mismatch.kinds[0], mismatch.looks_like))
    return replace(mismatch, kinds=_kinds(found), looks_like=looks_like(found))


def _wrong(
    case: Case,
    name: str,
    rank: int,
    observed: Array,
    target: Target,
    suspects: Sequence[tuple[Suspect, Target]],
    on_each_rank: Sequence[Array],
) -> Mismatch:
    with np.errstate(all="ignore"):
        found = list(diagnoses(observed, target, case, suspects, on_each_rank))
    ratios = target.ratios(observed)
    index = np.unravel_index(ratios.argmax(), observed.shape)
    where = f" at {list(map(int, index))}" if observed.size > 1 else ""
    expected_text, observed_text = _told_apart(float(target.value[index]), float(observed[index]))
    return Mismatch(
        output=name,
        kinds=_kinds(found),
        message=f"expected {expected_text}, observed {observed_text}{where}",
        rank=rank,
        ratio=target.ratio(observed),
        looks_like=looks_like(found),
        ratios=ratios,
    )


def _kinds(found: Sequence[Diagnosis]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(diagnosis.kind for diagnosis in found))


def _on_each_rank(name: str, holders: Mapping[int, Observation]) -> list[Array]:
    """An output as each rank holds it; nothing unless all hold it in one shape."""
    held = [seen.outputs.get(name) for seen in holders.values()]
    if any(value is None for value in held):
        return []
    values = [_as_float64(value) for value in held]
    return values if len({value.shape for value in values}) == 1 else []


def _disagreements(name: str, holders: Mapping[int, Observation]) -> Iterator[Mismatch]:
    held = [(rank, seen.outputs[name]) for rank, seen in holders.items()]
    values = [(rank, _as_float64(value)) for rank, value in held if value is not None]
    for rank, value in values[1:]:
        first_rank, first = values[0]
        if not np.array_equal(first, value, equal_nan=True):
            message = f"differs from rank {first_rank}'s by {np.abs(value - first).max():.3g}"
            yield Mismatch(output=name, kinds=("ranks disagree",), message=message, rank=rank)


def _unexpected(expected: Collection[str], seen: Sequence[Observation]) -> Iterator[Mismatch]:
    for rank, observation in enumerate(seen):
        for name in observation.outputs:
            if name not in expected:
                message = "the oracle expects no such output"
                yield Mismatch(output=name, kinds=("unexpected",), message=message, rank=rank)


def _as_float64(value: Any) -> Array:
    return np.asarray(value).astype(np.float64)


def _told_apart(first: float, second: float) -> tuple[str, str]:
    digits = next((n for n in range(4, 16) if f"{first:.{n - 1}g}" != f"{second:.{n - 1}g}"), 17)
    return f"{first:.{digits}g}", f"{second + 0:.{digits}g}"


def _preview(values: Array) -> str:
    shown = ", ".join(f"{value:.4g}" for value in values.ravel()[:3])
    return shown if values.size == 1 else f"[{shown}{', …' if values.size > 3 else ''}]"
