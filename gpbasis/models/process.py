"""What exact and sparse Gaussian processes share: a kernel, a mean, and their starts."""

import math
from typing import Any, Generic, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import gpbasis.bases.base as bases
from gpbasis.bases.base import Basis, dense_design
from gpbasis.core.arrays import as_finite
from gpbasis.core.component import replace
from gpbasis.core.lapack import less_gram, symmetric
from gpbasis.core.parameters import Hyperparameter, Parameter, Real, as_positive, shape_of, start
from gpbasis.core.streaming import map_leading
from gpbasis.core.trees import adopt, resolve
from gpbasis.core.weights import Prior, solve_weights
from gpbasis.data.dataset import Dataset, Rows
from gpbasis.data.points import with_shape
from gpbasis.data.scales import Guess, Scales, spread
from gpbasis.kernels.base import (
    Kernel,
    as_kernel,
    check_inputs,
    check_order,
    unstated,
    walk,
    with_starts,
)
from gpbasis.kernels.combined import term_of
from gpbasis.kernels.functionals import check_derivatives, check_quadrature, variances
from gpbasis.models.base import Model
from gpbasis.models.expansion import Expansion, design_of, streams
from gpbasis.models.linear import LinearModel, standardizing_root
from gpbasis.models.solution import Solution
from gpbasis.models.survey import Survey, guesses
from gpbasis.operators.algebra import Function
from gpbasis.operators.sites import Sites


class Process(Model):
    """A Gaussian process prior. The kernel describes the first output, and any others differ
    from it by the factors `output_scale`."""

    kernel: Kernel
    mean: Any
    output_scale: Hyperparameter

    def __init__(self, kernel: Kernel, mean: Any = None) -> None:
        self.kernel, self.output_scale = as_kernel(kernel), None
        if isinstance(mean, Basis):
            self.mean = LinearModel(mean, "flat")
        elif mean is None or isinstance(mean, Parameter | LinearModel) or callable(mean):
            self.mean = adopt(mean)
        else:
            self.mean = as_finite(mean, "mean")

    @property
    def _trend(self) -> LinearModel | None:
        """The mean, if it has coefficients to marginalise."""
        return self.mean if isinstance(self.mean, LinearModel) else None

    def _check(self, dataset: Dataset) -> None:
        check_inputs(self.kernel, dataset.inputs)
        self._check_order(dataset.inputs, dataset.order)
        if dataset.is_complex:
            raise TypeError(
                "y is complex, which a GP cannot take. Give [y.real, y.imag] as outputs."
            )
        if self._trend is not None:
            self._trend._check(dataset)
        elif not callable(self.mean) and shape_of(self.mean) not in ((), (1,), dataset.outputs):
            raise ValueError(
                f"mean has shape {shape_of(self.mean)}, but must be one number, one for each "
                "output, a function of a point, or a basis."
            )
        if self.output_scale is not None and (self._outputs,) != dataset.outputs:
            shape = dataset.blocks[0].y.shape
            raise ValueError(f"The model has {self._outputs} outputs, but y has shape {shape}.")

    def _check_order(self, inputs: int, order: int) -> None:
        check_order(self.kernel, order)
        if self._trend is not None:
            self._trend._check_order(inputs, order)

    def _guesses(self, dataset: Dataset) -> list[Guess]:
        return guesses(self, dataset)

    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        survey = Survey.of(dataset, guess)
        mean, residual = self._started_mean(survey)
        may_center = self.mean is None or self._trend is not None
        unit = survey.scales(residual, 1.0, may_center)

        def unit_variance(sites: Sites) -> Array:
            return variances(resolve(with_starts(self.kernel, unit), dataset.dtype), sites)

        if (tuned := survey.with_operator_starts(unit_variance)) is not survey:
            survey, (mean, residual) = tuned, self._started_mean(tuned)
        size, dataset = survey.sizes(residual, unit_variance)
        output_scale = self.output_scale
        if len(size) > 1 and output_scale is None:
            # A stated amplitude holds for every output, unless a fit is about to move it anyway.
            from_data = guess is not None or unstated(self.kernel, "amplitude")
            ratios = size[1:] / size[0] if from_data else jnp.ones_like(size[1:])
            output_scale = start(as_positive(None, "output_scale"), ratios)
        kernel = with_starts(self.kernel, unit._replace(amplitude=size[0]))
        started = replace(self, kernel=kernel, mean=mean, output_scale=output_scale)
        return started._with_own_starts(unit), dataset

    def _with_own_starts(self, scales: Scales) -> Self:
        """Start what a subclass adds, once the kernel has its starts."""
        return self

    def _started_mean(self, survey: Survey) -> tuple[Any, Array]:
        """The mean with its starts, and what it leaves of the data."""
        dataset, rows = survey.dataset, survey.rows
        if self._trend is not None:
            trend, _ = self._trend._started(survey)
            return trend, _detrended(resolve(trend.basis, dataset.dtype), survey)
        level, variation = (a.reshape(dataset.outputs) for a in (survey.level, survey.variation))
        allows_constant = all(part._allows_constant for part in walk(self.kernel))
        mean = level * allows_constant if self.mean is None else self.mean
        mean = start(mean, level if isinstance(mean, Real) else jnp.abs(level))
        if isinstance(mean, Real):
            mean = replace(
                mean, stride=variation if shape_of(mean) == level.shape else variation.min()
            )
        fixed = rows.measure(_as_function(resolve(mean, dataset.dtype), rows.values.shape[1]))
        return mean, jnp.where(rows.observed, rows.values - fixed.T, 0)

    def _require_finite(self, evidence: Any) -> None:
        if not np.isfinite(np.asarray(evidence)):
            raise ValueError(
                f"{self!r} has no finite evidence on these data. Either the kernel is not "
                "positive definite, or the kernel, mean or noise is not finite at some point, or "
                "the numbers overflow this precision."
            )

    @property
    def _outputs(self) -> int:
        return 1 + math.prod(shape_of(self.output_scale) or (0,))

    def _output_scales(self, dtype: np.dtype) -> Float[Array, " q"]:
        first = jnp.ones(1, dtype)
        return first if self.output_scale is None else jnp.append(first, self.output_scale)

    def _mean_at(self, sites: Sites, fitted: Expansion | None) -> Float[Array, "n q"]:
        """A resolved mean, with a basis's coefficients at their `fitted` mean."""
        if self._trend is None or fitted is None:
            return sites.measure(self._fixed_mean()).T
        return (fitted.coef @ dense_design(self._trend.basis, sites)).T

    def _residual(self, rows: Rows) -> Float[Array, "n q"]:
        """The observed values less the fixed part of a resolved mean."""
        return jnp.where(rows.observed, rows.values - rows.measure(self._fixed_mean()).T, 0)

    def _fixed_mean(self) -> Function:
        """The part of a resolved mean that is not marginalised."""
        return _as_function(0 if self._trend is not None else self.mean, self._outputs)


