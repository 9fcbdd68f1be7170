"""Kernels on mapped inputs."""

from typing import Any, Self

import jax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from gpbasis.bases.base import Basis
from gpbasis.bases.functions import as_basis
from gpbasis.bases.subspace import Subspace
from gpbasis.core.component import replace
from gpbasis.core.trees import adopt, resolve
from gpbasis.data.scales import Scales
from gpbasis.kernels import features
from gpbasis.kernels.base import (
    Block,
    Kernel,
    Points,
    as_kernel,
    block,
    check_inputs,
    random_features,
    with_starts,
)


class Mapped(Kernel):
    """kernel(fn(x), fn(x′)), for any function, basis or equinox module, which trains.

    >>> import jax.numpy as jnp
    >>> from gpbasis.kernels import RBF
    >>> round(float(Mapped(RBF(1.0, 1.0), jnp.log)(1.0, jnp.e)), 4)
    0.6065
    """

    kernel: Kernel
    fn: Basis

    def __init__(self, kernel: Kernel, fn: Any, *, dims: Any = None) -> None:
        self.kernel, self.fn, self.dims = as_kernel(kernel), as_basis(fn), dims

    def __call__(self, x: Any, x2: Any) -> Any:
        return self.kernel(self.fn._terms(x), self.fn._terms(x2))

    def _block(self, X: Points, X2: Points) -> Block:
        return block(self.kernel, *(jax.vmap(self.fn._terms)(points) for points in (X, X2)))

    def _features(self, key: PRNGKeyArray, scales: Scales, count: int) -> Partial:
        inner = random_features(self.kernel, key, _mapped(self.fn, scales), count)
        return features.after(inner, Partial(_terms, adopt(self.fn)))

    def _check(self, inputs: int) -> None:
        self.fn._check(inputs, 0)
        check_inputs(self.kernel, self.fn._size(inputs))

    def _with_starts(self, scales: Scales) -> Self:
        fn = self.fn._with_starts(scales)
        return replace(self, fn=fn, kernel=with_starts(self.kernel, _mapped(fn, scales)))

    def _with_unit_amplitude(self, scales: Scales) -> Self:
        fn = self.fn._with_starts(scales)
        inner = _mapped(fn, scales).columns(self.kernel.dims)
        return replace(self, fn=fn, kernel=self.kernel._with_unit_amplitude(inner))


def _terms(fn: Basis, x: Array) -> Array:
    return resolve(fn, x.dtype)._terms(x)


def _mapped(fn: Basis, scales: Scales) -> Scales:
    return scales._replace(points=jax.vmap(lambda x: _terms(fn, x))(scales.points))


class Embedded(Mapped):
    """`kernel` on a learned orthonormal projection of x to `rank` inputs.

    Each column of x is standardised first, so the kernel's lengthscales have no units.
    """

    def __init__(self, kernel: Kernel, rank: int = 1, *, dims: Any = None) -> None:
        super().__init__(kernel, Subspace(rank), dims=dims)

    @property
    def directions(self) -> Any:
        """Orthonormal columns `(d, rank)`, in the units of x, along which the function varies."""
        assert isinstance(self.fn, Subspace)
        return self.fn.directions
