"""The posterior over the unknown function, the same for every model."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpbasis import plotting
from gpbasis.core.arrays import as_count, as_finite
from gpbasis.core.component import replace
from gpbasis.core.linalg import factorize
from gpbasis.core.memory import require_memory
from gpbasis.core.precision import boundary, is_traced
from gpbasis.core.streaming import call_in_batches, map_chunks, map_leading
from gpbasis.core.tiled import Tiled
from gpbasis.core.trees import resolve, same
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.noise import as_noise, check_noise, is_per_row, noise_variance
from gpbasis.data.points import as_queries
from gpbasis.models.prediction import Prediction
from gpbasis.models.solution import Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What a model believes about the function once it has seen the data.

    Results have one row for each query, followed by y's other axes. A scalar query, or one of
    shape `(d,)` with d > 1, is a single point, and its results have no leading axis.
    """

    model: Any
    _dataset: Dataset
    _solution: Solution
    _term: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def data(self) -> Data:
        return self._dataset.as_given(self._dataset.blocks)

    @property
    def dtype(self) -> np.dtype:
        return self._dataset.dtype

    @property
    @boundary
    def log_evidence(self) -> Any:
        return self._solution.log_evidence

    @property
    @boundary
    def jitter(self) -> Any:
        """What was added to each variance to factorise the covariance, as a fraction of it."""
        return self._solution.jitter.reshape(self._dataset.outputs)

    @boundary
    def __call__(self, x: Any) -> Any:
        """The mean at x."""
        return self._stream(functools.partial(_mean, self._solution), x)

    @boundary
    def predict(self, x: Any, *, noise: Any = False) -> Prediction:
        """The function's mean and variance at each point of x.

        With `noise=True` they are those of a new observation with the data's noise. A number
        gives the standard deviation of that noise instead.
        """
        if isinstance(noise, bool | np.bool_):
            noise = self._data_noise("noise=True") if noise else None
        elif noise is not None:
            return self._with_stated_noise(self.predict(x), noise)
        return self._stream(functools.partial(_marginals, self._solution, noise), x)

    @boundary
    def covariance(self, x: Any) -> Any:
        """The joint covariance at x, with rows ordered by point and then by output."""
        points, _ = as_queries(x, self._dataset.inputs, self.dtype)
        self._require_joint(len(points) * math.prod(self._dataset.outputs), "A joint covariance")
        return _covariance(self._solution, points)

    @boundary
    def sample(self, key: PRNGKeyArray, x: Any, n: int = 1) -> Any:
        """n joint draws of the function at x, along a new leading axis."""
        points, single = as_queries(x, self._dataset.inputs, self.dtype)
        count = as_count(n, "n")
        self._require_joint(len(points), "A joint sample", extra_columns=count)
        shape = (count,) + (() if single else (len(points),)) + self._dataset.outputs
        if not len(points):
            return np.zeros(shape, self.dtype)
        return _sample(self._solution, key, points, shape)

    @boundary
    def loo(self, *, noise: bool = True) -> Prediction | list[Prediction]:
        """Each observation as predicted from all the others, with the parameters as they are.

        Results are shaped like y, NaN where masked, and one for each block of a list. They
        include the noise, so (y − mean) / std is standard normal, unless `noise=False`.
        """
        if self._term is not None:
            raise ValueError("A component does not predict observations: call loo on the whole.")
        return self._dataset.as_given(_leave_one_out(self._solution, self._dataset, noise))

    def update(self, data: Data) -> "Posterior":
        """The posterior with more data and the same parameters. `noise=None` takes the data's."""
        blocks = list(self._dataset.blocks)
        for block in Dataset.blocks_of(data):
            if block.noise is None:
                # A copy that keeps no identity, or it would count as one parameter in two places.
                noise = jax.tree.map(lambda a: a, self._data_noise("New data with noise=None"))
                block = replace(block, noise=noise)
            blocks.append(block)
        whole = self.model.condition(blocks)
        return whole if self._term is None else whole.component(self._term)

    def component(self, index: int) -> Self:
        """The posterior of one term of a sum of kernels, without the prior mean."""
        return dataclasses.replace(self, _solution=self._solution.component(index), _term=index)

    def plot(
        self, ax: Any = None, *, x: Any = None, output: int = 0, column: int | None = None
    ) -> Any:
        """Draw the mean, its 95% band and the data, and return the matplotlib axes.

        Two inputs give a map of the mean. With more, or with `column` given, the plot is a slice
        along that column. `x` gives the positions along the axis, and `output` picks one of many.
        """
        x = None if x is None else as_finite(x, "x").ravel()
        return plotting.plot_posterior(
            self, ax, x=x, output=output, column=column, show_data=self._term is None
        )

    def __repr__(self) -> str:
        term = "" if self._term is None else f", component={self._term}"
        return f"Posterior({self.model!r}, rows={len(self._dataset.used)}{term})"

    def _stream(self, function: Any, x: Any) -> Any:
        points, single = as_queries(x, self._dataset.inputs, self.dtype)
        shape = (() if single else (len(points),)) + self._dataset.outputs
        results = call_in_batches(function, points)
        return jax.tree.map(lambda result: result.reshape(shape)[()], results)

    def _data_noise(self, request: str) -> Any:
        first, *others = blocks = self._dataset.blocks
        if any(is_per_row(block.noise, block.y.shape) for block in blocks):
            raise ValueError(
                f"{request} needs one noise level, but it is per row. State the noise."
            )
        if not all(same(first.noise, other.noise) for other in others):
            raise ValueError(f"{request} is ambiguous: the blocks' noises differ. State the noise.")
        return first.noise

    def _with_stated_noise(self, latent: Prediction, noise: Any) -> Prediction:
        shape = np.shape(latent.mean)
        sd = as_noise(as_finite(noise, "noise"), shape, from_column=False).astype(self.dtype)
        check_noise(sd, np.ones(shape or 1, bool))
        xp = jnp if is_traced(sd, latent) else np
        return Prediction(latent.mean, latent.var + xp.broadcast_to(sd, shape) ** 2)

    def _require_joint(self, rows: int, request: str, extra_columns: int = 0) -> None:
        require_memory(
            3 * rows * (rows + self._solution.width + extra_columns) * self.dtype.itemsize,
            f"{request} of {rows:,} points",
            "Use predict, which gives the marginals at any number of points.",
        )


