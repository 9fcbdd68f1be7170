"""The one weight-space solve: y = F w + e, under a Gaussian or flat prior and exact constraints."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Inexact

from gpbasis.core import collectives
from gpbasis.core.linalg import exact_products
from gpbasis.core.streams import Chunk, Design, Stream

Vector = Inexact[Array, " p"]
Matrix = Inexact[Array, "p p"]

# Below this many entries, QR costs nothing and saves compiling the faster route.
_ALWAYS_QR = 2**16


class Prior(NamedTuple):
    """w = mean + root · u, where u is standard normal or, if `flat`, has no prior."""

    mean: Vector | None = None
    root: Matrix | None = None
    flat: bool = True
    # How many entries at the end of u have no prior even so.
    flat_tail: int = 0

    def flat_count(self, size: int) -> int:
        return size if self.flat else self.flat_tail


class Weights(NamedTuple):
    """w ~ N(mean, root · rootᴴ)."""

    mean: Vector
    root: Matrix
    # The squared residual of the weighted rows and the prior.
    misfit: Float[Array, ""]
    # log ∫ p(w) exp(−½ ‖F w − y‖²) δ(C w − c) dw + ½ misfit + the tally, for real w.
    log_volume: Float[Array, ""]
    # How many directions the exact rows fix, and by what fraction the worst is missed.
    constrained: Array
    violation: Float[Array, ""]
    # Whether the data fix every direction that has no prior. If not, `mean` is NaN.
    determined: Array


class _System(eqx.Module):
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


class _Minimum(NamedTuple):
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


def _by_qr(system: _System) -> _Minimum:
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
    return _Minimum(v, root, jnp.abs(triangle[-1, -1]) ** 2, tally, inflation)


def _by_normal_equations_or_qr(system: _System) -> _Minimum:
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
    first = _Minimum(v, root, whole - jnp.vdot(explained, explained).real, tally, inflation)

    def refined() -> _Minimum:
        residual, square = _summed([s.residual_moments(system.weights(v)) for s in system.streams])
        slack = system.pull - system.penalty @ v
        step = root.conj().T @ (system.pulled_back(residual) + adjoint @ slack)
        misfit = square + (jnp.vdot(slack, slack) - jnp.vdot(step, step)).real
        return _Minimum(v + root @ step, root, jnp.maximum(misfit, 0), tally, inflation)

    # The normal equations lose ε · inflation² in the covariance, and the square of that in the
    # refined solution. An empty column is beyond QR too.
    epsilon = jnp.finfo(sizes.dtype).eps
    refinable = (inflation < epsilon**-0.2) | jnp.any(sizes == 0) | ~jnp.isfinite(square + tally)
    good = inflation**2 * whole < epsilon**-system.slack * first.misfit
    route = jnp.where(good, 0, jnp.where(refinable, 1, 2))
    return jax.lax.switch(route, [lambda: first, refined, lambda: _by_qr(system)])


@eqx.filter_custom_jvp
def _minimize(system: _System) -> _Minimum:
    entries = sum(s.chunks * s.first()[1].size * s.size for s in system.streams)
    return _by_qr(system) if entries <= _ALWAYS_QR else _by_normal_equations_or_qr(system)


@_minimize.def_jvp
def _minimize_jvp(primals: tuple[_System], tangents: tuple[_System]) -> tuple[_Minimum, _Minimum]:
    """In the coordinates R (v − v*), the normal matrix is I, so its derivative loses no digits."""
    with exact_products():
        minimum = _minimize(*primals)
        v, root = minimum.v, minimum.root

        def moments(system: _System) -> tuple[Array, ...]:
            frame = root if system.frame is None else system.frame @ root
            rows, slack = system.penalty @ root, system.pull - system.penalty @ v
            own = rows.conj().T @ rows, rows.conj().T @ slack, jnp.vdot(slack, slack).real, 0
            return _summed([own, *(s.moments(system.weights(v), frame) for s in system.streams)])

        values, changes = eqx.filter_jvp(moments, primals, tangents)
        pairs = zip(values, changes, strict=True)
        gram, cross, square, tally = (jnp.zeros_like(a) if da is None else da for a, da in pairs)
        upper = (jnp.triu(gram) + jnp.triu(gram, 1)) / 2
        return minimum, _Minimum(root @ cross, -root @ upper, square, tally, jnp.zeros_like(square))


class _Elimination(NamedTuple):
    """The solutions of C u = c are u = particular + null · v, whose `bound` columns are 0."""

    particular: Vector
    null: Matrix
    bound: Array
    log_jacobian: Array
    violation: Array


def _eliminate(rows: Inexact[Array, "k p"], values: Inexact[Array, " k"]) -> _Elimination:
    size = rows.shape[1]
    norms = jnp.linalg.norm(jax.lax.stop_gradient(rows), axis=1)
    norms = jnp.where(norms > 0, norms, 1)
    padding = (0, max(0, size - len(rows)))
    rows, values = (
        jnp.pad(rows / norms[:, None], (padding, (0, 0))),
        jnp.pad(values / norms, padding),
    )

    # The SVD only chooses coordinates. The rows themselves carry the derivatives.
    left, singular, right = jnp.linalg.svd(jax.lax.stop_gradient(rows), full_matrices=False)
    bound = singular > 100 * jnp.finfo(singular.dtype).eps * singular[0]
    left, right = jnp.where(bound[None], left, 0).conj().T, right.conj().T
    rotated = left @ rows @ right
    pivot = jnp.where(bound[:, None] & bound[None], rotated, jnp.eye(size, dtype=rows.dtype))
    solved = jnp.linalg.solve(pivot, jnp.c_[left @ values, jnp.where(bound[None], 0, rotated)])
    particular = right @ solved[:, 0]
    null = right @ (jnp.diag(~bound).astype(rows.dtype) - solved[:, 1:])

    log_jacobian = -jnp.linalg.slogdet(pivot)[1] - jnp.sum(jnp.log(norms))
    missed, scale = (jnp.max(jnp.abs(a)) for a in (rows @ particular - values, values))
    violation = jax.lax.stop_gradient(missed / jnp.where(scale > 0, scale, 1))
    return _Elimination(particular, null, bound, log_jacobian, violation)


def solve_weights(
    streams: tuple[Stream, ...], prior: Prior, exact: tuple[Array, Array] | None = None
) -> Weights:
    """The posterior of w given rows of unit noise, and `exact` rows C with C w = c."""
    design, y, _ = streams[0].first()
    size, dtype = streams[0].size, jnp.result_type(design.values, y)
    offset, frame = (None if a is None else a.astype(dtype) for a in (prior.mean, prior.root))
    penalty = jnp.eye(size - prior.flat_count(size), size, dtype=dtype)
    pull, zero = jnp.zeros(len(penalty), dtype), jnp.zeros((), jnp.finfo(dtype).dtype)
    constrained, violation, log_volume = jnp.int32(0), zero, zero
    if prior.flat and frame is not None:
        log_volume += jnp.linalg.slogdet(frame)[1]

    if exact is not None:
        rows, values = (a.astype(dtype) for a in exact)
        frame = jnp.eye(size, dtype=dtype) if frame is None else frame
        offset = jnp.zeros(size, dtype) if offset is None else offset
        found = _eliminate(rows @ frame, values - rows @ offset)
        offset, frame = offset + frame @ found.particular, frame @ found.null
        # A unit row for each bound direction keeps the shapes static and the matrix regular.
        pull = jnp.r_[-penalty @ found.particular, jnp.zeros(size, dtype)]
        penalty = jnp.r_[penalty @ found.null, jnp.diag(found.bound).astype(dtype)]
        constrained, violation = jnp.sum(found.bound, dtype=jnp.int32), found.violation
        log_volume += found.log_jacobian

    system = _System(streams, offset, frame, penalty, pull)
    minimum = _minimize(system)
    v, root, misfit, _, _ = minimum
    log_volume += _log_volume(minimum, prior.flat_count(size) - constrained.astype(zero.dtype))
    determined = _is_determined(minimum, prior.flat_count(size))
    mean = jnp.where(determined, system.weights(v), jnp.nan)
    root = root if frame is None else frame @ root
    return Weights(mean, root, misfit, log_volume, constrained, violation, determined)


def _is_determined(minimum: _Minimum, flat_directions: int) -> Array:
    return (minimum.inflation < 0.01 / jnp.finfo(minimum.v.dtype).eps) | (not flat_directions)


def _log_volume(minimum: _Minimum, flat_directions: Any) -> Array:
    log_determinant = jnp.sum(jnp.log(jnp.abs(jnp.diagonal(minimum.root))))
    return minimum.tally + log_determinant + flat_directions * math.log(2 * math.pi) / 2


def log_integral(streams: tuple[Stream, ...], flat_tail: int) -> Float[Array, ""]:
    """`log_volume − misfit / 2` of `solve_weights`, with a gradient that takes one pass.

    The rows are real and dense, and w is standard normal but for `flat_tail` entries at its end.
    """
    size, dtype = streams[0].size, streams[0].first().target.dtype
    penalty = jnp.eye(size - flat_tail, size, dtype=dtype)
    return _log_integral(
        _System(streams, None, None, penalty, jnp.zeros(len(penalty), dtype), 0.45)
    )


def _integral_at(system: _System, minimum: _Minimum) -> Array:
    flat = system.penalty.shape[1] - len(system.penalty)
    determined = _is_determined(minimum, flat)
    return jnp.where(determined, _log_volume(minimum, flat) - minimum.misfit / 2, jnp.nan)


@eqx.filter_custom_jvp
def _log_integral(system: _System) -> Array:
    return _integral_at(system, _minimize(system))


@_log_integral.def_jvp
def _log_integral_jvp(primals: tuple[_System], tangents: tuple[_System]) -> tuple[Array, Array]:
    """With w ~ N(v, C) and r = y − F v, the differential is ⟨r vᵀ − F C, dF⟩ − rᵀdy + d tally."""
    (system,), (change,) = primals, tangents
    with exact_products():
        minimum = _minimize(system)
        covariance = minimum.root @ minimum.root.T

        def cotangent(chunk: Chunk) -> Chunk:
            residual = chunk.target - chunk.design.dot(minimum.v)
            rows = jnp.outer(minimum.v, residual) - covariance @ chunk.design.values
            return Chunk(Design(rows), -residual, jnp.ones_like(chunk.tally))

        value, pairs = (
            _integral_at(system, minimum),
            zip(system.streams, change.streams, strict=True),
        )
        return value, sum((s.directional_derivative(ds, cotangent) for s, ds in pairs), 0 * value)
