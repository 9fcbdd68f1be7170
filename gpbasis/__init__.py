"""Learn an unknown function from measurements of it, in any units."""

from gpbasis import kernels, priors
from gpbasis.core.parameters import Bounded, Fixed, Positive, Real
from gpbasis.core.trees import log_prior, partition, tie
from gpbasis.data.noise import Noise
from gpbasis.data.observations import Obs
from gpbasis.inference.fitting import fit
from gpbasis.inference.result import ConvergenceWarning, Fit
from gpbasis.models.base import Model, initialize
from gpbasis.models.exact import GP
from gpbasis.models.posterior import Posterior
from gpbasis.models.prediction import Prediction

__all__ = [
    "GP",
    "Bounded",
    "ConvergenceWarning",
    "Fit",
    "Fixed",
    "Model",
    "Noise",
    "Obs",
    "Positive",
    "Posterior",
    "Prediction",
    "Real",
    "fit",
    "initialize",
    "kernels",
    "log_prior",
    "partition",
    "priors",
    "tie",
]
