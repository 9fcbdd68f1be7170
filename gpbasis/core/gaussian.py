"""The log density of a Gaussian, with a gradient that never differentiates a factorisation."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpbasis.core.linalg import exact_products, factorize, inverse, solve
from gpbasis.core.tiled import Tiled


def whitened_log_density(
    factor: Float[Array, "n n"], whitened: Float[Array, " n"], observed: Bool[Array, " n"]
) -> Float[Array, ""]:
    terms = jnp.log(jnp.diagonal(factor)) + (whitened**2 + math.log(2 * math.pi)) / 2
    return -jnp.sum(jnp.where(observed, terms, 0))


@eqx.filter_custom_jvp
def log_density(
    covariance: Tiled, residual: Float[Array, " n"], observed: Bool[Array, " n"]
) -> Float[Array, ""]:
    """log N(r | 0, K) over the observed rows. The others must be decoupled in K and 0 in r.

    With α = K⁻¹r, the differential is ½ ⟨ααᵀ − K⁻¹, dK⟩ − αᵀdr (Rasmussen and Williams, 5.9).
    """
    factor, _ = factorize(covariance)
    return whitened_log_density(factor, solve(factor, residual), observed)


@log_density.def_jvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (covariance, residual, observed), (covariance_change, residual_change, _) = primals, tangents
    with exact_products():
        factor, jitter = factorize(covariance)
        whitened = solve(factor, residual)
        value = whitened_log_density(factor, whitened, observed)
        alpha = solve(factor, whitened, transpose=True)
        change = jnp.zeros_like(value)
        if residual_change is not None:
            change -= alpha @ residual_change
        if jax.tree.leaves(covariance_change):
            precision = inverse(factor, after=value + alpha[0])
            change += _covariance_term(
                covariance, covariance_change, jitter, precision, alpha, observed
            )
        return value, change


def _covariance_term(
    covariance: Tiled, change: Tiled, jitter: Array, precision: Array, alpha: Array, observed: Array
) -> Array:
    """½ ⟨ααᵀ − K⁻¹, dK⟩, in which each entry below the diagonal counts twice."""

    def weights(corner: tuple[Array, Array], shape: tuple[int, int]) -> Array:
        down, across = map(lambda at, n: jax.lax.dynamic_slice(alpha, [at], [n]), corner, shape)
        return jnp.outer(down, across) - jax.lax.dynamic_slice(precision, corner, shape)

    pairs = zip(covariance.panels, change.panels, strict=True)
    total: Any = sum(panel.directional_derivative(moved, weights) for panel, moved in pairs)
    _, diagonal = eqx.filter_jvp(lambda k: k.jittered_diagonal(jitter), (covariance,), (change,))
    if diagonal is None:
        return total
    return total + jnp.where(observed, alpha**2 - jnp.diagonal(precision), 0) @ diagonal / 2
