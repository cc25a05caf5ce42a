"""The names of a model's variables and of their states."""

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from factree.errors import (
    InvalidValueError,
    LimitError,
    UnknownStateError,
    UnknownVariableError,
    VariableTypeError,
)
from factree.geometry.checks import require_unmasked

Variable: TypeAlias = str | int | np.integer[Any]  # a name, or a number in order of adding
Selection: TypeAlias = Variable | Iterable[Any]  # one variable, a family, or several of those

MOST_VARIABLES = 20_000_000
MOST_STATES = 1_000_000  # of one variable

_INTEGERS = (int, np.integer)
_LISTS = (list, tuple, Iterable)  # the first two are much quicker to test for


def is_integer(value: object) -> bool:
    return isinstance(value, _INTEGERS) and not isinstance(value, bool)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like this one, or nothing."""
    folded = {other.casefold(): other for other in itertools.islice(known, 50_000)}
    matches = difflib.get_close_matches(name[:200].casefold(), folded, 1, 0.5)
    return f" Did you mean {folded[matches[0]]!r}?" if matches else ""


def repeated(items: Iterable[Any]) -> Any:
    return Counter(items).most_common(1)[0][0]


def state_names(variable: str, states: int | Sequence[str]) -> tuple[str, ...]:
    """The checked names. A count gives "0", "1" and so on."""
    if isinstance(states, _INTEGERS):
        if states > MOST_STATES:
            raise LimitError(f"{variable!r} has {states:,} states; {MOST_STATES:,} at most.")
        states = [str(state) for state in range(states)]
    is_list = isinstance(states, _LISTS) and not isinstance(states, str)
    names = tuple(states) if is_list else ()
    if not is_list or not all(map(isinstance, names, itertools.repeat(str))):
        raise VariableTypeError(f"The states of {variable!r} must be a count or a list of strings.")
    if not names or "" in names:
        raise InvalidValueError(f"{variable!r} needs at least one state, and a name for each.")
    if len(set(names)) < len(names):
        raise InvalidValueError(f"{variable!r} has the state {repeated(names)!r} twice.")
    return names


class Domain:
    """Variables are only ever appended, so a result can share its model's domain."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.states: list[tuple[str, ...]] = []
        self.numbers: dict[str, int] = {}
        self.families: dict[str, NDArray[np.int64]] = {}

    def sizes(self, variables: NDArray[Any] | None = None) -> NDArray[np.int32]:
        """The counts of states of these variables, or of all."""
        if variables is None:
            return np.fromiter(map(len, self.states), np.int32, len(self.states))
        own = map(self.states.__getitem__, variables.ravel().tolist())
        return np.fromiter(map(len, own), np.int32, variables.size).reshape(variables.shape)

    def check_new(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise VariableTypeError(f"A variable's name must be some text, not {name!r}.")
        if name in self.numbers or name in self.families:
            raise InvalidValueError(f"There is already a variable {name!r}.")

    def add(self, name: str, states: tuple[str, ...]) -> int:
        self.check_new(name)
        self.numbers[name] = number = len(self.names)
        self.names.append(name)
        self.states.append(states)
        return number

    def add_family(
        self, name: str, shape: tuple[int, ...], states: tuple[str, ...]
    ) -> NDArray[np.int64]:
        self.check_new(name)
        if not shape or not all(is_integer(length) and length > 0 for length in shape):
            raise InvalidValueError(f"The shape of {name!r} must be positive counts, not {shape}.")
        first = len(self.names)
        count = math.prod(map(int, shape))
        if first + count > MOST_VARIABLES:
            raise LimitError(
                f"{first + count:,} variables are too many; {MOST_VARIABLES:,} at most."
            )
        places = itertools.product(*(map(str, range(length)) for length in shape))
        names = [f"{name}[{','.join(place)}]" for place in places]
        for taken in filter(self.numbers.__contains__, names):
            self.check_new(taken)
        self.names += names
        self.states += [states] * count
        self.numbers.update(zip(names, itertools.count(first)))
        self.families[name] = np.arange(first, first + count).reshape(shape)
        return self.families[name].copy()

    def number(self, variable: Variable) -> int:
        if isinstance(variable, str):
            if (number := self.numbers.get(variable)) is not None:
                return number
            hint = nearest(variable, itertools.chain(self.families, self.names))
            if variable in self.families:
                hint = " That is a whole family: name one of its members."
            raise UnknownVariableError(f"There is no variable {variable!r}.{hint}")
        if not is_integer(variable):
            raise VariableTypeError(f"A variable is a name or a number, not {variable!r}.")
        if not 0 <= variable < len(self.names):
            raise UnknownVariableError(
                f"There is no variable number {variable}: the model has {len(self.names):,}."
            )
        return int(variable)

    def array(self, variables: Selection) -> NDArray[np.int64]:
        """The numbers of these variables, in the shape given."""
        if isinstance(variables, str) and variables in self.families:
            return self.families[variables]
        if isinstance(variables, str) or not isinstance(variables, Iterable):
            return np.array(self.number(variables))
        require_unmasked(variables, "The array of variables")
        if isinstance(variables, np.ndarray) and variables.dtype.kind in "iu":
            for extreme in (variables.min(), variables.max()) if variables.size else ():
                self.number(extreme)
            return variables.astype(np.int64)
        parts = [self.array(part) for part in variables]
        if len({part.shape for part in parts}) > 1:
            raise InvalidValueError("Every row of variables must have the same length.")
        return np.array(parts, np.int64)

    def select(self, variables: Selection) -> list[int]:
        """The numbers of these variables, in a flat list."""
        if isinstance(variables, np.ndarray) or (
            isinstance(variables, str) and variables in self.families
        ):
            return list(self.array(variables).ravel().tolist())
        if isinstance(variables, str) or not isinstance(variables, Iterable):
            return [self.number(variables)]
        return [number for part in variables for number in self.select(part)]

    def state(self, variable: int, state: object) -> int:
        names = self.states[variable]
        owner = self.names[variable]
        if isinstance(state, str) and state in names:
            return names.index(state)
        if isinstance(state, _INTEGERS) and is_integer(state) and 0 <= state < len(names):
            if names[state] != str(state) and str(state) in names:
                raise UnknownStateError(
                    f"{state} could be the name or the position of a state of {owner!r}. "
                    f"Write {str(state)!r} or {names[state]!r}."
                )
            return int(state)
        listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        hint = nearest(str(state), names)
        raise UnknownStateError(f"{owner!r} has no state {state!r}.{hint} Its states are {listed}.")
