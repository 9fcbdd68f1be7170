"""A prior covariance of coefficients as users state it: a scalar, a diagonal or a matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.arrays import as_finite
from gpbasis.core.jitter import factorize
from gpbasis.core.parameters import Parameter, shape_of
from gpbasis.core.precision import is_traced
from gpbasis.core.tiled import Tiled


def as_covariance(value: Any) -> Any:
    if isinstance(value, Parameter):
        return value
    covariance = as_finite(value, "prior_cov")
    if covariance.ndim > 2 or len(set(covariance.shape)) > 1:
        raise ValueError(f"prior_cov must be a scalar, a vector or square, not {covariance.shape}.")
    if is_traced(covariance):
        return covariance
    variances = np.diagonal(covariance) if covariance.ndim == 2 else covariance
    if np.any(variances < 0):
        raise ValueError(f"prior_cov holds variances, which cannot be negative: {variances}.")
    if covariance.ndim == 2:
        sd = np.sqrt(np.where(variances > 0, variances, 1))
        correlation, rounding = covariance / np.outer(sd, sd), np.finfo(sd.dtype).eps ** 0.5
        if np.abs(correlation - correlation.T).max() > rounding:
            raise ValueError("prior_cov must be symmetric.")
        if np.linalg.eigvalsh(correlation)[0] < -rounding:
            raise ValueError("prior_cov must be positive semi-definite.")
    return covariance


def check_size(covariance: Any, size: int) -> None:
    if set(shape_of(covariance)) - {size}:
        raise ValueError(f"prior_cov has shape {shape_of(covariance)}, but there are {size} terms.")


def square_root(covariance: Array, size: int) -> Float[Array, "p p"]:
    if covariance.ndim < 2:
        return jnp.diag(jnp.broadcast_to(jnp.sqrt(covariance), (size,)))
    variances = jnp.diagonal(covariance)
    factor, _ = factorize(Tiled.from_dense(covariance, variances))
    return jnp.where(variances[:, None] > 0, jnp.tril(factor), 0)
