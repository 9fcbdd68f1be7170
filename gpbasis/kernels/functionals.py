"""A kernel under operators: the covariance between measurements of a function."""

import functools
import math
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.core.compiling import compiled
from gpbasis.core.component import replace
from gpbasis.core.encoding import is_ours
from gpbasis.core.precision import is_traced
from gpbasis.core.trees import resolve
from gpbasis.kernels import boxes
from gpbasis.kernels.base import Block, Kernel, block, diagonal, walk
from gpbasis.kernels.combined import Sum
from gpbasis.kernels.stationary import Stationary
from gpbasis.operators.accuracy import require_resolved
from gpbasis.operators.algebra import flat_apply, stack
from gpbasis.operators.derivatives import Gradient, partial
from gpbasis.operators.integrals import Integral
from gpbasis.operators.sites import Sites


def cross_covariance(kernel: Kernel, first: Sites, second: Sites) -> Block:
    """L k L′ for a resolved kernel, with a row for each row of `first`."""
    if first.op is None and second.op is None:
        return block(kernel, first.x, second.x)
    if type(kernel) is Sum and kernel.dims is None:
        return jnp.asarray(sum(cross_covariance(term, first, second) for term in kernel.terms))
    if _has_profile(kernel):
        if all(sites.is_local and sites.order <= 1 for sites in (first, second)):
            return _from_profile(kernel, first, second)
        if _by_lags(kernel, first) and _by_lags(kernel, second):
            pair = functools.partial(boxes.with_box, kernel)
            return jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(first.x, second.x)
        if _by_lags(kernel, first):
            point = functools.partial(boxes.with_point, kernel)
            return second.measure(lambda x: jax.vmap(point, (0, None))(first.x, x))
        if _by_lags(kernel, second):
            return cross_covariance(kernel, second, first).T
    return by_autodiff(kernel, first, second)


def _has_profile(kernel: Kernel) -> TypeGuard[Stationary]:
    return isinstance(kernel, Stationary) and type(kernel)._block is Stationary._block


def _by_lags(kernel: Kernel, sites: Sites) -> bool:
    """Whether these are integrals that `boxes` takes, in place of the operator's own rule."""
    if type(kernel) is Sum and kernel.dims is None:
        return all(_by_lags(term, sites) for term in kernel.terms)
    is_plain = isinstance(sites.op, Integral) and sites.op.nodes is None
    return is_plain and _has_profile(kernel) and kernel.dims is None


def cost(kernel: Kernel, sites: Sites) -> int:
    """The square root of how many values of the kernel a pair of sites takes."""
    return (
        math.isqrt(boxes.evaluations(sites.inputs))
        if _by_lags(kernel, sites)
        else sites.evaluations
    )


def check_quadrature(kernel: Kernel, sites: Sites) -> None:
    """Refuse boxes for which the operator's rule is too coarse to resolve the kernel."""
    # A finer rule would cost the square of its nodes.
    if not _by_lags(kernel, sites):
        require_resolved(kernel, sites, _resolved_variances, 3 / 4)


def check_derivatives(kernel: Kernel, sites: Sites) -> None:
    """Refuse a user's kernel whose derivatives go wrong where its two points coincide."""
    if sites.kind != "point" or not sites.order or not len(sites) or is_traced(kernel, sites):
        return
    if all(is_ours(type(part)) for part in walk(kernel)):
        return
    is_sound = _is_continuous(kernel, sites.map_rows(lambda array: array[:1]))
    if not is_traced(is_sound) and not is_sound:
        raise ValueError(
            f"The derivatives of {kernel!r} are no covariance where x = x2, as happens with the "
            "square root of a distance, or a kernel that is too rough. Write it as a smooth "
            "function of the squared distance, or build it from the Matérn kernels."
        )


@compiled
def _is_continuous(kernel: Kernel, one: Sites) -> Array:
    """Whether a site's variances are enough for its covariances with sites right beside it."""
    kernel, one = resolve((kernel, one), one.x.dtype)
    steps = jnp.finfo(one.x.dtype).eps ** jnp.array([0.55, 0.3], one.x.dtype)

    def obeys(sites: Sites, step: Array) -> Array:
        moved = replace(sites, x=sites.x + step * jnp.where(sites.x == 0, 1, -sites.x))
        own, squares = (
            variances(kernel, sites),
            jnp.diagonal(cross_covariance(kernel, sites, moved)) ** 2,
        )
        return jnp.all((own >= 0) & ~(squares > 1.1 * own * variances(kernel, moved)))

    # An operator that annihilates the kernel leaves only rounding, unlike plain derivatives.
    plain = Sites(one.x, stack(*(partial(*[axis] * one.order) for axis in range(one.inputs))))
    each = jax.vmap(obeys, (None, 0))
    return each(one, steps).all() | each(plain, steps).all()


