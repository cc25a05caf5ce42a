"""The smoother that users drive."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.core.factor import Factors, SingleFactor, require_factors
from factree.core.graph import Graph, checked_components, checked_values
from factree.core.mixture import Mixtures
from factree.core.problem import Batch, Problem
from factree.core.rebuild import factors_from
from factree.core.residual import Output
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys, Variables, require_keys
from factree.errors import (
    HandleError,
    InvalidValueError,
    ShapeError,
    UnknownVariableError,
)
from factree.geometry import checks
from factree.incremental import snapshot
from factree.incremental.engine import Engine
from factree.incremental.settings import Settings, Update
from factree.incremental.staging import Changes, Hold, estimates
from factree.incremental.store import LiveFamily
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.incremental.rejection.updates import Rejection
    from factree.marginals.covariance import Frame

_STAMP_RESOLUTION = 0.01  # of the lag
_FINE_STAMP = 1e-3  # seconds; fine enough for any lag


class LiveHandle:
    """Names factors of a smoother, and of its saved copies. Index it for some of them."""

    __slots__ = ("lineage", "name", "serials")

    def __init__(self, name: str, lineage: str, serials: NDArray[np.int64] | int) -> None:
        self.name = name
        self.lineage = lineage
        self.serials = serials

    def __len__(self) -> int:
        return len(np.atleast_1d(self.serials))

    def __getitem__(self, index: Any) -> "LiveHandle":
        return LiveHandle(self.name, self.lineage, np.atleast_1d(self.serials)[index])

    def __repr__(self) -> str:
        return f"<handle of {np.size(self.serials):,} {self.name} factors>"


class Smoother:
    """Keeps an estimate up to date as measurements arrive. Changes wait until `update`.

    With `lag_seconds` or `lag_steps`, older variables are marginalised. Each step is checked
    against the factors that it touches, and shortened if it must be. An update iterates, up to
    `max_iterations` times, while their linear models are off. Models that are slightly off are
    renewed in every `relinearize_every`-th update. With `relinearize_threshold`, a variable is
    linearised again when a component of its step passes that instead. Back-substitution stops where
    steps change by less than `propagate_threshold` standard deviations. With both thresholds at
    zero, an update iterates to the optimum. Cholesky gives way to QR while it would lose precision.

    With `robust=True`, false measurements are kept out, as in `ft.solve`, and a verdict is taken
    back when later measurements overturn it.
    """

    def __init__(
        self,
        *,
        lag_seconds: float | None = None,
        lag_steps: int | None = None,
        robust: bool = False,
        method: Literal["gauss-newton", "dog-leg"] = "gauss-newton",
        linear_solver: Literal["cholesky", "qr"] = "cholesky",
        relinearize_threshold: float | None = None,
        relinearize_every: int = 10,
        propagate_threshold: float = 0.02,
        max_iterations: int = 20,
    ) -> None:
        self.engine = Engine(
            Settings(
                lag_seconds=lag_seconds,
                lag_steps=lag_steps,
                method=method,
                linear_solver=linear_solver,
                relinearize_threshold=relinearize_threshold,
                relinearize_every=relinearize_every,
                propagate_threshold=propagate_threshold,
                max_iterations=max_iterations,
            )
        )
        self.changes = Changes()
        self.rejection: Rejection | None = None
        if not isinstance(robust, bool | np.bool_):
            raise InvalidValueError(f"A smoother's robust must be True or False, not {robust!r}.")
        if robust:
            from factree.incremental.rejection import updates

            self.rejection = updates.Rejection(self.engine)

    def __repr__(self) -> str:
        return f"<Smoother of {self.variable_count:,} variables and {self.factor_count:,} factors>"

    def __getstate__(self) -> tuple[Graph, dict[str, NDArray[Any]], dict[str, Any]]:
        from factree.incremental.persistence import freeze

        if not self.changes.is_empty():
            raise InvalidValueError("The smoother has changes that wait. Call update() first.")
        state = freeze(self.engine)
        if self.rejection:
            from factree.incremental.rejection.persistence import add_rejection

            add_rejection(self.rejection, *state)
        return state

    def __setstate__(self, state: tuple[Graph, dict[str, NDArray[Any]], dict[str, Any]]) -> None:
        from factree.incremental.persistence import thaw

        self.rejection = None
        if "rejection" in state[2]:
            from factree.incremental.rejection.persistence import thaw_with_rejection

            self.rejection = thaw_with_rejection(*state)
        self.engine = self.rejection.ledger.engine if self.rejection else thaw(*state)
        self.changes = Changes()

    def _stamps(self, keys: Keys, time: ArrayLike | None, permanent: bool) -> list[float]:
        settings = self.engine.settings
        count = keys.ids.size if keys.label is None else 1
        if permanent:
            return [math.inf] * count
        if settings.lag_seconds is None:
            return [self.engine.memory.step] * count
        if time is None:
            raise InvalidValueError(f"With lag_seconds, {keys} needs time=, or permanent=True.")
        coarsest = max(_STAMP_RESOLUTION * settings.lag_seconds, _FINE_STAMP)
        if isinstance(time, float) and math.ulp(time) <= coarsest:
            return [time] * count
        times = checks.as_array(time, f"The time of {keys}")
        if times.shape not in ((), keys.ids.shape):
            raise ShapeError(
                f"{keys} has shape {keys.ids.shape}, but its times have {times.shape}."
            )
        checks.require(np.isfinite(times), f"The time of {keys}", "is NaN or infinite")
        kind = np.asarray(time).dtype
        spacing = np.spacing(abs(times).astype(kind if kind.kind == "f" else np.float64))
        if spacing.max(initial=0) > coarsest:
            raise InvalidValueError(
                f"The time of {keys}, {times.flat[spacing.argmax()]:.6g} as {kind}, is exact "
                f"only to {spacing.max():.3g} s: too coarse for a lag of {settings.lag_seconds} s. "
                "Give seconds as float64, or count them from the start of the run."
            )
        stamps: list[float] = np.broadcast_to(times, keys.ids.shape).ravel().tolist()
        return stamps

    def set(
        self,
        keys: Keys,
        values: Any = None,
        *,
        time: ArrayLike | None = None,
        permanent: bool = False,
    ) -> None:
        """Give new variables their first guess, or move old ones.

        With no values, new variables take theirs from the factors that come in the same update.
        In a fixed-lag smoother, `time` stamps them in seconds, and `permanent` keeps them for good.
        """
        family = require_keys(keys).family
        changes = self.changes
        is_stamped = self.engine.window is not None
        is_given = time is not None or permanent
        if values is None:
            self._declare(keys, time, permanent)
            return
        if (label := keys.label) is not None and (row := family.space.single_row(values)):
            live = self._family(family)
            if is_stamped and (is_given or live is None or label not in live.slots):
                changes.stamps[family, label] = self._stamps(keys, time, permanent)[0]
            changes.values[family, label] = row
            return
        rows = checked_values(keys, values).tolist()
        labels = keys.labels()
        live = self._family(family)
        if is_stamped and (is_given or live is None or not live.slots.keys() >= set(labels)):
            self._stamp(keys, time, permanent)
        for place, label in enumerate(labels):
            changes.values[family, label] = rows[place % len(rows)]

    def _declare(self, keys: Keys, time: ArrayLike | None, permanent: bool) -> None:
        new = [label for label in keys.labels() if keys.family[label] not in self]
        if self.engine.window is not None and (new or time is not None or permanent):
            self._stamp(keys, time, permanent)
        self.changes.valueless.update({(keys.family, label): None for label in new})

    def _stamp(self, keys: Keys, time: ArrayLike | None, permanent: bool) -> None:
        variables = [(keys.family, label) for label in keys.labels()]
        self.changes.stamps.update(zip(variables, self._stamps(keys, time, permanent), strict=True))

    def _refuse_departed(self, family: Variables, labels: Iterable[int]) -> None:
        """At once, so that the update does not fail and drop the other changes."""
        departed = self.engine.departed.get(family.name)
        if departed is not None:
            live = self.engine.store.families.get(family.name)
            slots = live.slots if live else ()
            for label in labels:
                if label not in slots and label in departed and family[label] not in self:
                    raise UnknownVariableError(
                        f"{family[label]} has left the window, or was marginalised. "
                        "To start it anew, `set` it first."
                    )

    def _present(self, keys: Keys) -> Keys:
        self._refuse_departed(require_keys(keys).family, keys.labels())
        return keys

    def _check_members(self, factors: Factors) -> None:
        if type(factors) is SingleFactor:
            departed = self.engine.departed
            for keys in factors.members:
                runs = departed.get(keys.family.name)
                if runs and keys.label < runs.bounds[-1]:  # most are newer than any that left
                    self._refuse_departed(keys.family, (keys.label,))
            return
        for family, column in zip(factors.families, factors.columns.arguments, strict=True):
            if family is not None and len(factors):
                self._refuse_departed(family, column[:, 0].tolist())

    def keep(self, keys: Keys, *, time: ArrayLike | None = None, permanent: bool = False) -> None:
        """Stamp variables anew so that they stay in the window, as for a landmark seen again."""
        self._present(keys)
        if self.engine.window is not None:
            self._stamp(keys, time, permanent)

    def _add_graph(self, graph: Graph, time: float | None, permanent: bool) -> list[LiveHandle]:
        from factree.initialize.guesses import completed

        problem = completed(Problem.of(graph))
        for family in problem.families.values():
            keys = Keys(family.table.family, family.table.ids[: family.count])
            flags = problem.flags[family.variables]
            has_value = flags & HAS_VALUE != 0
            values = family.rows_in(problem.values)
            is_new = np.array([key not in self for key in keys], np.bool_) & has_value
            is_moved = problem.pinned()[family.variables] & has_value & ~is_new
            if is_moved.any():
                self.set(keys[is_moved], family.space.from_rows(values[is_moved]))
            self.set(
                keys[is_new], family.space.from_rows(values[is_new]), time=time, permanent=permanent
            )
            self.fix(keys[flags & FIXED != 0])
            for component, is_held in enumerate(() if family.held is None else family.held.T):
                self.fix(keys[is_held], [component])
        return [self.add(replace(factors_from(batch), origin=None)) for batch in problem.batches]

    @overload
    def add(self, factors: Factors) -> LiveHandle: ...

    @overload
    def add(
        self, factors: Graph, *, time: float | None = None, permanent: bool = False
    ) -> list[LiveHandle]: ...

    def add(
        self, factors: Factors | Graph, *, time: float | None = None, permanent: bool = False
    ) -> Any:
        """Add factors. Their variables must be set by the time of the update.

        A factor on a variable that has left is refused at once, and the other changes stand.
        A whole graph brings its new variables, stamped as `set` does, and what it has fixed, at
        its own values. It gives a handle for each of its `factors`.
        """
        if isinstance(factors, Graph):
            before = self.changes.copy()
            try:
                return self._add_graph(factors, time, permanent)
            except BaseException:
                self.changes = before
                raise
        if time is not None or permanent:
            raise InvalidValueError("Factors have no time. Stamp their variables with `set`.")
        if type(factors) is not SingleFactor:
            require_factors(factors, "Smoother.add")
        if self.engine.departed:
            self._check_members(factors)
        memory = self.engine.memory
        first = memory.serial
        name = factors.form.residual.name
        if factors.shape:
            serials = np.arange(first, first + len(factors))
            memory.serial += len(serials)
            self.changes.additions.append((factors, serials))
            return LiveHandle(name, self.engine.lineage, serials.reshape(factors.shape))
        memory.serial += 1
        single = factors if type(factors) is SingleFactor else factors.singles()[0]
        self.changes.additions.append((single, first))
        return LiveHandle(name, self.engine.lineage, first)

    def _serials(self, handle: LiveHandle) -> NDArray[np.int64]:
        if not isinstance(handle, LiveHandle) or handle.lineage != self.engine.lineage:
            raise HandleError("Expected a handle that this smoother's `add` returned.")
        return np.ravel(handle.serials)

    def remove(self, handle: LiveHandle) -> None:
        """Remove factors, whether they are in the smoother or still wait for an update."""
        wanted = self._serials(handle)
        changes = self.changes
        rejected = self._rejected()
        additions = []
        found = {
            s
            for s in wanted.tolist()
            if (s in self.engine.slot_of_serial or s in rejected) and s not in changes.removals
        }
        removals = [serial for serial in wanted.tolist() if serial in found]
        for factors, serials in changes.additions:
            goes = np.isin(np.ravel(serials), wanted)
            found.update(np.ravel(serials)[goes].tolist())
            additions.append(
                (factors.take(np.flatnonzero(~goes)), np.ravel(serials)[~goes])
                if goes.any()
                else (factors, serials)
            )
        if not found.issuperset(wanted.tolist()):
            raise HandleError(
                f"Some of these {handle.name} factors are gone: they were removed, marginalised, "
                "or dropped with an update that failed."
            )
        changes.additions = additions
        changes.removals.update(dict.fromkeys(removals))

    def replace(self, handle: LiveHandle, factors: Factors) -> None:
        """Put as many other factors in the place of some. The handle then names those."""
        require_factors(factors, "Smoother.replace")
        if isinstance(handle, LiveHandle) and len(factors) != np.unique(handle.serials).size:
            raise ShapeError(
                f"{len(factors):,} factors cannot replace {np.unique(handle.serials).size:,}."
            )
        self._check_members(factors)
        self.remove(handle)
        self.changes.additions.append((factors, np.ravel(handle.serials)))

    def fix(self, keys: Keys, components: Iterable[int] | None = None) -> None:
        """Hold variables, or some of their components, at their estimates or as just set."""
        self.changes.holds.append(
            Hold(self._present(keys), checked_components(keys, components), True)
        )

    def free(self, keys: Keys, components: Iterable[int] | None = None) -> None:
        """Undo `fix`."""
        self.changes.holds.append(
            Hold(self._present(keys), checked_components(keys, components), False)
        )

    def marginalize(self, keys: Keys) -> None:
        """Remove variables, and keep what their factors say about the others."""
        self.changes.leaving.append(self._present(keys))

    def discard(self) -> None:
        """Drop the changes that wait."""
        self.changes = Changes()

    def update(self) -> Update:
        """Apply the waiting changes. If that fails they are dropped, and the smoother is as it was.

        With no changes, it refines the estimate.
        """
        changes = self.changes
        try:
            if changes.valueless:
                from factree.incremental.guessing import derive_values

                derive_values(changes, self.__getitem__)
        finally:
            self.changes = Changes()
        if self.rejection:
            return self.rejection.update(self, changes)
        return self.engine.update(changes)

    def _family(self, family: Variables) -> LiveFamily | None:
        store = self.engine.store
        live = store.families.get(family.name)
        return live if live is None or live.family is family else store.family_for(family)

    def _locate(self, keys: Keys) -> tuple[LiveFamily, list[int]]:
        live = self._family(require_keys(keys).family)
        labels = keys.labels()
        if absent := [label for label in labels if live is None or label not in live.slots]:
            raise UnknownVariableError(
                f"{keys.family[absent]} is not in the smoother: it has left the window, was "
                "marginalised, or has not been through an update."
            )
        live = live or LiveFamily(keys.family, 0)
        return live, [live.slots[label] for label in labels]

    def __getitem__(self, keys: Keys) -> Any:
        """The estimates of some variables, or what they were set to since the last update."""
        store = self.engine.store
        space = require_keys(keys).family.space
        waiting = self.changes.values
        if (label := keys.label) is not None:
            if waiting and (row := waiting.get((keys.family, label))):
                return space.wrap(list(map(float, row)))
            family = self._family(keys.family)
            if family is not None and (slot := family.slots.get(label)) is not None:
                start = store.blocks[slot] + family.estimate
                return space.wrap(store.numbers[start : start + space.size].tolist())
        found = [waiting.get((keys.family, label)) for label in keys.labels()]
        is_old = np.array([row is None for row in found], np.bool_)
        rows = np.empty((len(found), space.size))
        rows[is_old] = estimates(store, *self._locate(Keys(keys.family, keys.ids.ravel()[is_old])))
        rows[~is_old] = np.reshape([row for row in found if row is not None], (-1, space.size))
        return space.from_rows(rows.reshape(*keys.ids.shape, space.size))

    def __contains__(self, keys: Keys) -> bool:
        """Whether the variables are in the smoother, or have been set since the last update."""
        live = self._family(require_keys(keys).family)
        changes = self.changes
        slots = live.slots if live else ()
        for label in keys.labels() if keys.label is None else (keys.label,):
            name = keys.family, label
            if not (label in slots or name in changes.values or name in changes.valueless):
                return False
        return True

    @property
    def variables(self) -> Mapping[str, Variables]:
        return {
            name: live.family for name, live in self.engine.store.families.items() if live.slots
        }

    def keys(self, family: Variables | str) -> Keys:
        """A family's variables that are in the smoother now, by ascending id."""
        live = (
            self.engine.store.families.get(family)
            if isinstance(family, str)
            else self._family(family)
        )
        if live is None and isinstance(family, str):
            raise UnknownVariableError(f"The smoother has no family {family}.")
        return (live.family if live else family)[sorted(live.slots if live else ())]  # type: ignore[index, return-value]

    @property
    def variable_count(self) -> int:
        return len(self.engine.order)

    @property
    def factor_count(self) -> int:
        return len(self.engine.slot_of_serial)

    @property
    def factors(self) -> list[LiveHandle]:
        """A handle for the factors of each kind, in the order that they were added."""
        store = self.engine.store
        live = store.factors[list(self.engine.slot_of_serial.values())]
        found = (
            (g.form.residual.name, np.sort(live["serial"][live["group"] == g.number]))
            for g in store.groups.values()
        )
        return [
            LiveHandle(name, self.engine.lineage, serials)
            for name, serials in found
            if len(serials)
        ]

    def is_determined(self, keys: Keys) -> Any:
        """False for each variable that waits, alone or with others, for more measurements."""
        from factree.incremental import uncertainty

        flags = uncertainty.is_determined(self.engine.store, self._locate(keys)[1])
        return flags.reshape(keys.ids.shape)[()]

    @property
    def cost(self) -> float:
        """At the estimates, with that of the marginalised factors. It visits the whole graph."""
        return snapshot.cost(self.engine.store)

    def _rejected(self) -> Mapping[int, SingleFactor]:
        return self.rejection.ledger.rejected if self.rejection else {}

    @property
    def rejected(self) -> list[LiveHandle]:
        """A handle for the factors of each kind that a robust smoother now leaves out."""
        by_kind: dict[Any, list[int]] = {}
        for serial, factor in sorted(self._rejected().items()):
            by_kind.setdefault(factor.layout.key, []).append(serial)
        return [
            LiveHandle(form.residual.name, self.engine.lineage, np.array(serials))
            for (form, *_), serials in by_kind.items()
        ]

    def is_rejected(self, handle: LiveHandle) -> Any:
        """For each factor, whether a robust smoother now leaves it out. That may change."""
        serials = self._serials(handle).tolist()
        rejected = self._rejected()
        if not all(k in self.engine.slot_of_serial or k in rejected for k in serials):
            raise HandleError(
                f"Some of these {handle.name} factors are not in the smoother: they were removed "
                "or marginalised, or have not been through an update."
            )
        flags = np.array([k in rejected for k in serials], np.bool_)
        return flags.reshape(np.shape(handle.serials))[()]

    def _evaluate(self, handle: LiveHandle, evaluate: Callable[[Batch, Floats], Any]) -> Any:
        is_rejected = np.ravel(self.is_rejected(handle))
        serials = self._serials(handle)
        slots = [self.engine.slot_of_serial[k] for k in serials[~is_rejected].tolist()]
        rows = snapshot.evaluate_at_estimates(self.engine.store, slots, evaluate)
        if self.rejection and is_rejected.any():
            rows = self.rejection.ledger.with_rejected_rows(rows, serials, is_rejected, evaluate)
        return rows.reshape(*np.shape(handle.serials), rows.shape[1])

    def residuals(self, handle: LiveHandle, *, whitened: bool = False) -> Any:
        """A row for each factor: what its function returns, or that in standard deviations."""
        output: Output = "whitened" if whitened else "residual"
        return self._evaluate(handle, lambda batch, values: batch.evaluate(values, output))

    def costs(self, handle: LiveHandle) -> Any:
        """Each factor's part of `cost`, or what a rejected one would add at the estimates."""
        return self._evaluate(handle, lambda batch, values: batch.evaluate(values, "cost"))[..., 0]

    def winners(self, handle: LiveHandle) -> Any:
        """For each max-mixture, the number of its likeliest component at the estimates."""
        found = self._evaluate(
            handle, lambda batch, values: Mixtures(batch).winners(values)[:, None]
        )
        return found[..., 0].astype(np.intp)[()]

    def graph(self) -> Graph:
        """The variables at their estimates, the factors, and priors for what was marginalised."""
        return snapshot.graph_at_estimates(self.engine.store)

    def joint_covariance(self, *variables: Keys, frame: "Frame" = "body") -> Floats:
        """One matrix, with a block for each of the variables in the order given."""
        from factree.incremental import uncertainty

        return uncertainty.joint_in_frame(
            self.engine.store, list(map(self._locate, variables)), frame
        )

    def covariance(self, keys: Keys, *, frame: "Frame" = "body") -> Floats:
        """Each variable's marginal covariance, with shape (..., dim, dim)."""
        dim = require_keys(keys).family.space.dim
        flat = Keys(keys.family, keys.ids.ravel())
        blocks = [self.joint_covariance(key, frame=frame) for key in flat]
        return np.reshape(blocks, (*keys.ids.shape, dim, dim))

    def mahalanobis(self, candidates: Factors) -> Any:
        """For each factor, without adding it: its squared distance from what the smoother predicts.

        For a true measurement that is chi-square, with as many degrees as the residual's length.
        """
        from factree.incremental import uncertainty

        require_factors(candidates, "Smoother.mahalanobis")
        members = [
            self._locate(Keys(family, np.broadcast_to(column[:, 0], len(candidates))))
            for family, column in zip(
                candidates.families, candidates.columns.arguments, strict=True
            )
            if family
        ]
        return uncertainty.squared_distances(self.engine.store, candidates, members).reshape(
            candidates.shape
        )[()]
