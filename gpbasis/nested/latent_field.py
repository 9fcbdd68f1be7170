"""A hyperparameter that is itself a Gaussian process."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from gpbasis import plotting, priors
from gpbasis.core.arrays import as_count, in_one_precision
from gpbasis.core.compiling import compiled
from gpbasis.core.component import replace
from gpbasis.core.parameters import (
    Hyperparameter,
    Latent,
    Positive,
    as_positive,
    as_positive_scalar,
    start,
)
from gpbasis.core.precision import boundary
from gpbasis.core.trees import resolve
from gpbasis.data.fields import Field
from gpbasis.data.labels import Labels
from gpbasis.data.points import as_queries
from gpbasis.data.scales import Scales, Standardizer
from gpbasis.models.inducing import cluster_centers

# What one observation tells about the logarithm of a standard deviation.
_INFORMATION = 2.0


class LatentField(Field):
    """level · exp(g(x)), where g is a smooth GP: a noise, or a field of `kernels.Gibbs`.

    A fit finds the most probable g. It pays for g's freedom with an estimate of the volume that
    integrating g out would leave, so a field that the data do not need goes flat.

    Args:
        lengthscale: g's, in standard deviations of x. By default it is learned, about 1.
        amplitude: g's standard deviation. By default it is learned, under a prior that favours
            a flat field.
        inducing: How many points carry g.
    """

    lengthscale: Hyperparameter
    amplitude: Hyperparameter
    weights: Hyperparameter = eqx.field(repr=False)
    # The standardised points that carry g, and others that stand for this many rows of data.
    anchors: Any = eqx.field(repr=False)
    probes: Any = eqx.field(repr=False)
    rows: Any = eqx.field(repr=False)
    standardizer: Standardizer | None = eqx.field(repr=False)

    def __init__(self, lengthscale: Any = None, amplitude: Any = None, inducing: int = 24) -> None:
        if lengthscale is None:
            lengthscale = replace(Positive(1.0, priors.LogNormal(0.0, 0.7)), implicit=True)
        if amplitude is None:
            amplitude = replace(Positive(0.5, priors.LogNormal(-3.0, 1.6)), implicit=True)
        self.level, self.labels = as_positive(None, "level"), Labels()
        self.lengthscale = as_positive_scalar(lengthscale, "LatentField's lengthscale")
        self.amplitude = as_positive_scalar(amplitude, "LatentField's amplitude")
        flat = np.zeros(as_count(inducing, "inducing", least=1))
        self.weights = replace(Latent(flat, priors.Normal()), implicit=True)
        self.anchors = self.probes = self.rows = self.standardizer = None

    def __call__(self, x: Any) -> Any:
        """The field at one point, or at each row of x. A lengthscale has one for each input."""
        (x,), inputs = in_one_precision(self, self.labels.ordered(x)), len(self._frame().scale)
        sites, single = as_queries(x, None, inputs, x.dtype)
        values = _values(sites.x, self)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        return values[0] if single else values

    def plot(self, ax: Any = None, *, column: int | str = 0) -> Any:
        """Draw the field along one input, with any others at their centre."""
        column = self.labels.position(column)
        frame, span = self._frame(), np.asarray(self.probes)[:, column]
        line = np.tile(frame.center, (300, 1))
        line[:, column] += frame.scale[column] * np.linspace(span.min(), span.max(), 300)
        return plotting.plot_field(line, column, self(line), self.labels, ax)

    def _frame(self) -> Standardizer:
        if self.standardizer is None:
            raise ValueError("The field comes from data: use the one in fit.model or fit.data.")
        return self.standardizer

    def _started(self, scales: Scales, level: Array) -> Self:
        if self.standardizer is not None:
            return self
        standardizer, count = Standardizer.of(scales), len(self.weights.raw)
        anchors = cluster_centers(scales, standardizer.scale, count)
        return replace(
            self,
            level=start(self.level, level),
            anchors=jax.vmap(standardizer)(anchors),
            probes=jax.vmap(standardizer)(scales.probes(128)),
            rows=jnp.sum(scales.observed, dtype=level.dtype),
            standardizer=standardizer,
        )

    def _terms(self, points: Float[Array, "n d"]) -> Float[Array, "m n"]:
        """Features of standardised points, whose standard normal weights make g."""
        reach = self.lengthscale * math.sqrt(points.shape[1])

        def correlation(others: Array) -> Array:
            squares = jnp.sum((self.anchors[:, None] - others[None]) ** 2, axis=-1)
            return jnp.exp(-squares / (2 * reach**2))

        identity = jnp.eye(len(self.anchors), dtype=points.dtype)
        factor = jnp.linalg.cholesky(correlation(self.anchors) + 1e-4 * identity)
        return self.amplitude * solve_triangular(factor, identity, lower=True) @ correlation(points)

    def _log_volume(self) -> Array:
        """The Laplace approximation's Occam factor, from the expected curvature."""
        terms = self._terms(self.probes)
        information = _INFORMATION * self.rows / len(self.probes) * terms @ terms.T
        return -jnp.linalg.slogdet(jnp.eye(len(terms), dtype=terms.dtype) + information)[1] / 2


@boundary
@compiled
def _values(points: Array, field: LatentField) -> Array:
    field = resolve(field, points.dtype)
    logarithm = field.weights @ field._terms(jax.vmap(field._frame())(points))
    return jnp.tensordot(jnp.exp(logarithm), field.level, axes=0)
