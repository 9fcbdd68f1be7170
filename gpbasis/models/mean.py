"""A Gaussian process's prior mean, and the scales that the data show about it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_finite
from gpbasis.core.component import replace
from gpbasis.core.parameters import Parameter, Real, shape_of, start
from gpbasis.core.trees import adopt
from gpbasis.data.points import evaluate_at


def as_mean(mean: Any) -> Any:
    if mean is None or isinstance(mean, Parameter) or callable(mean):
        return adopt(mean)
    return as_finite(mean, "mean")


def check_mean(mean: Any, outputs: tuple[int, ...]) -> None:
    if not callable(mean) and shape_of(mean) not in ((), (1,), outputs):
        raise ValueError(
            f"mean has shape {shape_of(mean)}, but must be one number, one for each output, or a "
            "function of a point."
        )


def with_mean_start(mean: Any, average: Array, spread: Array) -> Any:
    """`average` and `spread` are those of y, with its shape less the rows."""
    if mean is None:
        return average
    mean = start(mean, average if isinstance(mean, Real) else jnp.abs(average))
    if isinstance(mean, Real):
        return replace(mean, stride=spread if mean.raw.shape == spread.shape else spread.min())
    return mean


def mean_at(mean: Any, points: Float[Array, "n d"], outputs: int) -> Float[Array, "n q"]:
    """A resolved mean at each point."""
    if callable(mean):
        return evaluate_at(mean, points, (outputs,), "mean")
    return jnp.broadcast_to(mean, (len(points), outputs))
