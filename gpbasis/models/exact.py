"""The exact Gaussian process (Rasmussen and Williams, chapter 2)."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpbasis.bases.base import dense_design
from gpbasis.core.component import replace
from gpbasis.core.gaussian import Trend, log_density, log_density_hessian, whiten
from gpbasis.core.jitter import factorize
from gpbasis.core.lapack import solve, triangular_inverse
from gpbasis.core.memory import capacity, require_memory
from gpbasis.core.streaming import map_leading
from gpbasis.core.tiled import Band, Panel, Tiled
from gpbasis.core.trees import adopt, resolve
from gpbasis.core.weights import Prior
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.kernels.base import Kernel
from gpbasis.kernels.functionals import cost, cross_covariance, variances
from gpbasis.models.expansion import Expansion, design_of
from gpbasis.models.paths import PriorPath
from gpbasis.models.process import Process, ProcessSolution, conditioned_covariance
from gpbasis.models.solution import Draw, DrawRequest, PerOutput
from gpbasis.operators.sites import Sites


class GP(Process):
    """f ~ GP(mean, kernel), solved exactly in O(n³) time and O(n²) memory.

    Args:
        kernel: The prior covariance.
        mean: `None` for the average of the observed values, a number, a `Real` to learn one, or
            a function of one point. The coefficients of a basis are marginalised under a flat
            prior, and those of a `LinearModel` under its own.

    >>> import gpbasis as gb
    >>> model = GP(gb.kernels.RBF(1.0, 1.0), mean=0.0)
    >>> posterior = model.condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.1))
    >>> round(float(posterior(0.0)), 5)
    1.98439
    """

    _has_costly_starts: ClassVar[bool] = False

    __init__ = Process.__init__

    def _check(self, dataset: Dataset) -> None:
        require_memory(
            (1 + math.prod(dataset.outputs)) * dataset.size**2 * dataset.dtype.itemsize,
            f"An exact GP on {dataset.size:,} rows",
            "Use gb.FITC(kernel, inducing=500) or gb.VFE, which take any number of rows.",
        )
        super()._check(dataset)

    def _problem(self, dataset: Dataset, output: Array) -> tuple[Tiled, Array, Array, Any, Prior]:
        """One output's covariance, residual, mask, trend features and their prior, all scaled to
        the kernel's size."""
        rows, scale = dataset.rows(), self._output_scales(dataset.dtype)[output]
        seen, noise = (jnp.asarray(a)[:, output] for a in (rows.observed, dataset.noise_variance()))
        features, prior = None, Prior()
        if self._trend is not None:
            features = jnp.where(seen[:, None], design_of(self._trend.basis, rows).T / scale, 0)
            prior = self._trend._prior(dataset.inputs, output)
        covariance = _covariance(self.kernel, rows, noise / scale**2, seen)
        return covariance, self._residual(rows)[:, output] / scale, seen, features, prior

    def _log_jacobian(self, dataset: Dataset) -> Array:
        """What that scaling adds to the log evidence."""
        scales = self._output_scales(dataset.dtype)
        return -jnp.sum(jnp.where(dataset.rows().observed, jnp.log(scales)[None], 0))

    def _map_outputs(self, dataset: Dataset, function: Any) -> Any:
        outputs = np.arange(self._outputs, dtype=np.int32)
        return map_leading(lambda output: function(*self._problem(dataset, output)), outputs)

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        def evidence(
            covariance: Tiled, residual: Array, seen: Array, features: Any, prior: Prior
        ) -> Array:
            if prior.mean is not None:
                residual -= features @ prior.mean
            if prior.root is not None:
                features @= prior.root
            trend = None if features is None else Trend(features, prior.flat)
            return log_density(covariance, residual, seen, trend)

        return self._log_jacobian(dataset) + jnp.sum(self._map_outputs(dataset, evidence))

    def _hessian(self, at: Callable[[Array], tuple[Any, Dataset]], z: Array) -> Array:
        size = jax.eval_shape(lambda z: at(z)[1].rows().values, z).shape[0]
        if self._trend is not None or 4 * len(z) * size**2 * z.dtype.itemsize > capacity():
            return super()._hessian(at, z)

        def of_output(output: Array) -> Array:
            return log_density_hessian(lambda z: GP._problem(*at(z), output)[:3], z)

        hessians = map_leading(of_output, np.arange(self._outputs, dtype=np.int32))
        return -jnp.sum(hessians, axis=0) - jax.hessian(lambda z: GP._log_jacobian(*at(z)))(z)

    def _solve(self, dataset: Dataset) -> "ExactSolution":
        def condition(covariance: Tiled, residual: Array, *others: Any) -> Any:
            factor, jitter = factorize(covariance)
            whitened = whiten(factor, residual, *others)
            weights = solve(factor, whitened.residual, transpose=True)
            slack = (covariance.jittered_diagonal(jitter) - covariance.diagonal) * weights
            # Rows differ in units, so each is measured by its prior standard deviation.
            unit = jnp.sqrt(jnp.where(covariance.magnitude > 0, covariance.magnitude, jnp.inf))
            misfit = jnp.abs(slack / unit) / jnp.maximum(jnp.max(jnp.abs(residual / unit)), 1e-30)
            return factor, jitter, whitened, weights, misfit

        plain, resolved = resolve((self, dataset), dataset.dtype)
        factor, jitter, whitened, weights, misfit = plain._map_outputs(resolved, condition)
        trend, found = None, whitened.weights
        if self._trend is not None:
            trend = Expansion(self._trend.basis, found.mean, found.root, found.determined)
        rows = resolved.rows()
        return ExactSolution(
            log_evidence=plain._log_jacobian(resolved) + jnp.sum(whitened.log_density),
            jitter=jitter,
            prior=self,
            sites=adopt(rows.sites),
            observed=rows.observed.T,
            factor=factor,
            whitened_residual=whitened.residual,
            weights=weights,
            misfit=misfit,
            trend=trend,
            whitened_features=whitened.features,
        )


