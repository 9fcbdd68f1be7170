"""Gaussian marginals at some points."""

from typing import Any

import scipy.special

from gpbasis.core.component import Component
from gpbasis.core.precision import namespace


class Prediction(Component):
    """The `mean` and variance `var` at each point, in the shape of y."""

    mean: Any
    var: Any

    @property
    def std(self) -> Any:
        xp = namespace(self.var)
        # The square root has no derivative at 0, which exact data reach.
        certain = self.var == 0
        return xp.where(certain, 0, xp.sqrt(xp.where(certain, 1, self.var)))[()]

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the central interval of this probability."""
        half_width = normal_quantile(level) * self.std
        return self.mean - half_width, self.mean + half_width


def normal_quantile(level: float) -> float:
    """How many standard deviations to either side hold this much probability."""
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
    return float(scipy.special.ndtri((1 + level) / 2))
