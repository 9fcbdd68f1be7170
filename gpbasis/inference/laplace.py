"""`laplace`, for one fit or a batch."""

from typing import Any

from gpbasis.inference.batch.error_bars import laplace_of_batch
from gpbasis.inference.batch.fits import Fits
from gpbasis.inference.error_bars import laplace_of
from gpbasis.inference.result import Fit


def laplace(fit: Any) -> Any:
    """Error bars on the fitted hyperparameters, from the Hessian of what `fit` minimised.

    Pseudo-inputs, network weights and latent fields are held at their optimum. A point that is no
    minimum is an error.

    >>> import gpbasis as gb
    >>> nothing = gb.GP(gb.kernels.Constant(gb.Fixed(1e-9)), mean=0.0)
    >>> errors = laplace(gb.fit(nothing, gb.Obs([0, 1, 2, 3], [1, -1, 1, -1])))
    >>> round(float(errors.std["noise"]), 3)
    0.354
    """
    if isinstance(fit, Fits):
        return laplace_of_batch(fit)
    if not isinstance(fit, Fit):
        raise TypeError(f"laplace takes the result of gb.fit or gb.fit_batch, not {fit!r:.100}.")
    return laplace_of(fit)
