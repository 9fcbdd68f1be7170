"""The rows of a least-squares problem ‖F w − y‖, made a chunk at a time and never held whole."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int

from gpbasis.core import collectives
from gpbasis.core.component import moving_leaves


class Design(NamedTuple):
    """Rows of F, stored as columns.

    A local basis gives only the k terms that are not zero at each row. Which those are depends on
    the row's `cell`, and `terms` lists them for each cell.
    """

    values: Inexact[Array, "k m"]
    cell: Int[Array, " m"] | None = None
    terms: Int[Array, "cells k"] | None = None

    def scaled(self, weight: Array) -> "Design":
        return self._replace(values=self.values * weight[None])

    def dot(self, coefficients: Inexact[Array, " p"]) -> Inexact[Array, " m"]:
        if self.terms is None:
            return coefficients @ self.values
        return jnp.sum(jnp.asarray(coefficients)[self.terms][self.cell].T * self.values, axis=0)

    def dense(self, size: int) -> Inexact[Array, "p m"]:
        if self.terms is None:
            return self.values
        count = self.values.shape[1]
        places = jnp.asarray(self.terms)[self.cell].T, jnp.arange(count)[None]
        return jnp.zeros((size, count), self.values.dtype).at[places].set(self.values)

    def per_cell(self, rows: Array) -> Array:
        assert self.terms is not None and self.cell is not None
        return jax.ops.segment_sum(rows, self.cell, len(self.terms), mode="promise_in_bounds")


class Chunk(NamedTuple):
    """Weighted rows of F and y, and their share of any term that just adds to the log evidence."""

    design: Design
    target: Inexact[Array, " m"]
    tally: Any = 0.0


class Stream(eqx.Module):
    """`chunk(rows)` for each slice along the first axis of `rows`."""

    chunk: Callable[[Any], Chunk]
    rows: Any
    size: int = eqx.field(static=True)

    def __init__(self, chunk: Callable[[Any], Chunk], rows: Any, size: int) -> None:
        self.rows, self.size = jax.tree.map(jnp.asarray, rows), size

        def as_arrays(rows: Any) -> Chunk:
            design, target, tally = chunk(rows)
            return Chunk(design, target, jnp.asarray(tally, target.real.dtype))

        # Whatever `chunk` closes over becomes a leaf, where custom derivatives can see it.
        self.chunk = eqx.filter_closure_convert(as_arrays, jax.tree.map(lambda a: a[0], self.rows))

    @property
    def chunks(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def first(self) -> Chunk:
        return self.chunk(jax.tree.map(lambda a: a[0], self.rows))

    def total(self, summand: Callable[..., Any]) -> Any:
        return collectives.summed(self._own_total(summand))

    def _own_total(self, summand: Callable[..., Any]) -> Any:
        if self.chunks == 1:
            return summand(*self.first())
        # Recomputing each chunk keeps the memory of a gradient bounded too.
        part = jax.checkpoint(lambda rows: summand(*self.chunk(rows)), prevent_cse=False)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: summand(*self.first())))
        return jax.lax.scan(
            lambda s, r: (jax.tree.map(jnp.add, s, part(r)), None), zeros, self.rows
        )[0]

    def directional_derivative(self, tangent: Self, cotangent: Callable[[Chunk], Chunk]) -> Any:
        """Σ ⟨cotangent(chunk), d chunk⟩ for dense chunks, as a gradient dotted with `tangent`."""
        shared, rebuild = moving_leaves(self.chunk, tangent.chunk)
        changes = jax.tree.leaves((tangent.chunk, tangent.rows))
        if not changes:
            return 0

        def visit(total: list[Array], rows: Any) -> tuple[list[Array], list[Array]]:
            own, rebuild_rows = moving_leaves(rows, tangent.rows)
            chunk, pull_back = jax.vjp(lambda a, b: rebuild(a)(rebuild_rows(b)), shared, own)
            for_shared, for_own = pull_back(cotangent(chunk))
            return jax.tree.map(jnp.add, total, for_shared), for_own

        gradient = jax.lax.scan(visit, jax.tree.map(jnp.zeros_like, shared), self.rows)
        return collectives.summed(sum(map(jnp.vdot, jax.tree.leaves(gradient), changes)))

    def moments(self, at: Array | None, frame: Array | None = None) -> tuple[Array, ...]:
        """AᴴA, Aᴴr, rᴴr and the tally, for A = F · frame and r = y − F · at."""
        terms = self.first().design.terms

        def summand(design: Design, y: Array, tally: Array) -> tuple[Array, ...]:
            r = y if at is None else y - design.dot(at)
            if terms is None:
                rows = design.values if frame is None else frame.T @ design.values
                return rows.conj() @ rows.T, rows.conj() @ r, jnp.vdot(r, r).real, tally
            rows = design.values.T
            sums = design.per_cell(rows.conj()[:, :, None] * jnp.c_[rows, r][:, None])
            return sums[:, :, :-1], sums[:, :, -1], jnp.vdot(r, r).real, tally

        gram, cross, *scalars = self.total(summand)
        if terms is not None:
            places = terms[:, :, None], terms[:, None]
            gram = jnp.zeros((self.size,) * 2, gram.dtype).at[places].add(gram)
            cross = jnp.zeros(self.size, cross.dtype).at[terms].add(cross)
            if frame is not None:
                gram, cross = frame.conj().T @ gram @ frame, frame.conj().T @ cross
        return gram, cross, *scalars

    def residual_moments(self, at: Array) -> tuple[Array, Array]:
        """Fᴴr and rᴴr, for r = y − F · at."""
        terms = self.first().design.terms

        def summand(design: Design, y: Array, _: Array) -> tuple[Array, Array]:
            r, rows = y - design.dot(at), design.values.conj()
            cross = rows @ r if terms is None else design.per_cell(rows.T * r[:, None])
            return cross, jnp.vdot(r, r).real

        cross, square = self.total(summand)
        if terms is not None:
            cross = jnp.zeros(self.size, cross.dtype).at[terms].add(cross)
        return cross, square

    def triangularize(self, triangle: Array, at: Array | None) -> tuple[Array, Array]:
        """The R factor of `triangle` stacked with [F, y − F · at], and the tally."""

        def absorb(triangle: Array, rows: Any) -> tuple[Array, Array]:
            design, y, tally = self.chunk(rows)
            r = y if at is None else y - design.dot(at)
            stacked = jnp.concatenate([jnp.c_[design.dense(self.size).T, r], triangle])
            return jnp.linalg.qr(stacked, mode="r"), tally

        triangle, tallies = jax.lax.scan(absorb, triangle, self.rows)
        return triangle, jnp.sum(tallies)
