"""`Obs`: what was measured, where, and how well."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_real, name_rows
from gpbasis.core.component import Component
from gpbasis.core.precision import is_traced, namespace, precision_of
from gpbasis.data.noise import as_noise, check_noise


class Obs(Component):
    """Observations y of an unknown function at the points x.

    Args:
        x: `(n,)` or `(n, d)`. Dates count as seconds since 1970.
        y: `(n,)`, or `(n, q)` for q outputs.
        noise: A standard deviation. `None` is learned, a number or array is known, and 0 is exact.
            A `Positive`, a `Noise` or a function of one point also serve.
        mask: True where observed, shaped `(n,)` or like y. Other entries may hold anything.

    >>> Obs([0, 1, 2], [0.1, float("nan"), 0.9], noise=0.05, mask=[True, False, True])
    Obs(x=[0, 1, 2], y=[0.1, nan, 0.9], noise=0.05, mask=[1, 0, 1])
    """

    x: Any
    y: Any
    noise: Any
    mask: Any
    dtype: np.dtype = eqx.field(static=True, repr=False)

    def __init__(self, x: Any, y: Any, *, noise: Any = None, mask: Any = None) -> None:
        points, values = as_real(x, "x"), as_real(y, "y")
        _check_shapes(points.shape, values.shape)
        observed = _observed(mask, x, y, values.shape)
        from_column = values.shape[1:] == (1,)
        if from_column:
            values, observed = values[:, 0], observed[:, 0]
        self.x, self.y, self.mask = points, values, observed
        self.noise = as_noise(noise, values.shape, from_column)
        self.dtype = precision_of(points, values)
        if not is_traced(observed):
            _check_finite(points, observed, "x")
            _check_finite(values, observed, "y")
            check_noise(self.noise, observed)

    @property
    def inputs(self) -> int:
        return self.x.shape[1] if self.x.ndim == 2 else 1

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of the function's value: `()` or `(q,)`."""
        return self.y.shape[1:]

    def points(self) -> Float[Array, "n d"]:
        """The points as rows. A masked one, which may hold anything, repeats an observed one."""
        points = jnp.reshape(self.x, (len(self.x), -1))
        seen = jnp.reshape(self.mask, (len(points), -1)).any(axis=1, keepdims=True)
        stand_in = jnp.nan_to_num(points[jnp.argmax(seen)], posinf=0, neginf=0)
        return jnp.where(seen, points, stand_in[None])


def _check_shapes(x: tuple[int, ...], y: tuple[int, ...]) -> None:
    if len(x) not in (1, 2) or len(y) not in (1, 2):
        raise ValueError(
            f"x must be (n,) or (n, d) and y (n,) or (n, q), but they are {x} and {y}."
        )
    if x[0] != y[0]:
        raise ValueError(f"x and y must have one row each per point, but have shapes {x} and {y}.")
    if 0 in x or 0 in y:
        raise ValueError(f"The data have no rows or no columns: x has shape {x} and y {y}.")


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


def _check_finite(values: Any, observed: Any, name: str) -> None:
    if is_traced(values) or (finite := np.isfinite(values)).all():
        return
    if name == "x":
        finite, observed = finite.reshape(len(values), -1), observed.reshape(len(values), -1)
        observed = observed.any(axis=1, keepdims=True)
    if (bad := ~finite & observed).any():
        raise ValueError(
            f"{name} is NaN or infinite in {name_rows(bad)}. Pass mask=, True where observed, "
            "to leave such entries out."
        )
