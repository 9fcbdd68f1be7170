"""Points at which a function is observed or asked for."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_real, name_rows
from gpbasis.core.precision import is_traced


def as_queries(x: Any, inputs: int, dtype: np.dtype) -> tuple[Float[Array, "m d"], bool]:
    """Queries as rows, and whether they were a single point without a leading axis."""
    points = as_real(x, "x")
    single = points.shape == (() if inputs == 1 else (inputs,))
    if single or (inputs == 1 and points.ndim == 1):
        points = points.reshape(-1, inputs)
    if points.ndim != 2 or points.shape[1] != inputs:
        raise ValueError(
            f"x has shape {points.shape}, but the model has {inputs} input{'s' * (inputs > 1)}: "
            f"give shape (n, {inputs})."
        )
    if not is_traced(points) and not (finite := np.isfinite(points)).all():
        raise ValueError(f"x is NaN or infinite in {name_rows(~finite)}.")
    return points.astype(dtype, copy=False), single


def evaluate_at(
    function: Callable[..., Any], points: Array, shape: tuple[int, ...], name: str
) -> Array:
    """A user's function of one point, which gives a number or an array of `shape`, at each."""

    def at(point: Array) -> Array:
        value = jnp.asarray(function(point), points.dtype)
        if value.shape in ((), (1,)):
            return jnp.broadcast_to(value.reshape(()), shape)
        if value.size != math.prod(shape):
            raise ValueError(
                f"The {name} function must return shape {shape} for one point of shape "
                f"{point.shape}, but returned {value.shape}."
            )
        return value.reshape(shape)

    try:
        return jax.vmap(at)(points)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"The {name} function must be written with jax.numpy, not numpy, math or `if` on x."
        ) from error
