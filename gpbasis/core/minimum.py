"""The minimum of streamed least squares: by the normal equations where they suffice, else by QR."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from gpbasis.core import collectives
from gpbasis.core.precision import exact_products
from gpbasis.core.streams import Stream

Vector = Inexact[Array, " p"]
Matrix = Inexact[Array, "p p"]

# Below this many entries, QR costs nothing and saves compiling the faster route.
_ALWAYS_QR = 2**16


class System(eqx.Module):
    """min ‖F (offset + frame · v) − y‖² + ‖penalty · v − pull‖² over v."""

    streams: tuple[Stream, ...]
    offset: Vector | None
    frame: Matrix | None
    penalty: Inexact[Array, "j p"]
    pull: Inexact[Array, " j"]
    # The share of the precision's digits that may be lost before a second pass refines the result.
    slack: float = eqx.field(static=True, default=0.25)

    def weights(self, v: Vector) -> Vector:
        moved = v if self.frame is None else self.frame @ v
        return moved if self.offset is None else self.offset + moved

    def pulled_back(self, columns: Array) -> Array:
        return columns if self.frame is None else self.frame.conj().T @ columns

    def column_sizes(self, raw_sizes: Array) -> Array:
        """The norms that the columns would have if nothing cancelled: rounding's scale."""
        sizes = raw_sizes if self.frame is None else raw_sizes @ jnp.abs(self.frame)
        return jnp.hypot(sizes, jnp.linalg.norm(self.penalty, axis=0))


class Minimum(NamedTuple):
    v: Vector
    # R⁻¹, where RᴴR is the normal matrix.
    root: Matrix
    misfit: Array
    tally: Array
    # The most by which any column's uncertainty grows through its likeness to the others.
    inflation: Array


def _summed(parts: Any) -> Any:
    return jax.tree.map(lambda *terms: sum(terms), *parts)


def _invert(triangle: Matrix, sizes: Array) -> tuple[Matrix, Array]:
    root = solve_triangular(triangle, jnp.eye(len(triangle), dtype=triangle.dtype))
    return root, jnp.max(jnp.linalg.norm(root * sizes[:, None], axis=1))


def _by_qr(system: System) -> Minimum:
    size, dtype = system.penalty.shape[1], system.penalty.dtype
    triangle = jnp.zeros((size + 1, size + 1), dtype)
    tally: Any = 0
    for stream in system.streams:
        triangle, part = stream.triangularize(triangle, system.offset)
        tally += part
    tally = collectives.summed(tally)
    if len(of_all_devices := collectives.stacked(triangle)) > len(triangle):
        triangle = jnp.linalg.qr(of_all_devices, mode="r")
    sizes = system.column_sizes(jnp.linalg.norm(triangle[:, :-1], axis=0))
    if system.frame is not None or len(system.pull):
        rows = triangle[:, :-1] if system.frame is None else triangle[:, :-1] @ system.frame
        stacked = jnp.r_[jnp.c_[rows, triangle[:, -1]], jnp.c_[system.penalty, system.pull]]
        triangle = jnp.linalg.qr(stacked, mode="r")
    root, inflation = _invert(triangle[:-1, :-1], sizes)
    v = solve_triangular(triangle[:-1, :-1], triangle[:-1, -1])
    return Minimum(v, root, jnp.abs(triangle[-1, -1]) ** 2, tally, inflation)


