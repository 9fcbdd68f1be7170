import functools
import operator

import GPy
import numpy as np
from cases import Case, standardised

from libraries import Call


def _model(case: Case) -> GPy.models.GPRegression:
    def factor(name: str, i: int, j: int) -> GPy.kern.Kern:
        variance = 1.0 if j else case.amplitude**2
        kernel = getattr(GPy.kern, name)(case.d, variance, case.lengthscale(i, j), ARD=True)
        if j:
            kernel.variance.fix()
        return kernel

    terms = [
        functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    x, y = case.xy
    # GPy adds 1e-8 to the diagonal.
    noise = case.noise**2 - 1e-8
    return GPy.models.GPRegression(
        x, y[:, None], functools.reduce(operator.add, terms), noise_var=noise
    )


def evidence(case: Case) -> Call:
    model = _model(case)
    free = [p for p in model.flattened_parameters if not p.is_fixed]
    point = model.optimizer_array.copy()

    def call() -> tuple:
        model.optimizer_array = point
        parts = [p.gradient * p.values * (2 if p.name == "variance" else 1) for p in free]
        return model.log_likelihood(), np.sort(np.hstack(parts))

    return call


def predict(case: Case) -> Call:
    model, queries = _model(case), case.query_points

    def call() -> tuple:
        # Chunks are faster than one call, and need far less memory.
        parts = [model.predict_noiseless(chunk) for chunk in np.array_split(queries, 50)]
        return tuple(np.concatenate(part) for part in zip(*parts, strict=True))

    return call


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    x, y, shift = standardised(x, y)

    def call() -> tuple:
        model = GPy.models.GPRegression(x, y[:, None], GPy.kern.Matern52(x.shape[1], ARD=True))
        model.optimize()
        return (model.log_likelihood() + shift,)

    return call
