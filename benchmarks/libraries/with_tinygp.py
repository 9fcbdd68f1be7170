import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from cases import DTYPE, Case
from jax.flatten_util import ravel_pytree
from tinygp import GaussianProcess, kernels, transforms

from libraries import Call

jax.config.update("jax_enable_x64", np.float64 == DTYPE)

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


def _conditioned(case: Case) -> tuple[GaussianProcess, jax.Array]:
    x, y = jax.device_put(case.xy)
    return _process(case, logarithms(case), x), y


def condition(case: Case) -> Call:
    arguments = logarithms(case), *jax.device_put(case.xy)
    function = jax.jit(lambda p, x, y: _process(case, p, x).log_probability(y))
    return lambda: (float(function(*arguments)),)


def covariance(case: Case) -> Call:
    function = jax.jit(lambda gp, y, x: gp.condition(y, x, diag=0.0).gp.covariance)
    arguments = *_conditioned(case), case.query_points
    return lambda: (np.asarray(function(*arguments))[0],)


def sample(case: Case) -> Call:
    function = jax.jit(lambda gp, y, x, key: gp.condition(y, x).gp.sample(key, (100,)))
    arguments = *_conditioned(case), case.query_points, jax.random.key(0)
    return lambda: (np.asarray(function(*arguments)).shape,)


def point_by_point(case: Case) -> Call:
    process, y = _conditioned(case)

    @jax.jit
    def at(x: jax.Array) -> tuple:
        conditioned = process.condition(y, x[None], diag=0.0).gp
        return conditioned.mean[0], conditioned.variance[0]

    return lambda: tuple(np.array([at(x) for x in case.query_points]).T)


def hessian(case: Case) -> Call:
    start, unflatten = ravel_pytree(logarithms(case))
    arguments = start, *jax.device_put(case.xy)
    function = jax.jit(
        jax.hessian(lambda p, x, y: _process(case, unflatten(p), x).log_probability(y))
    )
    return lambda: (np.asarray(function(*arguments)).shape,)


def batch_evidence(case: Case) -> Call:
    each = jax.tree.map(lambda leaf: jnp.stack([leaf] * case.members), logarithms(case))
    arguments = each, *jax.device_put(case.stacked)
    function = jax.jit(
        jax.vmap(jax.value_and_grad(lambda p, x, y: _process(case, p, x).log_probability(y)))
    )

    def call() -> tuple:
        values, gradients = function(*arguments)
        return np.asarray(values), np.sort(np.concatenate(jax.tree.leaves(gradients), axis=None))

    return call
