"""`@factor`: a residual function becomes a maker of factors."""

import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, get_args, overload

import numpy as np
from numpy.typing import NDArray

from factree.autodiff.captured import Captured
from factree.core.ambiguity import refuse_ambiguous_arrays
from factree.core.annotations import Parameter, argument_spaces, read_parameters
from factree.core.columns import Columns
from factree.core.loss import Loss
from factree.core.noise import Noise
from factree.core.residual import CONSTANTS, Form, Relation, Residual, Signature
from factree.core.tracing import Trace, Tracer
from factree.core.untraced import Untraced
from factree.core.variables import Keys, Variables
from factree.errors import (
    InvalidValueError,
    LimitError,
    NoiseError,
    ShapeError,
    VariableTypeError,
)
from factree.geometry.spaces import Space

MOST_FACTORS = 200_000_000

_NO_SCALE = (1.0,)
_new = object.__new__


class Origin(NamedTuple):
    """The kind of file record that factors were read from."""

    path: str
    tag: str


class GroupKey(NamedTuple):
    """What the factors that a graph stores together have in common."""

    form: Form
    families: tuple[Variables | None, ...]
    origin: Origin | None


@dataclass
class Factors:
    """Factors of one kind, checked and ready for `Graph.add`.

    Each column has a row for every factor, or one row that they share. An argument's column has
    ids or data. Only factors with an origin have a line and kept fields.
    """

    form: Form
    families: tuple[Variables | None, ...]
    shape: tuple[int, ...]
    columns: Columns[NDArray[Any]] = field(repr=False)
    origin: Origin | None = None

    def __len__(self) -> int:
        return math.prod(self.shape)

    def take(self, rows: NDArray[np.intp] | int) -> "Factors":
        """Some of them, by their places in the flattened batch."""
        chosen = np.atleast_1d(rows)
        columns = self.columns.map(lambda c: c if len(c) == 1 and len(chosen) else c[chosen])
        return Factors(self.form, self.families, np.shape(rows), columns, self.origin)

    def singles(self) -> list["SingleFactor"]:
        """Each one alone, without its origin."""
        layout = Layout(self)
        count = len(self)
        columns = self.columns.map(lambda c: np.broadcast_to(c, (count, c.shape[1])))
        members = [
            list(map(family.__getitem__, column[:, 0].tolist()))
            for family, column in zip(self.families, columns.arguments, strict=True)
            if family
        ]
        variable_slots = self.form.residual.variable_slots
        data = [column for slot, column in enumerate(columns.inputs) if slot not in variable_slots]
        rows = zip(zip(*members, strict=True), np.hstack(data).tolist(), strict=True)
        return [layout.factor(own, tuple(numbers)) for own, numbers in rows]

    def broadcast_to(self, shape: tuple[int, ...]) -> "Factors":
        if shape == self.shape:
            return self
        rows = np.broadcast_to(np.arange(len(self)).reshape(self.shape), shape)
        return replace(self.take(rows.ravel()), shape=shape)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.form.residual.name} factors>"


class Layout:
    """What single factors that are alike share."""

    __slots__ = ("families", "form", "key", "readers", "widths")

    def __init__(self, factors: Factors) -> None:
        self.form, self.families = form, families = factors.form, factors.families
        self.key = GroupKey(form, families, None)
        self.widths = factors.columns.map(lambda column: column.shape[1])
        # For each argument that is data: its slot, and what gives the numbers of one value.
        spaces = enumerate(form.residual.signature.spaces)
        self.readers = [(slot, space.single_row) for slot, space in spaces if not families[slot]]

    def factor(self, members: Sequence[Keys], numbers: tuple[float, ...]) -> "SingleFactor":
        single = _new(SingleFactor)
        single.form = self.form
        single.families = self.families
        single.layout = self
        single.members = members
        single.numbers = numbers
        return single


