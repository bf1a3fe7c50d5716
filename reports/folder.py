"""The folder that holds a report: `report.json`, and all that is rendered from it."""

import os
from pathlib import Path

from gradoracle.cases.files import write_text
from gradoracle.errors import BadInput, ExitStatus
from gradoracle.reports import audit_text
from gradoracle.reports.claim import EARLIER, REPORT
from gradoracle.reports.entry import write_suggestions
from gradoracle.reports.html import render_html
from gradoracle.reports.junit import render_junit
from gradoracle.reports.markdown import render_markdown
from gradoracle.reports.model import Report
from gradoracle.reports.terminal import plain_console, print_summary, warn

# GitHub drops a step's summary that is larger than 1 MiB.
_SUMMARY_BYTES = 1_000_000


def report_file(path: Path) -> Path:
    """A folder stands for the report in it."""
    file = path / REPORT if path.is_dir() else path
    if file.name == REPORT and not file.exists() and (file.parent / EARLIER).is_dir():
        raise BadInput(
            f"{file}: the last command there ended before it wrote a report; "
            f"those of earlier ones are in {file.parent / EARLIER}"
        )
    return file


def write_folder(report: Report, folder: Path) -> str:
    """Write every format, and return the Markdown."""
    markdown = (
        audit_text.render_markdown(report) if report.audit else render_markdown(report, folder)
    )
    write_text(folder / "report.md", markdown)
    if not report.audit:
        write_suggestions(report, folder)
    write_text(folder / "report.html", render_html(report, folder))
    # What machines read comes last, so that a command that fails to write leaves no pass.
    write_text(folder / "junit.xml", render_junit(report, folder))
    report.write(folder / REPORT)
    return markdown


def publish(report: Report, folder: Path, *, verbose: bool = False) -> ExitStatus:
    """End a command: write the folder, the job's page and the terminal's summary."""
    warn(append_step_summary(write_folder(report, folder)))
    print_summary(plain_console(), report, folder, verbose=verbose)
    return report.exit_status


def append_step_summary(markdown: str) -> str | None:
    """Add to the page of a GitHub Actions job, if this is one. Returns a warning, or None."""
    if not (target := os.environ.get("GITHUB_STEP_SUMMARY")):
        return None
    try:
        with Path(target).open("ab") as summary:
            if summary.tell() + len(markdown.encode()) > _SUMMARY_BYTES:
                verdict = markdown.partition("\n")[0]
                markdown = f"{verdict}\n\nThe rest is too long for this page; see the job's log.\n"
            summary.write(f"{markdown}\n".encode())
    except OSError as error:
        return f"cannot append to GITHUB_STEP_SUMMARY ({target}): {error.strerror}"
    return None
