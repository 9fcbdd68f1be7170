"""The log density of a Gaussian, with a gradient that never differentiates a factorisation."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpbasis.core import lapack
from gpbasis.core.component import moving_leaves
from gpbasis.core.grouping import in_groups
from gpbasis.core.jitter import factorize
from gpbasis.core.lapack import inverse, solve
from gpbasis.core.precision import exact_products
from gpbasis.core.streams import Chunk, Design, Stream
from gpbasis.core.tiled import Tiled
from gpbasis.core.weights import Prior, Weights, solve_weights


class Trend(eqx.Module):
    """Rows Hw of the mean, whose coefficients w are marginalised. H is 0 where not observed."""

    features: Float[Array, "n p"]
    flat: bool = eqx.field(static=True)


class Whitened(NamedTuple):
    log_density: Float[Array, ""]
    # L⁻¹ (r − H w), at the posterior mean of w.
    residual: Float[Array, " n"]
    # L⁻¹H, and the posterior of w.
    features: Float[Array, "n p"] | None
    weights: Weights | None


def whiten(
    factor: Array, residual: Array, observed: Array, features: Array | None, prior: Prior
) -> Whitened:
    """Whitening turns a trend into a weight-space problem (Rasmussen and Williams, 2.7)."""
    whitened = solve(factor, residual)
    terms = jnp.log(jnp.diagonal(factor)) + math.log(2 * math.pi) / 2
    if features is None:
        return Whitened(
            -jnp.sum(jnp.where(observed, terms + whitened**2 / 2, 0)), whitened, None, None
        )
    rows = solve(factor, features)
    stream = Stream(lambda r: Chunk(Design(rows.T), r), whitened[None], rows.shape[1])
    weights = solve_weights((stream,), prior)
    value = weights.log_volume - weights.misfit / 2 - jnp.sum(jnp.where(observed, terms, 0))
    value = jnp.where(weights.determined, value, jnp.nan)
    return Whitened(value, whitened - rows @ weights.mean, rows, weights)


def _whiten(factor: Array, residual: Array, observed: Array, trend: Trend | None) -> Whitened:
    if trend is None:
        return whiten(factor, residual, observed, None, Prior())
    return whiten(factor, residual, observed, trend.features, Prior(flat=trend.flat))


@eqx.filter_custom_jvp
def log_density(
    covariance: Tiled,
    residual: Float[Array, " n"],
    observed: Bool[Array, " n"],
    trend: Trend | None,
) -> Float[Array, ""]:
    """log N(r | Hw, K) over the observed rows, with w standard normal or flat, and marginalised.

    The other rows must be decoupled in K and 0 in r. With α = K⁻¹(r − Hw) at the best w, and
    UUᵀ = K⁻¹H Cov(w) HᵀK⁻¹, the differential in K is ½ ⟨ααᵀ + UUᵀ − K⁻¹, dK⟩.
    """

    def value(problem: Any) -> Array:
        return _whiten(factorize(problem[0])[0], *problem[1:]).log_density

    return in_groups(value, (covariance, residual, observed, trend), len(residual) ** 2)


@log_density.def_jvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    changes, rebuild = moving_leaves(tangents, tangents)

    def with_gradient(primals: Any) -> tuple[list[Array], Array]:
        zeros = [jnp.zeros(change.shape, change.dtype) for change in changes]
        return jax.grad(lambda c: _differential(primals, rebuild(c)), has_aux=True)(zeros)

    with exact_products():
        gradient, value = in_groups(with_gradient, primals, len(primals[1]) ** 2)
        return value, sum(map(jnp.vdot, gradient, changes), 0 * value)


def _differential(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The change of the log density, which is linear in `tangents`, and its value."""
    covariance, residual, observed, trend = primals
    covariance_change, residual_change, _, trend_change = tangents
    factor, jitter = factorize(covariance)
    value, whitened, features, weights = _whiten(factor, residual, observed, trend)
    alpha = solve(factor, whitened, transpose=True)
    low_rank, change = alpha[:, None], jnp.zeros_like(value)
    if residual_change is not None:
        change -= alpha @ residual_change
    if weights is not None and features is not None:
        spread = solve(factor, features @ weights.root, transpose=True)
        low_rank = jnp.c_[alpha, spread]
        if trend_change.features is not None:
            slope = jnp.outer(alpha, weights.mean) - spread @ weights.root.T
            change += jnp.vdot(slope, trend_change.features)
    if jax.tree.leaves(covariance_change):
        precision = inverse(factor, after=value + low_rank[0, 0] + low_rank[0, -1])
        change += _covariance_term(
            covariance, covariance_change, jitter, precision, low_rank, observed
        )
    return change, value


