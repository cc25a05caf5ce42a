"""Robust losses. A factor with squared whitened residual s costs rho(s) / 2."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from factree.autodiff.captured import Captured
from factree.autodiff.expr import Tape
from factree.autodiff.program import Program
from factree.autodiff.scalars import sqrt, where
from factree.core.residual import call_traced, flatten
from factree.errors import TraceError
from factree.geometry import checks


class Loss:
    """`scale` is one number, or one for each factor. A subclass defines `rho`."""

    def __init__(self, scale: ArrayLike) -> None:
        what = f"The scale of {type(self).__name__}"
        self.scale = checks.as_array(scale, what)
        checks.require((self.scale > 0) & (self.scale < 1e150), what, "must be positive and finite")
        if type(self).__module__ != __name__:
            _require_the_same_rho(type(self))

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        """Must rise with `square`, and equal it near zero."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.scale})"


_first_traces: WeakKeyDictionary[type[Loss], tuple[Captured, str]] = WeakKeyDictionary()


def _require_the_same_rho(kind: type[Loss]) -> None:
    """A loss is compiled once for its class, so it cannot follow values that it reads outside."""
    earlier = _first_traces.get(kind)
    if earlier and earlier[0].is_unchanged():
        return
    captured = Captured([kind.rho])
    rho = call_traced(kind.rho, Tape().inputs(0, 2), kind.__name__)
    listing = Program(0, [flatten(rho, kind.__name__)]).listing()
    if earlier and earlier[1] != listing:
        raise TraceError(
            f"{kind.__name__}.rho reads a value from outside, which has changed. Pass what changes "
            "as the loss's scale, or make a class for each value."
        )
    _first_traces[kind] = captured, listing


class Huber(Loss):
    """Quadratic up to a whitened length of `scale`, then linear."""

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        return where(square > scale * scale, scale * (2 * sqrt(square) - scale), square)


class Cauchy(Loss):
    """Logarithmic; a factor at a whitened length of `scale` has half its weight."""

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        return scale * scale * np.log1p(square / (scale * scale))


class Tukey(Loss):
    """The biweight: a factor past a whitened length of `scale` has no weight."""

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        ratio = square / (scale * scale)
        return where(ratio > 1, scale * scale / 3, square * (1 - ratio + ratio * ratio / 3))


class GemanMcClure(Loss):
    """Bounded by scale^2; a factor at a whitened length of `scale` has a quarter of its weight."""

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        return scale * scale * square / (scale * scale + square)


class DCS(Loss):
    """Dynamic covariance scaling (Agarwal et al., 2013). `scale` is its Phi, a squared length."""

    @staticmethod
    def rho(square: Any, scale: Any) -> Any:
        return where(square > scale, scale * (3 * square - scale) / (scale + square), square)
