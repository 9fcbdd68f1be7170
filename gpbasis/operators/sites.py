"""Rows of x together with the operator that measures the function there."""

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.component import Component, replace
from gpbasis.core.trees import resolve
from gpbasis.operators.algebra import Function, LinearOperator, flat_apply, own_shape
from gpbasis.operators.derivatives import Gradient, along
from gpbasis.operators.integrals import Integral, PerRow

T = TypeVar("T")


def is_row_data(node: Any) -> bool:
    return isinstance(node, PerRow)


def per_row_values(op: LinearOperator | None) -> list[Any]:
    if op is None:
        return []
    return [node.values for node in jax.tree.leaves(op, is_leaf=is_row_data) if is_row_data(node)]


def map_per_row(function: Callable[[Any], Any], op: T) -> T:
    def visit(node: Any) -> Any:
        return PerRow(function(node.values)) if is_row_data(node) else node

    return jax.tree.map(visit, op, is_leaf=is_row_data)


class Picked(LinearOperator):
    """One component of an operator, chosen row by row by a one-hot `choice`."""

    op: LinearOperator
    choice: PerRow

    def _apply(self, function: Function, x: Array) -> Array:
        if isinstance(self.op, Gradient):
            return along(function, self.choice.values)(x)
        return flat_apply(self.op, function, x) @ self.choice.values


class Sites(Component):
    """n sites, each of which gives `width` rows. `op` is None for plain values."""

    x: Any
    op: LinearOperator | None
    # The operator's axes.
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, x: Any, op: LinearOperator | None = None, shape: Any = None) -> None:
        self.x, self.op, self.shape = x, op, () if shape is None else shape
        if op is None or shape is not None:
            return
        for values in per_row_values(op):
            if len(values) != len(x):
                raise ValueError(f"x has {len(x)} rows, but the weights have {len(values)}.")

        def probe(sites: Sites) -> Array:
            plain = resolve(sites, sites.x.dtype)
            return plain.each(lambda op, site: jnp.zeros(own_shape(op, site)))

        self.shape = jax.eval_shape(probe, self).shape[1:]

    def __len__(self) -> int:
        return len(self.x)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return "point" if self.op is None else self.op.site

    @property
    def order(self) -> int:
        return 0 if self.op is None else self.op.order

    @property
    def is_local(self) -> bool:
        return self.op is None or self.op.is_local

    @property
    def inputs(self) -> int:
        return self.x.shape[-1] // (2 if self.kind == "box" else 1)

    @property
    def evaluations(self) -> int:
        """Roughly how many values of the function one site takes, to size tiles and chunks."""
        nodes = jax.tree.leaves(self.op, is_leaf=lambda node: isinstance(node, Integral))
        counts = [
            n.node_count(self.inputs) ** self.inputs for n in nodes if isinstance(n, Integral)
        ]
        points = self.x.shape[1] if self.kind == "set" else max(counts, default=1)
        return self.width * points

    def locations(self) -> Array:
        """For each site, the points that it involves: `(n, k, d)`. A box gives two corners."""
        return self.x.reshape(len(self), -1, self.inputs)

    def map_rows(self, function: Callable[[Any], Any]) -> Self:
        """Apply `function`, such as a slice, to every array that has one entry for each site."""
        return replace(self, x=function(self.x), op=map_per_row(function, self.op))

    def each(self, function: Callable[[Any, Array], T], out_axes: Any = 0) -> T:
        """`function(op, x)` for each site."""
        own, shared = eqx.partition(self.op, is_row_data, is_leaf=is_row_data)

        def at(own: Any, x: Array) -> T:
            return function(eqx.combine(own, shared, is_leaf=is_row_data), x)

        return jax.vmap(at, out_axes=out_axes)(own, self.x)

    def measure(self, function: Function) -> Array:
        """Every row's measurement of `function`, along a new last axis."""
        if self.op is None:
            return jax.vmap(function, out_axes=-1)(self.x)
        values = self.each(lambda op, x: flat_apply(op, function, x), out_axes=-2)
        return values.reshape(*values.shape[:-2], len(self) * self.width)

    def rows(self, index: Any) -> "Sites":
        """Sites of one row each: those at `index` among all rows."""
        chosen = self.map_rows(lambda array: jnp.asarray(array)[index // self.width])
        if chosen.op is None or self.width == 1:
            return chosen
        choice = jax.nn.one_hot(index % self.width, self.width, dtype=self.x.dtype)
        return replace(chosen, op=Picked(chosen.op, PerRow(choice)), shape=())
