"""Points at which a function is observed or asked for."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.core.arrays import as_real, check_finite
from gpbasis.core.component import replace
from gpbasis.operators.algebra import Function, LinearOperator, as_operator
from gpbasis.operators.derivatives import Identity
from gpbasis.operators.sites import Sites, per_row_values

# Copying this is several times faster than equinox's constructor, which a single query would feel.
_VALUES = Sites(None)


def as_optional_operator(op: Any) -> LinearOperator | None:
    return None if op is None or isinstance(op, Identity) else as_operator(op)


def as_site_array(x: Any, op: LinearOperator | None) -> Any:
    """x with an axis of inputs: `(n, d)` for points, `(n, 2d)` for boxes, `(n, m, d)` for sets."""
    kind = "point" if op is None else as_operator(op).site
    if x.ndim == {"point": 1, "set": 2}.get(kind):
        return x[..., None]
    if x.ndim == (3 if kind == "set" else 2) and not (kind == "box" and x.shape[1] % 2):
        return x
    forms = {
        "point": "(n,) or (n, d)",
        "box": "(n, 2d) for ops.integral, lower corners and then upper",
        "set": "(n, m, d) for ops.weighted_sum",
    }
    raise ValueError(f"x must be {forms[kind]}, but has shape {x.shape}.")


def as_queries(x: Any, op: Any, inputs: int, dtype: np.dtype) -> tuple[Sites, bool]:
    """Queries as sites, and whether they were a single one without a leading axis."""
    op, given = as_optional_operator(op), as_real(x, "x")
    kind = "point" if op is None else op.site
    if kind == "set":
        single = given.ndim == (1 if inputs == 1 else 2)
    else:
        single = given.shape == (
            (2 * inputs,) if kind == "box" else () if inputs == 1 else (inputs,)
        )
    array = as_site_array(given[None] if single else given, op).astype(dtype, copy=False)
    if array.shape[-1] != inputs * (2 if kind == "box" else 1):
        raise ValueError(
            f"x has shape {given.shape}, but the model has {inputs} input{'s' * (inputs > 1)}."
        )
    check_finite(array, True, "x")
    for values in per_row_values(op):
        check_finite(values, True, "A weight")
    return (replace(_VALUES, x=array) if op is None else Sites(array, op)), single


@contextlib.contextmanager
def written_in_jax(name: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"The {name} function must be written with jax.numpy, not numpy, math or `if` on x."
        ) from error


def with_shape(function: Callable[..., Any], shape: tuple[int, ...], name: str) -> Function:
    """A user's function of one point, which may give one number for all of `shape`."""

    def at(point: Array) -> Array:
        with written_in_jax(name):
            value = jnp.asarray(function(point), point.dtype)
        if value.shape in ((), (1,)):
            return jnp.broadcast_to(value.reshape(()), shape)
        if value.size != math.prod(shape):
            raise ValueError(
                f"The {name} function must return shape {shape} for one point of shape "
                f"{point.shape}, but returned {value.shape}."
            )
        return value.reshape(shape)

    return at
