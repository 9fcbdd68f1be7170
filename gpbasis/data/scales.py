"""The sizes that make defaults independent of units. All of it traces, and respects masks."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpbasis.core.component import Component

Table = Float[Array, "n k"]
Flags = Bool[Array, "n k"]

RANKS = 3
# How many points stand for the data where their averages suffice.
PROBES = 512


def ranked_rows(observed: Bool[Array, " n"], fractions: Any) -> Array:
    """The rows that lie these fractions of the way through the observed ones."""
    rank = jnp.cumsum(observed, dtype=jnp.int32)
    wanted = jnp.minimum((fractions * rank[-1]).astype(jnp.int32) + 1, rank[-1])
    return jnp.searchsorted(rank, wanted, method="compare_all" if len(fractions) < 64 else "scan")


def average(values: Table, observed: Flags) -> Float[Array, " k"]:
    """Column means over the observed entries: exact for a constant column, 0 for an empty one."""
    values = jnp.where(observed, values, 0)
    anchor = jnp.take_along_axis(values, jnp.argmax(observed, axis=0)[None], axis=0)
    count = jnp.maximum(observed.sum(axis=0), 1).astype(values.dtype)
    return anchor[0] + jnp.where(observed, values - anchor, 0).sum(axis=0) / count


def spread(deviations: Table, observed: Flags, fallback: Array) -> Float[Array, " k"]:
    """Root mean square of each column. Where that is 0, |fallback|, or else 1."""
    count = jnp.maximum(observed.sum(axis=0), 1).astype(deviations.real.dtype)
    square = jnp.sum(jnp.abs(jnp.where(observed, deviations, 0)) ** 2, axis=0) / count
    fallback = jnp.where(fallback == 0, 1, jnp.abs(fallback))
    return jnp.where(square == 0, fallback, jnp.sqrt(jnp.where(square == 0, 1, square)))


class Guess(NamedTuple):
    """One hypothesis about the data, from which unstated parameters take their starts."""

    # From 0, variation as broad as the data, to 1, as fine as the spacing of the points.
    detail: float | Array = 0.0
    # The noise, as a fraction of the spread of y.
    noise: float | Array = 0.1
    # Which of the `RANKS` likely periods, or directions, to take.
    rank: int | Array = 0


class Scales(NamedTuple):
    """What a kernel needs to choose its starts: the data, and a guess at how to read them."""

    points: Float[Array, "n d"]
    signal: Float[Array, "n q"]
    observed: Bool[Array, " n"]
    is_value: Bool[Array, " n"]
    amplitude: Float[Array, ""]
    guess: Guess
    # Whether the origin of x is arbitrary, as it is when the mean follows the data.
    may_center: bool

    def columns(self, dims: tuple[int, ...] | None) -> Self:
        return (
            self if dims is None else self._replace(points=self.points[:, np.array(dims, np.int32)])
        )

    def with_detail(self, detail: float | Array) -> Self:
        return self._replace(guess=self.guess._replace(detail=detail))

    def center(self) -> Float[Array, " d"]:
        return average(self.points, self.observed[:, None])

    def spread(self) -> Float[Array, " d"]:
        center = self.center()
        return spread(self.points - center[None], self.observed[:, None], center)

    def range(self) -> Float[Array, "d 2"]:
        """The lowest and highest value of each column, widened if they are equal."""
        seen = self.observed[:, None]
        low = jnp.min(self.points, axis=0, where=seen, initial=jnp.inf)
        high = jnp.max(self.points, axis=0, where=seen, initial=-jnp.inf)
        margin = jnp.where(low == high, jnp.maximum(jnp.abs(low), 1), 0)
        return jnp.stack([low - margin, high + margin], axis=1)

    def probes(self, count: int) -> Float[Array, "k d"]:
        """Points spread over the observed rows by rank, so masking a row equals deleting it."""
        return self.points[self.probe_rows(count)]

    def probe_rows(self, count: int) -> Array:
        return ranked_rows(self.observed, (np.arange(count, dtype=np.float32) + 0.5) / count)

    def values_first(self) -> Self:
        """Only the plain values, if there are any: an operator's rows have another signal."""
        values = self.observed & self.is_value
        return self._replace(observed=jnp.where(values.any(), values, self.observed))

    def lengthscale(self) -> Float[Array, " d"]:
        broad = self.points.shape[1] ** 0.5
        if isinstance(self.guess.detail, float) and self.guess.detail == 0:
            return broad * self.spread()
        fine = jnp.minimum(2 * self._spacing(), broad / 8)
        # Tight clusters make the spacing tiny. Only the finest guesses follow it that far, or the
        # others would stride over every scale at which the clusters relate to each other.
        count = jnp.sum(self.observed, dtype=fine.dtype)
        floor = jnp.clip(0.4 * count ** (-1 / self.points.shape[1]), fine, broad / 8)
        beyond = jnp.maximum(4 * self.guess.detail - 3, 0)
        return (
            broad * (floor / broad) ** self.guess.detail * (fine / floor) ** beyond * self.spread()
        )

    def _spacing(self) -> Float[Array, ""]:
        """The typical distance to the nearest other point, in units of the spread."""
        differences = (self.probes(32)[:, None] - self.points[None]) / self.spread()[None, None]
        squares = jax.lax.stop_gradient(jnp.sum(differences**2, axis=-1))
        apart = self.observed[None] & (squares > jnp.finfo(squares.dtype).eps ** 1.5)
        nearest = jnp.min(jnp.where(apart, squares, 1e4), axis=1)
        return jnp.exp(jnp.mean(jnp.log(nearest)) / 2)


class Standardizer(Component):
    """Takes a point to units in which each input has mean 0 and variance 1 over the data."""

    center: Any
    scale: Any

    @classmethod
    def of(cls, scales: Scales) -> Self:
        return cls.of_points(scales.probes(PROBES))

    @classmethod
    def of_points(cls, points: Table) -> Self:
        everywhere = jnp.ones((len(points), 1), bool)
        center = average(points, everywhere)
        return cls(center, spread(points - center[None], everywhere, center))

    def __call__(self, x: Array) -> Array:
        return (x - self.center) / self.scale

    def check(self, inputs: int, owner: str) -> None:
        if (own := self.scale.shape[-1]) != inputs:
            raise ValueError(f"The {owner} was set up for {own} input(s), but x has {inputs}.")
