"""The verbs that every model has, and the few hooks that a model supplies for them."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.component import Component
from gpbasis.core.parameters import Positive, start
from gpbasis.core.precision import boundary, is_traced
from gpbasis.core.trees import check_ties, keep_originals, map_parameters, resolve, tie
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.scales import Guess
from gpbasis.models.posterior import Posterior
from gpbasis.models.solution import Solution

M = TypeVar("M", bound="Model")


class Model(Component):
    """A prior over functions. Parameters count as they stand, and `None` at its start."""

    _honours_exact_rows: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_ties(self, lambda path: keystr(path).lstrip("."))

    def log_evidence(self, data: Data) -> Any:
        """The log marginal likelihood of the data, in their own units."""
        evidence = _log_evidence(prepare(self, data), self)
        if not is_traced(evidence) and not np.isfinite(evidence):
            # Conditioning fails too, and can say why.
            self.condition(data)
        return evidence

    def condition(self, data: Data) -> Posterior:
        """The posterior given the data, with nothing fitted."""
        return _condition(prepare(self, data), self)

    @abc.abstractmethod
    def _check(self, dataset: Dataset) -> None:
        """Refuse, from shapes alone, data that this model cannot take."""

    @abc.abstractmethod
    def _check_order(self, inputs: int, order: int) -> None:
        """Refuse derivatives that the model's functions do not have."""

    @abc.abstractmethod
    def _guesses(self, dataset: Dataset) -> list[Guess]:
        """The readings of the data that a fit should compare before it descends."""

    def _warmed_up(
        self, dataset: Dataset, fit: "Callable[[Model, Dataset], Posterior]"
    ) -> tuple[Self, Dataset]:
        """Take starts from the `fit` of cheaper or better-behaved models."""
        return self, dataset

    def _tolerance(self, dataset: Dataset) -> float:
        """The least gain in log evidence that is worth ten more steps."""
        return 1e-4

    @abc.abstractmethod
    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        """Start whatever is unstated, the noise included. Only a fit gives a guess."""

    @abc.abstractmethod
    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        """Called on a resolved model and dataset, like `_objective`."""

    def _objective(self, dataset: Dataset, key: PRNGKeyArray | None) -> Float[Array, ""]:
        """What a fit minimises, before priors: a place for penalties and minibatches."""
        return -self._log_evidence(dataset)

    @abc.abstractmethod
    def _solve(self, dataset: Dataset) -> Solution:
        """Called unresolved, since a solution has to leave `jit` holding the model."""


def parameter_key(path: KeyPath, dataset: Dataset) -> str:
    """The key of a place in `(model, dataset)`, such as `kernel.amplitude` or `noise[1]`."""
    if keystr(path[:1]) == "[0]":
        return keystr(path[1:]).lstrip(".")
    block = keystr(path[2:3]) if len(dataset.blocks) > 1 else ""
    return keystr(path[3:4]).lstrip(".") + block + keystr(path[4:])


def prepare(model: Model, data: Data) -> Dataset:
    """Check the model and the data against each other, before anything is compiled."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model, such as gb.GP(kernel), but got {model!r:.200}.")
    dataset = Dataset(data)
    model._check(dataset)
    check_ties((model, dataset), functools.partial(parameter_key, dataset=dataset))
    return dataset.without_exact_repeats() if model._honours_exact_rows else dataset


def with_starts(model: M, dataset: Dataset, guess: Guess | None = None) -> tuple[M, Dataset]:
    model, dataset = tie((model, dataset))

    def last_resort(parameter: Any) -> Any:
        return start(parameter, np.array(isinstance(parameter, Positive), dataset.dtype))

    return tie(map_parameters(last_resort, model._with_starts(dataset, guess)))


def initialize(model: M, data: Data) -> tuple[M, Data]:
    """The model and data with every `None` at its start from the data, the mean included."""
    model, dataset = _initialize(prepare(model, data), model)
    return model, dataset.as_given(dataset.blocks)


@boundary
def _initialize(dataset: Dataset, model: M) -> tuple[M, Dataset]:
    return tie(keep_originals(_compiled_starts(model, dataset), (model, dataset)))


_compiled_starts = jax.jit(with_starts)


@boundary
@jax.jit
def _log_evidence(dataset: Dataset, model: Model) -> Array:
    model, dataset = resolve(with_starts(model, dataset), dataset.dtype)
    return model._log_evidence(dataset)


@jax.jit
def _solve(dataset: Dataset, model: Model) -> tuple[Any, Solution]:
    model, dataset = with_starts(model, dataset)
    return (model, dataset), model._solve(dataset)


@boundary
def _condition(dataset: Dataset, model: Model) -> Posterior:
    started, solution = _solve(dataset, model)
    model, dataset = tie(keep_originals(started, (model, dataset)))
    return verified_posterior(model, dataset, solution)


def verified_posterior(model: Model, dataset: Dataset, solution: Solution) -> Posterior:
    if not is_traced(solution):
        solution.verify(dataset)
    return Posterior(model, dataset, solution)
