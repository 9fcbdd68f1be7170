"""Projection: the expansion that is closest to a function under an inner product."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpbasis.bases import rules
from gpbasis.bases.base import Basis, plain
from gpbasis.bases.functions import as_basis
from gpbasis.core.arrays import as_count, as_real_or_complex
from gpbasis.core.precision import FLOAT32, is_traced, namespace, precision_of, to_host, x64_enabled
from gpbasis.core.storable import storable
from gpbasis.data.observations import Obs
from gpbasis.models.matching import Projection
from gpbasis.models.posterior import Posterior

_MOST_DEFAULT_NODES = 200_000


@storable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Projected(Posterior):
    """A posterior with estimates, in the norm of the inner product, of two errors that its
    covariance leaves out.

    Attributes:
        truncation_error: The part of f that the basis cannot represent.
        quadrature_error: How far the coefficients are from those of exact integrals.
    """

    truncation_error: Any = None
    quadrature_error: Any = None


def project(
    basis: Any,
    f: Any,
    *,
    nodes: int | None = None,
    weight: Callable[..., Any] | None = None,
    domain: Any = None,
    noise: Any = None,
) -> Projected:
    """The expansion that minimises ∫ weight · |f − expansion|².

    Args:
        f: A function of one point, in JAX or plain NumPy. Or its values at the nodes of
            `basis.quadrature(n)`, as an array or an `Obs`.
        nodes: The n of that rule. The default is twice what the mass matrix needs.
        weight: A function of one point, in place of the basis's own weight.
        domain: `(low, high)`, or one pair for each input, to integrate over in place of the
            basis's own. The weight is then 1 unless given.
        noise: The standard deviation of the values, which `coef_cov` passes on.

    >>> import gpbasis as gb
    >>> square = project(gb.bases.Hermite(2), lambda x: x[0] ** 2)
    >>> np.round(square.moments(), 12).tolist()
    [1.0, 2.0]
    """
    basis, domain = as_basis(basis), rules.as_domain(domain)
    axes = _axis_rules(basis, domain, 1, weight is not None)
    inputs, least = len(axes), basis._exact_nodes
    basis._check(inputs, 0)
    basis = basis._on_standard_domain()
    count = None if nodes is None else as_count(nodes, "nodes", least=1)

    def projection(count: int) -> Posterior:
        points, weights = rules.product(_axis_rules(basis, domain, count, weight is not None))
        if weight is not None:
            weights = weights * _checked_weights(_sampled(weight, points))
        data = _at_nodes(f, points, noise)
        own_rule = weight is None and domain is None and count >= least
        return Projection(basis, weights, own_rule and basis._is_orthonormal).condition(data)

    if not callable(f):
        rows = len(f.y if isinstance(f, Obs) else f) / math.prod(len(axis.nodes) for axis in axes)
        result = projection(count or max(1, round(rows ** (1 / inputs))))
        truncation = _truncation(result, basis._size(inputs))
        # What the basis leaves out is also what aliases into the coefficients.
        return _with_errors(result, truncation, truncation)

    is_piecewise = any(len(axis.nodes) > 1 for axis in axes)
    wanted = 2 * least if is_piecewise else max(2 * least, 32)
    affordable = (_MOST_DEFAULT_NODES / math.prod(len(axis.nodes) for axis in axes)) ** (1 / inputs)
    count = count or max(least + 1, min(wanted, int(affordable)))
    # A second rule shows the first's error. A coarser one costs less, and errs on the safe side.
    second = (count + least) // 2 if count > least else count + 2
    result, check = projection(count), projection(second)
    finer = result if count > second else check
    points, weights = finer._dataset.blocks[0].x, finer.model.quadrature_weights
    difference = abs(result(points) - check(points)) ** 2
    return _with_errors(result, _truncation(finer, 0), (weights @ difference) ** 0.5)


def _axis_rules(basis: Basis, domain: Any, count: int, unweighted: bool) -> list[rules.Rule]:
    if domain is None:
        return plain(basis)._rules(count, unweighted=unweighted)
    lows, highs = rules.ends(domain, len(domain) if domain.ndim == 2 else 1)
    xp, found = namespace(domain, basis), []
    for low, high, breaks in zip(lows, highs, plain(basis)._breaks(len(lows)), strict=True):
        inner = [] if breaks is None else list(xp.clip(breaks, low, high))
        found.append(rules.piecewise_legendre(xp.stack([low, *inner, high]), count))
    return found


def _sampled(function: Callable[..., Any], points: Any) -> Any:
    """A function of one point at each: in one call if JAX can trace it, else point by point."""
    try:
        with jax.enable_x64(x64_enabled() or not is_traced(points)):
            return to_host(jax.vmap(lambda x: jnp.asarray(function(x)))(jnp.asarray(points)))
    except (TypeError, ValueError, AttributeError, IndexError):
        # These are how NumPy code fails on a tracer. A real fault fails again here.
        with jax.enable_x64(True):
            return as_real_or_complex([to_host(function(x.copy())) for x in points], "f")


def _checked_weights(weights: Any) -> Any:
    weights = weights.reshape(len(weights))
    if not is_traced(weights) and not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError("weight must be finite and not negative at every quadrature node.")
    return weights


def _at_nodes(f: Any, points: Any, noise: Any) -> Obs:
    if isinstance(f, Obs):
        matches = f.x.size == points.size and (
            is_traced(f.x, points)
            or np.allclose(f.x.reshape(points.shape), points, rtol=1e-6, atol=1e-6 * np.ptp(points))
        )
        if not matches or f.op is not None or not (is_traced(f.mask) or f.mask.all()):
            raise ValueError(
                "project needs a value at every node of basis.quadrature(n). For other data, use "
                "least_squares."
            )
        return f if noise is None else Obs(f.x, f.y, noise=noise)
    values = _sampled(f, points) if callable(f) else as_real_or_complex(f, "f")
    if len(values) != len(points):
        raise ValueError(f"f has {len(values)} values, which is no size of basis.quadrature(n).")
    if not is_traced(values) and not (finite := np.isfinite(values)).all():
        raise ValueError(f"f is NaN or infinite at the node {points[np.argwhere(~finite)[0, 0]]}.")
    return Obs(
        points.astype(FLOAT32) if precision_of(values) == FLOAT32 else points, values, noise=noise
    )


def _truncation(posterior: Posterior, terms: int) -> Any:
    """The residual's norm at the nodes. With no more nodes than terms there is none to see."""
    solution: Any = posterior._solution
    misfit = to_host(solution.misfit).reshape(posterior._dataset.outputs)
    return misfit**0.5 if posterior._dataset.size > terms else misfit * np.nan


def _with_errors(result: Posterior, truncation: Any, quadrature: Any) -> Projected:
    return Projected(**vars(result), truncation_error=truncation, quadrature_error=quadrature)
