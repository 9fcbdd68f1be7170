"""A symmetric matrix that exists as a recipe, and is built or differentiated tile by tile.

Tiles stay in cache, only those on or below the diagonal are visited, and a loop over them
compiles in the same time at any size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.component import moving_leaves


class Band(NamedTuple):
    """A run of a matrix's rows, from row `offset`: `width` rows for each of `points` points."""

    offset: int
    points: int
    width: int
    tiles: int

    @classmethod
    def square(cls, offset: int, points: int, width: int = 1, cost: int = 1) -> "Band":
        """A band for square tiles, where each point takes `cost` evaluations of a function."""
        side = 128 if jax.default_backend() == "cpu" else 8192
        return cls(offset, points, width, -(-points // max(1, side // cost)))

    @property
    def points_per_tile(self) -> int:
        return -(-self.points // self.tiles)

    def first_point(self, tile: Any) -> Any:
        """The last tile slides back over its neighbour, so that all have one shape."""
        return jnp.minimum(tile * self.points_per_tile, self.points - self.points_per_tile)

    def first_row(self, tile: Any) -> Any:
        return self.offset + self.first_point(tile) * self.width

    def rows(self, tile: Any) -> tuple[Array, Array]:
        """A tile's rows, and which of them no earlier tile covers."""
        rows = self.first_row(tile) + jnp.arange(self.points_per_tile * self.width)
        return rows, rows >= self.offset + tile * self.points_per_tile * self.width

    def take(self, per_point: Array, tile: Any) -> Array:
        """A tile's share of an array that has one entry for each point."""
        return jax.lax.dynamic_slice_in_dim(per_point, self.first_point(tile), self.points_per_tile)

    def take_rows(self, per_row: Array, tile: Any) -> Array:
        """A tile's share of an array that has one entry for each row of the matrix."""
        size = self.points_per_tile * self.width
        return jax.lax.dynamic_slice_in_dim(per_row, self.first_row(tile), size)


class Panel(eqx.Module):
    """The block where two bands cross. `tile(i, j)` gives one tile of it."""

    tile: Callable[[Array, Array], Array]
    down: Band = eqx.field(static=True)
    across: Band = eqx.field(static=True)

    def __init__(self, tile: Callable[[Array, Array], Array], down: Band, across: Band) -> None:
        # Whatever `tile` closes over becomes a leaf, where custom derivatives can see it.
        self.tile = eqx.filter_closure_convert(tile, *jnp.zeros(2, jnp.int32))
        self.down, self.across = down, across

    def fold(self, visit: Callable[[Any, Array, Array], Any], carry: Any) -> Any:
        on_diagonal = self.down == self.across
        grid = np.ndindex(self.down.tiles, self.across.tiles)
        # JAX arrays, like the examples that `tile` has seen: under a mesh, NumPy's differ in type.
        pairs = jnp.asarray(
            np.array([(i, j) for i, j in grid if i >= j or not on_diagonal], np.int32)
        )
        if len(pairs) == 1:
            return visit(carry, *pairs[0])
        return jax.lax.scan(lambda c, pair: (visit(c, *pair), None), carry, pairs)[0]

    def write(self, matrix: Array) -> Array:
        def visit(matrix: Array, i: Array, j: Array) -> Array:
            corner = self.down.first_row(i), self.across.first_row(j)
            return jax.lax.dynamic_update_slice(matrix, self.tile(i, j), corner)

        return self.fold(visit, matrix)

    def directional_derivative(self, tangent: Self, weights: Callable[..., Array]) -> Any:
        """Σ weights ∘ d(panel) below the diagonal, as a gradient dotted with `tangent`."""
        moving, rebuild = moving_leaves(self, tangent)
        if not moving:
            return 0

        def visit(total: Any, i: Array, j: Array) -> Any:
            (rows, new_rows), (columns, new_columns) = self.down.rows(i), self.across.rows(j)
            counted = (rows[:, None] > columns[None]) & new_rows[:, None] & new_columns[None]
            corner = self.down.first_row(i), self.across.first_row(j)
            cotangent = jnp.where(counted, weights(corner, counted.shape), 0)
            _, pull_back = jax.vjp(lambda moved: rebuild(moved).tile(i, j), moving)
            return jax.tree.map(jnp.add, total, *pull_back(cotangent))

        gradient = self.fold(visit, jax.tree.map(jnp.zeros_like, moving))
        return sum(map(jnp.vdot, gradient, jax.tree.leaves(tangent)))


class Tiled(eqx.Module):
    """A covariance matrix: `panels` below the diagonal, and the `diagonal` itself.

    `magnitude` is what each row's rounding errors, and so its jitter, are relative to.
    """

    panels: tuple[Panel, ...]
    diagonal: Float[Array, " n"]
    magnitude: Float[Array, " n"]

    @classmethod
    def from_dense(cls, matrix: Float[Array, "n n"], magnitude: Float[Array, " n"]) -> Self:
        band = Band.square(0, len(matrix))
        size = (band.points_per_tile,) * 2

        def tile(i: Array, j: Array) -> Array:
            return jax.lax.dynamic_slice(matrix, (band.first_row(i), band.first_row(j)), size)

        return cls((Panel(tile, band, band),), jnp.diagonal(matrix), magnitude)

    def blank(self) -> Float[Array, "n n"]:
        return jnp.zeros(self.diagonal.shape * 2, self.diagonal.dtype)

    def jittered_diagonal(self, jitter: Array) -> Float[Array, " n"]:
        # A row with no variance at all borrows the scale of the others.
        return self.diagonal + jitter * jnp.where(
            self.magnitude > 0, self.magnitude, jnp.max(self.magnitude)
        )

    def write(self, matrix: Float[Array, "n n"], jitter: Array) -> Float[Array, "n n"]:
        """Fill the lower triangle of `matrix`."""
        for panel in self.panels:
            matrix = panel.write(matrix)
        index = jnp.arange(len(matrix))
        diagonal = self.jittered_diagonal(jitter)
        return matrix.at[index, index].set(diagonal, unique_indices=True, mode="promise_in_bounds")
