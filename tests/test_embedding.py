"""Models inside other JAX programs."""

import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as distributions
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, priors

U, Y, GRID, _ = dense.wiggle(30, noise=0.2)


@pytest.mark.parametrize(
    "model",
    [
        gb.GP(kernels.Matern52(1.0, 1.0), mean=0.0),
        pytest.param(gb.FITC(kernels.RBF(1.0, 1.0), U[::6], mean=0.0), marks=pytest.mark.slow),
        pytest.param(gb.LinearModel(bases.Legendre(4, (0, 5)), 1.0), marks=pytest.mark.slow),
    ],
)
def test_every_verb_passes_through_every_transform(model, x64):
    def summary(v):
        data = gb.Obs(U + v[0] * U**2, Y * v[1], noise=0.2)
        posterior = model.condition(data)
        prediction = posterior.predict(v[2])
        draws = posterior.sample(jax.random.key(0), v[2] + np.array([0.0, 1.0]), 2)
        return model.log_evidence(data) + prediction.mean * prediction.std + draws.sum()

    v, direction = np.array([0.01, 1.1, 2.0]), np.array([0.1, 1.0, -1.0])

    @jax.jit
    def transformed(v):
        scanned = jax.lax.scan(lambda _, v: (None, jax.value_and_grad(summary)(v)), None, v[None])
        return scanned[1], jax.vmap(jax.hessian(summary))(v[None])

    (value, gradient), hessian = jax.tree.map(lambda a: a[0], transformed(v))
    assert_allclose(value, summary(v), rtol=1e-10)
    assert_allclose(gradient, dense.gradient(summary, v, 1e-4), rtol=1e-6)
    expected = dense.gradient(lambda w: transformed(w)[0][1][0], v, 1e-4)
    assert_allclose(hessian, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(
        jax.jit(lambda v: jax.jvp(summary, (v,), (direction,)))(v)[1], gradient @ direction
    )


class DeepKernel(eqx.Module):
    network: eqx.nn.MLP
    process: gb.GP
    noise: gb.Positive

    def observe(self, x, y):
        return gb.Obs(jax.vmap(self.network)(x), y, noise=self.noise)


def test_a_networks_features_train_through_the_evidence_in_minibatches(x64):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (500, 1))
    y = np.sign(x[:, 0]) + 0.1 * random.normal(size=500)
    network = eqx.nn.MLP(1, 1, 16, 1, jnp.tanh, key=jax.random.key(0))
    noise = gb.Positive(prior=priors.HalfNormal(1.0))
    process, data = gb.initialize(
        gb.GP(kernels.RBF()), gb.Obs(jax.vmap(network)(x), y, noise=noise)
    )
    free, rest = gb.partition(DeepKernel(network, process, data.noise))
    optimizer = optax.adam(0.05)

    @jax.jit
    def step(free, state, rows):
        def loss(free):
            whole = eqx.combine(free, rest)
            batch = whole.observe(jnp.asarray(x)[rows], jnp.asarray(y)[rows])
            return -whole.process.log_evidence(batch) - gb.log_prior(whole) * len(rows) / 400

        updates, state = optimizer.update(jax.grad(loss)(free), state)
        return optax.apply_updates(free, updates), state

    def error(free):
        whole = eqx.combine(free, rest)
        posterior = whole.process.condition(whole.observe(x[:400], y[:400]))
        return dense.rmse(posterior(jax.vmap(whole.network)(x[400:])), np.sign(x[400:, 0]))

    before, state = error(free), optimizer.init(free)
    for _ in range(600):
        free, state = step(free, state, random.choice(400, 64, replace=False))
    assert error(free) < before / 3
    assert 0.07 < float(eqx.combine(free, rest).noise) < 0.16


def test_nuts_over_hyperparameters_agrees_with_quadrature(x64):
    def program():
        lengthscale = numpyro.sample("lengthscale", distributions.LogNormal(0.0, 1.0))
        noise = numpyro.sample("noise", distributions.HalfNormal(1.0))
        model = gb.GP(kernels.RBF(lengthscale, 1.0), mean=0.0)
        numpyro.factor("evidence", model.log_evidence(gb.Obs(U, Y, noise=noise)))

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(program), num_warmup=200, num_samples=1500, progress_bar=False
    )
    # NumPyro's own code promotes ranks.
    with jax.numpy_rank_promotion("allow"):
        sampler.run(jax.random.key(0))

    def log_density(length, sd):
        K = dense.kernel_matrix("RBF", U[:, None], U[:, None], 1, length) + sd**2 * np.eye(30)
        return dense.log_evidence(K, Y) - np.log(length) - (np.log(length) ** 2 + sd**2) / 2

    grid = np.meshgrid(np.linspace(0.1, 2.5, 50), np.linspace(0.05, 0.6, 40))
    weights = scipy.special.softmax(np.vectorize(log_density)(*grid))
    for name, values in zip(["lengthscale", "noise"], grid, strict=True):
        draws, mean = sampler.get_samples()[name], np.sum(weights * values)
        sd = np.sum(weights * (values - mean) ** 2) ** 0.5
        assert abs(draws.mean() - mean) < 0.15 * sd
        assert abs(draws.std() / sd - 1) < 0.15


def test_a_numpyro_prior_equals_our_own(tmp_path):
    def fit(prior):
        return gb.fit(gb.GP(kernels.RBF(gb.Positive(prior=prior))), gb.Obs(U, Y))

    ours, theirs = fit(priors.Gamma(3.0, 2.0)), fit(distributions.Gamma(3.0, 2.0))
    for key, error in gb.laplace(ours).std.items():
        assert_allclose(gb.laplace(theirs).std[key], error, rtol=1e-6)
    gb.save(tmp_path / "fit", theirs)
    assert gb.log_prior(gb.load(tmp_path / "fit", like=theirs).model) == gb.log_prior(theirs.model)
