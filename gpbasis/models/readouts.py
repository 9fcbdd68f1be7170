"""The compiled programs that answer a posterior's questions from its solution."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpbasis.core.compiling import compiled
from gpbasis.core.trees import resolve
from gpbasis.data.dataset import Dataset
from gpbasis.data.noise import noise_variance
from gpbasis.models.expansion import Expansion, by_row
from gpbasis.models.prediction import Prediction
from gpbasis.models.solution import Draw, DrawRequest, Solution
from gpbasis.operators.sites import Sites


def _by_site(function: Any, solution: Solution | Draw, sites: Sites) -> Any:
    """A function of rows, at all sites in chunks, as `(site, output, component)`."""
    sites = resolve(sites, sites.x.dtype)
    results = by_row(function, sites, solution.width * sites.evaluations)
    return jax.tree.map(
        lambda a: a.reshape(len(sites), sites.width, *a.shape[1:]).swapaxes(1, 2), results
    )


def _interleaved(blocks: Array, width: int) -> Array:
    """One matrix from each output's own, with rows by point, then output, then component."""
    outputs, rows, _ = blocks.shape
    blocks = blocks.reshape(outputs, rows // width, width, rows // width, width)
    joined = jnp.einsum("aicjd,ab->iacjbd", blocks, jnp.eye(outputs, dtype=blocks.dtype))
    return joined.reshape(outputs * rows, outputs * rows)


@compiled
def mean(solution: Solution | Draw, sites: Sites) -> Array:
    return _by_site(solution.mean, solution, sites)


@functools.partial(compiled, static_argnums=0)
def marginals(outputs: tuple[int, ...], solution: Solution, noise: Any, sites: Sites) -> Prediction:
    latent = _by_site(solution.prediction, solution, sites)
    if noise is None:
        return latent
    everywhere = jnp.ones((len(sites), *outputs, *sites.shape), bool)
    added = noise_variance(resolve(noise, sites.x.dtype), sites.x, everywhere)
    return latent._widened(added.reshape(latent.var.shape))


@compiled
def covariance(solution: Solution, sites: Sites) -> Array:
    return _interleaved(solution.joint(resolve(sites, sites.x.dtype))[0], sites.width)


@compiled
def coef_cov(expansion: Expansion) -> Array:
    return _interleaved(expansion.covariance(), 1)


@functools.partial(compiled, static_argnums=3)
def sample(solution: Solution, key: PRNGKeyArray, sites: Sites, shape: tuple[int, ...]) -> Array:
    deviations = solution.deviations(key, resolve(sites, sites.x.dtype), shape[0])
    deviations = deviations.reshape(len(deviations), shape[0], len(sites), sites.width)
    return (mean(solution, sites)[None] + jnp.moveaxis(deviations, 0, 2)).reshape(shape)


@functools.partial(compiled, static_argnums=(4, 5))
def draw(
    solution: Solution, key: PRNGKeyArray, model: Any, dataset: Dataset, term: Any, features: int
) -> Draw:
    return solution.drawn(
        key, DrawRequest(*resolve((model, dataset), dataset.dtype), term, features)
    )


@functools.partial(compiled, static_argnums=2)
def leave_one_out(solution: Solution, dataset: Dataset, noise: bool) -> list[Prediction]:
    dataset = resolve(dataset, dataset.dtype)
    means, variance = solution.leave_one_out(dataset)
    if not noise:
        variance = jnp.maximum(variance - dataset.noise_variance(), 0)
    return list(map(Prediction, dataset.unstack(means), dataset.unstack(variance)))