def _covariance_term(
    covariance: Tiled,
    change: Tiled,
    jitter: Array,
    precision: Array,
    low_rank: Array,
    observed: Array,
) -> Array:
    """½ ⟨AAᵀ − K⁻¹, dK⟩ for A = `low_rank`, in which each entry below the diagonal counts twice."""

    def weights(corner: tuple[Array, Array], shape: tuple[int, int]) -> Array:
        down, across = map(functools.partial(jax.lax.dynamic_slice_in_dim, low_rank), corner, shape)
        product = down * across.T if low_rank.shape[1] == 1 else down @ across.T
        return product - jax.lax.dynamic_slice(precision, corner, shape)

    pairs = zip(covariance.panels, change.panels, strict=True)
    total: Any = sum(panel.directional_derivative(moved, weights) for panel, moved in pairs)
    _, diagonal = eqx.filter_jvp(lambda k: k.jittered_diagonal(jitter), (covariance,), (change,))
    if diagonal is None:
        return total
    on_diagonal = jnp.sum(low_rank**2, axis=1) - jnp.diagonal(precision)
    return total + jnp.where(observed, on_diagonal, 0) @ diagonal / 2


def log_density_hessian(
    at: Callable[[Array], tuple[Tiled, Array, Array]], z: Float[Array, " p"]
) -> Float[Array, "p p"]:
    """The Hessian of `log_density(*at(z), None)`, in n³ flops and n² memory for each entry of z.

    With Sᵢ = L⁻¹ ∂ᵢK L⁻ᵀ and vᵢ = L⁻¹(∂ᵢK α − ∂ᵢr), it is ½ tr(SᵢSⱼ) − vᵢ · vⱼ, plus what the
    second derivatives of K and r contribute under the weights of the gradient.
    """
    covariance, residual, observed = at(z)
    factor, jitter = factorize(covariance)
    whitened = solve(factor, residual)
    alpha = solve(factor, whitened, transpose=True)

    def dense(z: Array) -> tuple[Array, Array]:
        covariance, residual, _ = at(z)
        return covariance.write(covariance.blank(), jitter), residual

    def first_order(direction: Array) -> tuple[Array, Array, Array]:
        matrix, moved = jax.jvp(dense, (z,), (direction,))[1]
        lower = jnp.tril(lapack.whiten_symmetric(factor, matrix))
        diagonal = jnp.diagonal(lower)
        pulled = lower @ whitened + whitened @ lower - diagonal * whitened
        return lower.ravel(), diagonal, pulled - solve(factor, moved)

    lower, diagonal, v = jax.lax.map(first_order, jnp.eye(len(z), dtype=z.dtype))
    weights = jitter, inverse(factor, after=v[0, 0]), alpha, observed
    second_order = jax.hessian(lambda z: _under_fixed_weights(at(z)[:2], weights))(z)
    return lower @ lower.T - diagonal @ diagonal.T / 2 - v @ v.T + second_order


@eqx.filter_custom_jvp
def _under_fixed_weights(moving: tuple[Tiled, Array], weights: tuple[Array, ...]) -> Array:
    """A function with the gradient of `log_density`, were α and K⁻¹ to stay as they are."""
    return jnp.zeros((), moving[1].dtype)


@_under_fixed_weights.def_jvp
def _under_fixed_weights_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (covariance, _), (jitter, precision, alpha, observed) = primals
    covariance_change, residual_change = tangents[0]
    with exact_products():
        zero = _under_fixed_weights(*primals)
        change = zero if residual_change is None else -alpha @ residual_change
        if jax.tree.leaves(covariance_change):
            change += _covariance_term(
                covariance, covariance_change, jitter, precision, alpha[:, None], observed
            )
        return zero, change
