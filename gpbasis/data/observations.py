"""`Obs`: what was measured, where, and how well."""

import math
import operator
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.core.arrays import as_real, as_real_or_complex, check_finite
from gpbasis.core.component import Component, replace
from gpbasis.core.parameters import Free
from gpbasis.core.precision import is_traced, namespace, precision_of
from gpbasis.core.trees import is_parameter, parameters_of, same
from gpbasis.data.labels import Labels, check_row_order
from gpbasis.data.noise import as_noise, check_noise, is_per_row, known_to_be_zero, map_noise_rows
from gpbasis.data.points import as_optional_operator, as_site_array
from gpbasis.operators.algebra import LinearOperator
from gpbasis.operators.sites import Sites, map_per_row, per_row_values

_ADVICE = " Pass mask=, True where observed, to leave such entries out."


class Obs(Component):
    """Observations y of an unknown function at the points x.

    Args:
        x: `(n,)` or `(n, d)`. Dates count as seconds since 1970.
        y: `(n,)`, or `(n, q)` for q outputs.
            An operator's axes come last: `(n, d)` for `ops.grad`.
        op: What was measured of the function, from `gpbasis.ops`. By default, its value.
        noise: A standard deviation. `None` is learned, a number or array is known, and 0 is exact.
            A `Positive`, a `Noise` or a function of one point also serve.
        mask: True where observed, shaped `(n,)` or like y. Other entries may hold anything.

    >>> Obs([0, 1, 2], [0.1, float("nan"), 0.9], noise=0.05, mask=[True, False, True])
    Obs(x=[0, 1, 2], y=[0.1, nan, 0.9], noise=0.05, mask=[1, 0, 1])
    """

    x: Any
    y: Any
    op: LinearOperator | None
    noise: Any
    mask: Any
    dtype: np.dtype = eqx.field(static=True, repr=False)
    # The operator's axes, and how many of the n · width rows are known to be exact.
    components: tuple[int, ...] = eqx.field(static=True, repr=False)
    exact_rows: int = eqx.field(static=True, repr=False)
    x_labels: Labels = eqx.field(static=True, repr=False)
    y_labels: Labels = eqx.field(static=True, repr=False)

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        op: LinearOperator | None = None,
        noise: Any = None,
        mask: Any = None,
    ) -> None:
        points, given = as_real(x, "x"), as_real_or_complex(y, "y")
        _check_rows(points.shape, given.shape)
        check_row_order(x=x, y=y, noise=noise, mask=mask)
        self.op, self.dtype = as_optional_operator(op), precision_of(points, given)
        self.x_labels = Labels.of(x) if self.op is None or self.op.site == "point" else Labels()
        self.y_labels = Labels.of(y) if self.op is None else Labels()
        self.components = Sites(as_site_array(points, self.op), self.op).shape
        shape = _shape_of_y(given.shape, self.components)
        self.x, self.y = points, given.reshape(shape)
        self.mask = _observed(mask, x, y, given.shape).reshape(shape)
        self.noise = as_noise(noise, shape, given.shape)
        self.exact_rows = self._count_exact(self.noise)
        if not is_traced(self.mask):
            seen = self.mask if len(shape) == 1 else self.mask.reshape(shape[0], -1).any(axis=1)
            check_finite(self.y, self.mask, "y", _ADVICE)
            for values, name in [
                (points, "x"),
                *((v, "A weight") for v in per_row_values(self.op)),
            ]:
                check_finite(values, seen.reshape(-1, *[1] * (values.ndim - 1)), name, _ADVICE)
            check_noise(self.noise, self.mask)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of the function's value: `()` or `(q,)`."""
        return self.y.shape[1 : self.y.ndim - len(self.components)]

    @property
    def _inputs(self) -> int:
        if self.op is not None:
            return self._sites().inputs
        return as_site_array(self.x, None).shape[1]

    @property
    def _width(self) -> int:
        return math.prod(self.components)

    def _sites(self) -> Sites:
        return Sites(as_site_array(self.x, self.op), self.op, self.components)

    def _clean_sites(self) -> Sites:
        """The sites, where a masked one, which may hold anything, repeats an observed one."""
        seen = jnp.reshape(self.mask, (len(self.x), -1)).any(axis=1)

        def clean(array: Any) -> Array:
            stand_in = jnp.nan_to_num(jnp.asarray(array)[jnp.argmax(seen)], posinf=0, neginf=0)
            return jnp.where(seen.reshape(-1, *[1] * stand_in.ndim), array, stand_in[None])

        return self._sites().map_rows(clean)

    def _as_rows(self, like_y: Any) -> Any:
        """`(n · width, q)`: rows by point and then by component, and a column for each output."""
        outputs = math.prod(self.outputs)
        return like_y.reshape(len(like_y), outputs, -1).swapaxes(1, 2).reshape(-1, outputs)

    def _like_y(self, rows: Any) -> Any:
        return rows.reshape(len(self.y), -1, rows.shape[1]).swapaxes(1, 2).reshape(self.y.shape)

    def _count_exact(self, noise: Any) -> int:
        exact = known_to_be_zero(noise, self.y.shape)
        return int(self._as_rows(exact).any(axis=1).sum()) if exact.any() else 0

    def _has_kind_of(self, other: "Obs") -> bool:
        """Whether the two have one operator, and one noise that is the same for all rows."""
        uniform = not any(is_per_row(block.noise, block.y.shape) for block in (self, other))
        return uniform and same(self.op, other.op) and same(self.noise, other.noise)

    def _joined(self, other: "Obs") -> Self:
        """This block with the rows of another under the same operator, and this block's noise."""
        pairs = (self._sites().x, other._sites().x), (self.y, other.y), (self.mask, other.mask)
        x, y, mask = (namespace(pair).concatenate(pair) for pair in pairs)
        x = x.reshape(len(x), *self.x.shape[1:])
        joined = replace(self, x=x, y=y, mask=mask, dtype=precision_of(self, other))
        return joined._with_noise(self.noise)

    def _in_order(self, x_labels: Labels, y_labels: Labels) -> Self:
        """The block with its named columns in the order of other blocks'."""
        block = self
        if (order := x_labels.order_in(self.x_labels)) is not None:
            if self.op is not None or callable(self.noise):
                raise ValueError(
                    f"A block with an operator or a noise function has the columns "
                    f"{self.x_labels.names}. Put them in the order, {x_labels.names}."
                )
            block = replace(block, x=self.x[:, order], x_labels=x_labels)
        if y_labels.order_in(self.y_labels) is not None:
            raise ValueError(
                f"y has the columns {self.y_labels.names}, but must have {y_labels.names}."
            )
        return block

    def _map_rows(self, function: Callable[[Any], Any]) -> Self:
        """Apply `function`, such as a slice, to every array that has one entry for each row."""
        x, y, mask = map(function, (self.x, self.y, self.mask))
        noise = map_noise_rows(function, self.noise, self.y.shape)
        return replace(self, x=x, y=y, mask=mask, noise=noise, op=map_per_row(function, self.op))

    def _observed_points(self) -> np.ndarray:
        """The rows of x at which anything was observed, or the first if there are none."""
        rows = np.flatnonzero(self.mask.reshape(len(self.y), -1).any(axis=1))
        return rows if len(rows) else np.zeros(1, int)

    def _observed_rows(self) -> Self:
        return self._map_rows(operator.itemgetter(self._observed_points()))

    def _with_parameters_of(self, other: "Obs") -> Self:
        """These rows, with the noise and operator that were fitted to other rows like them."""
        noise = other.noise
        if is_per_row(self.noise, self.y.shape):
            noise = jax.tree.map(
                lambda own, found: found if isinstance(own, Free) else own,
                *(self.noise, noise),
                is_leaf=is_parameter,
            )
        own_rows = iter(per_row_values(self.op))
        return replace(self, noise=noise, op=map_per_row(lambda _: next(own_rows), other.op))

    @property
    def _learns_per_row(self) -> bool:
        """Whether some parameter has a value for each row, so that no row can be added or cut."""
        parameters = (p for _, p in parameters_of(self.noise) if isinstance(p, Free))
        return not callable(self.noise) and any(is_per_row(p, self.y.shape) for p in parameters)

    def _with_noise(self, noise: Any) -> Self:
        return replace(self, noise=noise, exact_rows=self._count_exact(noise))


