"""Models that observe and predict through operators."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops
from gpbasis.data.dataset import Dataset

LEGENDRE = bases.Legendre(5, (0, 1))
METHODS = {
    "GP": gb.GP(kernels.Matern52([0.7, 1.1], 1.0), mean=lambda x: x[0] ** 2).condition,
    "GP with a basis mean": gb.GP(kernels.RBF(0.7, 1.0), mean=bases.Linear()).condition,
    "LinearModel": gb.LinearModel(LEGENDRE, 1.0).condition,
    "least_squares": lambda data: gb.least_squares(LEGENDRE, data),
    "collocate": lambda data: gb.collocate(LEGENDRE, data),
}
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(size=(30, 2))
Y = np.sin(2 * X[:, 0]) * X[:, 1]
DY = np.c_[2 * np.cos(2 * X[:, 0]) * X[:, 1], np.sin(2 * X[:, 0])]


@pytest.mark.parametrize("name", METHODS)
def test_the_predicted_gradient_is_the_gradient_of_the_prediction(x64, name):
    both = [
        gb.Obs(X, np.c_[Y, -Y], noise=0.01),
        gb.Obs(X, np.stack([DY, -DY], 1), op=ops.grad, noise=0.02),
    ]
    posterior, points = METHODS[name](both), np.r_[X[:2], [[0.5, 0.5]]]
    prediction = posterior.predict(points, op=ops.grad)
    assert_allclose(prediction.mean, jax.vmap(jax.jacrev(posterior))(points), atol=1e-10)
    assert_allclose(prediction.mean[:2, 0], DY[:2], atol=0.02)
    assert_allclose(
        np.diag(posterior.covariance(points, ops.grad)), prediction.var.ravel(), rtol=1e-6
    )
    draws = posterior.sample(jax.random.key(0), points, 4000, op=ops.grad)
    assert_allclose(draws.std(axis=0), prediction.std, rtol=0.06)
    assert_allclose(
        posterior.predict(points, op=ops.grad, noise=True).var, prediction.var + 0.02**2
    )


@pytest.mark.parametrize("name", METHODS)
def test_masked_components_equal_partial_derivatives_and_cost_no_rows(name):
    first = np.arange(30) % 3 == 0
    mask = np.c_[first, ~first]
    masked = [
        gb.Obs(X[:9], Y[:9], noise=0.1),
        gb.Obs(X, np.where(mask, DY, np.nan), op=ops.grad, noise=0.1, mask=mask),
    ]
    partials = [gb.Obs(X[m], DY[m, k], op=ops.partial(k), noise=0.1) for k, m in enumerate(mask.T)]
    assert Dataset(masked).size == 9 + 30
    ours, expected = (METHODS[name](data) for data in (masked, masked[:1] + partials))
    assert_allclose(ours.log_evidence, expected.log_evidence, rtol=1e-9)
    assert_allclose(
        jax.tree.leaves(ours.predict(X)), jax.tree.leaves(expected.predict(X)), atol=1e-9
    )


def test_evidence_and_gradient_with_gradient_data_against_a_dense_formula(x64):
    random = np.random.default_rng(1)
    points, y, dy = (
        random.uniform(size=(71, 3)),
        random.normal(size=71),
        random.normal(size=(71, 3)),
    )

    def reference(logs):
        lengths, noise = np.exp(logs[:3]), np.exp(logs[3])
        k = dense.kernel_matrix("RBF", points, points, lengthscale=lengths)
        delta = (points[:, None] - points[None]) / lengths**2
        mixed = (k[..., None] * delta).reshape(71, -1)
        slopes = k[..., None, None] * (np.diag(lengths**-2) - delta[..., None] * delta[:, :, None])
        K = np.block([[k, mixed], [mixed.T, slopes.swapaxes(1, 2).reshape(213, 213)]])
        return dense.log_evidence(
            K + np.diag([0.25] * 71 + [noise**2] * 213), np.r_[y - 2, dy.ravel()]
        )

    def ours(logs):
        data = [
            gb.Obs(points, y, noise=0.5),
            gb.Obs(points, dy, op=ops.grad, noise=jnp.exp(logs[3])),
        ]
        return gb.GP(kernels.RBF(jnp.exp(logs[:3]), 1.0), mean=2.0).log_evidence(data)

    logs = np.log([0.5, 0.7, 0.9, 0.8])
    value, gradient = jax.jit(jax.value_and_grad(ours))(logs)
    assert_allclose(value, reference(logs), rtol=1e-11)
    assert_allclose(gradient, dense.gradient(reference, logs), rtol=1e-7)


def test_three_observations_make_a_three_by_three_problem():
    data = [
        gb.Obs([[0, 0]], [0], noise=0),
        gb.Obs([[1, 0]], [2], op=ops.partial(0), noise=0),
        gb.Obs([[0, 1]], [3], op=ops.partial(1), noise=0),
    ]
    e = np.exp(-0.5)
    K = np.array([[1, -e, -e], [-e, 1, e**2], [-e, e**2, 1]])
    assert_allclose(gb.GP(kernels.RBF(1, 1)).log_evidence(data), dense.log_evidence(K, [0, 2, 3]))
    for method in (gb.collocate, gb.least_squares):
        assert_allclose(method(bases.Linear(), data).coef, [0, 2, 3], atol=1e-14)


@pytest.mark.parametrize(
    "model", [gb.GP(kernels.RBF()), gb.LinearModel(bases.Legendre(2))], ids=["GP", "linear"]
)
def test_a_slope_keeps_its_units(model):
    x = np.arange(0, 60, 10)
    slope = gb.fit(model, gb.Obs(x, 500 + 40 * x)).predict([15, 25], op=ops.grad)
    assert slope.mean.shape == (2, 1)
    assert_allclose(slope.mean, 40, rtol=1e-4)


@pytest.mark.parametrize(
    "model", [gb.GP(kernels.Matern52()), gb.LinearModel(bases.Legendre(5))], ids=["GP", "linear"]
)
def test_derivative_data_alone_in_any_units(model):
    noisy = DY + np.random.default_rng(2).normal(size=DY.shape) * [0.02, 0.1]
    units = np.array([1e-4, 1e5])
    base = gb.fit(model, gb.Obs(X, noisy, op=ops.grad))
    scaled = gb.fit(model, gb.Obs(X * units, 1e7 * noisy / units, op=ops.grad))
    assert_allclose(base.params["noise"], [0.02, 0.1], rtol=0.45)
    assert_allclose(scaled.params["noise"] * units / 1e7, base.params["noise"], rtol=1e-4)
    assert np.std(scaled.predict(X * units).mean / 1e7 - Y) < 0.015


def test_an_undetermined_constant_asks_for_an_anchor():
    slopes = gb.Obs(X, DY, op=ops.grad, noise=0.01)
    for name in ("least_squares", "collocate", "GP with a basis mean"):
        with pytest.raises(ValueError, match="one value to anchor"):
            METHODS[name](slopes)
        assert_allclose(METHODS[name]([slopes, gb.Obs(X[:1], Y[:1], noise=0)])(X), Y, atol=0.01)


def test_poisson_on_a_square():
    def u(x):
        return np.sin(np.pi * x[:, 0]) * np.sin(np.pi * x[:, 1]) + np.exp(x[:, 0]) * np.cos(x[:, 1])

    axis = (1 - np.cos(np.pi * np.arange(17) / 16)) / 2
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    on_edge = (np.abs(grid - 0.5) == 0.5).any(axis=1)
    inside, source = grid[~on_edge], 2 * np.pi**2 * np.sin(np.pi * grid[~on_edge]).prod(axis=1)
    data = [
        gb.Obs(grid[on_edge], u(grid[on_edge]), noise=0),
        gb.Obs(inside, source, op=-ops.laplacian, noise=0),
    ]
    assert np.abs(gb.collocate(bases.Chebyshev(16), data)(X) - u(X)).max() < 1e-8
    assert np.abs(gb.fit(gb.GP(kernels.RBF()), data).predict(X).mean - u(X)).max() < 1e-4


@pytest.mark.parametrize(
    "model", [gb.GP(kernels.RBF()), gb.LinearModel(bases.Legendre(12))], ids=["GP", "linear"]
)
def test_an_operators_coefficient_is_learned(model):
    random = np.random.default_rng(0)
    x, at = random.uniform(0, 3, (2, 40))
    unit = 1e4
    source = (0.7 * 4 + 1) * np.sin(2 * at) + at
    equation = ops.identity - gb.Positive() * ops.laplacian
    data = [
        gb.Obs(unit * x, np.sin(2 * x) + x + 0.01 * random.normal(size=40)),
        gb.Obs(unit * at, source + 0.03 * random.normal(size=40), op=equation),
    ]
    fit = gb.fit(model, data)
    assert_allclose(fit.params["op[1].second.op.factor"], 0.7 * unit**2, rtol=0.02)
    assert_allclose(fit.predict(unit * at, op=equation).mean, source, atol=0.06)


def test_a_wavenumber_and_two_sources_from_twenty_sensors():
    random = np.random.default_rng(0)
    sensors, sources = random.uniform(size=(22, 2)), np.array([[0.3, 0.35], [0.75, 0.6]])
    distances = np.linalg.norm(sensors[:, None] - sources[None], axis=-1)
    field = -scipy.special.y0(6 * distances) / 4 @ [2.0, -1.0] + 0.3 * np.cos(
        sensors @ [3.6, 4.8] + 1
    )
    k = gb.Positive(name="k")
    model = gb.GP(kernels.Helmholtz(k), mean=bases.HelmholtzSources(sources, k))
    fit = gb.fit(model, gb.Obs(sensors, field + 0.002 * random.normal(size=22)))
    assert_allclose(fit.params["k"], 6, rtol=0.02)
    errors = np.abs(fit.posterior.coef - [2, -1])
    assert np.all(errors < 3 * np.sqrt(np.diag(fit.posterior.coef_cov)))
    assert np.all(errors < [0.1, 0.05])
    assert np.abs(fit.posterior(X, op=ops.laplacian + k * (k * ops.identity))).max() < 1e-8


def test_gradients_help_on_an_engine_deck(reference_data):
    table = reference_data("b777_engine.csv")
    train, test = np.split(table[np.random.default_rng(0).permutation(1056)], [40])
    data = [gb.Obs(train[:, :3], train[:, 3]), gb.Obs(train[:, :3], train[:, 5:8], op=ops.grad)]
    prediction = gb.fit(gb.GP(kernels.Matern52()), data).predict(test[:, :3])
    assert dense.rmse(prediction.mean, test[:, 3]) < 0.015 * test[:, 3].std()


@pytest.mark.parametrize(
    "solve",
    [
        lambda data: gb.least_squares(bases.BSpline(6, domain=(0, 1)), data),
        lambda data: gb.fit(gb.GP(kernels.RBF()), data).posterior,
    ],
    ids=["spline", "GP"],
)
def test_a_radial_profile_from_points_chords_and_symmetry(solve):
    def profile(r):
        return 1 + 2 * np.exp(-2 * r**2)

    r, impact = np.linspace(0.05, 1, 15), np.linspace(0.05, 0.9, 8)[:, None]
    nodes, weights = scipy.special.roots_legendre(16)
    half = np.sqrt(1 - impact**2)
    radii, chords = np.hypot(impact, half * nodes), ops.weighted_sum(half * weights)
    scores = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        posterior = solve(
            [
                gb.Obs(
                    r, profile(r) * (1 + 0.02 * random.normal(size=15)), noise=0.02 * profile(r)
                ),
                gb.Obs(
                    radii,
                    (half * weights * profile(radii)).sum(1) + 0.02 * random.normal(size=8),
                    op=chords,
                    noise=0.02,
                ),
                gb.Obs([0.0], [0.0], op=ops.grad, noise=0.0),
            ]
        )
        jet = ops.stack(ops.identity, ops.grad)
        (f, slope), covariance = posterior(0.5, op=jet), posterior.covariance(0.5, jet)
        sensitivity = np.array([slope / f**2, -1 / f])
        scores.append(
            (-slope / f - 4 * np.exp(-0.5) / profile(0.5))
            / np.sqrt(sensitivity @ covariance @ sensitivity)
        )
    assert abs(posterior(0.0, op=ops.grad)) < 1e-9
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.25


def test_a_pendulums_hamiltonian_from_its_motion():
    random = np.random.default_rng(0)
    states, others = random.uniform([-np.pi, -2], [np.pi, 2], (2, 40, 2))
    motion = np.c_[states[:, 1], -np.sin(states[:, 0])] + 0.01 * random.normal(size=(40, 2))
    kernel = kernels.Periodic(period=gb.Fixed(2 * np.pi), dims=0) * kernels.RBF(dims=1)
    fit = gb.fit(gb.GP(kernel), gb.Obs(states, motion, op=np.array([[0, 1], [-1, 0]]) @ ops.grad))
    energy = fit.predict(others + np.array([2 * np.pi, 0])).mean
    assert np.std(energy - (others[:, 1] ** 2 / 2 - np.cos(others[:, 0]))) < 0.01


@pytest.mark.parametrize(
    "model", [gb.GP(kernels.Matern52()), gb.LinearModel(bases.BSpline(12))], ids=["GP", "spline"]
)
def test_a_function_from_its_bin_integrals(model):
    edges = np.linspace(0, 6, 31)
    totals = np.diff(288 * edges - np.cos(edges)) + 0.001 * np.random.default_rng(0).normal(size=30)
    fit = gb.fit(model, gb.Obs(np.c_[edges[:-1], edges[1:]], totals, op=ops.integral))
    assert_allclose(fit.predict(edges[1:-1]).mean, 288 + np.sin(edges[1:-1]), atol=0.02)
    assert_allclose(fit.predict([0, 6], op=ops.integral).mean, 1729 - np.cos(6), atol=0.02)
