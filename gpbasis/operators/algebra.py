"""What an operator is, and how operators combine."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.core.arrays import as_count, as_finite
from gpbasis.core.component import Component
from gpbasis.core.parameters import Parameter
from gpbasis.core.trees import adopt, resolve

Function = Callable[[Array], Array]


class LinearOperator(Component):
    """Maps a function of one point to a function of one site: a point, a box or a set of points.

    The function may return an array, and the operator's own axes then come after its axes.
    """

    # Makes `array @ operator` come to `__rmatmul__`.
    __array_ufunc__: ClassVar[None] = None

    @property
    def order(self) -> int:
        """The highest order of derivative that the operator takes."""
        return max((part.order for part in self._parts()), default=0)

    @property
    def site(self) -> str:
        """What a row of x is: "point", "box" or "set"."""
        return next((part.site for part in self._parts() if part.site != "point"), "point")

    @property
    def is_local(self) -> bool:
        """Whether the result is known to depend on derivatives at the point alone."""
        return self.site == "point" and all(part.is_local for part in self._parts())

    def __call__(self, function: Function) -> Function:
        def applied(x: Any) -> Array:
            x = jnp.atleast_1d(jnp.asarray(x, jnp.result_type(x, float)))
            return resolve(self, x.dtype)._apply(lambda p: _squeezed(function(p)), x)

        return applied

    @abc.abstractmethod
    def _apply(self, function: Function, x: Array) -> Array:
        """The result at one site, for a resolved operator."""

    def _parts(self) -> list["LinearOperator"]:
        nodes = jax.tree.leaves(list(vars(self).values()), is_leaf=_is_operator)
        return [node for node in nodes if _is_operator(node)]

    def __add__(self, other: "LinearOperator") -> "LinearOperator":
        return Added(self, other)

    def __sub__(self, other: "LinearOperator") -> "LinearOperator":
        return Added(self, -as_operator(other))

    def __neg__(self) -> "LinearOperator":
        return Scaled(-1.0, self)

    def __mul__(self, factor: Any) -> "LinearOperator":
        return Scaled(factor, self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LinearOperator":
        return Scaled(1 / as_finite(divisor, "An operator's divisor"), self)

    def __matmul__(self, inner: "LinearOperator") -> "LinearOperator":
        return Composed(self, inner)

    def __rmatmul__(self, matrix: Any) -> "LinearOperator":
        return Mixed(matrix, self)


def _is_operator(node: Any) -> bool:
    return isinstance(node, LinearOperator)


def _squeezed(value: Any) -> Array:
    value = jnp.asarray(value)
    return value.reshape(()) if value.shape == (1,) else value


def as_operator(op: Any) -> LinearOperator:
    if not _is_operator(op):
        raise TypeError(
            f"Expected an operator, such as ops.grad or 2 * ops.identity, but got {op!r:.100}. "
            "Wrap one of your own in ops.Operator(fn, order=k)."
        )
    return op


def own_shape(op: LinearOperator, x: Any) -> tuple[int, ...]:
    """The axes that a resolved operator adds."""
    return jax.eval_shape(lambda site: op._apply(jnp.sum, site), x).shape


def _as_coefficient(value: Any) -> Any:
    if _is_operator(value):
        raise TypeError("Operators compose with @, not with *.")
    if isinstance(value, Parameter) or callable(value):
        return adopt(value)
    return as_finite(value, "An operator's coefficient")


def _coefficient_at(coefficient: Any, x: Array) -> Array:
    return jnp.asarray(coefficient(x) if callable(coefficient) else coefficient, x.dtype)


def _one_kind_of_site(parts: Any) -> None:
    if len(kinds := {as_operator(part).site for part in parts}) > 1:
        raise ValueError(f"These operators act on different things: {' and '.join(sorted(kinds))}.")


class Added(LinearOperator):
    first: LinearOperator
    second: LinearOperator

    def __check_init__(self) -> None:
        _one_kind_of_site((self.first, self.second))

    def _apply(self, function: Function, x: Array) -> Array:
        first, second = self.first._apply(function, x), self.second._apply(function, x)
        if first.shape != second.shape:
            shapes = own_shape(self.first, x), own_shape(self.second, x)
            raise ValueError(f"Operators of shapes {shapes[0]} and {shapes[1]} cannot be added.")
        return first + second

    def __repr__(self) -> str:
        return f"({self.first!r} + {self.second!r})"


class Scaled(LinearOperator):
    factor: Any = eqx.field(converter=_as_coefficient)
    op: LinearOperator

    def _apply(self, function: Function, x: Array) -> Array:
        factor = _squeezed(_coefficient_at(self.factor, x))
        if factor.ndim and factor.shape != (shape := own_shape(self.op, x)):
            raise ValueError(
                f"A factor of shape {factor.shape} cannot multiply an operator of shape {shape}. "
                "For a factor that varies from row to row, give a function of x."
            )
        value = self.op._apply(function, x)
        return value * jnp.broadcast_to(factor, value.shape)

    def __repr__(self) -> str:
        return f"{self.factor!s} * {self.op!r}"


class Mixed(LinearOperator):
    matrix: Any = eqx.field(converter=_as_coefficient)
    op: LinearOperator

    def _apply(self, function: Function, x: Array) -> Array:
        matrix, shape = _coefficient_at(self.matrix, x), own_shape(self.op, x)
        if len(shape) != 1 or matrix.ndim not in (1, 2) or matrix.shape[-1] != shape[0]:
            raise ValueError(
                f"A matrix of shape {matrix.shape} cannot mix components of shape {shape}."
            )
        return jnp.inner(self.op._apply(function, x), matrix)


class Composed(LinearOperator):
    outer: LinearOperator
    inner: LinearOperator

    def __check_init__(self) -> None:
        if as_operator(self.inner).site != "point" and self.outer.site != "point":
            raise ValueError("Only one of two composed operators may integrate or sum.")

    @property
    def order(self) -> int:
        return self.outer.order + self.inner.order

    def _apply(self, function: Function, x: Array) -> Array:
        return self.outer._apply(lambda point: self.inner._apply(function, point), x)

    def __repr__(self) -> str:
        return f"{self.outer!r} @ ({self.inner!r})"


class Stacked(LinearOperator):
    parts: tuple[LinearOperator, ...]

    def __check_init__(self) -> None:
        _one_kind_of_site(self.parts)

    def _apply(self, function: Function, x: Array) -> Array:
        return jnp.concatenate([flat_apply(part, function, x) for part in self.parts], axis=-1)


def flat_apply(op: LinearOperator, function: Function, x: Array) -> Array:
    """`_apply` with the operator's axes flattened into one."""
    value, shape = op._apply(function, x), own_shape(op, x)
    return value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))