@jax.jit
def _mean(solution: Solution, points: Array) -> Array:
    return map_chunks(solution.mean, points, solution.width)


@jax.jit
def _marginals(solution: Solution, noise: Any, points: Array) -> Prediction:
    mean, variance = map_chunks(solution.marginals, points, solution.width)
    if noise is not None:
        everywhere = jnp.ones(mean.shape, bool)
        variance += noise_variance(resolve(noise, points.dtype), points, everywhere)
    return Prediction(mean, variance)


@jax.jit
def _covariance(solution: Solution, points: Array) -> Array:
    blocks, _ = solution.joint(points)
    outputs, count, _ = blocks.shape
    interleaved = jnp.einsum("aij,ab->iajb", blocks, jnp.eye(outputs, dtype=blocks.dtype))
    return interleaved.reshape(count * outputs, count * outputs)


@functools.partial(jax.jit, static_argnums=3)
def _sample(solution: Solution, key: PRNGKeyArray, points: Array, shape: tuple[int, ...]) -> Array:
    def colour(covariance: Array, magnitude: Array, white: Array) -> Array:
        factor, _ = factorize(Tiled.from_dense(covariance, magnitude))
        return jnp.where(jnp.all(magnitude == 0), 0, white @ jnp.tril(factor).T)

    covariance, magnitude = solution.joint(points)
    white = jax.random.normal(key, (len(covariance), shape[0], len(points)), points.dtype)
    deviations = jnp.moveaxis(map_leading(colour, covariance, magnitude, white), 0, -1)
    return (solution.mean(points)[None] + deviations).reshape(shape)


@functools.partial(jax.jit, static_argnums=2)
def _leave_one_out(solution: Solution, dataset: Dataset, noise: bool) -> list[Prediction]:
    dataset = resolve(dataset, dataset.dtype)
    mean, variance = solution.leave_one_out(dataset)
    if not noise:
        variance = jnp.maximum(variance - dataset.noise_variance(), 0)
    return list(map(Prediction, dataset.unstack(mean), dataset.unstack(variance)))
