"""Exit statuses, and the errors that lead to them."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import IntEnum

_NO_SUCH_PLACE = (errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


class ExitStatus(IntEnum):
    CONFORMS = 0
    FAILED = 1
    BAD_INPUT = 2
    COULD_NOT_CHECK = 3


class BadInput(Exception):
    """An argument or a file is wrong. The message names it and the cause."""

    status = ExitStatus.BAD_INPUT


class CouldNotCheck(Exception):
    """Something that a check needs is missing or broken. It says nothing about a gradient."""

    status = ExitStatus.COULD_NOT_CHECK


class Unsupported(Exception):
    """Raised by an adapter whose library refuses a case for a documented reason."""


class LibraryFault(Exception):
    """Raised by an adapter on its library's behalf, as for a deadlock that it sees coming."""


def require_one_of(kind: str, value: object, valid: Iterable[object]) -> None:
    """Raise `BadInput`, listing the valid values, unless `value` is among them."""
    valid = list(valid)
    if value not in valid:
        raise not_one_of(kind, value, valid)


def not_one_of(kind: str, value: object, valid: Iterable[object]) -> BadInput:
    listed = ", ".join(map(str, valid)) or "(none)"
    return BadInput(f"unknown {kind} {value!r}; the valid ones are: {listed}")


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """` (did you mean …?)` with the nearest names, or nothing if none is near."""
    spelled = {each.lower(): each for each in names}
    name = name[:200].lower()
    near = get_close_matches(name, spelled, cutoff=0.7) or [
        each for each in spelled if name in each
    ]
    return f" (did you mean {' or '.join(spelled[each] for each in near[:3])}?)" if near else ""


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """A path that cannot exist is bad input. A full disk or a read-only folder is not."""
    try:
        yield
    except OSError as error:
        kind = BadInput if error.errno in _NO_SUCH_PLACE else CouldNotCheck
        raise kind(f"cannot write to {place}: {error.strerror or error}") from error
