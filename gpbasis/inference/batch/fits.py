"""The result of `fit_batch`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gpbasis.core.arrays import as_real
from gpbasis.core.component import stack, take
from gpbasis.core.precision import boundary
from gpbasis.core.storable import storable
from gpbasis.core.tables import Table, Tabulated
from gpbasis.inference.batch.mapping import Mapper
from gpbasis.inference.batch.stacks import Stack
from gpbasis.inference.result import Fit, params_of
from gpbasis.models.base import Problem, solved
from gpbasis.models.posterior import Posterior
from gpbasis.models.prediction import Prediction


class FailedFit(Fit):
    """A member that has no fit. Whatever needs its posterior raises the cause."""

    def __init__(self, index: int, cause: str) -> None:
        error = f"Member {index} has no fit. {cause}"
        vars(self).update(converged=False, steps=0, history=np.zeros(0), error=error)

    def __getattr__(self, name: str) -> Any:
        if name == "posterior":
            raise ValueError(vars(self)["error"])
        raise AttributeError(name)

    @property
    def log_evidence(self) -> Any:
        return np.nan

    def _table(self) -> Table:
        return Table(self.error, [])


@storable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fits(Tabulated, Sequence):
    """The fits of a batch. `fits[i]` is a `Fit`, and each array here has a leading axis of members.

    Attributes:
        errors: For each member that has no fit, the reason. Its numbers are NaN.
    """

    _count: int
    _stacks: list[Stack]
    errors: dict[int, str]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        index = range(self._count)[operator.index(index)]
        if index in self.errors:
            return FailedFit(index, self.errors[index])
        which, place = self._places[index]
        found = self._stacks[which]
        model, dataset = found.problem(place)
        steps = int(found.steps[place])
        posterior = solved(dataset, model, lengths=found.lengths)
        return Fit(posterior, bool(found.converged[place]), steps, found.history[place, :steps])

    @functools.cached_property
    def converged(self) -> np.ndarray:
        return self._gather(lambda found: found.converged, False)

    @functools.cached_property
    def steps(self) -> np.ndarray:
        return self._gather(lambda found: found.steps, 0)

    @functools.cached_property
    def log_evidence(self) -> np.ndarray:
        return self._gather(lambda found: found.log_evidence)

    @functools.cached_property
    def params(self) -> dict[str, np.ndarray]:
        """As for one fit. A member that lacks a parameter has NaN."""
        return self._gather_keys(lambda found: params_of(found.model, found.dataset))

    def predict(self, x: Any, *, op: Any = None, noise: Any = False) -> Prediction:
        """Each member's prediction at the same x, or at its own if x is `(members, m, d)`.

        With one input, `(members, m)` serves too.
        """
        table, x, inputs = x, as_real(x, "x"), take(self._first_stack().dataset, 0).inputs
        axes = 3 if getattr(op, "site", "point") == "set" else 2
        is_own = x.ndim > axes or (
            x.ndim == axes and inputs == 1 and x.shape[-1] != 1 + (getattr(op, "site", "") == "box")
        )
        if is_own and len(x) != self._count:
            raise ValueError(f"x has shape {x.shape}, but there are {self._count} members.")
        each = x if is_own else np.broadcast_to(x, (self._count, *x.shape))

        def points_of(found: Stack) -> Any:
            if found.labels is None or not hasattr(table, "iloc") or is_own:
                return each[found.members]
            labels = (found.problem(place)[1].x_labels for place in range(len(found.members)))
            return np.stack([as_real(own.ordered(table), "x") for own in labels])

        def one_by_one(found: Stack) -> Any:
            pairs = zip(found.members.tolist(), points_of(found), strict=True)
            results = {
                i: self[i].predict(at, op=op, noise=noise)
                for i, at in pairs
                if i not in self.errors
            }
            filler = next(iter(results.values()))
            return stack(
                [(p.mean, p.var) for p in (results.get(i, filler) for i in found.members.tolist())]
            )

        def at_once(found: Stack) -> Any:
            # One member checks the request, which compiled code cannot.
            first, points = np.nanargmax(found.log_evidence), points_of(found)
            self[found.members[first]].predict(points[first], noise=noise)
            if not np.isfinite(points).all():
                return one_by_one(found)
            return over_stack(found, _predict, points.astype(found.dtype), noise)

        def moments(found: Stack) -> dict[str, Any]:
            # Matching an operator or a noise to a block compares values, which takes the host.
            is_plain = (
                op is None and isinstance(noise, bool) and len(found.dataset.blocks) * noise < 2
            )
            return dict(
                zip(("mean", "var"), (at_once if is_plain else one_by_one)(found), strict=True)
            )

        return Prediction(**self._gather_keys(moments))

    @functools.cached_property
    def _places(self) -> np.ndarray:
        places = np.zeros((self._count, 2), int)
        for which, found in enumerate(self._stacks):
            places[found.members] = np.c_[np.full(len(found.members), which), : len(found.members)]
        return places

    def _first_stack(self) -> Stack:
        if not (sound := self._sound_stacks()):
            raise ValueError(f"No member has a fit. The first: {next(iter(self.errors.values()))}")
        return sound[0]

    def _sound_stacks(self) -> list[Stack]:
        return [found for found in self._stacks if not np.isnan(found.log_evidence).all()]

    def _gather(self, function: Callable[[Stack], Any], blank: Any = np.nan) -> np.ndarray:
        found = self._gather_keys(lambda stack: {"result": function(stack)}, blank)
        return found.get("result", np.full(self._count, blank))

    def _gather_keys(
        self, function: Callable[[Stack], dict], blank: Any = np.nan
    ) -> dict[str, Any]:
        results: dict[str, np.ndarray] = {}
        for found in self._sound_stacks():
            for key, values in function(found).items():
                shape = (self._count, *values.shape[1:])
                if key not in results:
                    results[key] = np.full(shape, blank, values.dtype)
                if results[key].shape != shape:
                    raise ValueError(f"The members differ in the shape of {key}: use fits[i].")
                results[key] = results[key].astype(np.result_type(results[key], values), copy=False)
                results[key][found.members] = values
        for values in results.values():
            values[list(self.errors)] = blank
        return results

    def _for_storage(self) -> tuple[Any, list[Any]]:
        return (
            (self._stacks[0].model, list(self._stacks[0].dataset.blocks))
            if self._stacks
            else (None, [])
        )

    def _table(self) -> Table:
        counts = {
            "converged": self.converged.sum(),
            "not converged": self._count - self.converged.sum() - len(self.errors),
            "failed": len(self.errors),
        }
        notes = [f"Member {index}: {cause}" for index, cause in sorted(self.errors.items())[:5]]
        return Table(
            f"Fits of {self._count:,} data sets",
            [(k, f"{n:,}") for k, n in counts.items()],
            (),
            notes,
        )


@boundary
def over_stack(found: Stack, function: Any, own: Any, *static: Any) -> Any:
    """`function((problem, own), *static)` for each member of a stack."""
    mapper, inputs = (
        Mapper.for_rows(take(found.dataset, 0).size),
        ((found.model, found.dataset), own),
    )
    mapper = mapper.narrowed(len(found.members))
    firsts = range(0, len(found.members), mapper.width)
    parts = (mapper(function, take(inputs, slice(i, i + mapper.width)), (), static) for i in firsts)
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


def _predict(member: tuple[Problem, Any], noise: bool) -> tuple[Any, Any]:
    (model, dataset), x = member
    prediction = Posterior(model, dataset, model._solve(dataset), None).predict(x, noise=noise)
    return prediction.mean, prediction.var
