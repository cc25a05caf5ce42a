"""The calls that read a smoother."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from factree.core.factor import Factors, SingleFactor, require_factors
from factree.core.graph import Graph
from factree.core.mixture import Mixtures
from factree.core.problem import Batch
from factree.core.residual import Evaluation
from factree.core.variables import Keys, Variables, require_keys
from factree.errors import (
    HandleError,
    UnknownVariableError,
)
from factree.incremental import snapshot
from factree.incremental.changes import Changes
from factree.incremental.engine import Engine
from factree.incremental.handle import LiveHandle
from factree.incremental.kinds import LiveFamily
from factree.incremental.staging import estimates
from factree.runtime.arrays import Floats

if TYPE_CHECKING:
    from factree.incremental.rejection.updates import Rejection
    from factree.marginals.covariance import Frame


class Estimates:
    engine: Engine
    changes: Changes
    rejection: "Rejection | None"

    def _serials(self, handle: LiveHandle) -> NDArray[np.int64]:
        if not isinstance(handle, LiveHandle) or handle.lineage != self.engine.lineage:
            raise HandleError("Expected a handle that this smoother's `add` returned.")
        return np.ravel(handle.serials)

    def has_estimate(self, family: Variables, label: int) -> bool:
        live = self._family(family)
        return live is not None and label in live.slots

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
        output: Evaluation = "whitened" if whitened else "residual"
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
        return snapshot.graph_at_estimates(self.engine.store, has_constraints=True)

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
