"""Where pseudo-inputs start, how far a step should move them, and their order in a factor."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.data.scales import Scales
from gpbasis.kernels.base import Kernel

_LLOYD_STEPS = 8


def scattered_order(count: int) -> np.ndarray:
    """Indices by their reversed bits, so that every run from the start is evenly spread."""
    return np.argsort([f"{index:032b}"[::-1] for index in range(count)])


def correlation_lengths(kernel: Kernel, scales: Scales) -> Float[Array, " d"]:
    """How far any resolved kernel reaches along each input, read from a short step along it."""
    spread, point = scales.spread(), scales.probes(1)[0]

    def loss_of_correlation(step: Array) -> Array:
        other = point + step
        return 1 - kernel(point, other) / jnp.sqrt(kernel(point, point) * kernel(other, other))

    loss = jnp.nan_to_num(jax.vmap(loss_of_correlation)(jnp.diag(spread / 100)), nan=0)
    return spread / 100 / jnp.sqrt(2 * jnp.clip(loss, 5e-7, 1))


def cluster_centers(scales: Scales, lengths: Array, count: int) -> Float[Array, "m d"]:
    """k-means in units of `lengths`, from points that are each the farthest from those before."""
    center = scales.center()[None]
    points = (scales.probes(max(2048, 8 * count)) - center) / lengths[None]

    def farthest(distances: Array, _: None) -> tuple[Array, Array]:
        # A slight tilt settles ties, as on a grid, the same way in any units.
        chosen = points[
            jnp.argmax(distances * jnp.linspace(1, 1.001, len(points), dtype=points.dtype))
        ]
        return jnp.minimum(distances, jnp.sum((points - chosen[None]) ** 2, axis=1)), chosen

    def improve(centers: Array, _: None) -> tuple[Array, None]:
        tilt = 1e-5 * jnp.arange(count, dtype=points.dtype) / count
        nearest = jnp.argmin(
            (jnp.sum(centers**2, axis=1) + tilt)[None] - 2 * points @ centers.T, axis=1
        )
        sums, members = (
            jax.ops.segment_sum(a, nearest, count) for a in (points, points[:, :1] ** 0)
        )
        return jnp.where(members > 0, sums / jnp.maximum(members, 1), centers), None

    unvisited = jnp.full(len(points), 1e30, points.dtype)
    centers = jax.lax.scan(farthest, unvisited, length=count)[1]
    return center + lengths[None] * jax.lax.scan(improve, centers, length=_LLOYD_STEPS)[0]
