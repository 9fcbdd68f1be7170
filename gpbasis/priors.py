"""Priors on a parameter's natural value. Anything else with a `log_prob` serves as well."""

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy import stats
from jaxtyping import Array, ArrayLike

from gpbasis.core.arrays import as_finite
from gpbasis.core.component import Component
from gpbasis.core.parameters import require_positive

__all__ = ["Gamma", "HalfNormal", "LogNormal", "Normal"]


def _positive(value: ArrayLike, name: str) -> Any:
    value = as_finite(value, name)
    require_positive(value, name)
    return value


class Normal(Component):
    """A normal distribution of mean `loc` and standard deviation `scale`."""

    loc: Any
    scale: Any

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc, self.scale = as_finite(loc, "loc"), _positive(scale, "scale")

    def log_prob(self, value: ArrayLike) -> Array:
        return stats.norm.logpdf(value, self.loc, self.scale)


class LogNormal(Component):
    """The logarithm of the value is normal, of mean `loc` and standard deviation `scale`."""

    loc: Any
    scale: Any

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc, self.scale = as_finite(loc, "loc"), _positive(scale, "scale")

    def log_prob(self, value: ArrayLike) -> Array:
        logarithm = jnp.log(value)
        density = stats.norm.logpdf(logarithm, self.loc, self.scale) - logarithm
        return jnp.where(jnp.greater(value, 0), density, -jnp.inf)


class HalfNormal(Component):
    """The absolute value of a normal variable of mean 0 and standard deviation `scale`."""

    scale: Any

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = _positive(scale, "scale")

    def log_prob(self, value: ArrayLike) -> Array:
        density = stats.norm.logpdf(value, 0, self.scale) + math.log(2)
        return jnp.where(jnp.greater_equal(value, 0), density, -jnp.inf)


class Gamma(Component):
    """A gamma distribution, of mean `concentration / rate`."""

    concentration: Any
    rate: Any

    def __init__(self, concentration: ArrayLike, rate: ArrayLike = 1.0) -> None:
        self.concentration = _positive(concentration, "concentration")
        self.rate = _positive(rate, "rate")

    def log_prob(self, value: ArrayLike) -> Array:
        return stats.gamma.logpdf(value, self.concentration, scale=1 / self.rate)
