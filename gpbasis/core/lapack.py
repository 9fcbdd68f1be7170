"""Triangular routines: SciPy's LAPACK in place on the CPU, and XLA's own elsewhere.

XLA has no inverse from a Cholesky factor, and on the CPU it transposes a matrix before and after
each LAPACK call. Only the lower triangle of a factor or symmetric matrix means anything here.

The routines are one JAX primitive, and not a `custom_jvp`, because JAX drops custom rules from a
loop that it has linearised, and would then meet a call that it cannot differentiate.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Square = Float[Array, "n n"]

# Below this order a call into Python saves little, and makes a batch's threads wait on each other.
_SMALLEST_ON_HOST = 129


def cholesky(matrix: Square) -> Square:
    """The lower factor, with NaN on its diagonal if the matrix is not positive definite."""
    return _primitive.bind(matrix, routine=_CHOLESKY)


def solve(factor: Square, right: Array, transpose: bool) -> Array:
    """L⁻¹B or L⁻ᵀB, for a vector or matrix B."""
    return _primitive.bind(right, factor, routine=_SOLVE_TRANSPOSED if transpose else _SOLVE)


def inverse(factor: Square, after: Array) -> Square:
    """(LLᵀ)⁻¹. Waiting for `after`, the last use of L, lets the result take L's memory."""
    return _primitive.bind(factor, after, routine=_INVERSE)


def whiten_symmetric(factor: Square, matrix: Square) -> Square:
    """L⁻¹ A L⁻ᵀ for a symmetric A."""
    return _primitive.bind(matrix, factor, routine=_WHITEN)


def symmetric(lower: Square) -> Square:
    return jnp.tril(lower) + jnp.tril(lower, -1).mT


def native_solve(factor: Array, right: Array, transpose: bool) -> Array:
    return jax.lax.linalg.triangular_solve(
        factor, right, left_side=True, lower=True, transpose_a=transpose
    )


def _native_inverse(factor: Square, _after: Array) -> Square:
    half = native_solve(factor, jnp.eye(len(factor), dtype=factor.dtype), False)
    return jnp.matmul(half.T, half, precision="highest")


def _fortran(buffer: Any) -> np.ndarray:
    """A row-major buffer as LAPACK reads it: transposed, so lower triangles become upper."""
    return np.asarray(buffer).T


def _routine(name: str, array: np.ndarray) -> Any:
    return scipy.linalg.get_lapack_funcs(name, (array,))


def _each(buffer: Any) -> np.ndarray:
    """The matrices of a stack, or the one, as `_fortran` gives them."""
    matrices = np.asarray(buffer)
    return matrices.reshape(-1, *matrices.shape[-2:]).mT


def _potrf(_context: Any, result: Any, _matrix: Any) -> None:
    potrf = _routine("potrf", uppers := _each(result))
    for upper in uppers:
        if potrf(upper, overwrite_a=True, clean=False)[1]:
            np.fill_diagonal(upper, np.nan)


def _potri(_context: Any, result: Any, _factor: Any, _after: Any) -> None:
    potri = _routine("potri", uppers := _each(result))
    for upper in uppers:
        potri(upper, overwrite_c=True)


def _sygst(_context: Any, result: Any, _matrix: Any, factor: Any) -> None:
    upper = _fortran(result)
    _routine("sygst", upper)(upper, _fortran(factor), overwrite_a=True)


def _solve(_context: Any, result: Any, _right: Any, factor: Any, transpose: bool = False) -> None:
    right, upper = _fortran(result), _fortran(factor)
    trsm, trsv = scipy.linalg.get_blas_funcs(("trsm", "trsv"), (upper,))
    if right.size == len(upper):
        trsv(upper, right.reshape(-1), trans=not transpose, overwrite_x=True)
    else:
        trsm(1.0, upper, right, side=1, trans_a=transpose, overwrite_b=True)


def _solve_transposed(context: Any, result: Any, right: Any, factor: Any) -> None:
    _solve(context, result, right, factor, transpose=True)


class _Routine(NamedTuple):
    """Two ways to compute a result that replaces the first operand."""

    host: Callable[..., None]
    native: Callable[..., Array]


_CHOLESKY = _Routine(_potrf, lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False))
_SOLVE = _Routine(_solve, lambda b, lower: native_solve(lower, b, False))
_SOLVE_TRANSPOSED = _Routine(_solve_transposed, lambda b, lower: native_solve(lower, b, True))
_INVERSE = _Routine(_potri, _native_inverse)
_WHITEN = _Routine(
    _sygst, lambda a, lower: native_solve(lower, native_solve(lower, symmetric(a), False).T, False)
)


def _suits_host(first: Any) -> bool:
    return first.shape[-2:][0] >= _SMALLEST_ON_HOST and first.size > 0


def _is_stack(operands: Any) -> bool:
    """Under `vmap`, factors and inverses keep their members along a leading axis."""
    return operands[0].ndim == 3


def _anywhere(*operands: Array, routine: _Routine) -> Array:
    return (jax.vmap(routine.native) if _is_stack(operands) else routine.native)(*operands)


def _on_cpu(*operands: Array, routine: _Routine) -> Array:
    first = operands[0]
    if not _suits_host(first):
        return _anywhere(*operands, routine=routine)
    result = jax.ShapeDtypeStruct(first.shape, first.dtype)
    return buffer_callback(routine.host, result, input_output_aliases={0: 0})(*operands)


def _jvp(primals: Any, tangents: Any, *, routine: _Routine) -> tuple[Array, Array]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if routine is _CHOLESKY:
        tangents = [symmetric(tangents[0])]
    return jax.jvp(functools.partial(_anywhere, routine=routine), list(primals), tangents)


def _batched(operands: Any, axes: Any, *, routine: _Routine) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    count = next(a.shape[axis] for a, axis in pairs if axis is not None)
    if routine in (_CHOLESKY, _INVERSE):
        leading = [
            jnp.broadcast_to(a, (count, *a.shape)) if k is None else jnp.moveaxis(a, k, 0)
            for a, k in pairs
        ]
        flat = [a.reshape(-1, *a.shape[2:]) if leading[0].ndim == 4 else a for a in leading]
        return _primitive.bind(*flat, routine=routine).reshape(leading[0].shape), 0

    def member(index: Array) -> list[Array]:
        return [
            a if k is None else jax.lax.dynamic_index_in_dim(a, index, k, False) for a, k in pairs
        ]

    # One factor with many right-hand sides is one solve, and a GPU takes a whole batch at once.
    first = jax.eval_shape(member, np.int32(0))[0]
    if axes[1] is None or not _suits_host(first) or jax.default_backend() != "cpu":
        return jax.vmap(routine.native, axes)(*operands), 0
    return jax.lax.map(lambda i: _primitive.bind(*member(i), routine=routine), jnp.arange(count)), 0


_primitive = Primitive("gpbasis_lapack")
_primitive.def_abstract_eval(lambda first, *_, routine: first.update(weak_type=False))
_primitive.def_impl(jax.jit(_primitive.bind, static_argnames="routine"))
mlir.register_lowering(_primitive, mlir.lower_fun(_anywhere, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), "cpu")
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batched
