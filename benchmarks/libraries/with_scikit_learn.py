import functools
import operator
import warnings

import numpy as np
from cases import Case, standardised
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from libraries import Call

warnings.simplefilter("ignore")

KERNELS = {
    "RBF": kernels.RBF,
    "Matern32": functools.partial(kernels.Matern, nu=1.5),
    "Matern52": functools.partial(kernels.Matern, nu=2.5),
}


def _kernel(case: Case) -> kernels.Kernel:
    terms = [
        functools.reduce(
            operator.mul,
            (KERNELS[name](case.lengthscale(i, j)) for j, name in enumerate(term)),
            kernels.ConstantKernel(case.amplitude**2),
        )
        for i, term in enumerate(case.terms)
    ]
    return functools.reduce(operator.add, terms)


def evidence(case: Case) -> Call:
    kernel = _kernel(case) + kernels.WhiteKernel(case.noise**2)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(*case.xy)
    powers = np.hstack(
        [[1 if "length_scale" in h.name else 2] * h.n_elements for h in kernel.hyperparameters]
    )

    def call() -> tuple:
        value, gradient = model.log_marginal_likelihood(kernel.theta, eval_gradient=True)
        return value, np.sort(gradient * powers)

    return call


def predict(case: Case) -> Call:
    model = GaussianProcessRegressor(_kernel(case), alpha=case.noise**2, optimizer=None)
    model.fit(*case.xy)
    chunks = np.array_split(case.query_points, 50)

    def call() -> tuple:
        mean, sd = np.hstack([model.predict(chunk, return_std=True) for chunk in chunks])
        return mean, sd**2

    return call


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    x, y, shift = standardised(x, y)
    kernel = 1.0 * KERNELS["Matern52"](np.ones(x.shape[1])) + kernels.WhiteKernel()
    return lambda: (
        GaussianProcessRegressor(kernel).fit(x, y).log_marginal_likelihood_value_ + shift,
    )
