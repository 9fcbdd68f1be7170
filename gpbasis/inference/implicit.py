"""The derivative of an optimum, by the implicit function theorem."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.precision import exact_products
from gpbasis.inference.objective import Objective

# A point is no minimum if the loss could fall by this much more, or curves down by this much.
_SLACK = 1e-2


@eqx.filter_custom_jvp
def as_optimum(objective: Objective, z: Array) -> Array:
    """z, which moves as the objective's minimum does. Its derivative is NaN if it is none."""
    return z


@as_optimum.def_jvp
def _as_optimum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    objective, z = primals[0], as_optimum(*primals)
    if objective.is_stochastic:
        raise TypeError("A fit in minibatches has no derivative. Differentiate `condition`.")
    if not len(z):
        return z, jnp.zeros_like(z)
    with exact_products():
        gradient, change = eqx.filter_jvp(
            lambda objective: jax.grad(objective.__call__)(z), (objective,), tangents[:1]
        )
        hessian = objective.hessian(z)
        inverse = jnp.linalg.pinv(hessian, rtol=jnp.finfo(z.dtype).eps ** 0.75, hermitian=True)
        lowest = jnp.linalg.eigvalsh(jax.lax.stop_gradient(hessian))[0]
        is_minimum = (gradient @ inverse @ gradient < _SLACK) & (lowest > -_SLACK)
        return z, jnp.zeros_like(z) if change is None else (
            -jnp.where(is_minimum, inverse, jnp.nan) @ change
        )