def _covariance(kernel: Kernel, rows: Rows, noise: Array, observed: Array) -> Tiled:
    """K + noise, in which a row that was not observed is independent of all others."""
    bands = [
        Band.square(offset, len(sites), sites.width, cost(kernel, sites))
        for sites, offset in zip(rows.sites, rows.offsets(), strict=False)
    ]

    def part(group: int, index: Array) -> tuple[Sites, Array]:
        sites = rows.sites[group].map_rows(lambda array: bands[group].take(array, index))
        return sites, bands[group].take_rows(observed, index)

    def tile(down: int, across: int, i: Array, j: Array) -> Array:
        (first, seen), (second, seen2) = part(down, i), part(across, j)
        return jnp.where(seen[:, None] & seen2[None], cross_covariance(kernel, first, second), 0)

    panels = tuple(
        Panel(functools.partial(tile, down, across), bands[down], bands[across])
        for down in range(len(bands))
        for across in range(down + 1)
    )
    variance = jnp.concatenate([variances(kernel, sites) for sites in rows.sites]) + noise
    return Tiled(panels, jnp.where(observed, variance, 1), jnp.where(observed, variance, 0))


def _inverse_diagonal(factor: Float[Array, "n n"]) -> Float[Array, " n"]:
    half = triangular_inverse(factor)
    return jnp.sum(half * half, axis=0)


