"""Differential operators, by forward-mode autodiff, which suits functions with many outputs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.arrays import as_count
from gpbasis.operators.algebra import Function, LinearOperator


def along(function: Function, direction: Array) -> Function:
    return lambda x: jax.jvp(function, (x,), (direction,))[1]


class Identity(LinearOperator):
    def _apply(self, function: Function, x: Array) -> Array:
        return function(x)

    def __repr__(self) -> str:
        return "identity"


class Gradient(LinearOperator):
    @property
    def order(self) -> int:
        return 1

    def _apply(self, function: Function, x: Array) -> Array:
        return jax.jacfwd(function)(x)

    def __repr__(self) -> str:
        return "grad"


class Laplacian(LinearOperator):
    @property
    def order(self) -> int:
        return 2

    def _apply(self, function: Function, x: Array) -> Array:
        curvature = jax.vmap(lambda axis: along(along(function, axis), axis)(x))
        return jnp.sum(curvature(jnp.eye(len(x), dtype=x.dtype)), axis=0)

    def __repr__(self) -> str:
        return "laplacian"


class Partial(LinearOperator):
    axes: tuple[int, ...] = eqx.field(static=True)

    @property
    def order(self) -> int:
        return len(self.axes)

    def _apply(self, function: Function, x: Array) -> Array:
        if max(self.axes, default=0) >= len(x):
            raise ValueError(f"{self!r} needs more than the {len(x)} input(s) that x has.")
        for axis in self.axes:
            function = along(function, jnp.eye(len(x), dtype=x.dtype)[axis])
        return function(x)

    def __repr__(self) -> str:
        return f"partial({', '.join(map(str, self.axes))})"


def partial(*axes: Any) -> LinearOperator:
    """The derivative along each of these inputs in turn: `partial(0, 0)` is ∂²/∂x₀²."""
    return Partial(tuple(as_count(axis, "An axis") for axis in axes))
