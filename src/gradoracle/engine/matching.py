"""For users' own test suites: check a kernel against their own NumPy formula."""

import re
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gradoracle.backends.loading import Loaded, rule_variants
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.rules import Rule, RuleCase
from gradoracle.engine.assertion import search_in_this_process
from gradoracle.engine.plan import runnable_cells
from gradoracle.engine.results import as_finding, bare_result, save_counterexample
from gradoracle.engine.selection import require_examples
from gradoracle.engine.tally import FailureGroup, Tally
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput, CouldNotCheck, require_one_of
from gradoracle.names import DEFAULT_OUT, DTYPES
from gradoracle.reports.wording import failure_text
from gradoracle.verdict.mismatch import VAGUE_KINDS

_MOST_SHOWN_FAILURES = 3
_MOST_SHOWN_ELEMENTS = 16


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    shapes: Mapping[str, str],
    dtype: str = "float32",
    *,
    device: str = "cpu",
    examples: int | None = None,
    seed: int = 0,
    replay: str | PathLike[str] | None = None,
    out: str | PathLike[str] = DEFAULT_OUT,
    **declared: Any,
) -> None:
    """Raise `AssertionError`, with a shrunk case, unless `kernel` computes what `reference` does.

    The first three arguments and `declared` are those of `Rule`. A failing case is saved under
    `out`, and `replay` runs such a file alone. Raises `CouldNotCheck` if no case gave evidence.
    """
    __tracebackhide__ = True
    require_examples(examples)
    # A torch dtype prints as `torch.bfloat16`.
    require_one_of("dtype", dtype := str(dtype).removeprefix("torch."), DTYPES)
    rule = Rule(kernel, reference, shapes, **declared)
    runnable = _cell_of(rule, dtype, device)
    if reason := rule.unsupported.get(dtype) or rule.unsupported.get(device):
        raise CouldNotCheck(f"{runnable.cell.id}: {reason}")
    search = search_in_this_process(runnable, examples)
    if replay is None:
        search.explore(seed, until=_has_enough_to_show)
    else:
        search.replay_case(_stored(Path(replay), rule, dtype))
    tally = search.tally
    status, reason = tally.status()
    if status == "fail":
        shown = tally.groups[:_MOST_SHOWN_FAILURES]
        raise AssertionError("\n\n".join(_failure(runnable, tally, g, Path(out)) for g in shown))
    if tally.unjudged and status != "pass" and not tally.errors:
        reason = (
            f"no case could be judged: the reference was not finite, may overflow {dtype}, or let "
            "rounding decide a branch. Name the inputs that cannot be negative in `positive`"
        )
    if status != "pass":
        raise CouldNotCheck(f"{runnable.cell.id}: {reason}")


def _has_enough_to_show(tally: Tally) -> bool:
    """After a failure whose cause has no name, a later case may still give it one."""
    named = any(group.mismatch.kinds[0] not in VAGUE_KINDS for group in tally.groups)
    return named or len(tally.groups) >= _MOST_SHOWN_FAILURES


def _cell_of(rule: Rule, dtype: str, device: str) -> RunnableCell:
    name = re.sub(r"\W", "", getattr(rule.kernel, "__name__", "")) or "kernel"
    backend = Loaded("own", "unknown", rule_variants({name: rule}), rules={name: rule})
    return next(each for each in runnable_cells("", backend, 1, device) if each.cell.dtype == dtype)


def _stored(path: Path, rule: Rule, dtype: str) -> RuleCase:
    case = Counterexample.read(path).load_case(RuleCase, path)
    assert isinstance(case, RuleCase)
    if case.dtype != dtype:
        raise BadInput(f"{path} is a case in {case.dtype}, not in {dtype}")
    names = [*(one.name for one in case.inputs), *case.scalars]
    if set(names) != {*rule.shapes, *rule.scalars}:
        raise BadInput(f"{path} is a case of another rule, with the inputs {', '.join(names)}")
    return case


def _failure(runnable: RunnableCell, tally: Tally, group: FailureGroup, out: Path) -> str:
    assert isinstance(group.case, RuleCase)
    rows = []
    if sum(one.array.size for one in group.case.inputs) <= _MOST_SHOWN_ELEMENTS:
        text = np.vectorize("{:.6g}".format)
        listed = (f"{one.name} = {text(one.array).tolist()}" for one in group.case.inputs)
        rows.append(("inputs", ", ".join(listed).replace("'", "")))
    try:
        rows.append(
            ("replay", f"add replay={str(out / save_counterexample(runnable, group, out))!r}")
        )
    except OSError as error:
        rows.append(("replay", f"the case could not be saved: {error}"))
    finding = as_finding(runnable, group, tally.plain_traits, "")
    return failure_text(bare_result(runnable, "fail"), finding, None, more_rows=rows)
