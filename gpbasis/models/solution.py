"""What a model must compute once, so that `Posterior` can answer every question."""

import abc
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from gpbasis.core.jitter import factorize
from gpbasis.core.precision import Resident
from gpbasis.core.streaming import map_leading
from gpbasis.core.tiled import Tiled
from gpbasis.data.dataset import Dataset
from gpbasis.models.prediction import Prediction
from gpbasis.operators.sites import Sites

PerOutput = Inexact[Array, "m q"]


class DrawRequest(NamedTuple):
    """The resolved model and data behind a solution, its component, and how many features."""

    model: Any
    dataset: Dataset
    term: int | None
    features: int


class Draw(Resident):
    """The mean of a solution with drawn weights, plus any draw from the prior."""

    solution: "Solution"
    prior_path: Any = None

    @property
    def width(self) -> int:
        return self.solution.width

    def mean(self, sites: Sites) -> PerOutput:
        value = self.solution.mean(sites)
        return value if self.prior_path is None else value + self.prior_path.at(sites)


class Solution(Resident):
    """A model conditioned on data. Its methods run under `jit`, on resolved sites."""

    log_evidence: Float[Array, ""]
    jitter: Float[Array, " q"]

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many numbers a prediction holds for each row, to size its chunks."""

    @property
    def is_sound(self) -> Array:
        """What `verify` would find, where it cannot raise."""
        return jnp.isfinite(self.log_evidence)

    def is_cheaper_to_extend(self, rows: int, weights: int) -> bool:
        """Whether a solve on this many rows costs more than refactorising this many weights."""
        return rows * self.width**2 > 16 * weights**3

    def check_sites(self, sites: Sites) -> None:
        """Raise if results at these sites would be inaccurate."""

    @abc.abstractmethod
    def mean(self, sites: Sites) -> PerOutput: ...

    @abc.abstractmethod
    def marginals(self, sites: Sites) -> tuple[PerOutput, PerOutput]:
        """The mean and the variance."""

    def prediction(self, sites: Sites) -> Prediction:
        return Prediction(*self.marginals(sites))

    @abc.abstractmethod
    def joint(self, sites: Sites) -> tuple[Inexact[Array, "q m m"], Float[Array, "q m"]]:
        """The covariance, and the size of the terms that cancelled on its diagonal."""

    def sample_size(self, rows: int) -> int:
        """How many numbers `deviations` holds for each of this many rows."""
        return rows + self.width

    def deviations(self, key: PRNGKeyArray, sites: Sites, count: int) -> Inexact[Array, "q n m"]:
        """Joint draws, less the mean."""

        def colour(covariance: Array, magnitude: Array, white: Array) -> Array:
            factor, _ = factorize(Tiled.from_dense(covariance, magnitude))
            return jnp.where(jnp.all(magnitude == 0), 0, white @ jnp.tril(factor).T)

        covariance, magnitude = self.joint(sites)
        white = jax.random.normal(key, (len(magnitude), count, magnitude.shape[1]), magnitude.dtype)
        return map_leading(colour, covariance, magnitude, white)

    @abc.abstractmethod
    def drawn(self, key: PRNGKeyArray, request: DrawRequest) -> Draw:
        """One function from the posterior."""

    @abc.abstractmethod
    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        """The mean and variance of each of `dataset.rows()` given the others, noise included."""

    def component(self, index: int) -> Self:
        raise TypeError("Only a Gaussian process has components: the terms of its kernel.")

    def expansion(self) -> Any:
        """The `Expansion` in a basis, where the model has one."""
        raise AttributeError("This posterior has no basis, and so no coefficients.")

    @abc.abstractmethod
    def verify(self, dataset: Dataset) -> None:
        """Raise if a concrete solution cannot be trusted, and say why."""