@compiled
def _resolved_variances(kernel: Kernel, sites: Sites) -> Array:
    return variances(*resolve((kernel, sites), sites.x.dtype))


def by_autodiff(kernel: Kernel, first: Sites, second: Sites) -> Block:
    return second.measure(lambda x2: first.measure(lambda x: kernel(x, x2)))


def variances(kernel: Kernel, sites: Sites) -> Float[Array, " n"]:
    """The diagonal of `cross_covariance(kernel, sites, sites)`."""
    if sites.op is None:
        return diagonal(kernel, sites.x)

    def at(index: Array) -> Array:
        one = sites.map_rows(lambda array: array[index][None])
        return jnp.diagonal(cross_covariance(kernel, one, one))

    batch = max(1, 2**20 // cost(kernel, sites) ** 2)
    indices = jnp.arange(len(sites))
    if len(sites) <= batch:
        return jax.vmap(at)(indices).ravel()
    return jax.lax.map(jax.checkpoint(at), indices, batch_size=batch).ravel()


class _Jet(NamedTuple):
    """A first-order operator as `level` · f + `slope` · ∇f. None is a part that is absent."""

    level: Float[Array, "n c"] | None
    slope: Float[Array, "n c d"] | None


def _jet(sites: Sites) -> _Jet:
    count, inputs = sites.x.shape
    if sites.op is None:
        return _Jet(jnp.ones((count, 1), sites.x.dtype), None)
    if isinstance(sites.op, Gradient):
        return _Jet(
            None, jnp.broadcast_to(jnp.eye(inputs, dtype=sites.x.dtype), (count, inputs, inputs))
        )
    # The operator's coefficients are what it makes of 1 and of each coordinate.
    both = sites.each(lambda op, x: flat_apply(op, lambda p: jnp.append(1, p - x), x).T)
    return _Jet(both[..., 0], both[..., 1:] if sites.order else None)


def _from_profile(kernel: Stationary, first: Sites, second: Sites) -> Block:
    """With k = g(r²), Λ = 1/l² and δ = Λ(x − x′): ∇k = 2g′δ = −∇′k, and ∇∇′k = −4g″δδᵀ − 2g′Λ."""
    inputs = first.inputs
    columns = np.arange(inputs) if kernel.dims is None else np.array(kernel.dims)
    stiffness = jnp.zeros(inputs, first.x.dtype).at[columns].add(kernel.lengthscale**-2)
    difference = first.x[:, :, None] - second.x.T[None]
    delta = difference * stiffness[None, :, None]
    r2 = jnp.sum(difference * delta, axis=1)[:, None, :, None]

    def g(order: int, r2: Array = r2) -> Array:
        if not order:
            return kernel.amplitude**2 * kernel.profile(r2)
        return jax.jvp(lambda r2: g(order - 1, r2), (r2,), (jnp.ones_like(r2),))[1]

    # Axes: point, component, second point, second component.
    a, b = _jet(first), _jet(second)
    a_is_grad, b_is_grad = (isinstance(sites.op, Gradient) for sites in (first, second))
    left = right = jnp.zeros(())
    if a.slope is not None:
        left = (delta if a_is_grad else jnp.einsum("ncd,ndm->ncm", a.slope, delta))[..., None]
    if b.slope is not None:
        right = delta.swapaxes(1, 2) if b_is_grad else jnp.einsum("med,ndm->nme", b.slope, delta)
        right = right[:, None]
    terms = []
    if a.level is not None and b.level is not None:
        terms.append(g(0) * a.level[:, :, None, None] * b.level[None, None])
    if a.slope is not None and b.level is not None:
        terms.append(2 * g(1) * left * b.level[None, None])
    if a.level is not None and b.slope is not None:
        terms.append(-2 * g(1) * a.level[:, :, None, None] * right)
    if a.slope is not None and b.slope is not None:
        if a_is_grad and b_is_grad:
            metric = jnp.diag(stiffness)[None, :, None]
        else:
            metric = jnp.einsum("ncd,d,med->ncme", a.slope, stiffness, b.slope)
        terms.append(-4 * g(2) * left * right - 2 * g(1) * metric)
    return jnp.asarray(sum(terms)).reshape(len(first) * first.width, len(second) * second.width)
