"""The posterior over the unknown function, the same for every model."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

import gpbasis.models.readouts as readouts
from gpbasis import plotting
from gpbasis.bases import chaos
from gpbasis.core.arrays import as_count, as_finite, name_rows
from gpbasis.core.component import replace
from gpbasis.core.memory import require_memory
from gpbasis.core.precision import boundary, is_traced, to_host
from gpbasis.core.storable import storable
from gpbasis.core.streaming import call_in_batches
from gpbasis.data import counterparts
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.labels import Labels
from gpbasis.data.noise import as_noise, check_noise
from gpbasis.data.padding import Lengths, padded
from gpbasis.data.points import as_queries
from gpbasis.models.prediction import Prediction
from gpbasis.models.solution import Draw, Solution
from gpbasis.operators.sites import Sites


@storable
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
    # How the data were padded for the solve.
    _lengths: Lengths | None = dataclasses.field(metadata={"static": True})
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
        """NaN for collocation and projection, which have no model of the data."""
        return self._solution.log_evidence

    @property
    @boundary
    def jitter(self) -> Any:
        """What was added to each variance to factorise the covariance, as a fraction of it."""
        return self._solution.jitter.reshape(self._dataset.outputs)

    @property
    @boundary
    def coef(self) -> Any:
        """The mean of the basis's coefficients: `(p,)`, or `(p, q)` for q outputs."""
        return to_host(self._solution.expansion().coef).T.reshape(-1, *self._dataset.outputs)

    @property
    @boundary
    def coef_cov(self) -> Any:
        """Their covariance, with rows ordered by term and then by output."""
        return readouts.coef_cov(self._solution.expansion())

    def moments(self) -> tuple[Any, Any]:
        """The mean and variance of the mean function, under an orthonormal basis's density."""
        return chaos.moments(self._basis(), self.coef)

    def sobol(self) -> chaos.Sobol:
        """Each input's share of that variance: `.first` alone, and `.total` with interactions."""
        return chaos.sobol(self._basis(), self.coef)

    @boundary
    def __call__(self, x: Any, *, op: Any = None) -> Any:
        """The mean at x."""
        return self._stream(functools.partial(readouts.mean, self._solution), *self._queries(x, op))

    @boundary
    def predict(self, x: Any, *, op: Any = None, noise: Any = False) -> Prediction:
        """The mean and variance of the function, or of `op` applied to it, at each row of x.

        With `noise=True` they are those of a new observation, with the noise of the block that
        has the same operator. A number gives the standard deviation of that noise instead.
        """
        sites, single = self._queries(x, op)
        if isinstance(noise, bool | np.bool_):
            noise = counterparts.noise_for(self._dataset, sites.op, "noise=True") if noise else None
        elif noise is not None:
            return self._with_stated_noise(self.predict(x, op=op), noise)
        outputs = self._dataset.outputs
        return self._stream(
            functools.partial(readouts.marginals, outputs, self._solution, noise), sites, single
        )

    @boundary
    def covariance(self, x: Any, op: Any = None) -> Any:
        """The joint covariance at x, with rows ordered by point, then output, then component."""
        sites, _ = self._queries(x, op)
        rows = len(sites) * sites.width * math.prod(self._dataset.outputs)
        self._require_joint("A joint covariance", sites, rows * (rows + self._solution.width))
        return readouts.covariance(self._solution, sites)

    @boundary
    def sample(self, key: PRNGKeyArray, x: Any, n: int = 1, op: Any = None) -> Any:
        """n joint draws at x, along a new leading axis."""
        (sites, single), count = self._queries(x, op), as_count(n, "n")
        rows = len(sites) * sites.width
        self._require_joint(
            "A joint sample", sites, rows * (self._solution.sample_size(rows) + count)
        )
        shape = (count, *self._shape(sites, single))
        return (
            readouts.sample(self._solution, key, sites, shape)
            if rows
            else np.zeros(shape, self.dtype)
        )

    @boundary
    def sample_function(self, key: PRNGKeyArray, *, features: int = 1024) -> "SampledFunction":
        """One draw as a function `f(x, op=None)`, which is differentiable and has no memory.

        A GP's draws have the posterior's mean and covariance. Each is made of this many random
        features, so it repeats itself only far beyond the data.
        """
        count, rows = as_count(features, "features", least=1), padded(self._dataset, self._lengths)
        draw = readouts.draw(self._solution, key, self.model, rows, self._term, count)
        return SampledFunction(dataclasses.replace(self, _solution=draw.solution), draw.prior_path)

    @boundary
    def loo(self, *, noise: bool = True) -> Prediction | list[Prediction]:
        """Each observation as predicted from all the others, with the parameters as they are.

        Results are shaped like y, NaN where masked, and one for each block of a list. They
        include the noise, so (y − mean) / std is standard normal, unless `noise=False`.
        """
        if self._term is not None:
            raise ValueError("A component does not predict observations: call loo on the whole.")
        found = to_host(
            readouts.leave_one_out(self._solution, padded(self._dataset, self._lengths), noise)
        )
        pairs = zip(found, (len(block.y) for block in self._dataset.blocks), strict=True)
        return self._dataset.as_given([Prediction(p.mean[:n], p.var[:n]) for p, n in pairs])

    def update(self, data: Data) -> "Posterior":
        """The posterior with more data and the same parameters. `noise=None` takes the data's."""
        added, everything = counterparts.merged(self.model, self._dataset, data)
        whole = self.model._updated(self, added, everything)
        return whole if self._term is None else whole.component(self._term)

    def component(self, index: int) -> Self:
        """The posterior of one term of a sum of kernels, without the prior mean."""
        return dataclasses.replace(self, _solution=self._solution.component(index), _term=index)

    def plot(
        self,
        ax: Any = None,
        *,
        x: Any = None,
        output: int | str = 0,
        column: int | str | None = None,
    ) -> Any:
        """Draw the posterior and its data, and return the (first) matplotlib axes.

        One input gives a curve with its 95% band, two give maps of the mean and sd, and more give
        a slice along each.

        Args:
            ax: Where to draw: one axes, or one for each map or slice.
            x: The positions along a curve or slice.
            output: Which of several outputs.
            column: The one input to slice along, by number or name.
        """
        x = None if x is None else as_finite(x, "x").ravel()
        return plotting.plot_posterior(
            self,
            ax,
            x=x,
            output=self._dataset.y_labels.position(output),
            column=None if column is None else self._dataset.x_labels.position(column),
            show_data=self._term is None,
        )

    def plot_loo(self, ax: Any = None) -> Any:
        """Draw the standardised leave-one-out residuals, which should be standard normal."""
        predictions = self.loo()
        predictions = predictions if isinstance(predictions, list) else [predictions]
        return plotting.plot_loo(list(self._dataset.blocks), predictions, ax)

    def __repr__(self) -> str:
        term = "" if self._term is None else f", component={self._term}"
        return f"Posterior({self.model!r}, rows={self._dataset.size}{term})"

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return self.model, list(self._dataset.blocks)

    def _basis(self) -> Any:
        basis = getattr(self.model, "basis", None)
        if basis is None or not basis._has_density:
            raise TypeError(
                "moments and sobol need an expansion in a basis that is orthonormal under a "
                "density: Legendre, Chebyshev, Hermite, Laguerre, Fourier or their TensorProduct."
            )
        return basis

    def _queries(self, x: Any, op: Any) -> tuple[Sites, bool]:
        labels, at_points = self._dataset.x_labels, getattr(op, "site", "point") == "point"
        x = labels.ordered(x) if at_points else x
        sites, single = as_queries(x, op, self._dataset.inputs, self.dtype)
        if at_points and (columns := set(Labels.of(x).dates) ^ set(labels.dates)):
            self._dataset.check_seconds(sites.x, columns)
        if sites.op is not None:
            self.model._check_order(sites.inputs, sites.order)
            op = counterparts.query_operator(self.model, self._dataset, sites.op)
            sites = replace(sites, op=op)
            self._solution.check_sites(sites)
        return sites, single

    def _shape(self, sites: Sites, single: bool) -> tuple[int, ...]:
        return (() if single else (len(sites),)) + self._dataset.outputs + sites.shape

    def _stream(self, function: Any, sites: Sites, single: bool) -> Any:
        results, shape = call_in_batches(function, sites), self._shape(sites, single)

        def shaped(result: Any) -> Any:
            if isinstance(result, np.ndarray) and not (finite := np.isfinite(result)).all():
                raise ValueError(
                    f"The prediction is not finite in {name_rows(~finite)}, where the kernel, "
                    "basis or mean is undefined, or overflows."
                )
            return result.reshape(shape + result.shape[3:])[()]

        return jax.tree.map(shaped, results)

    def _with_stated_noise(self, latent: Prediction, noise: Any) -> Prediction:
        shape = np.shape(latent.mean)
        sd = as_noise(as_finite(noise, "noise"), shape, shape).astype(self.dtype)
        check_noise(sd, np.ones(shape or 1, bool))
        xp = jnp if is_traced(sd, latent) else np
        return latent._widened(xp.broadcast_to(sd, shape) ** 2)

    def _require_joint(self, request: str, sites: Sites, numbers: int) -> None:
        require_memory(
            3 * numbers * self.dtype.itemsize * (sites.evaluations // sites.width),
            f"{request} of {len(sites):,} points",
            "Use predict, which gives the marginals at any number of points.",
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampledFunction:
    """One function drawn from a posterior. It takes x and `op` as the posterior does."""

    _source: Posterior
    _prior_path: Any

    @property
    def dtype(self) -> np.dtype:
        return self._source.dtype

    @boundary
    def __call__(self, x: Any, *, op: Any = None) -> Any:
        mean = functools.partial(readouts.mean, Draw(self._source._solution, self._prior_path))
        return self._source._stream(mean, *self._source._queries(x, op))
