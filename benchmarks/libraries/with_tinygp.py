import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from cases import Case
from tinygp import GaussianProcess, kernels, transforms

from libraries import Call

jax.config.update("jax_enable_x64", True)

KERNELS = {"RBF": kernels.ExpSquared, "Matern32": kernels.Matern32, "Matern52": kernels.Matern52}


def logarithms(case: Case) -> dict:
    values = {
        "lengthscales": [
            [case.lengthscale(i, j) for j in range(len(term))] for i, term in enumerate(case.terms)
        ],
        "amplitudes": [case.amplitude] * len(case.terms),
        "noise": case.noise,
    }
    return jax.tree.map(jnp.log, values)


def _process(case: Case, logarithms: dict, x: jax.Array) -> GaussianProcess:
    values = jax.tree.map(jnp.exp, logarithms)

    def factor(name: str, i: int, j: int) -> kernels.Kernel:
        kernel = KERNELS[name](distance=kernels.L2Distance())
        return transforms.Linear(1 / values["lengthscales"][i][j], kernel)

    terms = [
        values["amplitudes"][i] ** 2
        * functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    return GaussianProcess(functools.reduce(operator.add, terms), x, diag=values["noise"] ** 2)


def evidence(case: Case) -> Call:
    arguments = logarithms(case), *jax.device_put(case.xy)
    function = jax.jit(jax.value_and_grad(lambda p, x, y: _process(case, p, x).log_probability(y)))

    def call() -> tuple:
        value, gradient = function(*arguments)
        return float(value), np.sort(np.hstack(jax.tree.leaves(gradient)))

    return call


def predict(case: Case) -> Call:
    x, y = jax.device_put(case.xy)
    process = _process(case, logarithms(case), x)
    chunks = np.array_split(case.query_points, 50)

    @jax.jit
    def marginals(process: GaussianProcess, y: jax.Array, chunk: jax.Array) -> tuple:
        conditioned = process.condition(y, chunk, diag=0.0).gp
        return conditioned.mean, conditioned.variance

    return lambda: tuple(np.hstack([marginals(process, y, chunk) for chunk in chunks]))
