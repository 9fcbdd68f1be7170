"""Trigonometric series."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.bases.base import Basis, Terms, require_one_input
from gpbasis.bases.rules import Rule
from gpbasis.core.arrays import as_count
from gpbasis.core.parameters import as_known, as_positive_scalar


class Fourier(Basis):
    """1, √2 cos θ, √2 sin θ, … √2 sin(order · θ), with θ = 2π x / period.

    With `complex=True` the terms are exp(ikθ), for k from −order to order. Either way they are
    orthonormal under the uniform density on one period. Wrap `period` in `Positive` to learn it.
    """

    order: int = eqx.field(static=True)
    period: Any
    complex: bool = eqx.field(static=True)

    def __init__(self, order: int, period: Any = 2 * math.pi, complex: bool = False) -> None:
        self.order, self.complex = as_count(order, "order"), bool(complex)
        self.period = as_known(period, "period")
        as_positive_scalar(self.period, "Fourier's period")

    @property
    def indices(self) -> np.ndarray:
        """Each term's wavenumber."""
        counts = np.arange(2 * self.order + 1)[:, None]
        return counts - self.order if self.complex else (counts + 1) // 2

    def _size(self, inputs: int) -> int:
        return 2 * self.order + 1

    def _check(self, inputs: int, order: int) -> None:
        require_one_input(self, inputs)

    def _terms(self, x: Array) -> Terms:
        # The remainder is exact, so a far origin costs no digits.
        angle = 2 * jnp.pi * jnp.fmod(x[0], self.period) / self.period
        angles = angle * jnp.arange(1, self.order + 1, dtype=x.dtype)
        if self.complex:
            waves = jnp.exp(1j * angles)
            return jnp.concatenate([waves[::-1].conj(), jnp.ones(1, waves.dtype), waves])
        waves = math.sqrt(2) * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        return jnp.concatenate([jnp.ones(1, x.dtype), waves.ravel()])

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        rule = Rule(np.arange(n) / n, np.full(n, 1 / n))
        return [rule.mapped(0, self.period, is_density=not unweighted)]

    @property
    def _exact_nodes(self) -> int:
        return 2 * self.order + 1

    @property
    def _is_orthonormal(self) -> bool:
        return True

    def _constant(self, inputs: int) -> np.ndarray:
        return (self.indices[:, 0] == 0).astype(float)
