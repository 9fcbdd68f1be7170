import functools
import operator

import GPy
import numpy as np
from cases import Case, held_out_density, standardised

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


def _sparse(case: Case, method: object) -> GPy.core.SparseGP:
    # Its default jitter would change the result in the sixth digit.
    method.const_jitter = 1e-13
    kernel = GPy.kern.Matern52(case.d, case.amplitude**2, case.lengthscale(0, 0), ARD=True)
    likelihood = GPy.likelihoods.Gaussian(variance=case.noise**2)
    x, y = case.xy
    return GPy.core.SparseGP(
        x, y[:, None], case.inducing, kernel, likelihood, inference_method=method
    )


def fitc(case: Case) -> Call:
    return _evidence(_sparse(case, GPy.inference.latent_function_inference.FITC()))


def vfe(case: Case) -> Call:
    return _evidence(_sparse(case, GPy.inference.latent_function_inference.VarDTC()))


def loo(case: Case) -> Call:
    model = _model(case)
    parts = model.kern, model.X, model.Y, model.likelihood

    def call() -> tuple:
        # GPy keeps the inverse from its conditioning, which ours does not pay for.
        model.posterior._woodbury_inv = None
        return (model.inference_method.LOO(*parts, model.posterior),)

    return call


def point_by_point(case: Case) -> Call:
    model = _model(case)
    return lambda: tuple(
        np.hstack([np.vstack(model.predict_noiseless(x[None])) for x in case.query_points])
    )


def sparse_predict(case: Case) -> Call:
    return _predict(
        _sparse(case, GPy.inference.latent_function_inference.VarDTC()), case.query_points
    )


def evidence(case: Case) -> Call:
    return _evidence(_model(case))


def _evidence(model: GPy.core.Model) -> Call:
    free = [p for p in model.flattened_parameters if not p.is_fixed]
    point = model.optimizer_array.copy()

    def call() -> tuple:
        model.optimizer_array = point
        powers = {"variance": 2, "lengthscale": 1}
        parts = [p.gradient * (powers[p.name] * p.values if p.name in powers else 1) for p in free]
        return model.log_likelihood(), np.sort(np.concatenate(parts, axis=None))

    return call


def predict(case: Case) -> Call:
    return _predict(_model(case), case.query_points)


def _predict(model: GPy.core.GP, queries: np.ndarray) -> Call:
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


def held_out(splits: list) -> Call:
    def predict(x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> tuple:
        model = GPy.models.GPRegression(x, y[:, None], GPy.kern.Matern52(x.shape[1], ARD=True))
        model.optimize()
        mean, variance = model.predict(queries)
        return mean[:, 0], variance[:, 0] ** 0.5

    return lambda: (held_out_density(splits, predict),)
