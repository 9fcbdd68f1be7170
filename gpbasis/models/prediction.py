"""Marginal distributions at some points."""

import math
from typing import Any, Self

import equinox as eqx
import jax.scipy.special
import numpy as np
import scipy

from gpbasis.core.arrays import as_real
from gpbasis.core.component import Component, describe, replace
from gpbasis.core.precision import is_traced, namespace


class Prediction(Component):
    """The `mean` and variance `var` at each point, in the shape of y."""

    mean: Any
    var: Any

    def __repr__(self) -> str:
        if is_traced(self):
            return super().__repr__()
        return f"{type(self).__name__}(mean={describe(self.mean)}, std={describe(self.std)})"

    @property
    def std(self) -> Any:
        xp = namespace(self.var)
        # The square root has no derivative at 0, which exact data reach.
        certain = self.var == 0
        return xp.where(certain, 0, xp.sqrt(xp.where(certain, 1, self.var)))[()]

    def log_prob(self, y: Any) -> Any:
        """The log density of each entry of y. For new observations, predict with `noise=True`."""
        y, xp = self._like_mean(y), namespace(self, y)
        return -(abs(y - self.mean) ** 2 / self.var + xp.log(2 * math.pi * self.var)) / 2

    def _like_mean(self, y: Any) -> Any:
        y, shape = as_real(y, "y"), np.shape(self.mean)
        if y.shape not in ((), shape, (*shape, 1)):
            raise ValueError(f"y has shape {y.shape}, but the prediction has {shape}.")
        return y.reshape(shape) if y.ndim else y

    def _widened(self, variance: Any) -> Self:
        return replace(self, var=self.var + variance)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval of this probability."""
        half_width = normal_quantile(level) * self.std
        return self.mean - half_width, self.mean + half_width


class Mixture(Prediction):
    """An equal mixture of Gaussians, which lie along the last axis of `means` and `variances`."""

    means: Any = eqx.field(repr=False)
    variances: Any = eqx.field(repr=False)

    @classmethod
    def of(cls, means: Any, variances: Any) -> Self:
        return cls(
            means.mean(axis=-1), means.var(axis=-1) + variances.mean(axis=-1), means, variances
        )

    def log_prob(self, y: Any) -> Any:
        y, xp = self._like_mean(y), namespace(self, y)
        y = xp.broadcast_to(xp.asarray(y)[..., None], self.means.shape)
        each = Prediction(self.means, self.variances).log_prob(y)
        return _special(each).logsumexp(each, axis=-1) - math.log(each.shape[-1])

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        ends = Prediction(self.means, self.variances).interval(level)
        xp, sd = namespace(self), Prediction(self.means, self.variances).std

        def quantile(of_each: Any, probability: float) -> Any:
            low, high = of_each.min(axis=-1), of_each.max(axis=-1)
            for _ in range(30):
                middle = (low + high) / 2
                below = _special(sd).ndtr((middle[..., None] - self.means) / sd).mean(axis=-1)
                low, high = (
                    xp.where(below < probability, *pair) for pair in ((middle, low), (high, middle))
                )
            return (low + high) / 2

        return quantile(ends[0], (1 - level) / 2), quantile(ends[1], (1 + level) / 2)

    def _widened(self, variance: Any) -> Self:
        return replace(super()._widened(variance), variances=self.variances + variance[..., None])


def _special(values: Any) -> Any:
    return jax.scipy.special if is_traced(values) else scipy.special


def normal_quantile(level: float) -> float:
    """How many standard deviations to either side hold this much probability."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
    return float(scipy.special.ndtri((1 + level) / 2))
