"""What a model must compute once, so that `Posterior` can answer every question."""

import abc
from typing import Self

from jaxtyping import Array, Float

from gpbasis.core.precision import Resident
from gpbasis.data.dataset import Dataset

Points = Float[Array, "m d"]
PerOutput = Float[Array, "m q"]


class Solution(Resident):
    """A model conditioned on data. Its methods run under `jit`, on checked arrays."""

    log_evidence: Float[Array, ""]
    jitter: Float[Array, " q"]

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many numbers a prediction holds for each query, to size its chunks."""

    @abc.abstractmethod
    def mean(self, points: Points) -> PerOutput: ...

    @abc.abstractmethod
    def marginals(self, points: Points) -> tuple[PerOutput, PerOutput]:
        """The mean and the variance."""

    @abc.abstractmethod
    def joint(self, points: Points) -> tuple[Float[Array, "q m m"], Float[Array, "q m"]]:
        """The covariance, and the size of the terms that cancelled on its diagonal."""

    @abc.abstractmethod
    def leave_one_out(self, dataset: Dataset) -> tuple[PerOutput, PerOutput]:
        """The mean and variance of each of `dataset.rows()` given the others, noise included."""

    @abc.abstractmethod
    def component(self, index: int) -> Self: ...

    @abc.abstractmethod
    def verify(self, dataset: Dataset) -> None:
        """Raise if a concrete solution cannot be trusted."""
