"""The pseudo-inputs' features, and a sparse GP's posterior in terms of them."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.bases.base import dense_design
from gpbasis.core.component import replace
from gpbasis.core.jitter import factorize
from gpbasis.core.lapack import solve
from gpbasis.core.storable import storable
from gpbasis.core.streaming import map_leading
from gpbasis.core.tiled import Tiled
from gpbasis.data.dataset import Dataset
from gpbasis.kernels.base import Kernel, block
from gpbasis.kernels.functionals import cross_covariance, variances
from gpbasis.models.expansion import by_row, left_out
from gpbasis.models.inducing import scattered_order
from gpbasis.models.paths import PriorPath
from gpbasis.models.process import ProcessSolution, conditioned_covariance
from gpbasis.models.solution import Draw, DrawRequest, PerOutput
from gpbasis.operators.sites import Sites


@storable
class Summary(eqx.Module):
    """The pseudo-inputs, and W."""

    points: Float[Array, "m d"]
    whitening: Float[Array, "m m"]
    jitter: Float[Array, ""]

    @classmethod
    def of(cls, kernel: Kernel, points: Array) -> Self:
        # Unlike an exact GP's, this jitter starts above rounding. Any less lets VᵀV exceed K, and
        # a fit that draws two points together would meet a jump in the evidence.
        least = min(10 * len(points), 200 + 2 * len(points)) * float(jnp.finfo(points.dtype).eps)
        # Neighbours in a row would each extrapolate from the last, and cost W many digits.
        points = points[scattered_order(len(points))]
        covariance = block(kernel, points, points)
        size = jnp.diagonal(covariance)
        factor, more = factorize(Tiled.from_dense(covariance + jnp.diag(least * size), size))
        return cls(points, solve(factor, jnp.eye(len(points), dtype=points.dtype)), least + more)

    def features(self, kernel: Kernel, sites: Sites) -> tuple[Array, Array, Array]:
        """V, the prior variance, and the part of it that V misses."""
        features = self.whitening @ cross_covariance(kernel, Sites(self.points), sites)
        variance = variances(kernel, sites)
        return features, variance, jnp.maximum(variance - jnp.sum(features**2, axis=0), 0)


class SparseSolution(ProcessSolution[Any]):
    """For each output, the mean and root of u, followed by those of a basis mean's coefficients."""

    summary: Summary
    coef: Float[Array, "q k"]
    root: Float[Array, "q k k"]
    # Wᵀu, with which a mean costs O(m).
    kernel_weights: Float[Array, "q m"]

    @property
    def width(self) -> int:
        return self.coef.shape[1]

    def mean(self, sites: Sites) -> PerOutput:
        prior, scale = self._plain()
        shift = self.kernel_weights @ cross_covariance(
            prior.kernel, Sites(self.summary.points), sites
        )
        return prior._mean_at(sites, self.trend) + shift.T * scale[None]

    def _spread(self, sites: Sites, features: Array) -> Float[Array, "q k n"]:
        """B, such that the uncertainty of the coefficients adds BᵀB."""
        prior, scale = self._plain()
        spread = (self.root[:, : prior.count] * scale[:, None, None]).mT @ features
        if prior._trend is None:
            return spread
        return spread + self.root[:, prior.count :].mT @ dense_design(prior._trend.basis, sites)

    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        prior, scale = self._plain()
        features, _, missed = self.summary.features(prior.kernel, sites)
        spread = self._spread(sites, features)
        return self.mean(sites), jnp.outer(missed, scale**2) + jnp.einsum(
            "qkn,qkn->nq", spread, spread
        )

    def joint(self, sites: Sites) -> tuple[Array, Array]:
        prior, scales = self._plain()
        features = self.summary.features(prior.kernel, sites)[0]
        before = cross_covariance(prior.kernel, sites, sites)

        def remaining(scale: Array, spread: Array) -> tuple[Array, Array]:
            return conditioned_covariance(scale**2 * before, scale * features, spread)

        return map_leading(remaining, scales, self._spread(sites, features))

    def drawn(self, key: PRNGKeyArray, request: DrawRequest) -> Draw:
        (for_path, for_weights), (prior, scale) = jax.random.split(key), self._plain()
        path = PriorPath.drawn(for_path, request, scale)
        white = jax.random.normal(for_weights, self.coef.shape, self.coef.dtype)
        change = jnp.einsum("qjk,qk->qj", self.root, white)
        at_anchors = path.at(Sites(self.summary.points)).T / scale[:, None]
        whitening = self.summary.whitening
        weights = (change[:, : prior.count] - at_anchors @ whitening.T) @ whitening
        trend = None if self.trend is None else self.trend.moved(change[:, prior.count :])
        drawn = replace(self, kernel_weights=self.kernel_weights + weights, trend=trend)
        return Draw(drawn, path.only(request.term))

    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        (prior, scale), rows = self._plain(), dataset.rows()

        def parts(sites: Sites) -> tuple[Array, ...]:
            _, variance, missed = self.summary.features(prior.kernel, sites)
            return *self.marginals(sites), *(jnp.outer(a, scale**2) for a in (variance, missed))

        groups = (by_row(parts, sites, self.width * sites.evaluations) for sites in rows.sites)
        mean, total, variance, missed = map(jnp.concatenate, zip(*groups, strict=True))
        noise = jnp.maximum(dataset.noise_variance(), self.summary.jitter * variance)
        weighting = noise if prior._is_variational else noise + missed
        mean, variance = left_out(rows.values, mean, total - missed, weighting)
        return mean, variance + (missed if prior._is_variational else 0)

    def verify(self, dataset: Dataset) -> None:
        if self.trend is not None and np.isfinite(np.asarray(self.summary.whitening)).all():
            self.trend.verify(dataset)
        self.prior._require_finite(self.log_evidence)
