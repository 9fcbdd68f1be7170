"""The rows of a least-squares problem ‖F w − y‖, made a chunk at a time and never held whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int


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


class Stream(eqx.Module):
    """`chunk(i)` gives weighted rows of F and of y. Rows of zeros pad the chunks to one size."""

    chunk: Callable[[Array], tuple[Design, Array]]
    chunks: int = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, chunk: Callable[[Array], tuple[Design, Array]], chunks: int, size: int
    ) -> None:
        # Whatever `chunk` closes over becomes a leaf, where custom derivatives can see it.
        self.chunk = eqx.filter_closure_convert(chunk, np.int32(0))
        self.chunks, self.size = chunks, size

    def first(self) -> tuple[Design, Array]:
        return self.chunk(jnp.int32(0))

    def total(self, summand: Callable[[Design, Array], Any]) -> Any:
        if self.chunks == 1:
            return summand(*self.first())
        # Recomputing each chunk keeps the memory of a gradient bounded too.
        part = jax.checkpoint(lambda index: summand(*self.chunk(index)), prevent_cse=False)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, np.int32(0)))
        indices = np.arange(self.chunks, dtype=np.int32)
        return jax.lax.scan(lambda s, i: (jax.tree.map(jnp.add, s, part(i)), None), zeros, indices)[
            0
        ]

    def moments(self, at: Array | None, frame: Array | None = None) -> tuple[Array, Array, Array]:
        """AᴴA, Aᴴr and rᴴr, for A = F · frame and r = y − F · at."""
        terms = self.first()[0].terms

        def summand(design: Design, y: Array) -> tuple[Array, Array, Array]:
            r = y if at is None else y - design.dot(at)
            if terms is None:
                rows = design.values if frame is None else frame.T @ design.values
                return rows.conj() @ rows.T, rows.conj() @ r, jnp.vdot(r, r).real
            rows = design.values.T
            sums = design.per_cell(rows.conj()[:, :, None] * jnp.c_[rows, r][:, None])
            return sums[:, :, :-1], sums[:, :, -1], jnp.vdot(r, r).real

        gram, cross, square = self.total(summand)
        if terms is None:
            return gram, cross, square
        gram = (
            jnp.zeros((self.size,) * 2, gram.dtype).at[terms[:, :, None], terms[:, None]].add(gram)
        )
        cross = jnp.zeros(self.size, cross.dtype).at[terms].add(cross)
        if frame is None:
            return gram, cross, square
        return frame.conj().T @ gram @ frame, frame.conj().T @ cross, square

    def residual_moments(self, at: Array) -> tuple[Array, Array]:
        """Fᴴr and rᴴr, for r = y − F · at."""
        terms = self.first()[0].terms

        def summand(design: Design, y: Array) -> tuple[Array, Array]:
            r, rows = y - design.dot(at), design.values.conj()
            cross = rows @ r if terms is None else design.per_cell(rows.T * r[:, None])
            return cross, jnp.vdot(r, r).real

        cross, square = self.total(summand)
        if terms is not None:
            cross = jnp.zeros(self.size, cross.dtype).at[terms].add(cross)
        return cross, square

    def triangularize(self, triangle: Array, at: Array | None) -> Array:
        """The R factor of `triangle` stacked with [F, y − F · at]."""

        def absorb(triangle: Array, index: Array) -> tuple[Array, None]:
            design, y = self.chunk(index)
            r = y if at is None else y - design.dot(at)
            rows = jnp.c_[design.dense(self.size).T, r]
            return jnp.linalg.qr(jnp.concatenate([rows, triangle]), mode="r"), None

        return jax.lax.scan(absorb, triangle, jnp.arange(self.chunks, dtype=np.int32))[0]
