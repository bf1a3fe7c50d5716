"""Exit statuses, and the errors that lead to them."""

from collections.abc import Iterable
from enum import IntEnum


class ExitStatus(IntEnum):
    CONFORMS = 0
    FAILED = 1
    BAD_INPUT = 2
    COULD_NOT_CHECK = 3


class BadInput(Exception):
    """An argument or a file is wrong. The message names it and the cause."""


class CouldNotCheck(Exception):
    """Something that a check needs is missing or broken. It says nothing about a gradient."""


class Unsupported(Exception):
    """Raised by an adapter whose library refuses a case for a documented reason."""


def require_one_of(kind: str, value: object, valid: Iterable[object]) -> None:
    """Raise `BadInput`, listing the valid values, unless `value` is among them."""
    valid = list(valid)
    if value not in valid:
        listed = ", ".join(map(str, valid)) or "(none)"
        raise BadInput(f"unknown {kind} {value!r}; the valid ones are: {listed}")
