"""Bayesian linear regression (Rasmussen and Williams, 2.1)."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpbasis.bases.base import Basis, dense_design
from gpbasis.bases.functions import as_basis
from gpbasis.core import collectives
from gpbasis.core.component import Component, hold_static, replace
from gpbasis.core.covariances import as_covariance, check_size, square_root
from gpbasis.core.parameters import Hyperparameter, as_positive, is_unset, start
from gpbasis.core.streaming import map_leading
from gpbasis.core.streams import Stream
from gpbasis.core.trees import parameters_of, resolve
from gpbasis.core.weights import Prior, Weights, solve_weights
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.data.scales import PROBES, Guess, Scales, average
from gpbasis.models.base import Model
from gpbasis.models.expansion import (
    Expansion,
    WeightSolution,
    by_row,
    check_basis,
    row_width,
    streams,
    violation_limit,
)
from gpbasis.models.survey import Survey, guesses
from gpbasis.operators.sites import Sites


class DataPrior(Component):
    """Coefficients of mean `level` · `constant` and covariance strength² · root · rootᴴ.

    Each term varies about equally over the data and, if the basis can make a constant, does so
    about its average. `strength` is then the function's standard deviation.
    """

    strength: Hyperparameter
    level: Any
    constant: Any
    root: Any

    def __repr__(self) -> str:
        return f"DataPrior(strength={self.strength!r})"


class NoisyRows(NamedTuple):
    """One output's rows that have noise, each over its sd, their count and total log variance."""

    streams: tuple[Stream, ...]
    rows: Any
    log_variance: Any


