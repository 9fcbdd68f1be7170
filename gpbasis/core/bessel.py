"""Cylindrical and spherical waves of order 0, as functions of s², smooth wherever they are finite.

A power series serves up to s = 4, and Hankel's integral by Gauss–Laguerre quadrature beyond
(Watson, 1944, 6.12). Both are accurate to rounding, and so are their derivatives.
"""

import math

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

_SWITCH = 16.0
_POWERS = np.arange(20)
_J0_SERIES = (-0.25) ** _POWERS / np.cumprod(np.maximum(_POWERS, 1.0)) ** 2
_HARMONIC_NUMBERS = np.append(0, np.cumsum(1 / _POWERS[1:]))


def _series(coefficients: np.ndarray, s2: Array) -> Array:
    return jnp.polyval(coefficients[::-1].astype(s2.dtype), jnp.where(s2 < _SWITCH, s2, 0))


def _far(s2: Array) -> Array:
    return jnp.sqrt(jnp.where(s2 < _SWITCH, _SWITCH, s2))


def _hankel(s: Array) -> Array:
    nodes, weights = (a.astype(s.dtype) for a in scipy.special.roots_genlaguerre(24, -0.5))
    envelope = 1 / jnp.sqrt(1 + 0.5j * jnp.tensordot(1 / s, nodes, axes=0)) @ weights
    return envelope * jnp.exp(1j * (s - math.pi / 4)) * jnp.sqrt(2 / s) / math.pi


def j0(s2: Array) -> Array:
    return jnp.where(s2 < _SWITCH, _series(_J0_SERIES, s2), _hankel(_far(s2)).real)


def y0(s2: Array) -> Array:
    logarithm = jnp.log(s2 / 4) / 2 + float(np.euler_gamma)
    near = logarithm * _series(_J0_SERIES, s2) - _series(_J0_SERIES * _HARMONIC_NUMBERS, s2)
    return jnp.where(s2 < _SWITCH, 2 / math.pi * near, _hankel(_far(s2)).imag)


def sinc(s2: Array) -> Array:
    """sin(s) / s."""
    near = _series((-1.0) ** _POWERS / scipy.special.factorial(2 * _POWERS + 1), s2)
    return jnp.where(s2 < _SWITCH, near, jnp.sin(_far(s2)) / _far(s2))
