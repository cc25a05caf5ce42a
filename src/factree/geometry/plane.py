"""Planes in space."""

from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from factree.autodiff.scalars import sqrt, stack, unstack
from factree.geometry import checks
from factree.geometry.direction import Unit3
from factree.geometry.manifold import LieGroup, Manifold
from factree.geometry.matrices import dot
from factree.geometry.spatial import SE3


class Plane(Manifold):
    """The points p with `normal.vector @ p + offset = 0`.

    Tangent: the normal's two angles, then the offset.
    """

    size = 4
    dim = 3

    __slots__ = ()

    @classmethod
    def from_coefficients(cls, coefficients: ArrayLike) -> Self:
        """The plane a x + b y + c z + d = 0, from (a, b, c, d) of any scale."""
        parts = checks.components(coefficients, 4, "The plane")
        square = dot(parts[:3], parts[:3])
        checks.require(square > 0, "The plane", "has no normal: a, b and c are zero or NaN")
        return cls.of([part / sqrt(square) for part in parts])

    @classmethod
    def from_plain(cls, array: Any) -> Self:
        return cls.from_coefficients(array)

    @property
    def normal(self) -> Unit3:
        return Unit3.of(self.components[:3])

    @property
    def offset(self) -> Any:
        """The origin's `distance`."""
        return self.components[3]

    def distance(self, point: ArrayLike) -> Any:
        """Of points (..., 3): positive on the side to which the normal points."""
        return dot(self.components[:3], checks.components(point, 3, "The point")) + self.offset

    def retract(self, delta: Any) -> Self:
        *turn, shift = checks.components(delta, 3, "The step")
        return self.of([*self.normal.retract(stack(turn)).components, self.offset + shift])

    def local(self, other: Self) -> NDArray[Any]:
        return stack([*unstack(self.normal.local(other.normal)), other.offset - self.offset])

    def check(self, what: str) -> None:
        self.normal.check(f"{what}'s normal")

    def _moved_by(self, transform: LieGroup) -> Self:
        if not isinstance(transform, SE3):
            return super()._moved_by(transform)
        normal = (transform.rotation @ self.normal).components
        return self.of([*normal, self.offset - dot(normal, transform.components[:3])])
