"""Whose fault an exception is: the library's, the adapter's or the machine's."""

import dis
import errno
import os
import re
import sys
import traceback
from collections.abc import Collection
from inspect import CO_VARKEYWORDS
from pathlib import Path
from types import TracebackType

from gradoracle.errors import LibraryFault, Unsupported
from gradoracle.ranks.messages import Blame, RankFailure, shortened

# They pass on what their caller gave them.
_MERE_TOOLS = sys.stdlib_module_names | {"numpy", "ml_dtypes"}
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENOMEM)
# By their words, since compiled code reports these as a RuntimeError.
_MACHINE = re.compile(
    "|".join([*map(os.strerror, _OUT_OF_ROOM), "out of memory", "can't allocate memory"])
)
_NO_KERNEL = re.compile(r"""^"[^"]+" not implemented for '\w+'""")
_WRONG_ARGUMENTS = re.compile(
    r"\(\) (got an unexpected keyword|got multiple values|missing \d+ required|takes .* given)"
)
_REPLACED = "generator raised StopIteration"
_LONGEST_TRACEBACK = 12_000


def failure_of(error: BaseException, rank: int, adapter_files: Collection[str] = ()) -> RankFailure:
    """`adapter_files` hold the adapter's own code, beside all of gradoracle's."""
    if isinstance(error, Unsupported):
        return RankFailure("unsupported", shortened(error), rank)
    # Python replaces one that passes through a generator, such as an adapter's context manager.
    if isinstance(error.__cause__, StopIteration) and str(error) == _REPLACED:
        error = error.__cause__
    message = shortened(_first_line(error))
    origin = _origin(error)
    if isinstance(error, StopIteration) and origin and not message:
        message = f"an iterator ran out in {origin.tb_frame.f_code.co_name}"
    blame: Blame = "library"
    if isinstance(error, MemoryError) or _MACHINE.search(message):
        blame = "machine"
    elif isinstance(error, NotImplementedError) or _NO_KERNEL.match(message):
        blame = "refusal"
    elif origin and _is_own_slip(error, origin, adapter_files):
        blame = "adapter"
    elif isinstance(error, ImportError):
        blame = "installation"
    lines = (shortened(part, _LONGEST_TRACEBACK // 4) for part in traceback.format_exception(error))
    text = shortened("".join(lines), _LONGEST_TRACEBACK)
    where = f"{Path(_file(origin)).name}:{origin.tb_lineno}" if origin else ""
    return RankFailure("raises", message, rank, type(error).__name__, text, blame, where)


def _first_line(error: BaseException) -> str:
    """A mere heading, such as a pipeline stage's, is followed by the line of what it wraps."""
    line, cause = (str(each).strip().partition("\n")[0] for each in (error, error.__cause__))
    return f"{line} {cause}" if line.endswith(":") and error.__cause__ else line


def _origin(error: BaseException) -> TracebackType | None:
    """The innermost frame that did more than pass a request on."""
    frames, step = [], error.__traceback__
    while step:
        frames.append(step)
        step = step.tb_next
    wrong_call = isinstance(error, TypeError) and _WRONG_ARGUMENTS.search(str(error))
    for step in reversed(frames):
        code = step.tb_frame.f_code
        looks_up = isinstance(error, AttributeError) and code.co_name == "__getattr__"
        # As a decorator's wrapper does, which takes `**kwargs` and little else.
        forwards = wrong_call and code.co_argcount <= 1 and code.co_flags & CO_VARKEYWORDS
        if not (looks_up or forwards or _package(step) in _MERE_TOOLS):
            return step
    return None


def _is_own_slip(
    error: BaseException, origin: TracebackType, adapter_files: Collection[str]
) -> bool:
    if _package(origin) != "gradoracle" and _file(origin) not in adapter_files:
        return False
    if isinstance(error, LibraryFault):
        return False
    # A compiled kernel has no frame, so its exception seems to start in the line that called it.
    instruction = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]]
    pythons_own = type(error).__module__ == "builtins" and type(error) is not RuntimeError
    return pythons_own or instruction == "RAISE_VARARGS" or origin.tb_next is not None


def _package(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__")).partition(".")[0]


def _file(step: TracebackType) -> str:
    return step.tb_frame.f_code.co_filename
