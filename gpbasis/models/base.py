"""The verbs that every model has, and the few hooks that a model supplies for them."""

import abc
import functools
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, Float, PRNGKeyArray

from gpbasis.core.compiling import compiled
from gpbasis.core.component import Component, replace
from gpbasis.core.parameters import Positive, start
from gpbasis.core.precision import boundary, is_traced
from gpbasis.core.trees import (
    check_ties,
    keep_originals,
    map_parameters,
    resolve,
    tie,
    unstated_fields,
    weight_count,
)
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.fields import with_labelled_fields
from gpbasis.data.labels import Labels
from gpbasis.data.observations import Obs
from gpbasis.data.padding import Lengths, padded, shared_lengths
from gpbasis.data.repeats import without_exact_repeats
from gpbasis.data.scales import RANKS, Guess
from gpbasis.models.posterior import Posterior
from gpbasis.models.solution import Solution

_FEW_WEIGHTS = 20

M = TypeVar("M", bound="Model")
Problem = tuple["Model", Dataset]
# Yields problems to fit first, is sent each one fitted, and returns its own with better starts.
WarmUp = Generator[Problem, tuple[Any, Dataset], Problem]


class Model(Component):
    """A prior over functions. Parameters count as they stand, and `None` at its start."""

    # The named columns of x that the parameters refer to, once they have met data.
    columns: tuple[str, ...] = eqx.field(
        static=True, default=(), kw_only=True, repr=False, converter=tuple
    )

    _honours_exact_rows: ClassVar[bool] = True
    _takes_masked_rows: ClassVar[bool] = True
    # Whether the evidence is a function of sums over rows, so that devices can share the rows.
    _streams_rows: ClassVar[bool] = False
    # Whether finding starts can take long enough to repay an optimising compiler.
    _has_costly_starts: ClassVar[bool] = True
    # Whether `_objective` draws random numbers, and how many steps a fit may take.
    _is_stochastic: ClassVar[bool] = False
    _steps: ClassVar[int] = 1000
    # How many bits of the gradient L-BFGS sees. Fewer make a chaotic descent repeatable.
    _gradient_bits: ClassVar[int] = 23

    def __check_init__(self) -> None:
        check_ties(self, lambda path: keystr(path).lstrip("."))

    def log_evidence(self, data: Data) -> Any:
        """The log marginal likelihood of the data, in their own units."""
        dataset = prepare(self, data)
        evidence = _log_evidence(padded(dataset, lengths_for(self, dataset)), self)
        if not is_traced(evidence) and not np.isfinite(evidence):
            # Conditioning fails too, and can say why.
            self.condition(data)
        return evidence

    def condition(self, data: Data) -> Posterior:
        """The posterior given the data, with nothing fitted."""
        return solved(prepare(self, data), self)

    @abc.abstractmethod
    def _check(self, dataset: Dataset) -> None:
        """Refuse, from shapes alone, data that this model cannot take."""

    @abc.abstractmethod
    def _check_order(self, inputs: int, order: int) -> None:
        """Refuse derivatives that the model's functions do not have."""

    @abc.abstractmethod
    def _guesses(self, dataset: Dataset) -> list[Guess]:
        """The readings of the data that a fit should compare before it descends."""

    def _warmed_up(self, dataset: Dataset) -> WarmUp:
        """Take starts from fits of cheaper or better-behaved models."""
        yield from ()
        return self, dataset

    @property
    def _rival_ranks(self) -> int:
        """How many ranks of guesses, which vary fastest, each deserve a descent of their own."""
        return RANKS if ".span" in unstated_fields(self) else 1

    @property
    def _pilot_steps(self) -> int:
        return 200

    def _optimizer(self, steps: int) -> Any:
        """The default optimiser, or None for L-BFGS."""
        return None

    @property
    def _patience(self) -> int:
        """How many steps may pass with no gain. A network crosses long plateaus."""
        return 60 if weight_count(self) > _FEW_WEIGHTS else 10

    def _tolerance(self, rows: Array) -> Any:
        """The least gain in log evidence that is worth that many steps, for this many rows."""
        # A network's weights can creep on for ever, long after predictions have stopped improving.
        return 5e-4 * rows if weight_count(self) > _FEW_WEIGHTS else 1e-4

    @abc.abstractmethod
    def _with_starts(self, dataset: Dataset, guess: Guess | None) -> tuple[Self, Dataset]:
        """Start whatever is unstated, the noise included. Only a fit gives a guess."""

    @abc.abstractmethod
    def _log_evidence(self, dataset: Dataset) -> Float[Array, ""]:
        """Called on a resolved model and dataset, like `_objective`."""

    def _objective(self, dataset: Dataset, key: PRNGKeyArray | None) -> Float[Array, ""]:
        """What a fit minimises, before priors: a place for penalties and minibatches."""
        return -self._log_evidence(dataset)

    def _hessian(self, at: Callable[[Array], tuple[Any, Dataset]], z: Array) -> Array:
        """The Hessian of `_objective`, where `at(z)` is the resolved model and dataset."""

        def objective(z: Array) -> Array:
            model, dataset = at(z)
            return model._objective(dataset, None)

        def column(direction: Array) -> Array:
            return jax.jvp(jax.grad(objective), (z,), (direction,))[1]

        return jax.lax.map(column, np.eye(len(z), dtype=z.dtype))

    def _with_design_fixed(self) -> Self:
        """The model with whatever only shapes its approximation made `Fixed`."""
        return self

    @abc.abstractmethod
    def _solve(self, dataset: Dataset) -> Solution:
        """Called unresolved, since a solution has to leave `jit` holding the model."""

    def _can_extend(self, solution: Any, rows: int) -> bool:
        """Whether `_extended` is worth more than solving again, for a solution of so many rows."""
        return False

    def _extended(self, solution: Any, dataset: Dataset) -> Solution:
        """The solution once it has seen these further rows, none of which is exact."""
        raise NotImplementedError

    def _updated(self, posterior: Posterior, added: list[Obs], everything: Data) -> Posterior:
        """The posterior given `everything`, which is its own data and the `added` blocks."""
        dataset, solution = prepare(self, everything), posterior._solution
        is_known = not unstated_fields(added) and all(
            block.noise is not None and not block.exact_rows for block in added
        )
        if (
            is_known
            and posterior._term is None
            and not dataset.is_complex
            and dataset.dtype == posterior.dtype
            and self._can_extend(solution, posterior._dataset.size)
        ):
            return _extended_posterior(dataset, self, solution, Dataset(added))
        return solved(dataset, self)


