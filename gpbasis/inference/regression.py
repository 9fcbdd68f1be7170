"""Least squares and collocation: a posterior straight from a basis and data."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from gpbasis.bases.functions import as_basis
from gpbasis.core.compiling import compiled
from gpbasis.core.component import replace
from gpbasis.core.parameters import as_positive, start
from gpbasis.core.precision import boundary, is_traced
from gpbasis.core.trees import freeze, tie, trains
from gpbasis.data.dataset import Data, Dataset
from gpbasis.inference.fitting import fit
from gpbasis.models.base import initialize, prepare, solved, with_starts
from gpbasis.models.linear import LinearModel
from gpbasis.models.matching import Collocation
from gpbasis.models.posterior import Posterior


def collocate(basis: Any, data: Data) -> Posterior:
    """The expansion that meets the data, or misses them least once each row has the same norm.

    Only noise that is stated reaches the error bars, and it does not weight the rows.

    >>> import gpbasis as gb
    >>> collocate(gb.bases.Monomial(2), gb.Obs([0, 1, 2], [1, 4, 9])).coef.round(12).tolist()
    [1.0, 2.0, 1.0]
    """
    return Collocation(as_basis(basis)).condition(data)


def least_squares(basis: Any, data: Data) -> Posterior:
    """The expansion of least squared residual, each row weighted by its noise.

    Exact rows are constraints. Unknown noise is estimated by restricted maximum likelihood, which
    for one block means n − p degrees of freedom, and `posterior.data` holds the estimate. The
    basis stays as it is: `fit` of a `LinearModel` trains its parameters.

    >>> import gpbasis as gb
    >>> line = least_squares(gb.bases.Linear(), gb.Obs([0, 1, 2], [0.0, 2.0, 1.0]))
    >>> line.coef.round(12).tolist(), round(float(line.data.noise) ** 2, 12)
    ([0.5, 0.5], 1.5)
    """
    model = LinearModel(basis, "flat")
    dataset = prepare(model, data)
    unknown = [b for b in dataset.blocks if b.noise is None or trains(b.noise)]
    if not unknown:
        return model.condition(data)
    inexact = [b for b in dataset.blocks if b.exact_rows < b.y.size // math.prod(b.outputs)]
    if len(inexact) == 1 and inexact[0].noise is None and math.prod(inexact[0].components) == 1:
        posterior = solved(dataset, model, _solve_and_estimate)
        _require_freedom(posterior._solution)
        return posterior
    return _with_fitted_noises(dataset, model)


def _require_freedom(solution: Any) -> None:
    if not is_traced(solution) and np.min(np.asarray(solution.freedom)) < 0.5:
        raise ValueError(
            "The noise cannot be estimated, because the terms can meet every row and leave no "
            "degrees of freedom. State the noise, use fewer terms, or use collocate."
        )


@compiled
def _solve_and_estimate(dataset: Dataset, model: LinearModel) -> Any:
    """One noise scales the covariance and leaves the coefficients, so it follows in closed form."""

    def with_noise(dataset: Dataset, noise: Any) -> Dataset:
        pairs = zip(dataset.blocks, unknown, strict=True)
        return replace(
            dataset, blocks=tuple(replace(b, noise=noise(b)) if u else b for b, u in pairs)
        )

    unknown = [block.noise is None for block in dataset.blocks]
    model, dataset = with_starts(model, with_noise(dataset, lambda _: jnp.ones((), dataset.dtype)))
    solution = model._solve(dataset)
    least = np.finfo(dataset.dtype).tiny ** 0.5
    variance = solution.misfit / jnp.maximum(solution.freedom, 1)
    sd = jnp.sqrt(jnp.where(variance == 0, least, variance))
    estimated = with_noise(
        dataset, lambda b: start(as_positive(None, ""), sd.reshape(b.y.shape[1:]))
    )
    return (model, estimated), solution.with_noise_scaled(sd)


@boundary
def _with_fitted_noises(dataset: Dataset, model: LinearModel) -> Posterior:
    """The restricted likelihood is the evidence under a flat prior, with only the noise free."""
    model, data = tie(initialize(model, dataset.as_given(dataset.blocks)))
    blocks = [replace(b, op=freeze(b.op)) for b in Dataset.blocks_of(data)]
    posterior = fit(freeze(model), dataset.as_given(blocks)).posterior
    _require_freedom(posterior._solution)
    return posterior