class LinearModel(Model):
    """f(x) = Σⱼ wⱼ φⱼ(x), with a Gaussian or flat prior on w.

    Args:
        basis: A basis, or any function or equinox module that maps a point to a vector.
        prior_cov: The covariance of w about 0, as a scalar, a diagonal or a matrix. `"flat"` is no
            prior, which gives least squares. `None` scales one to the data and fits its strength.

    >>> import gpbasis as gb
    >>> model = LinearModel(gb.bases.Monomial(0), prior_cov=1.0)
    >>> model.condition(gb.Obs([0.0], [3.0], noise=1.0)).coef.round(12).tolist()
    [1.5]
    """

    basis: Basis
    prior_cov: Any

    _streams_rows: ClassVar[bool] = True

    def __init__(self, basis: Any, prior_cov: Any = None) -> None:
        self.basis = as_basis(basis)
        if isinstance(prior_cov, str):
            if prior_cov != "flat":
                raise ValueError(
                    f'The only text that prior_cov takes is "flat", not {prior_cov!r}.'
                )
            self.prior_cov = hold_static("flat")
        elif prior_cov is None or isinstance(prior_cov, DataPrior):
            self.prior_cov = prior_cov
        else:
            self.prior_cov = as_covariance(prior_cov)

    def _check(self, dataset: Dataset) -> None:
        check_basis(self.basis, dataset)
        stated = getattr(self.prior_cov, "root", self.prior_cov)
        check_size(stated, self.basis._size(dataset.inputs))
        if isinstance(self.prior_cov, DataPrior) and self.prior_cov.level.shape != dataset.outputs:
            raise ValueError(f"The model was set up for other outputs than y's {dataset.outputs}.")

    def _check_order(self, inputs: int, order: int) -> None:
        self.basis._check(inputs, order)

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        return guesses(self, dataset)

    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        return self._started(Survey.of(dataset, guess))

    def _started(self, survey: Survey) -> tuple[Self, Dataset]:
        dataset, rows = survey.dataset, survey.rows
        scales = survey.scales(rows.values - jnp.where(survey.is_value, survey.level[None], 0))
        started = self.basis._with_starts(scales)
        basis = resolve(started, dataset.dtype)
        is_waiting = any(is_unset(p) for _, p in parameters_of((self.prior_cov, dataset)))
        if (
            self.prior_cov is not None
            and not is_waiting
            and all(b.noise is not None for b in dataset.blocks)
        ):
            return replace(self, basis=started), dataset

        constant, root = standardizing_root(basis, scales)
        level = survey.level * jnp.any(constant != 0)

        def unit_variance(sites: Sites) -> Array:
            def squares(part: Sites) -> Array:
                return jnp.sum(jnp.abs(root.T @ dense_design(basis, part)) ** 2, axis=0)

            return by_row(squares, sites, len(root) * row_width(basis, sites))

        survey = survey.with_operator_starts(unit_variance)
        residual = jnp.where(rows.observed, rows.values - survey.rows.measure(lambda x: level).T, 0)
        size, dataset = survey.sizes(residual, unit_variance)
        prior_cov = start(
            self.prior_cov, jnp.mean(size**2) * jnp.mean(jnp.abs(root) ** 2) * len(root)
        )
        if prior_cov is None:
            strength = start(as_positive(None, "strength"), size.reshape(dataset.outputs))
            prior_cov = DataPrior(strength, level.reshape(dataset.outputs), constant, root)
        return replace(self, basis=started, prior_cov=prior_cov), dataset

    def _prior(self, inputs: int, output: Array) -> Prior:
        """The prior of a resolved model's coefficients."""
        prior = self.prior_cov
        if isinstance(prior, str):
            return Prior()
        if isinstance(prior, DataPrior):
            level, strength = (jnp.ravel(a)[output] for a in (prior.level, prior.strength))
            return Prior(level * prior.constant, strength * prior.root, flat=False)
        return Prior(None, square_root(prior, self.basis._size(inputs)), flat=False)

    def _basis_of(self, output: Array) -> Basis:
        return self.basis

    def _noisy_rows(
        self, rows: Rows, output: Array, y: Array, variance: Array, noisy: Array
    ) -> NoisyRows:
        variance = jnp.where(noisy, variance, 1)
        weight = jnp.where(noisy, jax.lax.rsqrt(variance), 0)
        totals = jnp.sum(noisy, dtype=weight.dtype), jnp.sum(jnp.log(variance))
        return NoisyRows(
            streams(self._basis_of(output), rows, weight, y), *collectives.summed(totals)
        )

    def _weights(
        self, dataset: Dataset, before: Expansion | None = None
    ) -> tuple[Weights, Array, Array]:
        """For each output of a resolved model: its weights, evidence and degrees of freedom.

        `before`, the posterior given other data, takes the place of the prior.
        """
        rows = dataset.rows()

        def solve(output: Array, y: Array, variance: Array, observed: Array) -> Any:
            noisy = observed & (variance > 0) if sum(dataset.exact_rows()) else observed
            parts, count, log_variance = self._noisy_rows(rows, output, y, variance, noisy)
            prior = self._prior(dataset.inputs, output)
            if before is not None:
                prior = Prior(before.coef[output], before.root[output], flat=False)
            basis = self._basis_of(output)
            exact = _exact(basis, rows, dataset.exact_rows(), y, observed & ~noisy)
            if exact is not None and prior.flat:
                # Constraints mix the terms, which must first be brought to one size.
                sizes = jax.lax.stop_gradient(_term_sizes(self.basis, Survey.of(dataset, None)))
                prior = Prior(root=jnp.diag(1 / collectives.averaged(sizes)))
            weights = solve_weights(parts, prior, exact)
            freedom = count + weights.constrained.astype(count.dtype) - prior.flat * parts[0].size
            evidence = weights.log_volume - weights.misfit / 2
            evidence -= (count * math.log(2 * math.pi) + log_variance) / 2
            if jnp.iscomplexobj(weights.mean):
                # Each number is two real ones of half the variance.
                evidence = 2 * evidence + freedom * math.log(2)
            sound = weights.determined & (weights.violation <= violation_limit(dataset.dtype))
            return weights, jnp.where(sound, evidence, jnp.nan), freedom

        outputs = np.arange(rows.values.shape[1], dtype=np.int32)
        return map_leading(
            solve, outputs, rows.values.T, dataset.noise_variance().T, rows.observed.T
        )

    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        return jnp.sum(self._weights(dataset)[1])

    def _solve(self, dataset: Dataset) -> WeightSolution:
        plain, dataset = resolve((self, dataset), dataset.dtype)
        weights, evidence, freedom = plain._weights(dataset)
        return WeightSolution(
            log_evidence=jnp.sum(evidence),
            jitter=jnp.zeros_like(evidence),
            fitted=Expansion(self.basis, weights.mean, weights.root, weights.determined),
            misfit=weights.misfit,
            freedom=freedom,
            violation=weights.violation,
        )

    def _can_extend(self, solution: Any, rows: int) -> bool:
        return solution.is_cheaper_to_extend(rows, solution.fitted.coef.shape[1])

    def _extended(self, solution: Any, dataset: Dataset) -> WeightSolution:
        plain, dataset = resolve((self, dataset), dataset.dtype)
        weights, evidence, freedom = plain._weights(dataset, solution.fitted)
        return replace(
            solution,
            log_evidence=solution.log_evidence + jnp.sum(evidence),
            fitted=replace(solution.fitted, coef=weights.mean, root=weights.root),
            misfit=solution.misfit + weights.misfit,
            freedom=solution.freedom + freedom,
        )


