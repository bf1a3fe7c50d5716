"""What differs between the releases of a library."""

from gradoracle.cases import Only, Scalar
from gradoracle.errors import Unsupported
from gradoracle.names import DTYPES


def require(present: object, feature: str) -> None:
    """Refuse the running case, unless the release has the feature."""
    if not present:
        raise Unsupported(_reason(feature))


def unsupported_without(present: object, feature: str) -> dict[str, str]:
    """A variant's `unsupported`, if all of its cases need the feature."""
    return {} if present else dict.fromkeys(DTYPES, _reason(feature))


def limit_without(present: object, feature: str, **choices: tuple[Scalar, ...]) -> dict[str, Only]:
    """A variant's `limits`, if only these values of the choices work without the feature."""
    return {name: Only(values, _reason(feature)) for name, values in choices.items() if not present}


def _reason(feature: str) -> str:
    return f"this release has no {feature}"
