"""Random features: functions φ with E[φ(x) φ(x′)] = k(x, x′), whose sum is a draw from the prior.

Features of independent kernels add and multiply as the kernels do, so each kernel describes only
its own. They are pytrees, which hold their random numbers.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.jitter import factorize
from gpbasis.core.lapack import solve
from gpbasis.core.tiled import Tiled
from gpbasis.core.trees import resolve
from gpbasis.data.scales import Scales

_ANCHORS = 256


def waves(
    key: PRNGKeyArray, frequencies: Float[Array, "f d"], amplitude: Any, origin: Array
) -> Partial:
    """For a stationary kernel, given draws from its spectrum (Rahimi and Recht, 2007)."""
    phases = jax.random.uniform(key, (len(frequencies),), origin.dtype, 0, 2 * jnp.pi)
    return Partial(_waves, frequencies, phases, 2**0.5 * amplitude, origin)


def _waves(frequencies: Array, phases: Array, height: Array, origin: Array, x: Array) -> Array:
    return height * jnp.cos(frequencies @ (x - origin) + phases)


def box_integrals(features: Partial, box: Array) -> Array | None:
    """Exact integrals of waves and their sums, which no fixed rule resolves in a wide box."""
    if features.func is _added:
        parts = [box_integrals(part, box) for part in features.args[0]]
        return None if any(part is None for part in parts) else jnp.sum(jnp.array(parts), axis=0)
    if features.func is not _waves:
        return None
    lower, upper = jnp.split(box, 2)
    damping = jnp.sinc(features.args[0] * (upper - lower)[None] / (2 * jnp.pi))
    return features((lower + upper) / 2) * jnp.prod(damping * (upper - lower)[None], axis=1)


def mixed(key: PRNGKeyArray, terms: Partial, count: int, point: Array) -> Partial:
    """For the kernel terms(x) · terms(x′)."""
    size = jax.eval_shape(terms, point).size
    return Partial(_mixed, jax.random.normal(key, (count, size), point.dtype), terms)


def _mixed(weights: Array, terms: Partial, x: Array) -> Array:
    return weights @ terms(x)


def by_interpolation(key: PRNGKeyArray, kernel: Any, scales: Scales, count: int) -> Partial:
    """For any kernel: exact draws at anchors in and around the data, interpolated between.

    Away from the anchors that loses variance, and waves of the data's own scale make up for it.
    """
    draw, spectrum, phase = jax.random.split(key, 3)
    (low, high), dtype = scales.range().T, scales.points.dtype
    reach = np.random.default_rng(0).uniform(-0.5, 1.5, (_ANCHORS, len(low))).astype(dtype)
    anchors = jnp.r_[scales.probes(_ANCHORS), low[None] + (high - low)[None] * reach]
    covariance = resolve(kernel, dtype)._block(anchors, anchors)
    size = jnp.diagonal(covariance)
    # A kernel may be undefined beyond the data.
    usable = jnp.isfinite(size) & (size > 0)
    covariance = jnp.where(usable[:, None] & usable[None], covariance, 0)
    anchors, size = jnp.where(usable[:, None], anchors, anchors[:1]), jnp.where(usable, size, 1)
    ridge = 10 * len(size) * jnp.finfo(dtype).eps * size
    factor, _ = factorize(Tiled.from_dense(covariance + jnp.diag(ridge), size))
    whitening = solve(factor, jnp.diag(usable).astype(dtype))

    frequencies = jax.random.normal(spectrum, (count, len(low)), dtype) / scales.spread()[None]
    filler = waves(phase, frequencies, jnp.ones((), dtype), scales.center())
    weights = jax.random.normal(draw, (count, len(size)), dtype)
    return Partial(_interpolated, kernel, anchors, whitening, weights, filler)


def _interpolated(
    kernel: Any, anchors: Array, whitening: Array, weights: Array, filler: Partial, x: Array
) -> Array:
    kernel = resolve(kernel, x.dtype)
    known, variance = whitening @ jax.vmap(kernel, (0, None))(anchors, x), kernel(x, x)
    # A square root of the lost variance would put a kink at each anchor.
    lost = (variance - known @ known) * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
    return weights @ known + lost * filler(x)


def added(parts: list[Partial]) -> Partial:
    return Partial(_added, parts)


def _added(parts: list[Partial], x: Array) -> Array:
    return jnp.sum(jnp.stack([part(x) for part in parts]), axis=0)


def multiplied(parts: list[Partial]) -> Partial:
    return Partial(_multiplied, parts)


def _multiplied(parts: list[Partial], x: Array) -> Array:
    return jnp.prod(jnp.stack([part(x) for part in parts]), axis=0)


def after(features: Partial, mapping: Partial) -> Partial:
    """For the kernel on mapped points."""
    return Partial(_after, features, mapping)


def _after(features: Partial, mapping: Partial, x: Array) -> Array:
    return features(mapping(x))