def _by_normal_equations_or_qr(system: System) -> Minimum:
    gram, cross, square, tally = _summed(
        [stream.moments(system.offset) for stream in system.streams]
    )
    sizes = system.column_sizes(jnp.sqrt(jnp.diagonal(gram).real))
    adjoint = system.penalty.conj().T
    gram = system.pulled_back(system.pulled_back(gram).conj().T) + adjoint @ system.penalty
    lower = jax.lax.linalg.cholesky(gram.astype(adjoint.dtype), symmetrize_input=False)
    root, inflation = _invert(lower.conj().T, sizes)

    explained = root.conj().T @ (system.pulled_back(cross) + adjoint @ system.pull)
    v, whole = root @ explained, square + jnp.vdot(system.pull, system.pull).real
    first = Minimum(v, root, whole - jnp.vdot(explained, explained).real, tally, inflation)

    def refined() -> Minimum:
        residual, square = _summed([s.residual_moments(system.weights(v)) for s in system.streams])
        slack = system.pull - system.penalty @ v
        step = root.conj().T @ (system.pulled_back(residual) + adjoint @ slack)
        misfit = square + (jnp.vdot(slack, slack) - jnp.vdot(step, step)).real
        return Minimum(v + root @ step, root, jnp.maximum(misfit, 0), tally, inflation)

    # The normal equations lose ε · inflation² in the covariance, and the square of that in the
    # refined solution. An empty column is beyond QR too.
    epsilon = jnp.finfo(sizes.dtype).eps
    refinable = (inflation < epsilon**-0.2) | jnp.any(sizes == 0) | ~jnp.isfinite(square + tally)
    good = inflation**2 * whole < epsilon**-system.slack * first.misfit
    route = jnp.where(good, 0, jnp.where(refinable, 1, 2))
    return jax.lax.switch(route, [lambda: first, refined, lambda: _by_qr(system)])


@eqx.filter_custom_jvp
def minimize(system: System) -> Minimum:
    entries = sum(s.chunks * s.first()[1].size * s.size for s in system.streams)
    return _by_qr(system) if entries <= _ALWAYS_QR else _by_normal_equations_or_qr(system)


@minimize.def_jvp
def _minimize_jvp(primals: tuple[System], tangents: tuple[System]) -> tuple[Minimum, Minimum]:
    """In the coordinates R (v − v*), the normal matrix is I, so its derivative loses no digits."""
    with exact_products():
        minimum = minimize(*primals)
        v, root = minimum.v, minimum.root

        def moments(system: System) -> tuple[Array, ...]:
            frame = root if system.frame is None else system.frame @ root
            rows, slack = system.penalty @ root, system.pull - system.penalty @ v
            own = rows.conj().T @ rows, rows.conj().T @ slack, jnp.vdot(slack, slack).real, 0
            return _summed([own, *(s.moments(system.weights(v), frame) for s in system.streams)])

        values, changes = eqx.filter_jvp(moments, primals, tangents)
        pairs = zip(values, changes, strict=True)
        gram, cross, square, tally = (jnp.zeros_like(a) if da is None else da for a, da in pairs)
        upper = (jnp.triu(gram) + jnp.triu(gram, 1)) / 2
        return minimum, Minimum(root @ cross, -root @ upper, square, tally, jnp.zeros_like(square))


def triangular_rows(stream: Stream) -> Array:
    """p + 1 rows [F, y] that have the same squared residual as the stream's, for every w."""
    gram, cross, square, _ = stream.moments(None)
    gram = jnp.block([[gram, cross[:, None]], [cross.conj()[None], square[None, None]]])
    triangle = jax.lax.linalg.cholesky(gram, symmetrize_input=False).conj().T
    _, inflation = _invert(triangle, jnp.sqrt(jnp.diagonal(gram).real))
    return jax.lax.cond(
        inflation < jnp.finfo(square.dtype).eps ** -0.2,
        lambda: triangle,
        lambda: stream.triangularize(jnp.zeros_like(gram), None)[0],
    )


def is_determined(minimum: Minimum, flat_directions: int) -> Array:
    return (minimum.inflation < 0.01 / jnp.finfo(minimum.v.dtype).eps) | (not flat_directions)


def log_volume_at(minimum: Minimum, flat_directions: Any) -> Array:
    log_determinant = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(minimum.root))))
    return minimum.tally + log_determinant + flat_directions * math.log(2 * math.pi) / 2