class SingleFactor(Factors):
    """One factor as plain numbers, which become columns only if someone needs those."""

    shape = ()
    layout: Layout
    members: Sequence[Any]  # a `Keys` with a label for each variable
    numbers: tuple[float, ...]  # the data, the noise and the loss's scale

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        """What `dataclasses.replace` makes of one has only columns."""
        return Factors(*arguments, **named) if arguments or named else _new(cls)

    @functools.cached_property
    def columns(self) -> Columns[NDArray[Any]]:  # type: ignore[override]
        labels = (keys.label for keys in self.members)
        numbers = iter(self.numbers)
        widths = self.layout.widths

        def data(width: int) -> NDArray[Any]:
            return np.fromiter(numbers, np.float64, width)[np.newaxis]

        arguments = [
            np.array([[next(labels)]], np.uint64) if family else data(width)
            for family, width in zip(self.families, widths.arguments, strict=True)
        ]
        return Columns(arguments, data(widths.noise), data(widths.loss_scale))


def require_factors(factors: object, taker: str, *, takes_constraints: bool = False) -> Factors:
    if not isinstance(factors, Factors):
        raise VariableTypeError(
            f"{taker} takes factors, such as ft.between(...), not {type(factors).__name__}."
        )
    if factors.form.constraint and not takes_constraints:
        raise InvalidValueError(
            f"{taker} takes no constraints, such as {factors.form.residual.name} "
            f"{factors.form.constraint} 0. Give the factors noise=, or use ft.solve."
        )
    return factors