P = TypeVar("P", bound=Process)


class ProcessSolution(Solution, Generic[P]):
    """What exact and sparse solutions share: the prior, and the posterior of a basis mean."""

    prior: P
    trend: Expansion | None

    def check_sites(self, sites: Sites) -> None:
        check_derivatives(self.prior.kernel, sites)
        check_quadrature(self.prior.kernel, sites)
        if self.trend is not None:
            bases.check_quadrature(self.trend.basis, sites)

    def expansion(self) -> Expansion:
        return super().expansion() if self.trend is None else self.trend

    def component(self, index: int) -> Self:
        term = term_of(self.prior.kernel, index)
        prior = replace(self.prior, kernel=term, mean=np.zeros((), self.log_evidence.dtype))
        return replace(self, prior=prior)

    def _plain(self) -> tuple[P, Float[Array, " q"]]:
        prior = resolve(self.prior, self.log_evidence.dtype)
        return prior, prior._output_scales(self.log_evidence.dtype)


def _as_function(mean: Any, outputs: int) -> Function:
    if callable(mean):
        return with_shape(mean, (outputs,), "mean")
    return lambda x: jnp.broadcast_to(jnp.asarray(mean, x.dtype), (outputs,))


def _detrended(basis: Basis, survey: Survey) -> Array:
    """What a least-squares trend leaves: the part of the data that the kernel must explain."""
    rows = survey.rows
    constant, root = standardizing_root(basis, survey.scales(rows.values))
    if jnp.iscomplexobj(root):
        raise TypeError("A GP's mean needs a real basis.")
    # Each group counts by its own size, whatever its units.
    sizes = [
        jnp.broadcast_to(
            spread(y - (group.op is None) * survey.level[None], mask, survey.variation), y.shape
        )
        for group, y, mask in zip(rows.sites, *map(rows.split, rows[1:]), strict=True)
    ]
    weights = rows.observed / jnp.concatenate(sizes)

    def coefficients(y: Array, weight: Array, level: Array, variation: Array) -> Array:
        # The prior is vague, and only steadies what the data leave open.
        prior = Prior(level * constant, 1e3 * variation * root, flat=False)
        return solve_weights(streams(basis, rows, weight, y), prior).mean

    coef = map_leading(coefficients, rows.values.T, weights.T, survey.level, survey.variation)
    return jnp.where(rows.observed, rows.values - (coef @ design_of(basis, rows)).T, 0)


def conditioned_covariance(before: Array, explained: Array, added: Array) -> tuple[Array, Array]:
    """K − AᵀA + BᵀB with no negative variance, and the size of the terms on its diagonal."""
    after = symmetric(less_gram(before, explained))
    after = jnp.where(jnp.eye(len(after), dtype=bool), jnp.maximum(after, 0), after)
    return after + added.T @ added, jnp.diagonal(before) + jnp.sum(added**2, axis=0)
