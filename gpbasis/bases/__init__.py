"""Bases: functions of one point that return a vector. Join them with `+` or `TensorProduct`."""

from gpbasis.bases.base import Basis
from gpbasis.bases.composite import TensorProduct
from gpbasis.bases.fourier import Fourier
from gpbasis.bases.functions import Function
from gpbasis.bases.polynomials import (
    Chebyshev,
    Hermite,
    HermiteFunction,
    Laguerre,
    Legendre,
    Linear,
    Monomial,
)
from gpbasis.bases.radial import Radial
from gpbasis.bases.sources import HarmonicSources, HeatSources, HelmholtzSources
from gpbasis.bases.splines import BSpline

__all__ = [
    "BSpline",
    "Basis",
    "Chebyshev",
    "Fourier",
    "Function",
    "HarmonicSources",
    "HeatSources",
    "HelmholtzSources",
    "Hermite",
    "HermiteFunction",
    "Laguerre",
    "Legendre",
    "Linear",
    "Monomial",
    "Radial",
    "TensorProduct",
]
