"""Covariance functions. Combine them with `+` and `*`, or subclass `Kernel`."""

from gpbasis.kernels.base import Kernel
from gpbasis.kernels.combined import Product, Sum
from gpbasis.kernels.gibbs import Gibbs
from gpbasis.kernels.mapped import Embedded, Mapped
from gpbasis.kernels.mercer import Mercer
from gpbasis.kernels.pde import Harmonic, Heat, Helmholtz
from gpbasis.kernels.periodic import Periodic
from gpbasis.kernels.polynomial import Constant, Linear, Polynomial
from gpbasis.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Matern72,
    RationalQuadratic,
    Stationary,
)

__all__ = [
    "RBF",
    "Constant",
    "Embedded",
    "Gibbs",
    "Harmonic",
    "Heat",
    "Helmholtz",
    "Kernel",
    "Linear",
    "Mapped",
    "Matern12",
    "Matern32",
    "Matern52",
    "Matern72",
    "Mercer",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Stationary",
    "Sum",
]