def _check_rows(x: tuple[int, ...], y: tuple[int, ...]) -> None:
    if not x or not y or x[0] != y[0]:
        raise ValueError(f"x and y must have one row each per point, but have shapes {x} and {y}.")
    if 0 in x or 0 in y:
        raise ValueError(f"The data have no rows or no columns: x has shape {x} and y {y}.")


def _shape_of_y(given: tuple[int, ...], components: tuple[int, ...]) -> tuple[int, ...]:
    plain = (given[0], *components)
    if given in (plain, (given[0], 1, *components)) or math.prod(given[1:] + components) == 1:
        return plain
    if len(given) == len(plain) + 1 and given[2:] == components:
        return given
    axes = "".join(f", {size}" for size in components)
    raise ValueError(
        f"y must be (n{axes or ','}), or (n, q{axes}) for q outputs, but has shape {given}."
    )


def _observed(mask: Any, x: Any, y: Any, shape: tuple[int, ...]) -> Any:
    """The user's mask joined with those of NumPy masked arrays, shaped like y."""
    by_row = (shape[0],) + (1,) * (len(shape) - 1)
    observed = np.ones(shape, bool)
    if np.ma.is_masked(y):
        observed &= ~np.ma.getmaskarray(y)
    if np.ma.is_masked(x):
        observed &= ~np.ma.getmaskarray(x).reshape(shape[0], -1).any(axis=1).reshape(by_row)
    if mask is None:
        return observed
    mask = as_real(mask, "mask")
    if mask.shape not in (shape, shape[:1], (shape[0], 1)):
        raise ValueError(f"mask has shape {mask.shape}, but must be {shape[:1]} or y's {shape}.")
    if not is_traced(mask) and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must be True where observed and False elsewhere, not row numbers.")
    mask = mask if mask.shape == shape else mask.reshape(by_row)
    return namespace(mask).logical_and(mask != 0, observed)
