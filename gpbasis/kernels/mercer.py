"""The kernel of a Bayesian linear model."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from gpbasis.bases.base import Basis
from gpbasis.bases.functions import as_basis
from gpbasis.core.component import replace
from gpbasis.core.covariances import as_covariance, check_size, square_root
from gpbasis.core.parameters import Hyperparameter, as_positive, is_unset, start
from gpbasis.core.trees import adopt, resolve
from gpbasis.data.scales import Scales
from gpbasis.kernels import features
from gpbasis.kernels.base import Block, Kernel, Points


class Mercer(Kernel):
    """φ(x)ᵀ Σ φ(x′), for a real basis φ and Σ = `prior_cov`: a scalar, a diagonal or a matrix.

    `None` learns a scalar.

    >>> from gpbasis.bases import Monomial
    >>> float(Mercer(Monomial(1), [1.0, 10.0])(2.0, 3.0))
    61.0
    """

    basis: Basis
    prior_cov: Hyperparameter

    def __init__(self, basis: Any, prior_cov: Any = None, *, dims: Any = None) -> None:
        self.basis, self.dims = as_basis(basis), dims
        self.prior_cov = as_positive(None, "") if prior_cov is None else as_covariance(prior_cov)

    def __call__(self, x: Any, x2: Any) -> Any:
        return self._block(x[None], x2[None])

    def _check(self, inputs: int) -> None:
        self.basis._check(inputs, 0)
        check_size(self.prior_cov, self.basis._size(inputs))

    def _block(self, X: Points, X2: Points) -> Block:
        left, right = (jax.vmap(self.basis._terms)(points) for points in (X, X2))
        if jnp.iscomplexobj(left):
            raise TypeError("Mercer needs a real basis.")
        return self._weighted(left) @ right.T

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        root = square_root(self.prior_cov, self.basis._size(scales.points.shape[1]))
        terms = Partial(_whitened_terms, adopt(self.basis), root)
        return features.mixed(key, terms, count, scales.center())

    def _weighted(self, rows: Array) -> Array:
        if self.prior_cov.ndim == 2:
            return rows @ self.prior_cov
        return rows * jnp.broadcast_to(self.prior_cov, rows.shape)

    def _with_starts(self, scales: Scales) -> Self:
        basis, prior_cov = self.basis._with_starts(scales), self.prior_cov
        if is_unset(prior_cov):
            terms = jax.vmap(resolve(basis, scales.points.dtype)._terms)(scales.probes(32))
            prior_cov = start(prior_cov, scales.amplitude**2 * len(terms) / jnp.sum(terms**2))
        return replace(self, basis=basis, prior_cov=prior_cov)


def _whitened_terms(basis: Basis, root: Array, x: Array) -> Array:
    return resolve(basis, x.dtype)._terms(x) @ root
