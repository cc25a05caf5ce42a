"""The smoother that users drive: the calls that change it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factree.core.bounds import Bounds, changed_bounds
from factree.core.factor import Factors, SingleFactor, require_factors
from factree.core.graph import Graph, checked_components, checked_values
from factree.core.problem import Problem
from factree.core.rebuild import factors_from
from factree.core.table import FIXED, HAS_VALUE
from factree.core.variables import Keys, Variables, require_keys
from factree.errors import (
    HandleError,
    InvalidValueError,
    ShapeError,
    UnknownVariableError,
)
from factree.incremental.changes import Changes, Hold
from factree.incremental.engine import Engine
from factree.incremental.estimates import Estimates
from factree.incremental.handle import LiveHandle
from factree.incremental.settings import Settings, Update
from factree.incremental.stamps import stamps_of

if TYPE_CHECKING:
    from factree.incremental.guessing import FirstRays


class Smoother(Estimates):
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
        self.rejection = None
        self._first_rays: FirstRays = {}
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
        state[2]["first_rays"] = [
            [family.name, label, *ray]
            for (family, label), ray in self._first_rays.items()
            if self.has_estimate(family, label)
        ]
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
        self._first_rays = {
            (self.variables[name], int(label)): np.reshape(ray, 7).astype(float).tolist()
            for name, label, *ray in state[2].get("first_rays", ())
        }
        self.changes = Changes()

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
                changes.stamps[family, label] = stamps_of(self.engine, keys, time, permanent)[0]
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
        self.changes.stamps.update(
            zip(variables, stamps_of(self.engine, keys, time, permanent), strict=True)
        )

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

    def _require_factors(self, factors: Factors, taker: str) -> None:
        if isinstance(factors, Factors) and factors.form.constraint in ("<=", ">="):
            raise InvalidValueError(
                f"{taker} takes no inequality constraints, such as {factors.form.residual.name} "
                f"{factors.form.constraint} 0. Use `bound`, or ft.solve."
            )
        taker = "A robust smoother" if self.rejection and isinstance(factors, Factors) else taker
        require_factors(factors, taker, takes_constraints=not self.rejection)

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

        problem = completed(Problem.of(graph, takes_constraints=True))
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
            if family.bounds:
                has_bound = family.bounds.is_finite().any(axis=1)
                self.bound(keys[has_bound], *(side[has_bound] for side in family.bounds))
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
            self._require_factors(factors, "Smoother.add")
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
        self._require_factors(factors, "Smoother.replace")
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

    def bound(self, keys: Keys, lower: Any = None, upper: Any = None) -> None:
        """Keep scalars or vectors within bounds, as `Graph.bound` does."""
        if self.rejection:
            raise InvalidValueError("A robust smoother takes no constraints or bounds.")
        live = self._family(self._present(keys).family)
        names = [(keys.family, label) for label in keys.labels()]
        before = Bounds.none(len(names), keys.family.space.size)
        for row, name in enumerate(names):
            if name in self.changes.bounds:
                before.lower[row], before.upper[row] = self.changes.bounds[name]
            elif live and (slot := live.slots.get(name[1])) is not None:
                before.lower[row], before.upper[row] = self.engine.store.bounds_of(live, [slot])
        after = changed_bounds(keys, before, lower, upper)
        self.changes.bounds.update(zip(names, map(Bounds, *map(np.array, after)), strict=True))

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
        rays = self._first_rays
        try:
            if changes.valueless or rays:
                from factree.incremental.guessing import derive_values

                rays = derive_values(changes, self, rays)
        finally:
            self.changes = Changes()
        report = (
            self.rejection.update(self, changes) if self.rejection else self.engine.update(changes)
        )
        self._first_rays = rays
        return report
