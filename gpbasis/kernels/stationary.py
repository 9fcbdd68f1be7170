"""Kernels that depend on the scaled distance r between two points."""

import abc
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core.parameters import Hyperparameter, as_positive, as_positive_scalar
from gpbasis.data.scales import Scales
from gpbasis.kernels import features
from gpbasis.kernels.base import Block, Kernel, Points
from gpbasis.kernels.distances import squared_distances


class Stationary(Kernel):
    """amplitude² · profile(r²), where r² = Σₖ ((xₖ − x′ₖ) / lengthscaleₖ)².

    Args:
        lengthscale: One number for all inputs, or one for each. `None` learns one for each.
        amplitude: The function's standard deviation.
        dims: The columns of x to act on.
    """

    lengthscale: Hyperparameter
    amplitude: Hyperparameter

    _per_input: ClassVar[tuple[str, ...]] = ("lengthscale",)
    # The r beyond which the profile is below rounding.
    _reach: ClassVar[float] = math.inf

    def __init__(self, lengthscale: Any = None, amplitude: Any = None, *, dims: Any = None) -> None:
        name = type(self).__name__
        self.lengthscale = as_positive(lengthscale, f"{name}'s lengthscale")
        self.amplitude = as_positive_scalar(amplitude, f"{name}'s amplitude")
        self.dims = dims

    @abc.abstractmethod
    def profile(self, r2: Array) -> Array:
        """The correlation at each squared distance."""

    def __call__(self, x: Any, x2: Any) -> Any:
        return self.amplitude**2 * self.profile(jnp.sum(((x - x2) / self.lengthscale) ** 2))

    def _block(self, X: Points, X2: Points) -> Block:
        r2 = squared_distances(X, X2, self.lengthscale, smooth=self.smoothness > 0)
        return self.amplitude**2 * self.profile(r2)

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        mix, direction, phase = jax.random.split(key, 3)
        (_, inputs), dtype = scales.points.shape, scales.points.dtype
        # A subclass with a profile of its own has another spectrum.
        owner = next(cls for cls in type(self).__mro__ if "profile" in vars(cls))
        if "_sharpness" not in vars(owner):
            return super()._features(key, scales, count)
        radius = jnp.sqrt(owner._sharpness(self, mix, count, dtype))
        frequencies = radius[:, None] * jax.random.normal(direction, (count, inputs), dtype)
        frequencies /= jnp.broadcast_to(self.lengthscale, (1, inputs))
        return features.waves(phase, frequencies, self.amplitude, scales.center())

    def _sharpness(self, key: PRNGKeyArray, count: int, dtype: Any) -> Array:
        """Draws of s, such that the profile is the expectation of exp(−s r²/2)."""
        raise NotImplementedError


class RBF(Stationary):
    """amplitude² · exp(−r²/2), for functions that are smooth to all orders.

    >>> round(float(RBF(lengthscale=2.0, amplitude=3.0)(0.0, 2.0)), 6)
    5.458776
    """

    _reach: ClassVar[float] = 9.0
    __init__ = Stationary.__init__

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-r2 / 2)

    def _sharpness(self, key: PRNGKeyArray, count: int, dtype: Any) -> Array:
        return jnp.ones(count, dtype)


class RationalQuadratic(Stationary):
    """amplitude² · (1 + r²/(2 alpha))^−alpha, a mixture of RBFs of many lengthscales."""

    alpha: Hyperparameter

    def __init__(
        self, lengthscale: Any = None, amplitude: Any = None, alpha: Any = None, *, dims: Any = None
    ) -> None:
        super().__init__(lengthscale, amplitude, dims=dims)
        self.alpha = as_positive_scalar(alpha, "RationalQuadratic's alpha")

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 * (0.5 / self.alpha)))

    def _sharpness(self, key: PRNGKeyArray, count: int, dtype: Any) -> Array:
        return jax.random.gamma(key, self.alpha, (count,), dtype) / self.alpha


class _Matern(Stationary):
    """The Matérn kernel of ν = smoothness + ½ (Rasmussen and Williams, 4.16)."""

    _reach: ClassVar[float] = 38.0

    def profile(self, r2: Array) -> Array:
        order = int(self.smoothness)
        return _matern(order, (2 * order + 1) * r2) * (1 / _bessel_coefficients(order)[0])

    def _sharpness(self, key: PRNGKeyArray, count: int, dtype: Any) -> Array:
        freedom = int(2 * self.smoothness + 1)
        squares = jnp.sum(jax.random.normal(key, (count, freedom), dtype) ** 2, axis=1)
        return freedom / jnp.maximum(squares, jnp.finfo(dtype).eps)


class Matern12(_Matern):
    """amplitude² · exp(−r), for functions that are continuous but have no derivative."""

    smoothness: ClassVar[float] = 0
    __init__ = Stationary.__init__


class Matern32(_Matern):
    """amplitude² · (1 + s) exp(−s) with s = √3 r, for functions with one derivative."""

    smoothness: ClassVar[float] = 1
    __init__ = Stationary.__init__


class Matern52(_Matern):
    """amplitude² · (1 + s + s²/3) exp(−s) with s = √5 r, for functions with two derivatives."""

    smoothness: ClassVar[float] = 2
    __init__ = Stationary.__init__


class Matern72(_Matern):
    """amplitude² · (1 + s + 2s²/5 + s³/15) exp(−s) with s = √7 r: three derivatives."""

    smoothness: ClassVar[float] = 3
    __init__ = Stationary.__init__


def _own_pass(block: Array) -> Array:
    """Fused, a root and its exponential make a chain too long for a CPU to overlap entries."""
    is_block = block.ndim == 2 and jax.default_backend() == "cpu"
    return jax.lax.optimization_barrier(block) if is_block else block


def _bessel_coefficients(degree: int) -> list[int]:
    """The reverse Bessel polynomial θ of this degree, from the constant term up."""
    factorial = math.factorial
    return [
        factorial(2 * degree - k) // (factorial(degree - k) * factorial(k) * 2 ** (degree - k))
        for k in range(degree + 1)
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(order: int, s2: Array) -> Array:
    """gₚ(s²) = θₚ(s) exp(−s), where θ₋ₚ(s) = θₚ₋₁(s) / s²ᵖ⁻¹.

    Its derivative in s² is −½ gₚ₋₁, so no square root is ever differentiated at 0. Negative
    orders are infinite there, but only ever multiply a difference that vanishes, so they give 0.
    """
    # exp(−s) is 0 long before the cap, which keeps the polynomial finite. The floor keeps this
    # body differentiable, since JAX drops custom rules from a loop that it has linearised.
    tiny = float(jnp.finfo(s2.dtype).tiny)
    s = _own_pass(jnp.sqrt(jnp.clip(s2, tiny, 1e6)))
    *coefficients, polynomial = _bessel_coefficients(order if order >= 0 else -order - 1)
    for coefficient in reversed(coefficients):
        polynomial = polynomial * s + coefficient
    value = polynomial * jnp.exp(-s)
    if order >= 0:
        return value
    power = s ** (-2 * order - 1)
    apart = power > tiny**0.4
    return jnp.where(apart, value / jnp.where(apart, power, 1), 0)


@_matern.defjvp
def _matern_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _matern(order, *primals), -0.5 * _matern(order - 1, *primals) * tangents[0]
