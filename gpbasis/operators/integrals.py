"""Operators that gather a function's values over many points."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.arrays import as_count, as_finite, as_real
from gpbasis.core.component import Component, replace
from gpbasis.core.quadrature import piecewise_legendre
from gpbasis.operators.algebra import Function, LinearOperator

# Nodes along each input, by the number of inputs. A kernel needs the square of their total.
_DEFAULT_NODES = {1: 128, 2: 32, 3: 12}


class PerRow(Component):
    """Numbers of which each row of x has its own."""

    values: Any


class WeightedSum(LinearOperator):
    weights: Any

    @property
    def site(self) -> str:
        return "set"

    def _apply(self, function: Function, x: Array) -> Array:
        weights = getattr(self.weights, "values", self.weights)
        if weights.shape != x.shape[:1]:
            raise ValueError(f"Each row has {len(x)} points, but weights of shape {weights.shape}.")
        return jnp.tensordot(weights, jax.vmap(function)(x), axes=1)


def weighted_sum(weights: Any) -> LinearOperator:
    """Σⱼ wᵢⱼ f(xᵢⱼ), for points `(n, m, d)` and weights `(n, m)`, or `(m,)` for all rows alike."""
    weights = as_real(weights, "weights")
    if weights.ndim not in (1, 2):
        raise ValueError(f"weights must be (n, m) or (m,), but are {weights.shape}.")
    return WeightedSum(PerRow(weights) if weights.ndim == 2 else as_finite(weights, "weights"))


class Integral(LinearOperator):
    """The integral over a box, given as its lower corner and then its upper corner."""

    nodes: int | None = eqx.field(static=True, default=None)
    # For each input, None or the points at which the integrand is not smooth.
    breaks: Any = None
    # The nodes between two breaks that integrate the pieces exactly.
    nodes_per_piece: int = eqx.field(static=True, default=0, repr=False)

    @property
    def site(self) -> str:
        return "box"

    def with_nodes(self, nodes: int) -> Self:
        """This integral by that many Gauss–Legendre nodes along each input."""
        return replace(self, nodes=as_count(nodes, "nodes", least=1))

    def node_count(self, inputs: int) -> int:
        return self.nodes or _DEFAULT_NODES.get(inputs, 6)

    def _axis_rule(self, axis: int, lower: Array, upper: Array) -> tuple[Array, Array]:
        ends, count = jnp.stack([lower[axis], upper[axis]]), self.node_count(len(lower))
        if self.breaks is not None and self.breaks[axis] is not None:
            inner = jnp.clip(self.breaks[axis], ends.min(), ends.max())
            ends = jnp.r_[ends[:1], jnp.where(ends[0] <= ends[1], inner, inner[::-1]), ends[1:]]
            count = max(self.nodes_per_piece, -(-count // len(ends)))
        return piecewise_legendre(ends, count)

    def _apply(self, function: Function, x: Array) -> Array:
        lower, upper = jnp.split(x, 2)
        rules = [self._axis_rule(axis, lower, upper) for axis in range(len(lower))]
        grid = jnp.meshgrid(*(nodes for nodes, _ in rules), indexing="ij")
        weights = functools.reduce(jnp.kron, (weights for _, weights in rules))
        values = jax.vmap(function)(jnp.stack(grid, axis=-1).reshape(-1, len(lower)))
        return jnp.tensordot(weights, values, axes=1)

    def __repr__(self) -> str:
        return "integral" if self.nodes is None else f"integral.with_nodes({self.nodes})"


def map_integrals(change: Any, tree: Any) -> Any:
    def is_integral(node: Any) -> bool:
        return isinstance(node, Integral)

    return jax.tree.map(lambda n: change(n) if is_integral(n) else n, tree, is_leaf=is_integral)
