"""Fitting a stack of members that have one shape."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gpbasis.core.component import replace, stack, take
from gpbasis.core.precision import boundary
from gpbasis.core.storable import storable
from gpbasis.core.trees import keep_originals, partition, tie
from gpbasis.data.dataset import Dataset
from gpbasis.data.padding import Lengths, common_lengths, layout_of, padded, unpadded
from gpbasis.inference.batch.mapping import Mapper
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.objective import Objective
from gpbasis.inference.search import (
    Settings,
    descent_from,
    solve_at,
    starts_of,
    warmed_up,
    worth_descending,
)
from gpbasis.inference.second_start import MARGIN, second_problem
from gpbasis.models.base import Model, Problem

# Where members run at once, those that have finished leave after this many steps.
_BURST = 16
NOT_FINITE = "Its evidence is not finite, or no function meets its exact rows. gb.fit says why."


@storable
@dataclasses.dataclass(frozen=True)
class Stack:
    """Fitted members. Every array has a leading axis for them."""

    members: np.ndarray
    model: Model
    dataset: Dataset
    lengths: Lengths
    # Each block's points and kept rows before padding.
    counts: np.ndarray
    # Each member's labels of x and y for each block, or None if no member has any.
    labels: list[Any] | None
    converged: np.ndarray
    steps: np.ndarray
    log_evidence: np.ndarray
    history: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.dataset.dtype

    @property
    def loss(self) -> np.ndarray:
        return self.history[np.arange(len(self.steps)), self.steps - 1]

    def only(self, places: np.ndarray) -> "Stack":
        arrays = {name: v for name, v in vars(self).items() if name not in ("lengths", "labels")}
        labels = self.labels and [self.labels[place] for place in places]
        return Stack(**take(arrays, places), lengths=self.lengths, labels=labels)

    def problem(self, place: Any) -> Problem:
        model, dataset = take((self.model, self.dataset), (place, ...))
        dataset = unpadded(dataset, self.counts[place])
        if self.labels is None:
            return model, dataset
        pairs = zip(dataset.blocks, self.labels[place], strict=True)
        blocks = tuple(replace(block, x_labels=x, y_labels=y) for block, (x, y) in pairs)
        return model, replace(dataset, blocks=blocks)


def fit_members(
    problems: dict[int, Problem], lengths: Lengths, settings: Settings, mapper: Mapper
) -> tuple[list[Stack], dict[int, str]]:
    """The stacks of fitted members, and why any others have none. A later stack overrides."""
    stacks, errors = _fit_once(problems, lengths, settings, mapper)
    again, losses = {}, {}
    for found in stacks:
        for place, member in enumerate(found.members.tolist()):
            other = second_problem(*problems[member], found.log_evidence[place], settings)
            if other is not None and member not in errors:
                again[member], losses[member] = other, found.loss[place]
    for found in _fit_once(again, lengths, settings, mapper)[0] if again else ():
        before = np.array([losses[member] for member in found.members])
        if (better := (found.loss < before - MARGIN) & np.isfinite(found.log_evidence)).any():
            stacks.append(found.only(np.flatnonzero(better)))
    return stacks, errors


def _fit_once(
    problems: dict[int, Problem], lengths: Lengths, settings: Settings, mapper: Mapper
) -> tuple[list[Stack], dict[int, str]]:
    size = max(dataset.size for _, dataset in problems.values())

    def fit_pilots(pilots: list[Problem]) -> list[Any]:
        is_thinned = max(dataset.size for _, dataset in pilots) < size
        own = (
            common_lengths([layout_of(dataset) for _, dataset in pilots]) if is_thinned else lengths
        )
        results: list[Any] = [NOT_FINITE] * len(pilots)
        for found in _fit_by_shape(dict(enumerate(pilots)), own, None, mapper):
            for place in np.flatnonzero(np.isfinite(found.log_evidence)):
                results[found.members[place]] = found.problem(place)
        return results

    ready = dict(zip(problems, warmed_up(list(problems.values()), fit_pilots), strict=True))
    errors = {index: ready.pop(index) for index in problems if isinstance(ready[index], str)}
    stacks = _fit_by_shape(ready, lengths, settings, mapper)
    for found in stacks:
        errors |= dict.fromkeys(found.members[np.isnan(found.log_evidence)].tolist(), NOT_FINITE)
    return stacks, errors


def _fit_by_shape(
    problems: dict[int, Problem], lengths: Lengths, settings: Settings | None, mapper: Mapper
) -> list[Stack]:
    alike: dict[Any, dict[int, Problem]] = {}
    for index, (model, dataset) in problems.items():
        leaves, structure = jax.tree.flatten(problem := (model, padded(dataset, lengths)))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        alike.setdefault((structure, shapes), {})[index] = problem

    stacks = []
    for group in alike.values():
        model, dataset = next(iter(group.values()))
        own = settings or Settings.of_pilot(model)
        (model, dataset), *status = _fit_stack(dataset, list(group.values()), own, mapper)
        counts = np.array([[(n, kept) for n, kept, _ in layout_of(problems[i][1])] for i in group])
        labels = [[(b.x_labels, b.y_labels) for b in problems[i][1].blocks] for i in group]
        labels = labels if jax.tree.leaves(labels) else None
        stacks.append(
            Stack(np.array(list(group)), model, dataset, lengths, counts, labels, *status)
        )
    return stacks


def used_entries(datasets: Iterable[Dataset], *, in_search: bool) -> Any:
    """Which entries of each member count, spelled out so that they stack. A search leaves out
    outputs that never vary."""
    kept = (d.without_constant_outputs(d) if in_search else d for d in datasets)
    return stack([tuple(dataset._used()) for dataset in kept])


@boundary
def _fit_stack(first: Dataset, problems: list[Problem], settings: Settings, mapper: Mapper) -> Any:
    given, mapper = stack(problems), mapper.narrowed(len(problems))
    objective, starts, rows = mapper(_starts, given, (settings.key,), (settings.restarts,))
    whole = searched = objective
    if first.outputs:
        datasets = [dataset for _, dataset in problems]
        whole, searched = (
            replace(objective, dataset=replace(objective.dataset, used=used))
            for used in (used_entries(datasets, in_search=flag) for flag in (False, True))
        )
    guesses, each = starts.shape[1] - settings.restarts, np.arange(len(starts))
    losses = mapper(_losses, (searched, starts), (np.int32(guesses),))[0][:, :guesses]
    chosen = worth_descending(losses, problems[0][0]._rival_ranks, settings.restarts)
    ends = stack([_descend(searched, starts[each, k], rows, settings, mapper) for k in chosen.T])
    best = take(ends, (np.argmin(ends.best.loss, axis=0), each))

    starts[:, 0] = best.best.z
    _, evidence, fitted = mapper(_losses, (whole, starts), (np.int32(1),))
    evidence = np.where(np.isfinite(best.best.loss) | (settings.steps == 0), evidence, np.nan)
    fitted = _with_given_knowledge(tie(fitted), given)
    history = best.history[:, : best.step.max()].copy()
    return fitted, best.converged & np.isfinite(evidence), best.step, evidence, history


def _with_given_knowledge(fitted: Problem, given: Problem) -> Problem:
    """`fitted`, with the given arrays wherever nothing trains: a device may have rounded them."""
    trained, rest = partition(fitted)
    model, dataset = tie(eqx.combine(trained, keep_originals(rest, given)))
    return model, replace(dataset, used=given[1].used)


def _starts(problem: Problem, key: Any, restarts: int) -> tuple[Objective, Any, Any]:
    return *starts_of(*problem, key, restarts), jnp.asarray(problem[1].observed_count())


def _losses(member: tuple[Objective, Any], count: Any) -> tuple[Any, Any, Problem]:
    """The loss at the first `count` starts, the evidence at the last, and the problem at the first.

    The scan of the guesses and the end of a fit share this one compilation.
    """
    objective, starts = member

    def visit(index: Any, found: tuple[Any, Any]) -> tuple[Any, Any]:
        loss, solution = solve_at(objective, starts[index])
        return found[0].at[index].set(loss), jnp.where(
            solution.is_sound, solution.log_evidence, jnp.nan
        )

    blank = jnp.zeros(len(starts), starts.dtype), jnp.zeros((), starts.dtype)
    return *jax.lax.fori_loop(0, count, visit, blank), objective.at(starts[0])


def _first_burst(member: Any, key: Any, until: Any, optimizer: Any, capacity: int) -> Descent:
    objective, z, rows = member
    descent = descent_from(z, objective.model, rows, key, optimizer, capacity)
    return _next_burst((objective, descent), key, until, optimizer)


def _next_burst(member: tuple[Objective, Descent], key: Any, until: Any, optimizer: Any) -> Descent:
    objective, descent = member
    return advance(objective, descent._replace(key=key), until, optimizer)._replace(key=None)


def _descend(
    objective: Objective, z: Any, rows: Any, settings: Settings, mapper: Mapper
) -> Descent:
    """Members in turn each run to their end. Members at once regroup as they finish."""
    until = settings.steps if mapper.in_turn else 0
    static = settings.optimizer, settings.capacity
    descents = mapper(_first_burst, (objective, z, rows), (settings.key, np.int32(until)), static)
    while until < settings.steps and (active := np.flatnonzero(~descents.finished)).size:
        until = min(until + _BURST, settings.steps)
        shared, members = (settings.key, np.int32(until)), take((objective, descents), active)
        moved = mapper.narrowed(len(active))(_next_burst, members, shared, static[:1])
        jax.tree.map(lambda all, some, where=active: all.__setitem__(where, some), descents, moved)
    return descents._replace(optimizer_state=None)