def stack(*operators: LinearOperator) -> LinearOperator:
    """The components of several operators, one after another along one axis."""
    if not operators:
        raise ValueError("stack needs at least one operator.")
    return Stacked(operators)


class Operator(LinearOperator):
    """An operator of your own: `fn(f)` returns a function of one point, and is linear in f.

    `order` is the highest derivative that it takes, which a kernel must be smooth enough for.

    >>> slope = Operator(lambda f: lambda x: jax.grad(f)(x)[0], order=1)
    >>> float(slope(lambda x: x[0] ** 2)(3.0))
    6.0
    """

    fn: Any
    stated_order: int = eqx.field(static=True)

    def __init__(self, fn: Callable[[Function], Function], order: int) -> None:
        self.fn, self.stated_order = adopt(fn), as_count(order, "order")
        if not callable(fn):
            raise TypeError(f"fn must map a function to a function, but is {fn!r}.")

    @property
    def order(self) -> int:
        return self.stated_order

    @property
    def is_local(self) -> bool:
        return False

    def _apply(self, function: Function, x: Array) -> Array:
        shapes = []

        def entry(point: Array, index: Array) -> Array:
            value = function(point)
            shapes.append(value.shape)
            return value.reshape(-1)[index]

        def on_entry(index: Array) -> Array:
            return _squeezed(self.fn(lambda point: entry(point, index))(x))

        # The user's code sees a scalar function: one entry of the array at a time.
        jax.eval_shape(on_entry, np.int32(0))
        if not shapes:
            raise ValueError("The operator never calls the function that it is given.")
        values = jax.vmap(on_entry)(jnp.arange(math.prod(shapes[0])))
        return values.reshape(shapes[0] + values.shape[1:])
