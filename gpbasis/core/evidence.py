"""The evidence of streamed rows, with gradients that take one pass over them."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import block_diag, solve_triangular
from jaxtyping import Array, Float

from gpbasis.core.minimum import Minimum, System, is_determined, log_volume_at, minimize
from gpbasis.core.precision import exact_products
from gpbasis.core.streams import Chunk, Design, Stream

Streams = tuple[Stream, ...]


def log_integral(streams: Streams, flat_tail: int) -> Float[Array, ""]:
    """`log_volume − misfit / 2` of `solve_weights`.

    The rows are real and dense, and w is standard normal but for `flat_tail` entries at its end.
    """
    return _log_integral(_system(streams, flat_tail))


def collapsed_bound(
    streams: Streams, flat_tail: int, raw: Streams, whitening: Array
) -> Float[Array, ""]:
    """`log_integral`, where the tally pays for what the leading terms V = W K fail to explain.

    `raw` has K for V, and its tally lacks the credit ½ ‖V‖². The bound is a function of V's moments
    alone, which spares its gradient two of four products.
    """
    return _collapsed_bound(_system(streams, flat_tail), raw, whitening)


def _system(streams: Streams, flat_tail: int) -> System:
    size, dtype = streams[0].size, streams[0].first().target.dtype
    penalty = jnp.eye(size - flat_tail, size, dtype=dtype)
    return System(streams, None, None, penalty, jnp.zeros(len(penalty), dtype), 0.45)


def _integral_at(system: System, minimum: Minimum) -> Array:
    flat = system.penalty.shape[1] - len(system.penalty)
    determined = is_determined(minimum, flat)
    return jnp.where(determined, log_volume_at(minimum, flat) - minimum.misfit / 2, jnp.nan)


@eqx.filter_custom_jvp
def _log_integral(system: System) -> Array:
    return _integral_at(system, minimize(system))


@_log_integral.def_jvp
def _log_integral_jvp(primals: tuple[System], tangents: tuple[System]) -> tuple[Array, Array]:
    """With w ~ N(v, C) and r = y − F v, the differential is ⟨r vᵀ − F C, dF⟩ − rᵀdy + d tally."""
    (system,), (change,) = primals, tangents
    with exact_products():
        minimum = minimize(system)
        covariance = minimum.root @ minimum.root.T

        def cotangent(chunk: Chunk) -> Chunk:
            residual = chunk.target - chunk.design.dot(minimum.v)
            rows = jnp.outer(minimum.v, residual) - covariance @ chunk.design.values
            return Chunk(Design(rows), -residual, jnp.ones_like(chunk.tally))

        value = _integral_at(system, minimum)
        return value, _change(system.streams, change.streams, cotangent, 0 * value)


def _change(streams: Streams, changes: Streams, cotangent: Any, start: Array) -> Array:
    pairs = zip(streams, changes, strict=True)
    return sum((stream.directional_derivative(moved, cotangent) for stream, moved in pairs), start)


@eqx.filter_custom_jvp
def _collapsed_bound(system: System, raw: Streams, whitening: Array) -> Array:
    return _integral_at(system, minimize(system))


@_collapsed_bound.def_jvp
def _collapsed_bound_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """V's cotangent is v rᵀ + (I − C) V, and W's is (C⁻¹ − 2I + C + vvᵀ) W⁻ᵀ."""
    (system, raw, whitening), (_, raw_change, whitening_change) = primals, tangents
    with exact_products():
        minimum, count = minimize(system), len(whitening)
        v, root, value = minimum.v, minimum.root, _integral_at(system, minimum)
        identity, covariance = jnp.eye(len(v), dtype=v.dtype), root @ root.T
        frame = block_diag(whitening, identity[count:, count:])
        gain, weights = frame.T @ (identity.at[count:].set(0) - covariance), v @ frame

        def cotangent(chunk: Chunk) -> Chunk:
            whitened = frame @ chunk.design.values
            residual = chunk.target - v @ whitened
            rows = jnp.outer(weights, residual) + gain @ whitened
            return Chunk(Design(rows), -residual, jnp.ones_like(chunk.tally))

        change = 0 * value
        if whitening_change is not None:
            half = solve_triangular(root, identity)
            pull = (half.T @ half - 2 * identity + covariance + jnp.outer(v, v))[:count, :count]
            change += jnp.vdot(solve_triangular(whitening, pull, lower=True).T, whitening_change)
        return value, _change(raw, raw_change, cotangent, change)
