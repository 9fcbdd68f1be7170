"""A second fit, from the data's own starts, where stated ones may have led the first astray.

A lengthscale in the wrong units starts on a plateau, where all is noise and there is no slope. An
operator's coefficient that is off makes the data look rough, which is an optimum of its own.
"""

from typing import Any

import numpy as np

from gpbasis.core.component import replace
from gpbasis.core.parameters import Positive, Real, shape_of
from gpbasis.core.precision import namespace
from gpbasis.core.trees import map_parameters, parameters_of
from gpbasis.data.dataset import Dataset
from gpbasis.inference.lbfgs import LBFGS
from gpbasis.inference.search import Settings
from gpbasis.kernels.base import Kernel, walk
from gpbasis.models.base import Model, Problem

# One fit is clearly better than another if its loss is this much lower.
MARGIN = 3.0


class _Shared(Positive):
    """One value for all inputs, which waits for its start."""

    __init__ = Positive.__init__

    def started_at(self, value: Any) -> Any:
        """An ordinary `Positive`, at the geometric mean of the inputs' own starts."""
        raw = namespace(value).log(value).mean()
        return replace(Positive(), raw=raw, prior=self.prior, name=self.name)


def second_problem(
    model: Model, dataset: Dataset, log_evidence: Any, settings: Settings
) -> Problem | None:
    """The problem without the starts that its fit, of this evidence, gives reason to doubt."""
    if settings.optimizer is not LBFGS or not settings.steps:
        return None
    operators = [block.op for block in dataset.blocks]
    coefficients = [p for _, p in parameters_of(operators) if _is_stated(p) and not p.raw.ndim]
    scales = [p for p in _scales(model) if _is_stated(p) and isinstance(p, Positive)]
    if scales and not _explains_nothing(dataset, log_evidence):
        scales = []

    def is_among(parameter: Any, others: list[Any]) -> bool:
        name = getattr(parameter, "name", None)
        return any(parameter is other or (name and name == other.name) for other in others)

    def unstated(parameter: Any) -> Any:
        if is_among(parameter, scales):
            waiting = Positive() if shape_of(parameter) else _Shared()
            return replace(waiting, prior=parameter.prior, name=parameter.name)
        return replace(parameter, raw=None) if is_among(parameter, coefficients) else parameter

    return map_parameters(unstated, (model, dataset)) if scales or coefficients else None


def _is_stated(parameter: Any) -> bool:
    return type(parameter) in (Positive, Real) and parameter.raw is not None


def _scales(model: Any) -> list[Any]:
    kernels = walk(model.kernel) if hasattr(model, "kernel") else ()
    # Other kernels change their form when a value is left unstated.
    plain = [kernel for kernel in kernels if type(kernel)._with_starts is Kernel._with_starts]
    return [getattr(k, field, None) for k in plain for field in ("lengthscale", "amplitude")]


def _explains_nothing(dataset: Dataset, log_evidence: Any) -> bool:
    """Whether white noise about each column's average describes the data about as well."""
    white = 0.0
    for block in dataset.blocks:
        y = np.ma.array(np.where(block.mask, block.y, 0), float, mask=~block.mask)
        y = y.reshape(len(y), -1)
        white -= np.ma.filled(y.count(0) * np.ma.log(2 * np.pi * np.e * y.var(0)), 0).sum() / 2
    return bool(log_evidence < white + MARGIN)