class FactorKind:
    """What `@factor` returns. Call it with variables, data and `noise=` to make factors.

    With `constraint="=="`, `"<="` or `">="` in place of noise, the residual must compare so with 0.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[Parameter],
        relative_pose: str | None,
        guesses: Mapping[str, Callable[..., Any]],
        *,
        is_odometry: bool = False,
        untraced: Untraced | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.relative_pose = relative_pose
        self.guesses = guesses
        self.is_odometry = is_odometry
        self.untraced = untraced
        self.parameters = parameters
        self._signature = inspect.signature(function)
        self._is_variadic = any(
            p.kind is p.VAR_POSITIONAL for p in self._signature.parameters.values()
        )
        self._tracers: dict[Signature, Tracer] = {}
        # These hold their grids, which must go when their factors do.
        self._grid_tracers = weakref.WeakValueDictionary[Signature, Tracer]()
        self.kernels: dict[tuple[Any, ...], Any] = {}
        self._layouts: dict[tuple[Any, ...], tuple[Layout, tuple[float, ...], Captured]] = {}
        for name in (relative_pose, *guesses):
            if name is not None and name not in self._signature.parameters:
                raise VariableTypeError(f"{self.name} has no parameter `{name}`.")

    def __repr__(self) -> str:
        return f"<factor {self.name}({', '.join(p.name for p in self.parameters)})>"

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def __call__(
        self, *arguments: Any, noise: Noise | None = None, loss: Loss | None = None, **named: Any
    ) -> Factors:
        if named or type(noise) is not Noise or not (root := noise.numbers):
            if (
                "constraint" in named
                and "constraint" not in self._signature.parameters
                and (relation := named.pop("constraint")) is not None
            ):
                return self._constraints(arguments, noise, loss, named, relation)
            return self._general(arguments, noise, loss, named)[0]
        pattern: list[Any] = [noise.is_diagonal, len(root), type(loss)]
        members = []
        for argument in arguments:
            if (kind := type(argument)) is Keys and argument.label is not None:
                pattern.append(argument.family)
                members.append(argument)
            else:
                pattern.append(kind)
        # One factor like an earlier one is several times quicker, unless anything is unusual.
        earlier = self._layouts.get(tuple(pattern))
        if earlier is not None and (loss is None or not loss.scale.ndim):
            layout, constants, captured = earlier
            numbers: tuple[float, ...] = ()
            for slot, single_row in layout.readers:
                if (row := single_row(arguments[slot])) is None:
                    break
                numbers += row
            else:
                if captured.is_empty or captured.is_unchanged():
                    if len(root) == 1:
                        root *= layout.widths.noise
                    scale = _NO_SCALE if loss is None else (loss.scale.item(),)
                    return layout.factor(members, numbers + constants + root + scale)
        factors, trace = self._general(arguments, noise, loss, named)
        if factors.shape == () and len(arguments) == len(trace.residual.signature.spaces):
            self._layouts[tuple(pattern)] = Layout(factors), trace.constants, trace.captured
        return factors

    def _constraints(
        self,
        arguments: Any,
        noise: Noise | None,
        loss: Loss | None,
        named: dict[str, Any],
        relation: Any,
    ) -> Factors:
        if relation not in get_args(Relation):
            raise InvalidValueError(
                f'constraint= of {self.name} must be "==", "<=" or ">=", not {relation!r}.'
            )
        if noise is not None or loss is not None:
            raise NoiseError(f"A constraint is exact, so {self.name} takes no noise= or loss=.")
        factors, _ = self._general(arguments, Noise.sigma(1.0), None, named)
        return replace(factors, form=factors.form._replace(constraint=relation))

    def _tracer(self, signature: Signature) -> Tracer:
        tracers = self._grid_tracers if signature.has_grids else self._tracers
        return tracers.get(signature) or tracers.setdefault(signature, Tracer(self, signature))

    def residual_for(
        self, names: list[str], spaces: tuple[Space, ...], is_variable: tuple[bool, ...]
    ) -> Residual:
        """The one with these arguments, for the values that the function sees now."""
        is_parametric = names[-1] == CONSTANTS
        count = len(names) - is_parametric
        tracer = self._tracer(Signature(tuple(names[:count]), spaces[:count], is_variable[:count]))
        return tracer.trace(is_parametric=is_parametric).residual

    def _general(
        self, arguments: Any, noise: Noise | None, loss: Loss | None, named: dict[str, Any]
    ) -> tuple[Factors, Trace]:
        parameters = self.parameters
        if named or self._is_variadic or len(arguments) != len(parameters):
            arguments, parameters = self._bind(arguments, named)
        families = tuple(a.family if isinstance(a, Keys) else None for a in arguments)
        spaces = argument_spaces(self.name, parameters, arguments)
        if not any(families):
            raise VariableTypeError(
                f"{self.name} was given no variable. For the residual of plain values, or inside "
                f"another factor, call {self.name}.function(...)."
            )
        if self.is_odometry and all(families.count(f) == 1 for f in families if f):
            raise VariableTypeError(
                f"{self.name} is declared as odometry, so it needs two variables of one family."
            )
        if not isinstance(noise, Noise):
            raise NoiseError(f"{self.name} needs noise=, for example ft.Noise.sigma(1.0).")
        if loss is not None and not isinstance(loss, Loss):
            raise VariableTypeError(f"loss= must be a loss such as ft.Huber(1.3), not {loss!r}.")

        labels = [f"`{parameter.name}` of {self.name}" for parameter in parameters]
        columns = [
            argument.ids[..., np.newaxis] if family else space.to_rows(argument, label)
            for argument, family, space, label in zip(
                arguments, families, spaces, labels, strict=True
            )
        ]
        is_variable = tuple(family is not None for family in families)
        signature = Signature(tuple(p.name for p in parameters), spaces, is_variable)
        refuse_ambiguous_arrays(self, signature, parameters, columns)
        if self.untraced:
            trace = self.untraced.trace(self, signature, columns, noise)
        else:
            trace = self._tracer(signature).current()
        residual, constants, _ = trace
        if constants:
            families += (None,)
            labels.append(CONSTANTS)
            columns.append(np.array(constants))
        scale = np.ones(1) if loss is None else loss.scale[..., np.newaxis]
        columns += [self._noise_column(noise, residual.size), scale]
        shape, columns = flatten_columns(columns, [*labels, "the noise", "the loss's scale"])
        _require_finite(columns, families, labels)
        form = Form(residual, noise.is_diagonal, None if loss is None else type(loss))
        return Factors(form, families, shape, Columns.from_stored(columns, len(families))), trace

    def _bind(self, arguments: Any, named: dict[str, Any]) -> tuple[Any, list[Parameter]]:
        try:
            bound = self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise VariableTypeError(f"{self.name}: {error}.") from None
        bound.apply_defaults()
        if not self._is_variadic:
            return bound.args, self.parameters
        *leading, rest = self.parameters
        count = len(bound.args) - len(leading)
        return bound.args, leading + [rest._replace(name=f"{rest.name}[{k}]") for k in range(count)]

    def _noise_column(self, noise: Noise, size: int) -> NDArray[np.float64]:
        if noise.size is None:
            return noise.root.repeat(size, axis=-1)
        if noise.size != size:
            raise ShapeError(
                f"The residual of {self.name} has length {size}, but its noise has {noise.size}. "
                "One sigma for each factor has shape (n, 1)."
            )
        return noise.root


def flatten_columns(
    columns: Sequence[NDArray[Any]], labels: Sequence[object]
) -> tuple[tuple[int, ...], list[NDArray[Any]]]:
    """The batch shape, and each column with one row or a row for each factor."""
    shape: tuple[int, ...] = ()
    for column, label in zip(columns, labels, strict=True):
        if column.ndim > 1 and column.shape[:-1] != shape:
            own = column.shape[:-1]
            # (n,) with (n, 1) would broadcast to n * n factors, which is never what was meant.
            if shape and (len(own) != len(shape) or not _broadcasts(own, shape)):
                raise ShapeError(
                    f"The batch shape of {label} is {own}, but those before it have {shape}."
                )
            shape = np.broadcast_shapes(shape, own)
    count = math.prod(shape)
    if count > MOST_FACTORS:
        raise LimitError(f"That is {count:,} factors; one call makes at most {MOST_FACTORS:,}.")
    flat = []
    for column in columns:
        width = column.shape[-1]
        if column.size not in (width, width * count) or count == 0:
            column = np.broadcast_to(column, (*shape, width))
        flat.append(np.ascontiguousarray(column.reshape(-1, width)))
    return shape, flat


def _broadcasts(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first, second, strict=True))


def _require_finite(
    columns: Sequence[NDArray[Any]], families: Sequence[Variables | None], labels: Sequence[str]
) -> None:
    for column, family, label in zip(columns, families, labels, strict=False):
        if family is None and not np.isfinite(column).all():
            row = int(np.isfinite(column).all(axis=1).argmin())
            variables = ", ".join(
                str(family[ids[row % len(ids)]])
                for ids, family in zip(columns, families, strict=False)
                if family
            )
            raise InvalidValueError(
                f"{label} is {column[row].tolist()} at index {row} (on {variables}): "
                "NaN and infinity are not measurements."
            )


@overload
def factor(function: Callable[..., Any], /) -> FactorKind: ...


@overload
def factor(
    *,
    relative_pose: str | None = None,
    guess: Mapping[str, Callable[..., Any]] | None = None,
    odometry: bool = False,
    traced: bool = True,
    jacobian: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], FactorKind]: ...


def factor(
    function: Callable[..., Any] | None = None,
    /,
    *,
    relative_pose: str | None = None,
    guess: Mapping[str, Callable[..., Any]] | None = None,
    odometry: bool = False,
    traced: bool = True,
    jacobian: Callable[..., Any] | None = None,
) -> Any:
    """Make a kind of factor from a function that returns a residual.

    An argument that is given variables is estimated; one that is given numbers is data.

    `relative_pose` names the parameter that measures `a.inverse() @ b` for the first two variables,
    so that they can be initialised. A function of just `(a, b, measured)` needs no declaration.
    `guess` maps a parameter's name to a function of the other parameters, in order, that gives a
    starting value for a variable that has none.
    `odometry=True` declares that its variables of one family follow each other on a trajectory, in
    the order of the parameters. Without it, only variables with successive ids are taken to.

    With `traced=False` the function may call anything. It gets arrays with a row for each factor,
    and returns a row for each. Its derivatives are finite differences, unless `jacobian` gives them
    from the same arguments: for each variable, an array of shape (factors, residual, tangent).
    """
    if traced and jacobian is not None:
        raise VariableTypeError("jacobian= needs traced=False: traced factors have exact ones.")
    if not traced and relative_pose is not None:
        raise VariableTypeError("relative_pose= needs a traced function.")

    def decorate(function: Callable[..., Any], depth: int = 1) -> FactorKind:
        parameters = read_parameters(function, dict(sys._getframe(depth).f_locals))
        untraced = None if traced else Untraced(function, jacobian)
        return FactorKind(
            function,
            parameters,
            relative_pose,
            guess or {},
            is_odometry=odometry,
            untraced=untraced,
        )

    return decorate if function is None else decorate(function, 2)