def _exact(basis: Basis, rows: Rows, counts: list[int], y: Array, exact: Array) -> Any:
    """The exact rows of the design and of y. Rows of zeros fill up the static counts."""
    parts = []
    for sites, count, values, flags in zip(
        rows.sites, counts, rows.split(y), rows.split(exact), strict=True
    ):
        if count:
            (index,) = jnp.nonzero(flags, size=count)
            active = jnp.arange(count) < jnp.sum(flags)
            chosen = dense_design(basis, sites.rows(index)).T
            parts.append(
                (jnp.where(active[:, None], chosen, 0), jnp.where(active, values[index], 0))
            )
    return collectives.stacked(tuple(map(jnp.concatenate, zip(*parts, strict=True)))) or None


def _probe(basis: Basis, scales: Scales) -> Array:
    return jax.vmap(basis._terms)(scales.probes(PROBES))


def _root_mean_square(basis: Basis, terms: Array, inputs: int) -> Array:
    squares = basis._pooled(jnp.mean(jnp.abs(terms) ** 2, axis=0), inputs)
    return jnp.sqrt(jnp.where(squares > 0, squares, jnp.inf))


def _term_sizes(basis: Basis, survey: Survey) -> Array:
    terms = _probe(basis, survey.scales(survey.rows.values))
    return jnp.nan_to_num(_root_mean_square(basis, terms, survey.dataset.inputs), posinf=1)


def standardizing_root(basis: Basis, scales: Scales) -> tuple[Array, Array]:
    """The coefficients of the constant 1, or zeros, and a root of a prior of unit variance."""
    terms, inputs = _probe(basis, scales), scales.points.shape[1]
    center = average(terms, jnp.ones((len(terms), 1), bool))
    constant = jnp.asarray(basis._constant(inputs), terms.dtype)
    if not basis._constant(inputs).any():
        steady = jnp.all(terms == terms[:1], axis=0) & (center != 0)
        first = steady & (jnp.cumsum(steady) == 1)
        constant = jnp.where(first, 1 / jnp.where(first, center, 1), 0)
    has_constant = jnp.any(constant != 0)
    center = jnp.where(has_constant, center, 0)

    # A term that does not vary over the data keeps a prior, for where it does vary.
    varying = _root_mean_square(basis, terms - center[None], inputs)
    overall = jnp.nan_to_num(_root_mean_square(basis, terms, inputs), posinf=1)
    sizes = jnp.where(jnp.isinf(varying), overall, varying) * math.sqrt(len(center))
    centering = jnp.eye(len(center), dtype=terms.dtype) - jnp.outer(constant, center)
    direction = constant / jnp.sqrt(jnp.where(has_constant, jnp.vdot(constant, constant).real, 1))
    return constant, centering / sizes[None] + jnp.outer(constant, direction.conj())
