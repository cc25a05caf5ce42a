"""The check on the counts and seeds that the simulators take."""

from numbers import Integral

from factree.errors import InvalidValueError


def require_count(name: str, value: object, least: int = 0) -> None:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise InvalidValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
