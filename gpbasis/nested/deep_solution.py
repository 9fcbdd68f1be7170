"""The posterior of a deep GP: a mixture over draws of the hidden layers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.precision import Resident
from gpbasis.core.trees import resolve
from gpbasis.data.dataset import Dataset
from gpbasis.models.expansion import by_row
from gpbasis.models.prediction import Mixture
from gpbasis.models.solution import Draw, DrawRequest, PerOutput, Solution
from gpbasis.models.sparse_solution import SparseSolution
from gpbasis.operators.sites import Sites

COMPONENTS = 32
_JOINT_DRAWS = 512

Points = Float[Array, "n d"]


class Warp(Resident):
    """The hidden layers, each of which adds its outputs, times `mixing`, to its input."""

    layers: tuple[SparseSolution, ...]
    mixing: Float[Array, "width d"]

    def __call__(self, x: Points, white: Float[Array, "layer n width"]) -> Points:
        """A draw at each point by itself, from standard normal numbers."""
        for layer, noise in zip(self.layers, white, strict=True):
            mean, variance = layer.marginals(Sites(x))
            x += (mean + jnp.sqrt(variance) * noise) @ self.mixing
        return x

    def jointly(self, x: Points, key: PRNGKeyArray) -> Points:
        for index, layer in enumerate(self.layers):
            deviations = layer.deviations(jax.random.fold_in(key, index), Sites(x), 1)
            x += (layer.mean(Sites(x)) + deviations[:, 0].T) @ self.mixing
        return x


def _balanced_draws(columns: int) -> np.ndarray:
    """Normal draws in opposite pairs, each column with the same quantiles and a variance of 1."""
    half, random = COMPONENTS // 2, np.random.default_rng(0)
    sizes = scipy.special.ndtri(0.5 + (np.arange(half) + 0.5) / COMPONENTS)
    sizes = random.permuted(np.tile(sizes / np.mean(sizes**2) ** 0.5, (columns, 1)), axis=1).T
    signed = sizes * scipy.linalg.hadamard(half)[:, np.arange(columns) % half]
    return np.stack([signed, -signed], axis=1).reshape(COMPONENTS, columns)


def spread_draws(warp: Warp, x: Points, count: int = COMPONENTS) -> Float[Array, "n s d"]:
    """Each point after the hidden layers, under `count` of a fixed set of draws."""
    shape = len(warp.layers), len(warp.mixing)
    table = jnp.asarray(_balanced_draws(shape[0] * shape[1]).reshape(COMPONENTS, *shape), x.dtype)

    def of_chunk(sites: Sites) -> Array:
        first = jnp.arange(len(sites)) * count

        def draw(offset: Array) -> Array:
            return warp(sites.x, table[(first + offset) % COMPONENTS].swapaxes(0, 1))

        return jax.vmap(draw, out_axes=1)(jnp.arange(count))

    width = sum(layer.coef.size for layer in warp.layers) * (count if shape[0] > 1 else 1)
    return by_row(of_chunk, Sites(x), width + count * x.shape[1])


class DeepDraw(Resident):
    """One function from each layer."""

    layers: tuple[Draw, ...]
    mixing: Array

    @property
    def width(self) -> int:
        return self.layers[-1].width

    def check_sites(self, sites: Sites) -> None:
        refuse_operator(sites.op)

    def mean(self, sites: Sites) -> PerOutput:
        x = sites.x
        for layer in self.layers[:-1]:
            x += layer.mean(Sites(x)) @ self.mixing
        return self.layers[-1].mean(Sites(x))


def refuse_operator(op: Any) -> None:
    if op is not None:
        raise ValueError(
            f"DeepGP takes plain values, and cannot use the operator {op!r}. For gradient or other "
            "such data, use a GP with kernels.Gibbs. For the slope of the mean, use jax.grad."
        )


class DeepSolution(Solution):
    warp: Warp
    last: SparseSolution

    @property
    def width(self) -> int:
        return COMPONENTS * self.last.width

    def check_sites(self, sites: Sites) -> None:
        refuse_operator(sites.op)

    def prediction(self, sites: Sites) -> Mixture:
        warped = spread_draws(self.warp, sites.x)
        moments = self.last.marginals(Sites(warped.reshape(-1, sites.inputs)))
        return Mixture.of(*(a.reshape(len(sites), COMPONENTS, a.shape[1]).mT for a in moments))

    def mean(self, sites: Sites) -> PerOutput:
        return self.prediction(sites).mean

    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        mixture = self.prediction(sites)
        return mixture.mean, mixture.var

    def joint(self, sites: Sites) -> tuple[Array, Array]:
        """The marginals' variances, with correlations from joint draws of the hidden layers."""
        center, variance = (a.T for a in self.marginals(sites))

        def add(total: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            warped = Sites(self.warp.jointly(sites.x, key))
            shift = self.last.mean(warped).T - center
            return total + self.last.joint(warped)[0] + shift[:, :, None] * shift[:, None], None

        keys = jax.random.split(jax.random.key(0), _JOINT_DRAWS if self.warp.layers else 1)
        total = jax.lax.scan(add, jnp.zeros((*center.shape, len(sites)), center.dtype), keys)[0]
        drawn = jnp.diagonal(total, axis1=1, axis2=2)
        gain = jnp.sqrt(variance / jnp.where(drawn > 0, drawn, 1))
        return total * gain[:, :, None] * gain[:, None], variance

    def deviations(self, key: PRNGKeyArray, sites: Sites, count: int) -> Array:
        def draw(key: PRNGKeyArray) -> Array:
            for_hidden, for_last = jax.random.split(key)
            warped = Sites(self.warp.jointly(sites.x, for_hidden))
            return self.last.mean(warped).T + self.last.deviations(for_last, warped, 1)[:, 0]

        draws = jax.lax.map(draw, jax.random.split(key, count))
        return draws.swapaxes(0, 1) - self.mean(sites).T[:, None]

    def drawn(self, key: PRNGKeyArray, request: DrawRequest) -> Draw:
        def of_layer(index: int, layer: SparseSolution) -> Draw:
            own = request._replace(model=resolve(layer.prior, request.dataset.dtype))
            return layer.drawn(jax.random.fold_in(key, index), own)

        layers = (*self.warp.layers, self.last)
        draws: Any = DeepDraw(tuple(map(of_layer, range(len(layers)), layers)), self.warp.mixing)
        return Draw(draws)

    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        """Each row's copies leave the last layer together. The hidden layers stay as they are."""
        rows, noise = dataset.rows(), dataset.noise_variance()
        prior, scale = self.last._plain()

        def of_row(row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            sites, y, noise = Sites(row[0]), row[1], row[2]
            features, _, missed = self.last.summary.features(prior.kernel, sites)
            spread, mean = self.last._spread(sites, features), self.last.mean(sites).T
            known = spread.mT @ spread
            rest = (
                COMPONENTS * noise[:, None, None] * jnp.eye(COMPONENTS, dtype=y.dtype)[None] - known
            )
            gain = jnp.linalg.solve(rest, known)
            means = mean - jnp.einsum("qst,qs->qt", gain, y[:, None] - mean)
            variances = jnp.diagonal(known + known @ gain, axis1=1, axis2=2)
            mixture = Mixture.of(means, variances + jnp.outer(scale**2, missed))
            return mixture.mean, mixture.var + noise

        warped = spread_draws(self.warp, rows.sites[0].x)
        return jax.lax.map(of_row, (warped, rows.values, noise), batch_size=32)

    def verify(self, dataset: Dataset) -> None:
        self.last.prior._require_finite(self.log_evidence)
