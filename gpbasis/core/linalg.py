"""Differentiable Cholesky factors, solves and inverses, of which only lower triangles count."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.core import lapack
from gpbasis.core.lapack import Square, symmetric
from gpbasis.core.tiled import Tiled

# JAX traces a derivative rule on demand, which can be after the boundary has been left.
exact_products = functools.partial(jax.default_matmul_precision, "highest")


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
        half = lapack.native_solve(factor, symmetric(change), False)
        whitened = lapack.native_solve(factor, half.T, False)
        lower = (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2
        return (factor, jitter), (jnp.tril(factor) @ lower, jnp.zeros_like(jitter))


@eqx.filter_custom_jvp
def solve(factor: Square, right: Array, *, transpose: bool = False) -> Array:
    """L⁻¹B or L⁻ᵀB, for a vector or matrix B."""
    return lapack.solve(factor, right, transpose)


@solve.def_jvp
def _solve_jvp(primals: Any, tangents: Any, *, transpose: bool = False) -> tuple[Array, Array]:
    (factor, right), (factor_change, change) = primals, tangents
    with exact_products():
        solved = solve(factor, right, transpose=transpose)
        if factor_change is not None:
            lower = jnp.tril(factor_change)
            moved = (lower.T if transpose else lower) @ solved
            change = -moved if change is None else change - moved
        return solved, lapack.native_solve(factor, change, transpose)


@jax.custom_jvp
def inverse(factor: Square, after: Array) -> Square:
    """(LLᵀ)⁻¹. It overwrites L if nothing reads L once `after` is known."""
    return lapack.inverse(factor, after)


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    with exact_products():
        result = inverse(*primals)
        full = symmetric(result)
        half = lapack.native_solve(primals[0], jnp.tril(tangents[0]).T @ full, True)
        return result, -(half + half.T)