class ExactSolution(ProcessSolution[GP]):
    """For each output, in the kernel's units: L with LLᵀ = K + noise, L⁻¹r for r = y − mean, and
    the weights L⁻ᵀL⁻¹r. A basis mean H w adds the posterior of w, and L⁻¹H."""

    sites: tuple[Sites, ...]
    observed: Bool[Array, "q n"]
    factor: Float[Array, "q n n"]
    whitened_residual: Float[Array, "q n"]
    weights: Float[Array, "q n"]
    # How far jitter moved the fit from each row, as a fraction of the largest residual.
    misfit: Float[Array, "q n"]
    whitened_features: Float[Array, "q n p"] | None

    @property
    def width(self) -> int:
        return sum(len(sites) * sites.evaluations for sites in self.sites)

    @property
    def _misfit_limit(self) -> float:
        return max(1e-2, 300 * float(np.finfo(self.misfit.dtype).eps) ** 0.5)

    @property
    def is_sound(self) -> Array:
        return super().is_sound & (jnp.max(self.misfit) <= self._misfit_limit)

    def _cross_covariance(self, sites: Sites) -> Float[Array, "n m"]:
        kernel, groups = resolve((self.prior.kernel, self.sites), self.weights.dtype)
        return jnp.concatenate([cross_covariance(kernel, group, sites) for group in groups])

    def _whiten(self, sites: Sites) -> tuple[Float[Array, "q n m"], Float[Array, "q p m"]]:
        """A and B, in y's units, such that the posterior covariance is K − AᵀA + BᵀB."""
        prior, scale = self._plain()
        covariance = self._cross_covariance(sites)

        def whiten(factor: Array, observed: Array, scale: Array) -> Array:
            return solve(factor, jnp.where(observed[:, None], scale * covariance, 0))

        whitened = map_leading(whiten, self.factor, self.observed, scale)
        if self.trend is None or self.whitened_features is None:
            return whitened, whitened[:, :0]
        unexplained = -jnp.einsum("qnp,qnm->qpm", self.whitened_features, whitened)
        if prior._trend is not None:
            unexplained += dense_design(prior._trend.basis, sites)[None]
        return whitened, self.trend.root.mT @ unexplained

    def mean(self, sites: Sites) -> PerOutput:
        prior, scale = self._plain()
        shift = self.weights @ self._cross_covariance(sites)
        return prior._mean_at(sites, self.trend) + shift.T * scale[None]

    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        prior, scale = self._plain()
        # Taking the mean from here too lets the solve overwrite the cross-covariance.
        whitened, from_trend = self._whiten(sites)
        # As a matrix product, this takes XLA a third of a float32 prediction's time.
        shift = jnp.sum(self.whitened_residual[:, :, None] * whitened, axis=1).T
        explained = jnp.einsum("qnm,qnm->mq", whitened, whitened)
        before = jnp.outer(variances(prior.kernel, sites), scale**2)
        variance = jnp.maximum(before - explained, 0) + jnp.sum(from_trend**2, axis=1).T
        return prior._mean_at(sites, self.trend) + shift, variance

    def joint(self, sites: Sites) -> tuple[Array, Array]:
        prior, scale = self._plain()
        before = cross_covariance(prior.kernel, sites, sites)

        def remaining(whitened: Array, from_trend: Array, scale: Array) -> tuple[Array, Array]:
            return conditioned_covariance(scale**2 * before, whitened, from_trend)

        return map_leading(remaining, *self._whiten(sites), scale)

    def drawn(self, key: PRNGKeyArray, request: DrawRequest) -> Draw:
        for_path, for_noise, for_trend = jax.random.split(key, 3)
        scale, rows = self._plain()[1], request.dataset.rows()
        path = PriorPath.drawn(for_path, request, scale)
        noise = request.dataset.noise_variance() / scale[None] ** 2
        size = jnp.concatenate([variances(request.model.kernel, s) for s in rows.sites])
        noise += self.jitter[None] * (size[:, None] + noise)
        seen = jnp.concatenate([path.at(sites) for sites in rows.sites]) / scale[None]
        seen += jnp.sqrt(noise) * jax.random.normal(for_noise, noise.shape, noise.dtype)
        residual = self.whitened_residual - map_leading(solve, self.factor, seen.T * self.observed)
        trend = self.trend
        if trend is not None and self.whitened_features is not None:
            change = trend.deviations(for_trend, 1)
            trend = trend.moved(change[..., 0])
            residual -= (self.whitened_features @ change)[..., 0]
        weights = map_leading(functools.partial(solve, transpose=True), self.factor, residual)
        # Without the factor, a draw takes O(n) memory.
        drawn = replace(self, weights=weights, trend=trend, factor=None)
        return Draw(drawn, path.only(request.term))

    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        # Rasmussen and Williams, 5.12.
        scale = self._plain()[1][None]
        precision = map_leading(_inverse_diagonal, self.factor)
        if self.trend is not None and self.whitened_features is not None:
            spread = self.whitened_features @ self.trend.root
            spread = map_leading(functools.partial(solve, transpose=True), self.factor, spread)
            rest = precision - jnp.sum(spread**2, axis=-1)
            # Nothing is left for a row that alone fixes one of the coefficients.
            precision = jnp.where(
                rest > jnp.finfo(rest.dtype).eps ** 0.75 * precision, rest, jnp.nan
            )
        return dataset.rows().values - scale * (self.weights / precision).T, scale**2 / precision.T

    def verify(self, dataset: Dataset) -> None:
        if self.trend is not None and np.isfinite(np.asarray(self.factor)[:, -1, -1]).all():
            self.trend.verify(dataset)
        self.prior._require_finite(self.log_evidence)
        misfit = np.asarray(self.misfit).max(axis=0)
        if misfit.max() > self._misfit_limit:
            rows = dataset.name_rows(np.sort(np.argsort(-misfit)[:2]).tolist())
            raise ValueError(
                f"No function under {self.prior.kernel!r} meets these observations to within "
                f"their noise: the closest misses {rows} by up to {misfit.max():.0%} of the size "
                "of y. Give a larger noise, or noise=None to learn it, or take a rougher kernel "
                "or a shorter lengthscale."
            )
