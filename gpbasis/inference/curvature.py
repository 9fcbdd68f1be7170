"""The curvature of a fit's objective, and what it does and does not determine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpbasis.core.component import replace
from gpbasis.core.parameters import Bounded, Free, Latent, Positive, Real
from gpbasis.core.precision import namespace
from gpbasis.core.storable import storable
from gpbasis.core.trees import free_parameters, freeze, map_parameters
from gpbasis.data.dataset import Dataset
from gpbasis.inference.objective import Objective, join
from gpbasis.models.base import Model, Problem

# A direction is flat if five units along it cost less than half a nat. For a logarithm, that is a
# 95% interval of more than eight decades.
_FLAT = 1 / 25
# A coordinate with no natural unit takes this many of its errors, were the others known, as one.
_ERRORS_PER_UNIT = 200
# A minimum is this many nats below a point that lies half a standard error from it.
_NEAR_MINIMUM = 1 / 8


def hyperparameters_only(model: Model, dataset: Dataset) -> Problem:
    """The problem with pseudo-inputs and weights held, and with no bounds but the user's own."""

    def unbounded(parameter: Any) -> Any:
        if not _is_floored(parameter):
            return parameter
        return replace(Positive(parameter.value), implicit=True)

    held = freeze(
        (model._with_design_fixed(), dataset),
        spare=lambda parameter: not isinstance(parameter, Latent),
    )
    return map_parameters(unbounded, held)


def _is_floored(parameter: Any) -> bool:
    return isinstance(parameter, Bounded) and parameter.implicit


class Curvature(NamedTuple):
    """The objective's derivatives in the unconstrained coordinates, and a scale for each."""

    gradient: Any
    hessian: Any
    stride: Any
    # A logarithm or logit with no prior, for which a step of 1 means the same in any problem.
    has_unit: Any
    # Whether a floor that gpbasis set, and not the data, stops the coordinate from falling.
    on_floor: Any
    tolerance: Any


def curvature(model: Model, dataset: Dataset) -> Curvature:
    floored = [path for path, p in free_parameters((model, dataset)) if _is_floored(p)]
    problem = hyperparameters_only(model, dataset)
    objective = Objective.around(*problem)
    z, stride = jnp.zeros_like(objective.origin), objective.stride
    gradient, hessian = jax.grad(objective.__call__)(z), objective.hessian(z)

    def flags(test: Any) -> Any:
        parts = [jnp.full(p.raw.shape, test(path, p)) for path, p in free_parameters(problem)]
        return join(parts, np.dtype(bool))

    def has_unit(_: Any, parameter: Free) -> bool:
        return parameter.prior is None and not isinstance(parameter, Real)

    return Curvature(
        gradient / stride,
        (hessian + hessian.T) / 2 / stride[:, None] / stride[None],
        stride,
        flags(has_unit),
        flags(lambda path, _: path in floored) & (gradient > 0),
        jnp.asarray(model._tolerance(jnp.asarray(dataset.observed_count(), z.dtype)), z.dtype),
    )


@storable
class Spread(NamedTuple):
    """The Gaussian that a curvature implies. Batches have a leading axis."""

    # Infinite on the diagonal, and 0 beside it, for coordinates that are `undetermined`.
    covariance: Any
    # One standard deviation along each principal axis, as columns. Flat axes are 0.
    axes: Any
    undetermined: Any
    # The fall of the objective that a Newton step promises, and the coordinate that gains most.
    shortfall: Any
    culprit: Any
    is_saddle: Any
    is_minimum: Any


def spread(found: Curvature) -> Spread:
    xp = namespace(found)
    finite = xp.isfinite(found.hessian).all(axis=(-2, -1)) & xp.isfinite(found.gradient).all(-1)
    wide = np.float64 if xp is np else found.hessian.dtype
    hessian = xp.where(finite[..., None, None], found.hessian, 0).astype(wide)
    own = xp.diagonal(hessian, axis1=-2, axis2=-1)
    by_error = xp.where(own > 0, _ERRORS_PER_UNIT / xp.sqrt(xp.where(own > 0, own, 1)), 0)
    unit = xp.where(found.has_unit, 1, xp.maximum(found.stride, by_error))
    scaled = hessian * unit[..., :, None] * unit[..., None, :]

    # Only what is free to move has to be at a minimum.
    free = ~found.on_floor & finite[..., None]
    values, vectors = xp.linalg.eigh(scaled * (free[..., :, None] & free[..., None, :]))
    slopes = xp.einsum("...i,...ik->...k", xp.where(free, found.gradient * unit, 0), vectors)
    gains = slopes**2 / (2 * xp.maximum(values, _FLAT))
    is_saddle, shortfall = (values < -_FLAT).any(axis=-1), gains.sum(axis=-1)
    blame = xp.where(is_saddle[..., None], xp.maximum(-values, 0), gains)
    blame = xp.einsum("...k,...ik->...i", blame, vectors**2)
    is_minimum = finite & ~is_saddle & (shortfall <= _NEAR_MINIMUM + found.tolerance)

    values, vectors = xp.linalg.eigh(scaled)
    flat = (values < _FLAT)[..., None, :]
    axes = unit[..., :, None] * vectors / xp.sqrt(xp.maximum(values, _FLAT))[..., None, :]
    # A coordinate is lost if the flat axes, even at the threshold, move it more than the others.
    undetermined = (axes**2 * flat).sum(axis=-1) > (axes**2 * ~flat).sum(axis=-1)
    lost = xp.where(np.eye(own.shape[-1], dtype=bool), xp.inf, 0).reshape(
        (1,) * (own.ndim - 1) + own.shape[-1:] * 2
    )
    covariance = xp.where(
        undetermined[..., :, None] | undetermined[..., None, :], lost, axes @ axes.mT
    )
    dtype = found.hessian.dtype
    return Spread(
        covariance.astype(dtype),
        (axes * ~flat).astype(dtype),
        undetermined,
        xp.where(finite, shortfall, xp.inf),
        xp.argmax(blame, axis=-1) if own.shape[-1] else xp.zeros(own.shape[:-1], int),
        is_saddle,
        is_minimum,
    )
