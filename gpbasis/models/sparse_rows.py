"""One output of a sparse GP as rows of the weight-space solve."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.bases.base import dense_design
from gpbasis.core.streams import Chunk, Design, Stream
from gpbasis.core.weights import Prior
from gpbasis.kernels.functionals import cross_covariance, variances
from gpbasis.models.expansion import stream_over
from gpbasis.models.sparse_solution import Summary
from gpbasis.operators.sites import Sites


class SparseRows(NamedTuple):
    """The design is [V; H], where H is that of a basis mean, whitened by its `prior`."""

    model: Any
    summary: Summary
    scale: Array
    prior: Prior
    # Each group's sites, with its rows' residuals, noise variances and mask.
    groups: tuple[Any, ...]

    @property
    def _trend_size(self) -> int:
        trend = self.model._trend
        return 0 if trend is None else trend.basis._size(self.groups[0][0].inputs)

    @property
    def flat_tail(self) -> int:
        return self.prior.flat * self._trend_size

    def streams(self, *, whitened: bool = True) -> tuple[Stream, ...]:
        """Rows that are not `whitened` have K_uf for V, and count the whole variance as missed."""
        size, chunk = self.model.count + self._trend_size, functools.partial(self._chunk, whitened)
        return tuple(
            stream_over(sites, per_row, chunk, size, size * sites.evaluations)
            for sites, *per_row in self.groups
        )

    def _chunk(
        self, whitened: bool, sites: Sites, residual: Array, noise: Array, seen: Array
    ) -> Chunk:
        model, summary, prior = self.model, self.summary, self.prior
        if whitened:
            design, variance, missed = summary.features(model.kernel, sites)
        else:
            design = cross_covariance(model.kernel, Sites(summary.points), sites)
            variance = missed = variances(model.kernel, sites)
        design, missed = self.scale * design, self.scale**2 * missed
        floor = summary.jitter * jnp.where(variance > 0, variance, jnp.max(variance))
        noise = jnp.maximum(noise, self.scale**2 * floor)
        if not model._is_variational:
            noise, missed = noise + missed, 0 * missed
        if model._trend is not None:
            trend = dense_design(model._trend.basis, sites)
            residual -= 0 if prior.mean is None else prior.mean @ trend
            design = jnp.concatenate(
                [design, trend if prior.root is None else prior.root.T @ trend]
            )
        weight = jnp.where(seen, jax.lax.rsqrt(noise), 0)
        tally = -jnp.sum(jnp.log(2 * math.pi * noise) + missed / noise, where=seen) / 2
        return Chunk(Design(design).scaled(weight), residual * weight, tally)
