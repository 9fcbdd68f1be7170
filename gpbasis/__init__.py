"""Learn an unknown function from measurements of it, in any units."""

import importlib
from types import ModuleType

from gpbasis import bases, kernels, nested, ops, priors
from gpbasis.core.parameters import Bounded, Fixed, Positive, Real
from gpbasis.core.trees import log_prior, partition, tie
from gpbasis.data.noise import Noise
from gpbasis.data.observations import Obs
from gpbasis.inference.batch.fits import Fits
from gpbasis.inference.batch.fitting import fit_batch
from gpbasis.inference.error_bars import Laplace
from gpbasis.inference.fitting import fit
from gpbasis.inference.laplace import laplace
from gpbasis.inference.projection import project
from gpbasis.inference.regression import collocate, least_squares
from gpbasis.inference.result import ConvergenceWarning, Fit
from gpbasis.models.base import Model, initialize
from gpbasis.models.exact import GP
from gpbasis.models.linear import LinearModel
from gpbasis.models.posterior import Posterior
from gpbasis.models.prediction import Prediction
from gpbasis.models.sparse import FITC, VFE
from gpbasis.storage import load, save

__all__ = [
    "FITC",
    "GP",
    "VFE",
    "Bounded",
    "ConvergenceWarning",
    "Fit",
    "Fits",
    "Fixed",
    "Laplace",
    "LinearModel",
    "Model",
    "Noise",
    "Obs",
    "Positive",
    "Posterior",
    "Prediction",
    "Real",
    "bases",
    "collocate",
    "fit",
    "fit_batch",
    "initialize",
    "kernels",
    "laplace",
    "least_squares",
    "load",
    "log_prior",
    "nested",
    "ops",
    "partition",
    "priors",
    "project",
    "save",
    "tie",
]


def __getattr__(name: str) -> ModuleType:
    if name != "sklearn":
        raise AttributeError(f"module 'gpbasis' has no attribute {name!r}")
    # scikit-learn is an extra, and slow to import.
    return importlib.import_module("gpbasis.sklearn")
