"""The sizes that make defaults independent of units. All of it traces, and respects masks."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Table = Float[Array, "n k"]
Flags = Bool[Array, "n k"]


def average(values: Table, observed: Flags) -> Float[Array, " k"]:
    """Column means over the observed entries: exact for a constant column, 0 for an empty one."""
    values = jnp.where(observed, values, 0)
    anchor = jnp.take_along_axis(values, jnp.argmax(observed, axis=0)[None], axis=0)
    count = jnp.maximum(observed.sum(axis=0), 1).astype(values.dtype)
    return anchor[0] + jnp.where(observed, values - anchor, 0).sum(axis=0) / count


def spread(deviations: Table, observed: Flags, fallback: Array) -> Float[Array, " k"]:
    """Root mean square of each column. Where that is 0, |fallback|, or else 1."""
    count = jnp.maximum(observed.sum(axis=0), 1).astype(deviations.dtype)
    square = jnp.sum(jnp.where(observed, deviations, 0) ** 2, axis=0) / count
    fallback = jnp.where(fallback == 0, 1, jnp.abs(fallback))
    return jnp.where(square == 0, fallback, jnp.sqrt(jnp.where(square == 0, 1, square)))


class Guess(NamedTuple):
    """One hypothesis about the data, from which unstated parameters take their starts."""

    # From 0, variation as broad as the data, to 1, as fine as the spacing of the points.
    detail: float | Array = 0.0
    # The noise, as a fraction of the spread of y.
    noise: float | Array = 0.1
    # Which of the likely periods to take.
    period_rank: int | Array = 0


class Scales(NamedTuple):
    """What a kernel needs to choose its starts: the data, and a guess at how to read them."""

    points: Float[Array, "n d"]
    signal: Float[Array, " n"]
    observed: Bool[Array, " n"]
    amplitude: Float[Array, ""]
    guess: Guess
    # Whether the origin of x is arbitrary, as it is when the mean follows the data.
    may_center: bool

    def columns(self, dims: tuple[int, ...] | None) -> Self:
        return self if dims is None else self._replace(points=self.points[:, np.array(dims)])

    def with_detail(self, detail: float | Array) -> Self:
        return self._replace(guess=self.guess._replace(detail=detail))

    def center(self) -> Float[Array, " d"]:
        return average(self.points, self.observed[:, None])

    def spread(self) -> Float[Array, " d"]:
        center = self.center()
        return spread(self.points - center[None], self.observed[:, None], center)

    def lengthscale(self) -> Float[Array, " d"]:
        broad = self.points.shape[1] ** 0.5
        if isinstance(self.guess.detail, float) and self.guess.detail == 0:
            return broad * self.spread()
        fine = jnp.minimum(2 * self._spacing(), broad / 8)
        return broad * (fine / broad) ** self.guess.detail * self.spread()

    def _spacing(self) -> Float[Array, ""]:
        """The typical distance to the nearest other point, in units of the spread."""
        points = jax.lax.stop_gradient((self.points - self.center()[None]) / self.spread()[None])
        # Probes go by rank among the observed rows, so masking a row equals deleting it.
        rank = jnp.cumsum(self.observed)
        probes = jnp.argmax(rank[None] > (jnp.arange(32) * rank[-1] // 32)[:, None], axis=1)
        squares = jnp.sum((points[probes][:, None] - points[None]) ** 2, axis=-1)
        apart = self.observed[None] & (squares > jnp.finfo(squares.dtype).eps ** 1.5)
        nearest = jnp.min(jnp.where(apart, squares, 1e4), axis=1)
        return jnp.exp(jnp.mean(jnp.log(nearest)) / 2)
