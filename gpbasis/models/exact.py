"""The exact Gaussian process (Rasmussen and Williams, chapter 2)."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpbasis.core.component import replace
from gpbasis.core.gaussian import log_density, whitened_log_density
from gpbasis.core.linalg import factorize, inverse, solve, symmetric
from gpbasis.core.memory import require_memory
from gpbasis.core.streaming import map_leading
from gpbasis.core.tiled import Band, Panel, Tiled
from gpbasis.core.trees import resolve
from gpbasis.data.dataset import Dataset
from gpbasis.kernels.base import Kernel, block, diagonal, term_of
from gpbasis.models.process import Process
from gpbasis.models.solution import PerOutput, Points, Solution


class GP(Process):
    """f ~ GP(mean, kernel), solved exactly in O(n³) time and O(n²) memory.

    Args:
        kernel: The prior covariance.
        mean: `None` for the average of the observed values, a number, a `Real` to learn one, or
            a function of one point.

    >>> import gpbasis as gb
    >>> model = GP(gb.kernels.RBF(1.0, 1.0), mean=0.0)
    >>> posterior = model.condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.1))
    >>> round(float(posterior(0.0)), 5)
    1.98439
    """

    __init__ = Process.__init__

    def _check(self, dataset: Dataset) -> None:
        super()._check(dataset)
        matrices = 1 + dataset.used.shape[1]
        require_memory(
            matrices * dataset.size**2 * dataset.dtype.itemsize,
            f"An exact GP on {dataset.size:,} rows",
            "Use a sparse approximation such as FITC, or fewer rows.",
        )

    def _per_output(self, dataset: Dataset) -> tuple[Points, Array, tuple[Array, Array, Array]]:
        """The points, the log-Jacobian of scaling every output to the kernel's size, and for
        each output its scaled residual, scaled noise variance and mask."""
        points, values, observed = dataset.rows()
        scale = self._output_scales(points.dtype)[None]
        residual = jnp.where(observed, values - self._mean_at(points), 0) / scale
        log_jacobian = -jnp.sum(jnp.where(observed, jnp.log(scale), 0))
        return (
            points,
            log_jacobian,
            (residual.T, (dataset.noise_variance() / scale**2).T, observed.T),
        )

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        points, log_jacobian, outputs = self._per_output(dataset)

        def evidence(residual: Array, noise: Array, observed: Array) -> Array:
            return log_density(
                _covariance(self.kernel, points, noise, observed), residual, observed
            )

        return log_jacobian + jnp.sum(map_leading(evidence, *outputs))

    def _solve(self, dataset: Dataset) -> "ExactSolution":
        plain, dataset = resolve((self, dataset), dataset.dtype)
        points, log_jacobian, outputs = plain._per_output(dataset)

        def solve_output(residual: Array, noise: Array, observed: Array) -> tuple[Array, ...]:
            covariance = _covariance(plain.kernel, points, noise, observed)
            factor, jitter = factorize(covariance)
            whitened = solve(factor, residual)
            weights = solve(factor, whitened, transpose=True)
            evidence = whitened_log_density(factor, whitened, observed)
            slack = (covariance.jittered_diagonal(jitter) - covariance.diagonal) * weights
            misfit = jnp.abs(slack) / jnp.maximum(jnp.max(jnp.abs(residual)), 1e-30)
            return factor, whitened, weights, misfit, jitter, evidence

        factor, whitened, weights, misfit, jitter, evidence = map_leading(solve_output, *outputs)
        return ExactSolution(
            log_evidence=log_jacobian + jnp.sum(evidence),
            jitter=jitter,
            prior=self,
            points=points,
            observed=outputs[2],
            factor=factor,
            whitened_residual=whitened,
            weights=weights,
            misfit=misfit,
        )


def _covariance(kernel: Kernel, points: Points, noise: Array, observed: Array) -> Tiled:
    """K + noise, in which a row that was not observed is independent of all others."""
    band = Band(0, len(points))

    def tile(i: Array, j: Array) -> Array:
        (X, seen), (X2, seen2) = (band.take((points, observed), index) for index in (i, j))
        return jnp.where(seen[:, None] & seen2[None], block(kernel, X, X2), 0)

    variance = jnp.where(observed, diagonal(kernel, points) + noise, 1)
    return Tiled((Panel(tile, band, band),), variance, jnp.where(observed, variance, 0))


class ExactSolution(Solution):
    """For each output: L with LLᵀ = K + noise, L⁻¹r for r = y − mean, and the weights L⁻ᵀL⁻¹r."""

    prior: GP
    points: Float[Array, "n d"]
    observed: Bool[Array, "q n"]
    factor: Float[Array, "q n n"]
    whitened_residual: Float[Array, "q n"]
    weights: Float[Array, "q n"]
    # How far jitter moved the fit from each row, as a fraction of the largest residual.
    misfit: Float[Array, "q n"]

    @property
    def width(self) -> int:
        return len(self.points)

    def _plain(self) -> tuple[GP, Float[Array, " q"]]:
        prior = resolve(self.prior, self.points.dtype)
        return prior, prior._output_scales(self.points.dtype)

    def _whiten(self, cross_covariance: Array) -> Float[Array, "q n m"]:
        def whiten(factor: Array, observed: Array) -> Array:
            return solve(factor, jnp.where(observed[:, None], cross_covariance, 0))

        return map_leading(whiten, self.factor, self.observed)

    def mean(self, points: Points) -> PerOutput:
        prior, scale = self._plain()
        shift = self.weights @ block(prior.kernel, self.points, points)
        return prior._mean_at(points) + shift.T * scale[None]

    def marginals(self, points: Points) -> tuple[PerOutput, PerOutput]:
        prior, scale = self._plain()
        # Taking the mean from here too lets the solve overwrite the cross-covariance.
        whitened = self._whiten(block(prior.kernel, self.points, points))
        shift = jnp.einsum("qn,qnm->mq", self.whitened_residual, whitened)
        explained = jnp.einsum("qnm,qnm->mq", whitened, whitened)
        variance = jnp.maximum(diagonal(prior.kernel, points)[:, None] - explained, 0)
        return prior._mean_at(points) + shift * scale[None], variance * scale[None] ** 2

    def joint(self, points: Points) -> tuple[Array, Array]:
        prior, scale = self._plain()
        whitened = self._whiten(block(prior.kernel, self.points, points))
        before = block(prior.kernel, points, points)

        def remaining(whitened: Array) -> Array:
            after = symmetric(before - whitened.T @ whitened)
            return jnp.where(jnp.eye(len(points), dtype=bool), jnp.maximum(after, 0), after)

        covariance = map_leading(remaining, whitened) * scale[:, None, None] ** 2
        return covariance, jnp.diagonal(before)[None] * scale[:, None] ** 2

    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        # Rasmussen and Williams, 5.12.
        scale = self._plain()[1][None]
        precision = map_leading(lambda f: jnp.diagonal(inverse(f, after=f[0, 0])), self.factor).T
        return dataset.rows().values - scale * self.weights.T / precision, scale**2 / precision

    def component(self, index: int) -> Self:
        kernel = term_of(self.prior.kernel, index)
        prior = replace(self.prior, kernel=kernel, mean=np.zeros((), self.points.dtype))
        return replace(self, prior=prior)

    def verify(self, dataset: Dataset) -> None:
        misfit = np.asarray(self.misfit).max(axis=0)
        if misfit.max() > max(1e-2, 300 * np.finfo(misfit.dtype).eps ** 0.5):
            worst = np.sort(np.argsort(-misfit)[:2])
            rows = worst if dataset.kept is None else np.asarray(dataset.kept)[worst]
            raise ValueError(
                f"No function under {self.prior.kernel!r} meets these observations to within "
                f"their noise: the closest misses {dataset.name_rows(rows.tolist())} by up to "
                f"{misfit.max():.0%} of the size of y. Give a larger noise, or noise=None to "
                "learn it, or take a rougher kernel or a shorter lengthscale."
            )
