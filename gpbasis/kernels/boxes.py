"""Integrals of a stationary kernel over boxes of any width.

Such a kernel depends on the lag u = x − x′ alone, so even a double integral is a single one, of
k(u) times the volume in which the boxes overlap at that lag. The rule breaks wherever either
factor has a kink, and stops where the kernel has decayed.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.core.quadrature import piecewise_legendre
from gpbasis.kernels.stationary import Stationary

# Nodes in each piece, by the number of inputs.
_NODES = {1: 32, 2: 20, 3: 12}


def evaluations(inputs: int) -> int:
    """How many values of the profile a pair of boxes takes."""
    return (4 * _NODES.get(inputs, 6)) ** inputs


def _lags(kernel: Stationary, edges: Array, inputs: int) -> tuple[Array, Array]:
    """Nodes and weights between the edges, in lengthscales, which crowd about 0 as sinh does."""
    edges = jnp.arcsinh(jnp.clip(edges, -kernel._reach, kernel._reach))
    at, weights = piecewise_legendre(edges, _NODES.get(inputs, 6))
    return jnp.sinh(at), weights * jnp.cosh(at)


def _integrate(kernel: Stationary, rules: list[tuple[Array, Array]]) -> Array:
    r2 = functools.reduce(lambda a, b: (a[:, None] + b[None]).ravel(), (u**2 for u, _ in rules))
    return (
        kernel.amplitude**2 * kernel.profile(r2) @ functools.reduce(jnp.kron, (w for _, w in rules))
    )


def with_point(kernel: Stationary, box: Array, x: Array) -> Array:
    """∫ k(t, x) dt over the box."""
    lengths = jnp.broadcast_to(kernel.lengthscale, x.shape)
    rules = []
    for ends in ((box.reshape(2, -1) - x[None]) / lengths[None]).T:
        # The integral does not depend on where it is split.
        split = jax.lax.stop_gradient(jnp.clip(0, ends.min(), ends.max()))
        rules.append(_lags(kernel, jnp.stack([ends[0], split, ends[1]]), len(x)))
    return _integrate(kernel, rules) * jnp.prod(lengths)


def with_box(kernel: Stationary, box: Array, box2: Array) -> Array:
    """∬ k(t, t′) dt dt′ over the two boxes."""
    inputs = len(box) // 2
    lengths, origin = jnp.broadcast_to(kernel.lengthscale, (inputs,)), box[None, :inputs]
    first, second = (((b.reshape(2, -1) - origin) / lengths[None]).T for b in (box, box2))
    rules = []
    for ends, ends2 in zip(first, second, strict=True):
        kinks = jax.lax.stop_gradient((ends[:, None] - ends2[None]).ravel())
        edges = jnp.sort(jnp.append(kinks, jnp.clip(0, kinks.min(), kinks.max())))
        lags, weights = _lags(kernel, edges, inputs)
        overlap = jnp.minimum(ends.max(), ends2.max() + lags) - jnp.maximum(
            ends.min(), ends2.min() + lags
        )
        orientation = jnp.sign(ends[1] - ends[0]) * jnp.sign(ends2[1] - ends2[0])
        rules.append((lags, orientation * weights * overlap))
    return _integrate(kernel, rules) * jnp.prod(lengths) ** 2
