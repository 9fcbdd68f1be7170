"""Polynomial chaos: a function's statistics, read from its orthonormal coefficients."""

from typing import Any, NamedTuple

import numpy as np

from gpbasis.bases.base import Basis
from gpbasis.core.precision import namespace


class Sobol(NamedTuple):
    """Shares of the variance, `(d,)` or `(d, q)`. A constant function has shares of 0."""

    first: Any
    total: Any


def moments(basis: Basis, coef: Any) -> tuple[Any, Any]:
    varies = basis.indices.any(axis=1)
    return coef[np.argmin(varies)], (abs(coef[varies]) ** 2).sum(axis=0)


def sobol(basis: Basis, coef: Any) -> Sobol:
    involved = (basis.indices != 0).T
    alone = involved & (involved.sum(axis=0) == 1)[None]
    _, variance = moments(basis, coef)
    shares = abs(coef) ** 2 / namespace(coef).where(variance > 0, variance, 1)[None]
    return Sobol(alone @ shares, involved @ shares)
