"""Any gpbasis model as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np

from gpbasis.data.observations import Obs
from gpbasis.inference.fitting import fit
from gpbasis.kernels.stationary import Matern52
from gpbasis.models.exact import GP

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "The adapter needs scikit-learn, from the extra gpbasis[sklearn]: pip install scikit-learn."
    ) from error

__all__ = ["Regressor"]


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """For pipelines, cross-validation and grid searches. No scaler is needed.

    Args:
        model: By default `gb.GP(kernels.Matern52())`.
        noise: As for `gb.Obs`. By default it is learned.
        steps: As for `gb.fit`.
        restarts: As for `gb.fit`.

    Attributes:
        fit_: The `gb.Fit`.

    >>> x = np.linspace(0, 6, 40)[:, None]
    >>> Regressor(noise=0.01).fit(x, np.sin(x[:, 0])).predict([[np.pi / 2]]).round(2)
    array([1.])
    """

    def __init__(
        self,
        model: Any = None,
        noise: Any = None,
        steps: int | None = None,
        restarts: int | None = None,
    ) -> None:
        self.model, self.noise, self.steps, self.restarts = model, noise, steps, restarts

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model, in float64."""
        checked: Any = validate_data(
            self, X, y, multi_output=True, y_numeric=True, dtype=np.float64
        )
        model = GP(Matern52(None, None)) if self.model is None else self.model
        data = Obs(*checked, noise=self.noise)
        self.fit_ = fit(model, data, steps=self.steps, restarts=self.restarts, progress=False)
        return self

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, noise: Any = False
    ) -> Any:
        """The mean, and on request the function's sd or covariance. `noise` is as for a `Fit`."""
        check_is_fitted(self)
        if return_cov and (return_std or noise is not False):
            raise ValueError("return_cov excludes return_std and noise.")
        X, posterior = validate_data(self, X, reset=False, dtype=np.float64), self.fit_.posterior
        if return_std:
            prediction = posterior.predict(X, noise=noise)
            return prediction.mean, prediction.std
        return (posterior(X), posterior.covariance(X)) if return_cov else posterior(X)
