"""A failure as a known deviation, ready to paste into a deviation file."""

import json
from pathlib import Path, PurePosixPath

from packaging.version import InvalidVersion, Version

from gradoracle.cases.files import write_text
from gradoracle.reports import overview
from gradoracle.reports.model import Report

SUGGESTIONS = "suggested-deviations.toml"

_HEADER = """\
# One entry for each failure. To keep one, copy it and its counterexample, fill in the cause and
# a workaround, and pass your file with --known.
schema = 1
"""


def deviation_entry(failure: overview.Failure) -> str:
    """As narrow as the failing cells and the smallest case allow."""
    result, finding = failure.result, failure.finding
    cells = [result, *failure.others]
    version = result.backend_version
    spoiled = finding.spoiled or {finding.signature: finding.requirement}
    keys: dict[str, object] = {
        "id": f"{result.backend}-{PurePosixPath(finding.counterexample).stem}",
        "backend": result.backend,
        "versions": f"=={version}" if version and _is_version(version) else "",
        "variants": [result.variant],
        "dtypes": sorted({cell.dtype for cell in cells if cell.dtype}),
        "zero_stages": sorted({cell.zero_stage for cell in cells if cell.zero_stage is not None}),
        "devices": sorted({cell.device for cell in cells}),
        "requirements": sorted(set(spoiled.values())),
        "traits": list(finding.traits),
        "signatures": list(spoiled),
        "summary": f"{finding.output}: {finding.looks_like or finding.message}",
        "cause": "Not yet known.",
        "workaround": "None yet.",
        "counterexample": finding.counterexample,
    }
    lines = [f"{key} = {_toml(value)}" for key, value in keys.items() if value != []]
    return "\n".join(["[[deviation]]", *lines])


def write_suggestions(report: Report, folder: Path) -> None:
    entries = dict.fromkeys(map(deviation_entry, overview.failures(report)))
    if entries:
        write_text(folder / SUGGESTIONS, "\n".join([_HEADER, *(f"{e}\n" for e in entries)]))
    else:
        (folder / SUGGESTIONS).unlink(missing_ok=True)


def _toml(value: object) -> str:
    # JSON's strings, integers and lists are TOML's too, but for one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True
