"""Products of bases of one input each."""

import functools
import math
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpbasis.bases.base import Basis, Terms
from gpbasis.bases.rules import Rule
from gpbasis.core.arrays import as_count
from gpbasis.core.component import replace
from gpbasis.data.scales import Scales


class TensorProduct(Basis):
    """All products of one term from each basis, where basis k acts on column k.

    The last basis's term varies fastest. `degree` keeps only terms of at most that total degree.

    >>> from gpbasis.bases import Monomial
    >>> TensorProduct(Monomial(1), Monomial(2), degree=2)([2.0, 3.0]).tolist()
    [1.0, 3.0, 9.0, 2.0, 6.0]
    """

    factors: tuple[Basis, ...]
    degree: int | None = eqx.field(static=True)

    def __init__(self, *bases: Basis, degree: int | None = None) -> None:
        if not bases or not all(isinstance(basis, Basis) for basis in bases):
            raise TypeError(f"TensorProduct takes one basis for each column, but got {bases}.")
        for basis in bases:
            basis._check(1, 0)
        self.factors, self.degree = bases, None if degree is None else as_count(degree, "degree")

    def _degrees(self) -> list[np.ndarray]:
        return [np.abs(factor.indices[:, 0]) for factor in self.factors]

    def _choices(self) -> np.ndarray:
        """Which term of each factor makes up each term, `(p, d)`."""
        sizes = [factor._size(1) for factor in self.factors]
        if self.degree is None:
            return np.indices(sizes).reshape(len(sizes), -1).T
        rows, totals = np.zeros((1, 0), int), np.zeros(1, int)
        for degrees in self._degrees():
            row, term = np.nonzero(totals[:, None] + degrees[None] <= self.degree)
            rows, totals = np.c_[rows[row], term], totals[row] + degrees[term]
        return rows

    def _gathered(self, per_factor: list[Any]) -> list[Any]:
        return [a[choice] for a, choice in zip(per_factor, self._choices().T, strict=True)]

    @property
    def indices(self) -> np.ndarray:
        return np.stack(self._gathered([factor.indices[:, 0] for factor in self.factors]), axis=1)

    def _size(self, inputs: int) -> int:
        if self.degree is None:
            return math.prod(factor._size(1) for factor in self.factors)
        counts = (np.bincount(degrees).astype(object) for degrees in self._degrees())
        return int(functools.reduce(np.convolve, counts)[: self.degree + 1].sum())

    def _check(self, inputs: int, order: int) -> None:
        if inputs != len(self.factors):
            raise ValueError(
                f"TensorProduct has {len(self.factors)} bases, but x has {inputs} columns."
            )

    def _with_starts(self, scales: Scales) -> Self:
        factors = (f._with_starts(scales.columns((k,))) for k, f in enumerate(self.factors))
        return replace(self, factors=tuple(factors))

    def _terms(self, x: Array) -> Terms:
        terms = [factor._terms(x[k : k + 1]) for k, factor in enumerate(self.factors)]
        return functools.reduce(jnp.multiply, self._gathered(terms))

    def _cells(self) -> np.ndarray | None:
        cells = np.zeros((1, 1), np.int32)
        for factor in self.factors:
            if (own := factor._cells()) is None:
                return None
            joined = cells[:, None, :, None] * factor._size(1) + own[None, :, None, :]
            cells = joined.reshape(len(cells) * len(own), -1)
        return cells

    def _local(self, x: Array) -> tuple[Array, Array]:
        cell, values = jnp.int32(0), jnp.ones(1, x.dtype)
        for k, factor in enumerate(self.factors):
            own_cell, own_values = factor._local(x[k : k + 1])
            cell = cell * np.shape(np.asarray(factor._cells()))[0] + own_cell
            values = jnp.kron(values, own_values)
        return cell, values

    def _breaks(self, inputs: int) -> list[Any]:
        return [factor._breaks(1)[0] for factor in self.factors]

    def _rules(self, n: int, *, unweighted: bool) -> list[Rule]:
        return [factor._rules(n, unweighted=unweighted)[0] for factor in self.factors]

    @property
    def _exact_nodes(self) -> int:
        return max(factor._exact_nodes for factor in self.factors)

    @property
    def _is_orthonormal(self) -> bool:
        return all(factor._is_orthonormal for factor in self.factors)

    @property
    def _has_density(self) -> bool:
        return all(factor._has_density for factor in self.factors)

    def _constant(self, inputs: int) -> np.ndarray:
        return np.prod(self._gathered([factor._constant(1) for factor in self.factors]), axis=0)

    def _pooled(self, squares: Array, inputs: int) -> Array:
        if self.degree is not None:
            return squares
        table = squares.reshape([factor._size(1) for factor in self.factors])
        for axis, factor in enumerate(self.factors):
            table = jnp.apply_along_axis(factor._pooled, axis, table, 1)
        return table.ravel()
