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
    free, rest = jax.device_put(gb.partition(gb.initialize(*_problem(case))))

    @jax.jit
    @jax.value_and_grad
    def value_and_gradient(free: tuple, rest: tuple) -> jax.Array:
        model, data = eqx.combine(free, rest)
        return model.log_evidence(data)

    def call() -> tuple:
        value, gradient = value_and_gradient(free, rest)
        return float(value), np.sort(np.hstack(jax.tree.leaves(gradient)))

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
