import functools
import operator
from collections.abc import Callable

import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
from cases import Case, standardised

from libraries import Call
from libraries.with_tinygp import logarithms


def _model(case: Case, logarithms: dict) -> gpx.ConjugateModel:
    values = jax.tree.map(jnp.exp, logarithms)

    def factor(name: str, i: int, j: int) -> gpx.kernels.AbstractKernel:
        variance = 1.0 if j else values["amplitudes"][i] ** 2
        return getattr(gpx.kernels, name)(
            lengthscale=values["lengthscales"][i][j], variance=variance
        )

    terms = [
        functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    prior = gpx.gps.Prior(
        functools.reduce(operator.add, terms), gpx.mean_functions.Zero(), jitter=0.0
    )
    return prior * gpx.likelihoods.Gaussian(values["noise"])


def _dataset(x: np.ndarray, y: np.ndarray) -> gpx.Dataset:
    return gpx.Dataset(jnp.asarray(x), jnp.asarray(y)[:, None])


def evidence(case: Case) -> Call:
    return _evidence(
        case, logarithms(case), lambda p, data: gpx.objectives.conjugate_mll(_model(case, p), data)
    )


def vfe(case: Case) -> Call:
    def bound(parameters: dict, data: gpx.Dataset) -> jax.Array:
        own = dict(parameters)
        inducing = own.pop("inducing")
        family = gpx.variational_families.CollapsedVariationalGaussian(_model(case, own), inducing)
        return gpx.objectives.collapsed_elbo(family, data)

    return _evidence(case, logarithms(case) | {"inducing": jnp.asarray(case.inducing)}, bound)


def _evidence(case: Case, parameters: dict, objective: Callable) -> Call:
    arguments, function = (parameters, _dataset(*case.xy)), jax.jit(jax.value_and_grad(objective))

    def call() -> tuple:
        value, gradient = function(*arguments)
        return float(value), np.sort(np.concatenate(jax.tree.leaves(gradient), axis=None))

    return call


def predict(case: Case) -> Call:
    posterior = _model(case, logarithms(case)).condition(_dataset(*case.xy))
    chunks = np.array_split(case.query_points, 50)

    @jax.jit
    def marginals(chunk: jax.Array) -> tuple:
        distribution = posterior(chunk, covariance="diagonal")
        return distribution.mean, distribution.variance

    return lambda: tuple(np.hstack([marginals(chunk) for chunk in chunks]))


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    x, y, shift = standardised(x, y)

    def call() -> tuple:
        kernel = gpx.kernels.Matern52(lengthscale=jnp.ones(x.shape[1]))
        _, history = gpx.fit_scipy(
            model=gpx.gps.Prior(kernel, gpx.mean_functions.Zero()) * gpx.likelihoods.Gaussian(),
            objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
            train_data=_dataset(x, y),
            verbose=False,
        )
        return (shift - float(history[-1]),)

    return call
