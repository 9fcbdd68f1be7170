"""The one weight-space solve: y = F w + e, under a Gaussian or flat prior and exact constraints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from gpbasis.core.minimum import (
    Matrix,
    System,
    Vector,
    is_determined,
    log_volume_at,
    minimize,
)
from gpbasis.core.streams import Stream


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

    system = System(streams, offset, frame, penalty, pull)
    minimum = minimize(system)
    v, root, misfit, _, _ = minimum
    log_volume += log_volume_at(minimum, prior.flat_count(size) - constrained.astype(zero.dtype))
    determined = is_determined(minimum, prior.flat_count(size))
    mean = jnp.where(determined, system.weights(v), jnp.nan)
    root = root if frame is None else frame @ root
    return Weights(mean, root, misfit, log_volume, constrained, violation, determined)
