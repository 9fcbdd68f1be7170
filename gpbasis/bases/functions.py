"""A basis made from a user's function."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpbasis.bases.base import Basis, Terms
from gpbasis.core.component import Component
from gpbasis.core.precision import FLOAT32
from gpbasis.core.trees import adopt, resolve
from gpbasis.data.points import written_in_jax


class Function(Basis):
    """The terms that `fn` returns for one point of shape `(d,)`. An equinox module trains.

    >>> Function(lambda x: [1, x[0] * x[1]])([2.0, 3.0]).tolist()
    [1.0, 6.0]
    """

    fn: Any

    def __init__(self, fn: Any) -> None:
        if not callable(fn) or isinstance(fn, type | Component):
            raise TypeError(f"Expected a basis, such as bases.Legendre(5), but got {fn!r}.")
        self.fn = adopt(fn)

    def _terms(self, x: Array) -> Terms:
        with written_in_jax("basis"):
            terms = self.fn(x)
            terms = jnp.hstack(terms) if isinstance(terms, list | tuple) else jnp.ravel(terms)
        return terms.astype(jnp.result_type(x, 1j) if jnp.iscomplexobj(terms) else x.dtype)

    def _size(self, inputs: int) -> int:
        def terms(basis: Basis) -> Array:
            return resolve(basis, FLOAT32)._terms(jnp.zeros(inputs, FLOAT32))

        return jax.eval_shape(terms, adopt(self)).size


def as_basis(basis: Any) -> Basis:
    return basis if isinstance(basis, Basis) else Function(basis)