def parameter_key(path: KeyPath, dataset: Dataset) -> str:
    """The key of a place in `(model, dataset)`, such as `kernel.amplitude` or `noise[1]`."""
    if keystr(path[:1]) == "[0]":
        return keystr(path[1:]).lstrip(".")
    block = keystr(path[2:3]) if len(dataset.blocks) > 1 else ""
    return keystr(path[3:4]).lstrip(".") + block + keystr(path[4:])


def key_of(parameter: Any, path: KeyPath, dataset: Dataset) -> str:
    """A parameter's key in `params`: its name, or else its place."""
    return getattr(parameter, "name", None) or parameter_key(path, dataset)


def as_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model, such as gb.GP(kernel), but got {model!r:.200}.")
    return model


def prepare(model: Model, data: Data) -> Dataset:
    """Check the model and the data against each other, before anything is compiled."""
    as_model(model)
    dataset = Dataset(data).in_order(Labels(model.columns))
    model._check(dataset)
    check_ties((model, dataset), functools.partial(parameter_key, dataset=dataset))
    return without_exact_repeats(dataset) if model._honours_exact_rows else dataset


def with_starts(model: M, dataset: Dataset, guess: Guess | None = None) -> tuple[M, Dataset]:
    model, dataset = tie((model, dataset))

    def last_resort(parameter: Any) -> Any:
        return start(parameter, np.array(isinstance(parameter, Positive), dataset.dtype))

    return tie(map_parameters(last_resort, model._with_starts(dataset, guess)))


def initialize(model: M, data: Data) -> tuple[M, Data]:
    """The model and data with every `None` at its start from the data, the mean included."""
    model, dataset = _labelled(*initialized(prepare(model, data), model))
    return model, dataset.as_given(dataset.blocks)


@boundary
def initialized(dataset: Dataset, model: M) -> tuple[M, Dataset]:
    rows = padded(dataset, lengths_for(model, dataset))
    model, rows = tie(keep_originals(_compiled_starts(model, rows), (model, rows)))
    return model, dataset.with_parameters_of(rows)


_compiled_starts = compiled(with_starts)


@boundary
@compiled
def _log_evidence(dataset: Dataset, model: Model) -> Array:
    model, dataset = resolve(with_starts(model, dataset), dataset.dtype)
    return model._log_evidence(dataset)


@compiled
def _start_and_solve(dataset: Dataset, model: Model) -> tuple[Problem, Solution]:
    model, dataset = with_starts(model, dataset)
    return (model, dataset), model._solve(dataset)


def lengths_for(model: Model, dataset: Dataset) -> Lengths | None:
    return shared_lengths(dataset, model) if model._takes_masked_rows else None


@boundary
def solved(
    dataset: Dataset,
    model: Model,
    solve: Callable[..., Any] = _start_and_solve,
    lengths: Lengths | None = None,
) -> Posterior:
    """The posterior, from a compiled function of the data padded to `lengths`."""
    lengths = lengths or lengths_for(model, dataset)
    rows = padded(dataset, lengths)
    started, solution = solve(rows, model)
    model, rows = tie(keep_originals(started, (model, rows)))
    return verified_posterior(model, dataset, rows, solution, lengths)


@boundary
def _extended_posterior(
    dataset: Dataset, model: Model, solution: Solution, added: Dataset
) -> Posterior:
    rows = padded(added, lengths_for(model, added))
    solution = _extend(model, solution, rows, dataset.dtype)
    return verified_posterior(model, dataset, dataset, solution, lengths_for(model, dataset))


@functools.partial(compiled, static_argnums=3)
def _extend(model: Model, solution: Solution, added: Dataset, dtype: np.dtype) -> Solution:
    blocks = tuple(replace(block, dtype=dtype) for block in added.blocks)
    return model._extended(solution, replace(added, blocks=blocks))


def verified_posterior(
    model: Model, given: Dataset, rows: Dataset, solution: Solution, lengths: Lengths | None
) -> Posterior:
    """`rows` are the `given` data as they were solved: padded, and with their parameters."""
    if not is_traced(solution):
        for block in rows.blocks:
            if block.op is not None:
                solution.check_sites(block._observed_rows()._sites())
        solution.verify(rows)
    return Posterior(*_labelled(model, given.with_parameters_of(rows)), solution, lengths)


def _labelled(model: M, dataset: Dataset) -> tuple[M, Dataset]:
    labels = dataset.x_labels
    if len(labels.names) > 1:
        model = replace(model, columns=labels.names)
    return with_labelled_fields((model, dataset), labels)
