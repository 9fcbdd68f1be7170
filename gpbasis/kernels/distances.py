"""Scaled squared distances between two sets of points."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.core.precision import exact_products

_MOST_UNROLLED = 48


def squared_distances(
    X: Float[Array, "n d"], X2: Float[Array, "m d"], lengthscale: Array, *, smooth: bool
) -> Float[Array, "n m"]:
    """Σₖ ((xₖ − x′ₖ) / lₖ)², from differences, so that a far origin costs no digits.

    `smooth` promises that the caller's slope in r² is bounded, which allows a faster derivative.
    """
    rate = jnp.broadcast_to(1 / lengthscale, X.shape[1:])
    by_products = smooth and X.dtype == jnp.float64 and len(rate) > 2
    return _squared_distances(X, X2, rate, by_products=by_products)


def _differences(X: Array, X2: Array, rate: Array) -> Float[Array, "n d m"]:
    # With the long axis last, XLA vectorises the sum over inputs for any d.
    return (X[:, :, None] - X2.T[None]) * rate[None, :, None]


@eqx.filter_custom_jvp
def _squared_distances(X: Array, X2: Array, rate: Array, *, by_products: bool) -> Array:
    if len(rate) > _MOST_UNROLLED:
        return jnp.sum(_differences(X, X2, rate) ** 2, axis=1)
    # Written out, the sum fuses with what follows it. The barrier keeps each column contiguous.
    columns, columns2 = jax.lax.optimization_barrier((X.T, X2.T))
    terms = [((columns[k][:, None] - columns2[k][None]) * rate[k]) ** 2 for k in range(len(rate))]
    return functools.reduce(jnp.add, terms)


@_squared_distances.def_jvp
def _squared_distances_jvp(
    primals: Any, tangents: Any, *, by_products: bool
) -> tuple[Array, Array]:
    (X, X2, rate), (X_change, X2_change, rate_change) = primals, tangents
    squares = _squared_distances(X, X2, rate, by_products=by_products)
    if by_products:
        return squares, 2 * _change_by_products(X, X2, rate, tangents, squares)
    differences = _differences(X, X2, rate)
    change = jnp.zeros_like(squares)
    if X_change is not None:
        change += jnp.sum(differences * (X_change * rate[None])[:, :, None], axis=1)
    if X2_change is not None:
        change -= jnp.sum(differences * (X2_change * rate[None]).T[None], axis=1)
    if rate_change is not None:
        change += jnp.sum(differences**2 * (rate_change / rate)[None, :, None], axis=1)
    return squares, 2 * change


def _change_by_products(X: Array, X2: Array, rate: Array, tangents: Any, squares: Array) -> Array:
    """Σₖ (aₖ − bₖ)(daₖ − dbₖ) by matrix products. Only float64 has the digits to spare."""
    (X_change, X2_change, rate_change), center = tangents, jnp.mean(X, axis=0, keepdims=True)
    a, b = (X - center) * rate[None], (X2 - center) * rate[None]
    total = jnp.zeros_like(squares)
    with exact_products():
        if rate_change is not None:
            stretch = jnp.broadcast_to(rate_change / rate, a.shape)
            left = jnp.c_[jnp.sum(a**2 * stretch, axis=1), -2 * a * stretch, stretch]
            # For coincident points this leaves only rounding, which grows as lengthscales shrink.
            rounding = 16 * jnp.finfo(a.dtype).eps * jnp.sum(a**2, axis=1, keepdims=True)
            total += jnp.where(squares > rounding, left @ jnp.c_[jnp.ones(len(b)), b, b**2].T, 0)
        if X_change is not None:
            total += jnp.inner(*_pulls(a, X_change * rate[None], b))
        if X2_change is not None:
            total += jnp.inner(*_pulls(b, X2_change * rate[None], a)[::-1])
    return total


def _pulls(points: Array, change: Array, others: Array) -> tuple[Array, Array]:
    """Rows whose inner products are (point − other) · change."""
    return jnp.c_[jnp.sum(points * change, axis=1), -change], jnp.c_[jnp.ones(len(others)), others]
