"""The Cholesky factor of a covariance, with the least jitter that works."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.core import lapack
from gpbasis.core.lapack import Square
from gpbasis.core.precision import exact_products
from gpbasis.core.tiled import Tiled


@eqx.filter_custom_jvp
def factorize(matrix: Tiled) -> tuple[Square, Float[Array, ""]]:
    """The Cholesky factor with the least jitter that works, and that jitter.

    Jitter is relative to each row's magnitude: first 0, then 10 ε, 100 ε and so on. A matrix that
    needs more than ∛ε is indefinite beyond rounding, and gets a factor of NaN.
    """
    epsilon = float(jnp.finfo(matrix.diagonal.dtype).eps)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        buffer, previous, _ = state
        jitter = jnp.where(previous < 0, 0, jnp.maximum(10 * previous, 10 * epsilon))
        factor = lapack.cholesky(matrix.write(buffer, jitter))
        # A pivot below the rounding error of its row is luck, and would amplify that error.
        return factor, jitter, jnp.all(jnp.diagonal(factor) ** 2 > epsilon * matrix.magnitude)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return ~state[2] & (10 * state[1] < epsilon ** (1 / 3))

    untried = matrix.blank(), jnp.array(-1, matrix.diagonal.dtype), jnp.array(False)
    return jax.lax.while_loop(unfinished, attempt, untried)[:2]


@factorize.def_jvp
def _factorize_jvp(primals: tuple[Tiled], tangents: tuple[Tiled]) -> tuple[Any, Any]:
    with exact_products():
        factor, jitter = factorize(*primals)
        jitter = jax.lax.stop_gradient(jitter)
        _, change = eqx.filter_jvp(lambda m: m.write(m.blank(), jitter), primals, tangents)
        return (factor, jitter), (lapack.factor_change(factor, change), jnp.zeros_like(jitter))
