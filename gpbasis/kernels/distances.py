"""Scaled squared distances between two sets of points."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.core.linalg import exact_products

_MOST_UNROLLED = 16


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
    differences = _differences(X, X2, rate)
    change = jnp.zeros_like(squares)
    if X_change is not None:
        change += jnp.sum(differences * (X_change * rate[None])[:, :, None], axis=1)
    if X2_change is not None:
        change -= jnp.sum(differences * (X2_change * rate[None]).T[None], axis=1)
    if rate_change is not None:
        stretch = rate_change / rate
        if by_products:
            change += _stretched_by_products(X, X2, rate, stretch, squares)
        else:
            change += jnp.sum(differences**2 * stretch[None, :, None], axis=1)
    return squares, 2 * change


def _stretched_by_products(
    X: Array, X2: Array, rate: Array, stretch: Array, squares: Array
) -> Array:
    """Σₖ stretchₖ (aₖ − bₖ)² as one matrix product. Only float64 has the digits to spare."""
    center = jnp.mean(X, axis=0, keepdims=True)
    a, b = (X - center) * rate[None], (X2 - center) * rate[None]
    with exact_products():
        left = jnp.concatenate(
            [-2 * a * stretch[None], (a**2 @ stretch)[:, None], jnp.tile(stretch, (len(a), 1))], 1
        )
        total = left @ jnp.concatenate([b, jnp.ones((len(b), 1)), b**2], axis=1).T
    # For coincident points the product leaves only rounding, which grows as lengthscales shrink.
    rounding = 16 * jnp.finfo(a.dtype).eps * jnp.sum(a**2, axis=1, keepdims=True)
    return jnp.where(squares > rounding, total, 0)
