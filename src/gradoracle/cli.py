"""The command line. Each command imports what it needs, so that `--help` is instant."""

import io
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option
from typer.main import get_command

from gradoracle.audit import command as audit
from gradoracle.bisection.command import bisect
from gradoracle.errors import BadInput, CouldNotCheck, ExitStatus
from gradoracle.names import DEFAULT_OUT, DEFAULT_TIMEOUT, DTYPES, SELECTABLE_FAMILIES
from gradoracle.out_option import claim_out
from gradoracle.stopping import stoppable
from gradoracle.vectors import commands as vectors

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit status: 0 conforms, 1 a failure, 2 bad usage or input, 3 could not check.",
)
app.command(context_settings=audit.CONTEXT)(audit.audit)
app.command()(bisect)
app.add_typer(vectors.app, name="vectors")

Backends = Annotated[
    list[str] | None,
    Option("--backend", help="A name, FILE.py:OBJECT or MODULE:OBJECT. Repeatable."),
]
Out = Annotated[Path, Option(help="The folder for the report.")]
ShareDevice = Annotated[
    bool, Option("--share-device", help="Let several ranks use one GPU, over a checked transport.")
]
Verbose = Annotated[
    bool, Option("-v", "--verbose", help="List every known fault that was met, and every caveat.")
]
Timeout = Annotated[float, Option(help="Seconds after which a case counts as a hang.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gradoracle {metadata.version('gradoracle')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Check that a training stack computes the right gradient."""


@app.command()
def run(
    backend: Backends = None,
    family: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(SELECTABLE_FAMILIES)}. Optimizers are under normalization."),
    ] = None,
    dtype: Annotated[list[str] | None, Option(help=f"{', '.join(DTYPES)}.")] = None,
    world_size: Annotated[
        list[int] | None, Option(help="Ranks, in place of the profile's.")
    ] = None,
    zero_stage: Annotated[list[int] | None, Option(help="Only cells at this ZeRO stage.")] = None,
    match: Annotated[list[str] | None, Option(help="Only cells whose id has this text.")] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Only part I of N. `report` merges the parts.")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or another device type of torch.")] = "cpu",
    share_device: ShareDevice = False,
    profile: Annotated[str, Option(help="quick, standard or release.")] = "quick",
    examples: Annotated[int | None, Option(help="Cases per cell, not the profile's.")] = None,
    seed: Annotated[int, Option(help="Another seed gives other cases.")] = 0,
    known: Annotated[list[Path] | None, Option(help="A file of your own deviations.")] = None,
    no_known: Annotated[bool, Option("--no-known", help="Drop the built-in deviations.")] = False,
    strict_range: Annotated[
        bool, Option("--strict-range", help="Let range requirements fail the run.")
    ] = False,
    baseline: Annotated[
        Path | None, Option(help="An earlier report, whose counterexamples run first.")
    ] = None,
    optional: Annotated[
        bool, Option("--optional", help="An absent device or backend is not run, not an error.")
    ] = False,
    out: Out = Path(DEFAULT_OUT),
    timeout: Timeout = DEFAULT_TIMEOUT,
    workers: Annotated[
        int | None, Option("-n", "--workers", min=0, max=256, help="Cells to check at once.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Check backends against the oracles; by default, all that are installed.

    Each filter can be given several times. A cell needs one value of each, and every --match.
    """
    arguments = dict(locals())
    from gradoracle.head_start import early_host

    with early_host(backend or (), match or (), device, out, workers) as host:
        from gradoracle.engine import driver
        from gradoracle.engine.selection import Selection

        selection = Selection.from_flags(lambda flag: arguments[flag.replace("-", "_")])
        raise typer.Exit(driver.run(selection, workers, host, verbose=verbose))


@app.command()
def replay(
    counterexample: Annotated[Path, Argument(help="A file from a report's cases folder.")],
    backend: Backends = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    share_device: ShareDevice = False,
) -> None:
    """Run one stored case again. Exits 1 while it fails, known or not."""
    from gradoracle.engine.replay import replay as replay_case
    from gradoracle.reports.wording import failure_text, printable

    result = replay_case(counterexample, backend or (), timeout, share_device=share_device)
    for finding in result.findings:
        print(failure_text(result, finding, None))
        print(printable(f"{finding.signature} on {result.backend} {result.backend_version}"))
        raise typer.Exit(ExitStatus.FAILED)
    print(printable(f"PASS {result.id} on {result.backend} {result.backend_version}"))


@app.command("list")
def list_(backend: Backends = None) -> None:
    """Show the backends, and the properties that each can be checked on."""
    from gradoracle.listing import print_listing

    print_listing(backend or ())


@app.command()
def explain(
    name: Annotated[str | None, Argument(help="Such as CLIP-1 or clip_by_norm.")] = None,
    known: Annotated[list[Path] | None, Option(help="A file of your own deviations.")] = None,
) -> None:
    """Say what a requirement, an operation or a known deviation means.

    With no name, list the operations. Optimizers are under normalization.
    """
    from gradoracle.explaining.command import explain as explanation

    print(explanation(name, known or ()))


@app.command("new-adapter")
def new_adapter_(operation: Annotated[str, Argument(help="Such as clip_by_norm.")]) -> None:
    """Print a short adapter that already passes, with the line to replace marked."""
    from gradoracle.templates import new_adapter

    print(new_adapter(operation), end="")


@app.command()
def report(
    reports: Annotated[list[Path], Argument(help="report.json files, or their folders.")],
    out: Out = Path(DEFAULT_OUT),
    scoreboard: Annotated[
        bool, Option("--scoreboard", help="Do not merge: list the silent faults of each release.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Merge reports, and render them as HTML, Markdown and JUnit XML.

    Exits as one run with all of their results would, or with 0 after a scoreboard.
    """
    from gradoracle.reports.claim import set_aside
    from gradoracle.reports.folder import publish
    from gradoracle.reports.merge import merge_files
    from gradoracle.reports.scoreboard import PAGE, Survey
    from gradoracle.reports.terminal import plain_console, print_scoreboard, warn

    if scoreboard:
        print_scoreboard(plain_console(), Survey.of(reports).write(out), out / PAGE)
        return
    merged, missing = merge_files(reports, out)
    set_aside(out)  # It is still there if it was among the inputs.
    if missing:
        warn(f"{missing[0]} is missing ({len(missing)} in all), so its replay line will not work")
    raise typer.Exit(publish(merged, out, verbose=verbose))


@app.command()
def gate(
    baseline: Annotated[Path, Argument(help="The earlier report.json, or its folder.")],
    candidate: Annotated[Path, Argument(help="The report to judge, or its folder.")],
) -> None:
    """Compare two reports. Exits 1 if the candidate is worse, or has checked less."""
    from gradoracle.reports.folder import append_step_summary, report_file
    from gradoracle.reports.gate import compare
    from gradoracle.reports.gate_text import comparison_markdown, print_comparison
    from gradoracle.reports.model import Report
    from gradoracle.reports.terminal import plain_console, warn

    candidate = report_file(candidate)
    comparison = compare(Report.read(report_file(baseline)), Report.read(candidate))
    warn(append_step_summary(comparison_markdown(comparison, candidate.parent)))
    print_comparison(plain_console(), comparison, candidate.parent)
    raise typer.Exit(comparison.exit_status)


@app.command("check-config")
def check_config_(
    file: Annotated[Path, Argument(help="A DeepSpeed JSON or Accelerate YAML file.")],
    out: Out = Path(DEFAULT_OUT),
    examples: Annotated[int | None, Option(help="Cases per cell, in place of 16.")] = None,
    seed: Annotated[int, Option(help="Another seed gives other cases.")] = 0,
    timeout: Timeout = DEFAULT_TIMEOUT,
    precision: Annotated[str | None, Option(help="fp32, bf16 or fp16, as your run has it.")] = None,
    accumulation: Annotated[int | None, Option(help="Microbatches in each update.")] = None,
    ranks: Annotated[int | None, Option("--ranks", "--world-size", help="Processes.")] = None,
) -> None:
    """Check your own config. Exits 1 if it alone triggers a fault, known or not.

    Each value that the file leaves open is tried. A flag picks one, and overrides the file.
    """
    from gradoracle.configs.check import check_config

    status = check_config(
        file,
        out,
        examples=examples,
        seed=seed,
        timeout=timeout,
        precision=precision,
        accumulation=accumulation,
        ranks=ranks,
    )
    raise typer.Exit(status)


def main() -> None:
    # In an ASCII locale, a sign such as × must not turn a verdict into a crash.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.argv[1:] = audit.with_launchers_argument_moved(sys.argv[1:])
    if sys.argv[1:2] in (["run"], ["replay"], ["check-config"]):
        # The oracles' products are small, and idle BLAS threads would spin on the ranks' cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        with claim_out(get_command(app), sys.argv[1:]) as earlier, stoppable():
            if earlier:
                _say(f"the earlier report is now in {earlier}")
            _dispatch()
    except KeyboardInterrupt:
        _fail("could not check: interrupted")
    except BadInput as error:
        _fail(f"error: {error}", ExitStatus.BAD_INPUT)
    except (CouldNotCheck, OSError, MemoryError) as error:
        _fail(f"could not check: {error}")
    except Exception:
        # Python's own status for this is 1, which would blame the backend.
        _fail(f"gradoracle broke:\n{traceback.format_exc()}")


def _dispatch() -> None:
    try:
        app(prog_name="gradoracle")
    except SystemExit as ending:
        # typer turns these into statuses of its own: 130, and 1, which would blame the backend.
        if ending.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        if isinstance(ending.__context__, BrokenPipeError):
            raise ending.__context__ from None
        if isinstance(ending.__context__, typer.Abort):
            raise ending.__context__.__cause__ or ending.__context__ from None
        raise


def _fail(message: str, status: ExitStatus = ExitStatus.COULD_NOT_CHECK) -> None:
    _say(message)
    sys.exit(status)


def _say(message: str) -> None:
    from gradoracle.reports.wording import printable

    with suppress(OSError):  # The status must be right even where the log's disk is full.
        print(printable(message), file=sys.stderr)
