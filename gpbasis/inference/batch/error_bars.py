"""The Laplace approximation for every member of a batch."""

import dataclasses
from typing import Any

import numpy as np

from gpbasis.core.component import replace, take
from gpbasis.core.tables import Table, Tabulated
from gpbasis.inference.batch.fits import Fits, over_stack
from gpbasis.inference.batch.stacks import Stack, used_entries
from gpbasis.inference.curvature import Curvature, curvature, hyperparameters_only, spread
from gpbasis.inference.error_bars import Laplace, keyed_parameters, laplace_of, standard_errors
from gpbasis.models.base import Problem


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Laplaces(Tabulated):
    """Error bars for a batch. `errors[i]` is a member's `Laplace`, or raises why it has none.

    Attributes:
        std: As for one fit, with a leading axis of members, like `cov` and `hessian`.
        is_minimum: False for a member that has no error bars. Its numbers are NaN.
    """

    fits: Fits
    std: dict[str, np.ndarray]
    is_minimum: np.ndarray
    _matrices: dict[Any, np.ndarray]

    @property
    def names(self) -> list[str]:
        return self[int(np.argmax(self.is_minimum))].names

    @property
    def cov(self) -> np.ndarray:
        return self._matrix("cov")

    @property
    def hessian(self) -> np.ndarray:
        return self._matrix("hessian")

    def __len__(self) -> int:
        return len(self.fits)

    def __getitem__(self, index: int) -> Laplace:
        return laplace_of(self.fits[index])

    def _matrix(self, name: str) -> np.ndarray:
        if len(found := [a for key, a in self._matrices.items() if key[0] == name]) != 1:
            raise ValueError(f"The members differ in their parameters: take each one's {name}.")
        return found[0]

    def _table(self) -> Table:
        title = f"Laplace approximations for {self.is_minimum.sum():,} of {len(self):,} data sets"
        usable = self.std.items() if self.is_minimum.any() else ()
        rows = [(key, f"{np.nanmedian(sd):.2g}", f"{np.isinf(sd).sum():,}") for key, sd in usable]
        return Table(title, rows, ("parameter", "median std. error", "undetermined"))


def _curvature(member: tuple[Problem, Any]) -> Curvature:
    (model, dataset), used = member
    return curvature(model, replace(dataset, used=used))


def laplace_of_batch(fits: Fits) -> Laplaces:
    def of_stack(found: Stack) -> dict[Any, Any]:
        used = found.dataset.used
        if take(found.dataset, 0).outputs:
            members = (take(found.dataset, place) for place in range(len(found.members)))
            used = used_entries(members, in_search=True)
        derivatives = over_stack(found, _curvature, used)
        gaussian = spread(derivatives)
        parameters = keyed_parameters(hyperparameters_only(found.model, found.dataset))
        results: dict[Any, Any] = standard_errors(parameters, gaussian.covariance)
        layout = tuple((key, parameter.raw.shape[1:]) for key, parameter in parameters.items())
        results |= {("cov", layout): gaussian.covariance, ("hessian", layout): derivatives.hessian}
        results["", "is_minimum"] = np.ones(len(found.members))
        for values in results.values():
            values[~gaussian.is_minimum] = np.nan
        return results

    fits._first_stack()
    found: dict[Any, Any] = fits._gather_keys(of_stack)
    is_minimum = found.pop(("", "is_minimum")) == 1
    matrices = {key: found.pop(key) for key in list(found) if isinstance(key, tuple)}
    return Laplaces(fits, found, is_minimum, matrices)
