"""Kernels whose functions are polynomials of x."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core.arrays import as_count, as_finite
from gpbasis.core.component import replace
from gpbasis.core.parameters import (
    Hyperparameter,
    as_known,
    as_positive,
    as_positive_scalar,
    is_unset,
)
from gpbasis.data.scales import Scales, spread
from gpbasis.kernels import features
from gpbasis.kernels.base import Block, Kernel, Points


class Constant(Kernel):
    """amplitude²: an unknown constant of that standard deviation."""

    amplitude: Hyperparameter

    def __init__(self, amplitude: Any = None, *, dims: Any = None) -> None:
        self.amplitude, self.dims = as_positive_scalar(amplitude, "Constant's amplitude"), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        return self.amplitude**2

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        still = jnp.zeros((count, scales.points.shape[1]), scales.points.dtype)
        return features.waves(key, still, self.amplitude, scales.center())


class _DotProduct(Kernel):
    """A function of u · u′, where u = (x − center) / lengthscale."""

    amplitude: Hyperparameter
    lengthscale: Hyperparameter
    center: Hyperparameter

    _per_input: ClassVar[tuple[str, ...]] = ("lengthscale", "center")

    def __init__(
        self,
        amplitude: Any = None,
        *,
        lengthscale: Any = None,
        center: Any = None,
        dims: Any = None,
    ) -> None:
        name = type(self).__name__
        self.amplitude = as_positive_scalar(amplitude, f"{name}'s amplitude")
        if lengthscale is not None:
            lengthscale = as_positive(lengthscale, f"{name}'s lengthscale")
        self.lengthscale, self.center = lengthscale, as_known(center, f"{name}'s center")
        self.dims = dims

    def _scaled(self, points: Array) -> Array:
        if self.center is not None:
            points -= jnp.broadcast_to(self.center, points.shape)
        if self.lengthscale is not None:
            points /= jnp.broadcast_to(self.lengthscale, points.shape)
        return points

    def _dot(self, x: Array, x2: Array) -> Array:
        return jnp.inner(self._scaled(x), self._scaled(x2))

    def _power_features(
        self, key: PRNGKeyArray, scales: Scales, count: int, offset: Any, degree: int
    ) -> Partial:
        terms, point = (
            Partial(_affine_terms, self, offset, self.amplitude ** (1 / degree)),
            scales.center(),
        )
        keys = jax.random.split(key, degree)
        return features.multiplied([features.mixed(k, terms, count, point) for k in keys])

    def _with_frame(self, scales: Scales) -> Self:
        """With no amplitude stated, x is measured from its centre in units of its spread."""
        if not is_unset(self.amplitude):
            return self
        center, lengthscale = self.center, self.lengthscale
        if center is None and scales.may_center:
            center = scales.center()
        if lengthscale is None:
            origin = jnp.zeros_like(scales.center()) if center is None else scales.center()
            typical = spread(scales.points - origin[None], scales.observed[:, None], origin)
            lengthscale = typical * len(typical) ** 0.5
        return replace(self, center=center, lengthscale=lengthscale)

    def _with_starts(self, scales: Scales) -> Self:
        return super(_DotProduct, self._with_frame(scales))._with_starts(scales)

    def _with_unit_amplitude(self, scales: Scales) -> Self:
        return super(_DotProduct, self._with_frame(scales))._with_unit_amplitude(scales)


def _affine_terms(kernel: _DotProduct, offset: Any, size: Array, x: Array) -> Array:
    return size * jnp.append(kernel._scaled(x), offset**0.5)


class Linear(_DotProduct):
    """amplitude² · u · u′ with u = (x − center) / lengthscale: planes through `center`.

    With `amplitude` stated, u is x itself unless you state more. Otherwise a model fixes
    `lengthscale` at the data's spread and, under the default mean, `center` at their average.

    >>> float(Linear(2.0)([1.0, 2.0], [3.0, 4.0]))
    44.0
    """

    __init__ = _DotProduct.__init__

    def __call__(self, x: Any, x2: Any) -> Any:
        return self._block(x, x2)

    def _block(self, X: Points, X2: Points) -> Block:
        return self.amplitude**2 * self._dot(X, X2)

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        return self._power_features(key, scales, count, jnp.zeros_like(self.amplitude), 1)


class Polynomial(_DotProduct):
    """amplitude² · (offset + u · u′)^degree, with u as in `Linear`."""

    offset: Hyperparameter
    degree: int = eqx.field(static=True)

    def __init__(
        self,
        degree: int = 2,
        offset: Any = None,
        amplitude: Any = None,
        *,
        lengthscale: Any = None,
        center: Any = None,
        dims: Any = None,
    ) -> None:
        super().__init__(amplitude, lengthscale=lengthscale, center=center, dims=dims)
        self.degree = as_count(degree, "Polynomial's degree", least=1)
        homogeneous = isinstance(offset, int | float) and offset == 0
        self.offset = (
            as_finite(0, "offset")
            if homogeneous
            else as_positive_scalar(offset, "Polynomial's offset")
        )

    def __call__(self, x: Any, x2: Any) -> Any:
        return self._block(x, x2)

    def _block(self, X: Points, X2: Points) -> Block:
        return self.amplitude**2 * (self.offset + self._dot(X, X2)) ** self.degree

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        return self._power_features(key, scales, count, self.offset, self.degree)
