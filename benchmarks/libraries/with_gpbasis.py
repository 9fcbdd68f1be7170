import functools
import operator

import equinox as eqx
import jax
import numpy as np
from cases import Case

import gpbasis as gb
from libraries import Call

jax.config.update("jax_enable_x64", True)


def _problem(case: Case) -> tuple[gb.GP, gb.Obs]:
    def factor(name: str, i: int, j: int) -> gb.kernels.Kernel:
        return getattr(gb.kernels, name)(case.lengthscale(i, j), None if j else case.amplitude)

    terms = [
        functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    return gb.GP(sum(terms), mean=0.0), gb.Obs(*case.xy, noise=gb.Positive(case.noise))


def evidence(case: Case) -> Call:
    return _evidence(*_problem(case))


def fitc(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(gb.FITC(model.kernel, case.inducing, mean=0.0), data)


def vfe(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(gb.VFE(model.kernel, case.inducing, mean=0.0), data)


def gradients(case: Case) -> Call:
    x, y, slopes = case.with_gradients
    noise = gb.Positive(case.noise, name="noise")
    data = [gb.Obs(x, y, noise=noise), gb.Obs(x, slopes, op=gb.ops.grad, noise=noise)]
    return _evidence(_problem(case)[0], data)


def _evidence(model: gb.Model, data: gb.Obs | list[gb.Obs]) -> Call:
    free, rest = jax.device_put(gb.partition(gb.initialize(model, data)))
    # Plain arrays go in and out, as they do for the JAX peers.
    (leaves, structure), (others, other_structure) = map(jax.tree.flatten, (free, rest))

    @jax.jit
    @jax.value_and_grad
    def value_and_gradient(leaves: list, others: list) -> jax.Array:
        halves = structure.unflatten(leaves), other_structure.unflatten(others)
        model, data = eqx.combine(*halves)
        return model.log_evidence(data)

    def call() -> tuple:
        value, gradient = value_and_gradient(leaves, others)
        return float(value), np.sort(np.concatenate(gradient, axis=None))

    return call


def predict(case: Case) -> Call:
    model, data = _problem(case)
    posterior, queries = model.condition(data), case.query_points

    def call() -> tuple:
        prediction = posterior.predict(queries)
        return prediction.mean, prediction.var

    return call


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    return lambda: (
        gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y), progress=False).log_evidence,
    )


def series_fit(case: Case) -> Call:
    x, y = case.curve
    norms = np.sqrt(2 * np.arange(case.size) + 1)
    basis = gb.bases.Legendre(case.size - 1, (0, 1))
    return lambda: (gb.least_squares(basis, gb.Obs(x, y)).coef * norms,)


def spline_fit(case: Case) -> Call:
    x, y = case.curve
    knots = np.linspace(0, 1, case.size - 2)
    return lambda: (gb.least_squares(gb.bases.BSpline(knots), gb.Obs(x, y)).coef,)


def series_mean(case: Case) -> Call:
    x, y = case.curve
    posterior = gb.least_squares(gb.bases.Legendre(case.size - 1, (0, 1)), gb.Obs(x, y))
    return lambda: (posterior(x),)


def spline_mean(case: Case) -> Call:
    x, y = case.curve
    posterior = gb.least_squares(gb.bases.BSpline(np.linspace(0, 1, case.size - 2)), gb.Obs(x, y))
    queries = case.query_points[:, 0] if case.queries else x
    return lambda: (posterior(queries),)
