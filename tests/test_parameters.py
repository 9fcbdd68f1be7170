import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels, priors

U, Y, GRID, TRUTH = dense.wiggle()


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (priors.Normal(0.3, 2), scipy.stats.norm(0.3, 2)),
        (priors.LogNormal(0.3, 2), scipy.stats.lognorm(2, scale=np.exp(0.3))),
        (priors.HalfNormal(2), scipy.stats.halfnorm(scale=2)),
        (priors.Gamma(3, 2), scipy.stats.gamma(3, scale=0.5)),
    ],
)
def test_log_prior_counts_the_jacobian(prior, reference):
    density = reference.logpdf(1.5)
    assert_allclose(gb.log_prior(gb.Real(1.5, prior)), density, rtol=1e-12)
    assert_allclose(gb.log_prior(gb.Positive(1.5, prior)), density + np.log(1.5), rtol=1e-12)
    assert_allclose(gb.log_prior(gb.Bounded(1.5, 1, 3, prior)), density + np.log(0.5 * 1.5 / 2))
    tied = [gb.Real(1.5, name="a"), gb.Real(1.5, prior, name="a"), gb.Real(1.5, prior, name="a")]
    assert_allclose(gb.log_prior(tied), density, rtol=1e-12)


def test_partition_takes_free_parameters_and_foreign_weights():
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    model = gb.GP(kernels.RBF(2.0, gb.Fixed(3.0)), mean=layer)
    free, _ = gb.partition((model, gb.Obs(U, Y, noise=gb.Noise(0.1, floor=gb.Positive(0.5)))))
    assert_allclose(
        np.hstack([a.ravel() for a in jax.tree.leaves(free)]),
        [np.log(2), layer.weight[0, 0], np.log(0.5)],
    )


def test_names_tie_parameters_across_kernel_and_noise():
    kernel = kernels.RBF(gb.Positive(name="l")) + kernels.Matern32(
        gb.Positive(1.0, name="l"), gb.Positive(name="s")
    )
    fit = gb.fit(gb.GP(kernel), gb.Obs(U, Y, noise=gb.Positive(name="s")))
    assert set(fit.params) == {"l", "s", "kernel.terms[0].amplitude"}
    first, second = fit.model.kernel.terms
    assert first.lengthscale.value == second.lengthscale.value == fit.params["l"]
    assert second.amplitude.value == fit.data.noise.value

    def evidence(logs):
        length, size, amplitude = np.exp(logs)
        X = U[:, None]
        K = dense.kernel_matrix("RBF", X, X, amplitude, length) + size**2 * np.eye(60)
        return dense.log_evidence(
            K + dense.kernel_matrix("Matern32", X, X, size, length), Y - Y.mean()
        )

    optimum = np.log([fit.params[key] for key in ("l", "s", "kernel.terms[0].amplitude")])
    assert_allclose(evidence(optimum), fit.log_evidence, rtol=1e-10)
    assert np.abs(dense.gradient(evidence, optimum)).max() < 1e-3


def test_a_plain_optax_loop_keeps_ties(x64):
    length = gb.Positive(2.0, name="length")
    problem = gb.initialize(gb.GP(kernels.RBF(length) * kernels.Matern52(length)), gb.Obs(U, Y))
    free, rest = gb.partition(problem)
    assert len(jax.tree.leaves(free)) == 3
    optimizer = optax.adam(0.1)

    def step(state, _):
        free, moments = state
        gradient = jax.grad(lambda p: -gb.GP.log_evidence(*eqx.combine(p, rest)))(free)
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(free, updates), moments), None

    (free, _), _ = jax.lax.scan(step, (free, optimizer.init(free)), length=600)
    model, data = gb.tie(eqx.combine(free, rest))
    assert model.kernel.factors[0].lengthscale.value == model.kernel.factors[1].lengthscale.value
    assert_allclose(model.log_evidence(data), gb.fit(*problem).log_evidence, atol=1e-3)


def test_bounds_hold():
    fit = gb.fit(gb.GP(kernels.RBF(gb.Bounded(0.2, 0.1, 0.4))), gb.Obs(U, Y))
    assert 0.399 < fit.params["kernel.lengthscale"] <= 0.4


def test_error_bars_known_up_to_a_factor():
    random = np.random.default_rng(0)
    sd = random.uniform(0.5, 2, 60)
    y = sd * random.normal(size=60)
    model = gb.GP(kernels.Constant(gb.Fixed(1e-9)), mean=0.0)
    fit = gb.fit(model, gb.Obs(U, y, noise=gb.Noise(sd / 3, scale=gb.Positive())))
    assert_allclose(fit.params["noise.scale"], 3 * np.sqrt(np.mean((y / sd) ** 2)), rtol=1e-5)
    stated = gb.Obs(U, y, noise=gb.Noise(sd, 2, 0.5))
    assert_allclose(
        model.log_evidence(stated), scipy.stats.norm.logpdf(y, 0, np.hypot(2 * sd, 0.5)).sum()
    )


def test_noise_as_a_learned_function_of_x():
    class Growing(eqx.Module):
        level: gb.Positive
        rate: gb.Real

        def __call__(self, x):
            return self.level * jnp.exp(self.rate * x)

    u, y, _, _ = dense.wiggle(400, noise=0)
    y += 0.02 * np.exp(0.6 * u) * np.random.default_rng(3).normal(size=400)
    fit = gb.fit(gb.GP(kernels.RBF()), gb.Obs(u, y, noise=Growing(gb.Positive(0.1), gb.Real(0.0))))
    assert_allclose([fit.params["noise.level"], fit.params["noise.rate"]], [0.02, 0.6], rtol=0.2)
    added = fit.predict(4.0, noise=True).var - fit.predict(4.0).var
    assert_allclose(added**0.5, fit.params["noise.level"] * np.exp(4 * fit.params["noise.rate"]))
