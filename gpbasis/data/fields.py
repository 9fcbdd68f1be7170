"""A positive hyperparameter that varies with x."""

import abc
from typing import Any, Self

from jaxtyping import Array

from gpbasis.core.component import Component
from gpbasis.core.parameters import Hyperparameter
from gpbasis.data.scales import Scales


class Field(Component):
    """A function of one point that varies about a `level`, and takes its starts from the data."""

    level: Hyperparameter

    @abc.abstractmethod
    def __call__(self, x: Any) -> Any: ...

    @abc.abstractmethod
    def _started(self, scales: Scales, level: Array) -> Self:
        """The field, flat at `level` unless it has values already."""
