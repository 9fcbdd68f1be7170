"""Collocation and projection: rows weighted by a rule, with the stated noise passed through."""

import abc
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpbasis.bases.base import Basis, design
from gpbasis.core.component import replace
from gpbasis.core.streaming import map_leading
from gpbasis.core.trees import resolve
from gpbasis.core.weights import Prior, solve_weights
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.data.scales import Guess
from gpbasis.models.base import Model
from gpbasis.models.expansion import (
    Expansion,
    WeightSolution,
    by_row,
    check_basis,
    row_width,
    streams,
)
from gpbasis.models.survey import Survey
from gpbasis.operators.sites import Sites


class _Matching(Model):
    """min ‖W (F w − y)‖. Since w = A y is linear in y, its covariance is A · noise · Aᴴ."""

    basis: Basis

    _honours_exact_rows: ClassVar[bool] = False

    @abc.abstractmethod
    def _row_weights(self, rows: Rows) -> Float[Array, " n"]: ...

    @property
    def _normal_matrix_is_identity(self) -> bool:
        return False

    def _check(self, dataset: Dataset) -> None:
        # No row is a constraint here, so none takes memory as one.
        check_basis(
            self.basis,
            replace(dataset, blocks=tuple(replace(b, exact_rows=0) for b in dataset.blocks)),
        )

    def _check_order(self, inputs: int, order: int) -> None:
        self.basis._check(inputs, order)

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        return [Guess()]

    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        survey = Survey.of(dataset, guess)
        basis = self.basis._with_starts(survey.scales(survey.rows.values))
        return replace(self, basis=basis), dataset

    def _log_evidence(self, dataset: Dataset) -> Array:
        raise TypeError(f"{type(self).__name__} has no evidence. Use gb.LinearModel(basis).")

    def _solve(self, dataset: Dataset) -> WeightSolution:
        plain, dataset = resolve((self, dataset), dataset.dtype)
        rows = dataset.rows()
        row_weights = plain._row_weights(rows)
        stated = tuple(replace(b, noise=0.0) if b.noise is None else b for b in dataset.blocks)
        variance = replace(dataset, blocks=stated).noise_variance().astype(dataset.dtype)
        is_noisy = any(block.noise is not None for block in dataset.blocks)

        def solve(y: Array, variance: Array, observed: Array) -> Any:
            weight = jnp.where(observed, row_weights, 0)
            parts = streams(plain.basis, rows, weight, y)
            if self._normal_matrix_is_identity:
                size = parts[0].size
                rough, _ = parts[0].residual_moments(jnp.zeros(size, y.dtype))
                # On a far domain the nodes are rounded, and the matrix is only nearly I.
                step, square = parts[0].residual_moments(rough)
                coef, misfit = rough + step, jnp.maximum(square - jnp.vdot(step, step).real, 0)
                root, determined = jnp.eye(size, dtype=coef.dtype), jnp.array(True)
            else:
                weights = solve_weights(parts, Prior())
                coef, root, misfit, determined = (
                    weights.mean,
                    weights.root,
                    weights.misfit,
                    weights.determined,
                )
            middle = jnp.zeros_like(root)
            if is_noisy:
                sd = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
                noisy = streams(plain.basis, rows, weight**2 * sd, y)
                middle += sum(part.moments(None, root)[0] for part in noisy)
            return coef, root, determined, middle, misfit

        coef, root, determined, middle, misfit = map_leading(
            solve, rows.values.T, variance.T, rows.observed.T
        )
        zeros = jnp.zeros_like(misfit)
        return WeightSolution(
            log_evidence=jnp.array(math.nan, dataset.dtype),
            jitter=zeros,
            fitted=Expansion(self.basis, coef, root, determined, middle),
            misfit=misfit,
            freedom=zeros,
            violation=zeros,
        )


class Collocation(_Matching):
    """Each row has the same norm, so no operator's units outweigh another's."""

    def _row_weights(self, rows: Rows) -> Array:
        def squares(sites: Sites) -> Array:
            return jnp.sum(jnp.abs(design(self.basis, sites).values) ** 2, axis=0)

        parts = [by_row(squares, sites, row_width(self.basis, sites)) for sites in rows.sites]
        total = jnp.concatenate(parts)
        return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** -0.5, 0)


class Projection(_Matching):
    """The rows are quadrature nodes, so the normal matrix is the mass matrix."""

    quadrature_weights: Any
    orthonormal: bool = eqx.field(static=True, repr=False)

    _takes_masked_rows: ClassVar[bool] = False

    @property
    def _normal_matrix_is_identity(self) -> bool:
        return self.orthonormal

    def _check(self, dataset: Dataset) -> None:
        super()._check(dataset)
        if dataset.size != len(self.quadrature_weights):
            raise ValueError(
                "A projection takes one value at each of its nodes, and no other data."
            )

    def _row_weights(self, rows: Rows) -> Array:
        return jnp.sqrt(self.quadrature_weights)
