"""Triangular routines: SciPy's LAPACK in place on the CPU, and XLA's own elsewhere.

XLA has no inverse from a Cholesky factor, and on the CPU it transposes a matrix before and after
each LAPACK call. Only the lower triangle of a factor or symmetric matrix means anything here.
Nothing in this file is differentiable: `linalg` adds the rules.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float

# Below this order a call into Python costs more than it saves.
_SMALLEST_ON_HOST = 100


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor, with NaN on its diagonal if the matrix is not positive definite."""
    return _dispatch(
        len(matrix), _potrf, lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False), matrix
    )


def solve(factor: Float[Array, "n n"], right: Array, transpose: bool) -> Array:
    """L⁻¹B or L⁻ᵀB, for a vector or matrix B."""
    return _dispatch(
        len(factor),
        _solve_transposed if transpose else _solve,
        lambda b, lower: native_solve(lower, b, transpose),
        right,
        factor,
    )


def inverse(factor: Float[Array, "n n"], after: Array) -> Float[Array, "n n"]:
    """(LLᵀ)⁻¹. Waiting for `after`, the last use of L, lets the result take L's memory."""

    def native(lower: Array, _: Array) -> Array:
        half = native_solve(lower, jnp.eye(len(lower), dtype=lower.dtype), False)
        return half.T @ half

    return _dispatch(len(factor), _potri, native, factor, after)


def native_solve(factor: Array, right: Array, transpose: bool) -> Array:
    return jax.lax.linalg.triangular_solve(
        factor, right, left_side=True, lower=True, transpose_a=transpose
    )


def _dispatch(
    order: int, host: Callable[..., None], native: Callable[..., Array], *operands: Array
) -> Array:
    """Run a routine whose result replaces its first operand."""
    if order < _SMALLEST_ON_HOST or operands[0].size == 0:
        return native(*operands)
    result = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    in_place = buffer_callback(host, result, input_output_aliases={0: 0}, vmap_method="sequential")
    return jax.lax.platform_dependent(*operands, cpu=in_place, default=native)


def _fortran(buffer: Any) -> np.ndarray:
    """A row-major buffer as LAPACK reads it: transposed, so lower triangles become upper."""
    return np.asarray(buffer).T


def _routine(name: str, array: np.ndarray) -> Any:
    return scipy.linalg.get_lapack_funcs(name, (array,))


def _potrf(_context: Any, result: Any, _matrix: Any) -> None:
    upper = _fortran(result)
    if _routine("potrf", upper)(upper, overwrite_a=True, clean=False)[1]:
        np.fill_diagonal(upper, np.nan)


def _potri(_context: Any, result: Any, _factor: Any, _after: Any) -> None:
    upper = _fortran(result)
    _routine("potri", upper)(upper, overwrite_c=True)


def _solve(_context: Any, result: Any, _right: Any, factor: Any, transpose: bool = False) -> None:
    right, upper = _fortran(result), _fortran(factor)
    trsm, trsv = scipy.linalg.get_blas_funcs(("trsm", "trsv"), (upper,))
    if right.ndim == 1:
        trsv(upper, right, trans=not transpose, overwrite_x=True)
    else:
        trsm(1.0, upper, right, side=1, trans_a=transpose, overwrite_b=True)


def _solve_transposed(context: Any, result: Any, right: Any, factor: Any) -> None:
    _solve(context, result, right, factor, transpose=True)
