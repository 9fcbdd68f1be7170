"""Fundamental solutions. As a GP's mean, their coefficients are the strengths of point sources."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.bases.base import Basis, Terms
from gpbasis.core import bessel
from gpbasis.core.component import replace
from gpbasis.core.parameters import Hyperparameter, Real, as_known, as_positive_scalar, shape_of
from gpbasis.data.scales import Scales


class _Sources(Basis):
    """One term for each row of `positions`, which are known unless wrapped in `Real`."""

    positions: Hyperparameter

    def __init__(self, positions: Any) -> None:
        self.positions = as_known(positions, "positions")
        if len(shape := shape_of(self.positions)) != 2 or shape[1] not in (2, 3):
            raise ValueError(f"positions must be (m, 2) or (m, 3), but have shape {shape}.")

    @abc.abstractmethod
    def _field(self, offset: Array) -> Array:
        """The field of a unit source, at this offset from it."""

    def _terms(self, x: Array) -> Terms:
        return jax.vmap(lambda position: self._field(x - position))(self.positions)

    def _size(self, inputs: int) -> int:
        return shape_of(self.positions)[0]

    def _check(self, inputs: int, order: int) -> None:
        if (shape := shape_of(self.positions))[1] != inputs:
            raise ValueError(
                f"The sources' positions have shape {shape}, but x has {inputs} columns."
            )

    def _with_starts(self, scales: Scales) -> Self:
        if not isinstance(self.positions, Real):
            return self
        return replace(self, positions=replace(self.positions, stride=scales.spread() / 4))


class HarmonicSources(_Sources):
    """−Δu = δ: −log(r) / 2π in 2-D, and 1 / 4πr in 3-D."""

    __init__ = _Sources.__init__

    def _field(self, offset: Array) -> Array:
        r2 = offset @ offset
        return (-jnp.log(r2) if len(offset) == 2 else r2**-0.5) / (4 * jnp.pi)


class HelmholtzSources(_Sources):
    """−(Δ + k²) u = δ, for k = `wavenumber`: −Y₀(kr) / 4 in 2-D, and cos(kr) / 4πr in 3-D.

    Give this and `kernels.Helmholtz` the same named parameter.
    """

    wavenumber: Hyperparameter

    def __init__(self, positions: Any, wavenumber: Any) -> None:
        super().__init__(positions)
        self.wavenumber = as_positive_scalar(wavenumber, "HelmholtzSources' wavenumber")

    def _field(self, offset: Array) -> Array:
        r2 = offset @ offset
        if len(offset) == 2:
            return -bessel.y0(self.wavenumber**2 * r2) / 4
        return jnp.cos(self.wavenumber * r2**0.5) / (4 * jnp.pi * r2**0.5)


class HeatSources(_Sources):
    """∂u/∂t − diffusivity · ∂²u/∂x² = δ: a unit of heat released at each position (x, t)."""

    diffusivity: Hyperparameter

    def __init__(self, positions: Any, diffusivity: Any) -> None:
        super().__init__(positions)
        self.diffusivity = as_positive_scalar(diffusivity, "HeatSources' diffusivity")
        self._check(2, 0)

    def _field(self, offset: Array) -> Array:
        width = 4 * self.diffusivity * jnp.where(offset[1] > 0, offset[1], 1)
        return jnp.where(
            offset[1] > 0, jnp.exp(-(offset[0] ** 2) / width) / jnp.sqrt(jnp.pi * width), 0
        )
