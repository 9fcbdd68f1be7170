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
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from gpbasis.core import in_place
from gpbasis.core.precision import exact_products

Square = Float[Array, "n n"]

# Below this order a call into Python saves little, and makes a batch's threads wait on each other.
_SMALLEST_ON_HOST = 129


def cholesky(matrix: Square) -> Square:
    """The lower factor, with NaN on its diagonal if the matrix is not positive definite."""
    return _primitive.bind(matrix, routine=_CHOLESKY)


def solve(factor: Square, right: Array, transpose: bool = False) -> Array:
    """L⁻¹B or L⁻ᵀB, for a vector or matrix B."""
    return _primitive.bind(right, factor, routine=_SOLVES[transpose])


def inverse(factor: Square, after: Array) -> Square:
    """(LLᵀ)⁻¹. Waiting for `after`, the last use of L, lets the result take L's memory."""
    return _primitive.bind(factor, after, routine=_INVERSE)


def triangular_inverse(factor: Square) -> Square:
    """L⁻¹, with zeros above its diagonal."""
    return _primitive.bind(jnp.tril(factor), routine=_TRIANGULAR_INVERSE)


def whiten_symmetric(factor: Square, matrix: Square) -> Square:
    """L⁻¹ A L⁻ᵀ for a symmetric A."""
    return _primitive.bind(matrix, factor, routine=_WHITEN)


def less_gram(matrix: Square, rows: Float[Array, "k n"]) -> Square:
    """A − BᵀB for a symmetric A."""
    return _primitive.bind(matrix, rows, routine=_LESS_GRAM)


def symmetric(lower: Square) -> Square:
    return jnp.tril(lower) + jnp.tril(lower, -1).mT


def _native_solve(transpose: bool, right: Array, factor: Square) -> Array:
    return jax.lax.linalg.triangular_solve(
        factor, right, left_side=True, lower=True, transpose_a=transpose
    )


def _native_triangular_inverse(factor: Square) -> Square:
    return _native_solve(False, jnp.eye(len(factor), dtype=factor.dtype), factor)


def _native_inverse(factor: Square, _after: Array) -> Square:
    half = _native_triangular_inverse(factor)
    return jnp.matmul(half.T, half, precision="highest")


def _native_whiten(matrix: Square, factor: Square) -> Square:
    return _native_solve(False, _native_solve(False, symmetric(matrix), factor).T, factor)


def factor_change(factor: Square, change: Square) -> Square:
    """dL, for a `change` of LLᵀ."""
    whitened = _native_whiten(change, factor)
    return jnp.tril(factor) @ ((jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2)


def _solve_change(transpose: bool, solved: Array, operands: Any, changes: Any) -> Array:
    change, of_factor = changes
    if of_factor is not None:
        lower = jnp.tril(of_factor)
        moved = (lower.T if transpose else lower) @ solved
        change = -moved if change is None else change - moved
    return _native_solve(transpose, change, operands[1])


def _inverse_change(result: Square, operands: Any, changes: Any) -> Square:
    if changes[0] is None:
        return jnp.zeros_like(result)
    half = _native_solve(True, jnp.tril(changes[0]).T @ symmetric(result), operands[0])
    return -(half + half.T)


def _whiten_change(result: Square, operands: Any, changes: Any) -> Square:
    changes = [jnp.zeros_like(result) if change is None else change for change in changes]
    return jax.jvp(_native_whiten, list(operands), changes)[1]


def _less_gram_change(result: Square, operands: Any, changes: Any) -> Square:
    half = jnp.zeros_like(result) if changes[1] is None else operands[1].T @ changes[1]
    return (0 if changes[0] is None else changes[0]) - half - half.T


class _Routine(NamedTuple):
    """Two ways to compute a result that replaces the first operand, and its differential."""

    host: Callable[..., None]
    native: Callable[..., Array]
    # Of the result, the operands and their changes, which are None if 0.
    change: Callable[[Array, Any, Any], Array]


_CHOLESKY = _Routine(
    in_place.cholesky,
    lambda matrix: jax.lax.linalg.cholesky(matrix, symmetrize_input=False),
    lambda factor, _, changes: factor_change(factor, changes[0]),
)
_SOLVES = {
    flag: _Routine(
        functools.partial(in_place.solve, flag),
        functools.partial(_native_solve, flag),
        functools.partial(_solve_change, flag),
    )
    for flag in (False, True)
}
_INVERSE = _Routine(in_place.inverse, _native_inverse, _inverse_change)
_TRIANGULAR_INVERSE = _Routine(
    in_place.triangular_inverse,
    _native_triangular_inverse,
    lambda result, operands, changes: _solve_change(
        False, result, (None, *operands), (None, *changes)
    ),
)
_LESS_GRAM = _Routine(
    in_place.less_gram,
    lambda matrix, rows: matrix - jnp.matmul(rows.T, rows, precision="highest"),
    _less_gram_change,
)
_WHITEN = _Routine(in_place.whiten, _native_whiten, _whiten_change)


def _suits_host(first: Any) -> bool:
    return first.shape[-2:][0] >= _SMALLEST_ON_HOST and first.size > 0


def _for_each(function: Callable[..., Array], first: Array) -> Callable[..., Array]:
    """Under `vmap`, factors and inverses keep their members along a leading axis."""
    return jax.vmap(function) if first.ndim == 3 else function


def _anywhere(*operands: Array, routine: _Routine) -> Array:
    return _for_each(routine.native, operands[0])(*operands)


def _on_cpu(*operands: Array, routine: _Routine) -> Array:
    first = operands[0]
    if not _suits_host(first):
        return _anywhere(*operands, routine=routine)
    result = jax.ShapeDtypeStruct(first.shape, first.dtype)
    return buffer_callback(routine.host, result, input_output_aliases={0: 0})(*operands)


def _result_type(first: Any, *others: Any, routine: _Routine) -> Any:
    # SciPy would convert an operand of another type, and leave its result in the copy.
    if any(other.dtype != first.dtype for other in others):
        raise TypeError(f"The operands differ in precision: {first} and {others}.")
    return first.update(weak_type=False)


@functools.partial(jax.jit, static_argnames="routine")
def _compiled(*operands: Array, routine: _Routine) -> Array:
    return _primitive.bind(*operands, routine=routine)


def _eager(*operands: Array, routine: _Routine) -> Array:
    with jax.disable_jit(False):
        return _compiled(*operands, routine=routine)


def _jvp(primals: Any, tangents: Any, *, routine: _Routine) -> tuple[Array, Array]:
    result = _primitive.bind(*primals, routine=routine)
    changes = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    with exact_products():
        return result, _for_each(routine.change, result)(result, primals, changes)


def _batched(_axis: Any, operands: Any, axes: Any, *, routine: _Routine) -> tuple[Array, Any]:
    if all(axis is None for axis in axes):
        return _primitive.bind(*operands, routine=routine), None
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
    suits = count > 0 and _suits_host(jax.eval_shape(member, np.int32(0))[0])
    if axes[-1] is None or not suits or jax.default_backend() != "cpu":
        return jax.vmap(routine.native, tuple(axes))(*operands), 0
    return jax.lax.map(lambda i: _primitive.bind(*member(i), routine=routine), jnp.arange(count)), 0


_primitive = Primitive("gpbasis_lapack")
_primitive.def_abstract_eval(_result_type)
_primitive.def_impl(_eager)
mlir.register_lowering(_primitive, mlir.lower_fun(_anywhere, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), "cpu")
ad.primitive_jvps[_primitive] = _jvp
batching.fancy_primitive_batchers[_primitive] = _batched
