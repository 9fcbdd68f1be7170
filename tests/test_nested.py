"""Each nested model against a reference, on the problem that it is for."""

import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import sklearn.decomposition
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, nested, ops

KEY = jax.random.key(0)
W = np.ones(20) / 20**0.5
slow = pytest.mark.slow


def ridge(link):
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (1200, 20))
    y = link(3 * X @ W)
    return X[:200], y[:200] + 0.05 * random.normal(size=200), X[200:], y[200:]


def held_out_density(model, function, noise=None, sd=0.1, n=100, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(size=n + 2000)
    y = function(x) + sd * random.normal(size=len(x))
    fit = gb.fit(model, gb.Obs(x[:n], y[:n], noise=noise))
    return fit.predict(x[n:], noise=True).log_prob(y[n:]).mean()


def split(reference_data, name):
    table, test = reference_data(f"uci_{name}.csv"), reference_data("uci_test_indices.npz")[name][0]
    train = np.delete(table, test, axis=0)
    return gb.Obs(train[:, :-1], train[:, -1]), table[test, :-1], table[test, -1]


@pytest.mark.parametrize("link", [np.sin, np.cos])
def test_an_embedding_finds_the_direction_in_any_units(link):
    (X, y, queries, truth), units = ridge(link), np.logspace(-3, 3, 20)
    for scale in (np.ones(20), units):
        fit = gb.fit(gb.GP(kernels.Embedded(kernels.RBF(), rank=1)), gb.Obs(X * scale + 5, y))
        direction = fit.model.kernel.directions[:, 0]
        assert dense.rmse(fit.posterior(queries * scale + 5), truth) < 0.06 * truth.std()
        assert abs(direction @ (W / scale)) > 0.99 * np.linalg.norm(W / scale)


@slow
def test_an_embedding_finds_a_plane():
    random = np.random.default_rng(1)
    X, plane = random.normal(size=(300, 10)), np.linalg.qr(random.normal(size=(10, 2)))[0]
    y = np.prod(X @ plane, axis=1) + 0.05 * random.normal(size=300)
    found = gb.fit(
        gb.GP(kernels.Embedded(kernels.Matern52(), 2)), gb.Obs(X, y)
    ).model.kernel.directions
    assert_allclose(found.T @ found, np.eye(2), atol=1e-12)
    assert np.linalg.svd(found.T @ plane)[1].min() > 0.999


@slow
def test_a_network_of_rank_one_finds_the_direction():
    X, y, _, _ = ridge(np.sin)
    fit = gb.fit(gb.LinearModel(nested.NeuralBasis([16], rank=1, key=KEY)), gb.Obs(X, y))
    assert abs(fit.model.basis.directions[:, 0] @ W) > 0.99


@pytest.mark.parametrize(
    "model",
    [
        gb.LinearModel(nested.NeuralBasis([16, 16], key=KEY)),
        nested.Network([8], key=KEY),
        pytest.param(gb.LinearModel(eqx.nn.MLP(1, 4, 8, 1, jnp.tanh, key=KEY)), marks=slow),
    ],
    ids=["NeuralBasis", "Network", "MLP"],
)
def test_a_network_learns_its_noise_and_doubts_far_from_the_data(model, tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(-3, 3, 200)
    fit = gb.fit(model, gb.Obs(x, np.sin(x) + 0.05 * random.normal(size=200)))
    assert 0.04 < fit.params["noise"] < 0.06
    gb.save(tmp_path / "fit", fit)
    near, far = gb.load(tmp_path / "fit", like=model).predict([0.0, 6.0]).std
    assert near == fit.predict([0.0, 6.0]).std[0]
    assert far > 3 * near


def test_a_network_with_no_hidden_layer_is_a_linear_model():
    X, y, queries, _ = ridge(np.sin)
    data = gb.Obs(X[:60, :3] * [1, 1e3, 1e-3] + 7, y[:60] + 100 + X[:60, 0])
    network, line = (
        gb.fit(m, data) for m in (nested.Network([], key=KEY), gb.LinearModel(bases.Linear()))
    )
    assert_allclose(network.log_evidence, line.log_evidence, atol=1e-6)
    found, expected = (fit.predict(queries[:5, :3] + 7) for fit in (network, line))
    assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=1e-4)


@slow
@pytest.mark.parametrize("hessian", ["gauss-newton", "exact"])
def test_a_networks_error_bars_are_those_of_its_hessian(hessian, x64):
    u, y, grid, _ = dense.wiggle(noise=0.1)
    fit = gb.fit(nested.Network([4], key=KEY, hessian=hessian), gb.Obs(u, y))
    basis, variances = fit.model.basis, np.repeat(fit.params["prior_cov"], [8, 5])
    weights, frame = np.asarray(basis.weights)[0], basis.standardizer

    def network(w, x):
        hidden = jnp.tanh(
            jnp.outer((x - frame.center) / frame.scale, w[:4]) / 2**0.5 + w[None, 4:8]
        )
        return basis.level[0] + basis.size[0] * (hidden @ w[8:12] / 5**0.5 + w[12])

    def loss(w):
        return jnp.sum((y - network(w, u)) ** 2) / (2 * fit.params["noise"] ** 2) + (
            w - fit.model.anchor[0]
        ) ** 2 @ (0.5 / variances)

    slopes, at_queries = (jax.jacfwd(network)(weights, x) for x in (u, grid))
    precision = slopes.T @ slopes / fit.params["noise"] ** 2 + np.diag(1 / variances)
    precision = jax.hessian(loss)(weights) if hessian == "exact" else precision
    expected = np.diag(at_queries @ np.linalg.solve(precision, at_queries.T))
    assert_allclose(fit.predict(grid).var, expected, rtol=1e-6)


@slow
@pytest.mark.parametrize(
    "model",
    [
        gb.LinearModel(nested.NeuralBasis([16], rank=1, key=KEY)),
        nested.Network([8], key=KEY),
        gb.GP(kernels.Embedded(kernels.Matern52())),
        gb.GP(kernels.Gibbs(nested.LatentField())),
    ],
    ids=["NeuralBasis", "Network", "Embedded", "Gibbs"],
)
def test_gradients_teach_what_three_values_cannot(model):
    random = np.random.default_rng(0)
    X, queries = random.uniform(size=(40, 2)), random.uniform(0.1, 0.9, (50, 2))
    slopes = np.outer(np.cos(X @ [3, 1]), [3, 1]) + 0.05 * random.normal(size=(40, 2))
    data = [gb.Obs(X[:3], np.sin(X[:3] @ [3, 1]), noise=0.01), gb.Obs(X, slopes, op=ops.grad)]
    assert dense.rmse(gb.fit(model, data).posterior(queries), np.sin(queries @ [3, 1])) < 0.03


def test_gibbs_and_mapped_kernels_follow_their_formulas():
    x = np.linspace(0.1, 2, 7)[:, None]
    lengths, squares = 1 + x**2, (1 + x**2) ** 2 + (1 + x.T**2) ** 2
    expected = (
        x * x.T * np.sqrt(2 * lengths * lengths.T / squares) * np.exp(-((x - x.T) ** 2) / squares)
    )
    assert_allclose(kernels.Gibbs(lambda p: 1 + p**2, lambda p: p[0]).matrix(x), expected)
    mapped = kernels.Mapped(kernels.Matern32(0.5, 2.0), lambda p: [jnp.log(p[0]), p[0]])
    features = np.c_[np.log(x), x]
    assert_allclose(mapped.matrix(x), dense.kernel_matrix("Matern32", features, features, 2, 0.5))


def test_a_latent_lengthscale_beats_a_stationary_kernel_only_where_it_should():
    plain, gibbs = gb.GP(kernels.RBF()), gb.GP(kernels.Gibbs(nested.LatentField()))
    chirp, steady = (lambda x: np.sin(30 * x**3)), (lambda x: np.sin(10 * x) + np.cos(17 * x) / 2)
    assert held_out_density(gibbs, chirp) > held_out_density(plain, chirp) + 0.03
    for seed in range(8):
        reference = held_out_density(plain, steady, seed=seed)
        assert held_out_density(gibbs, steady, seed=seed) > reference - 0.02
        assert held_out_density(plain, steady, nested.LatentField(), seed=seed) > reference - 0.02


def test_a_noise_field_finds_the_noise(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(size=100)
    y = np.sin(6 * x) + 0.01 * np.exp(3 * x) * random.normal(size=100)
    gb.save(
        tmp_path / "fit", gb.fit(gb.GP(kernels.RBF()), gb.Obs(x, y, noise=nested.LatentField()))
    )
    field, at = gb.load(tmp_path / "fit").data.noise, np.array([0.2, 0.5, 0.8])
    assert_allclose(field(at), 0.01 * np.exp(3 * at), rtol=0.3)
    assert field(0.5) == pytest.approx(field(at)[1])


@slow
def test_latent_noise_on_the_motorcycle(reference_data):
    (x, y), densities = reference_data("mcycle.csv").T, []
    for test in np.arange(133) % 5 == np.arange(5)[:, None]:
        fit = gb.fit(gb.GP(kernels.RBF()), gb.Obs(x[~test], y[~test], noise=nested.LatentField()))
        densities += list(fit.predict(x[test], noise=True).log_prob(y[test]))
    assert np.mean(densities) > -4.3


@slow
def test_a_networks_intervals_cover_concrete(reference_data):
    data, X, y = split(reference_data, "concrete")
    low, high = gb.fit(nested.Network([50], key=KEY), data).predict(X, noise=True).interval()
    assert 0.9 <= np.mean((low < y) & (y < high)) <= 0.99


def test_a_deep_gp_beats_a_stationary_one_on_a_step(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 560)
    y = (x > 0) + 0.05 * random.normal(size=560)
    models = nested.DeepGP(2, 20), gb.GP(kernels.RBF())
    deep, plain = (gb.fit(model, gb.Obs(x[:60], y[:60])) for model in models)
    gb.save(tmp_path / "fit", deep)
    ours, theirs = (
        f.predict(x[60:], noise=True).log_prob(y[60:]) for f in (gb.load(tmp_path / "fit"), plain)
    )
    assert ours.mean() > theirs.mean() + 0.2

    values = np.linspace(-2, 3, 4001)
    density = np.exp(deep.predict(np.zeros(4001), noise=True).log_prob(values))
    prediction, below = (
        deep.predict(0.0, noise=True),
        scipy.integrate.cumulative_simpson(density, x=values, initial=0),
    )
    assert_allclose(np.trapezoid(density * values, values), prediction.mean, atol=1e-6)
    assert_allclose(
        np.trapezoid(density * (values - prediction.mean) ** 2, values), prediction.var, rtol=1e-5
    )
    assert_allclose(np.interp(prediction.interval(0.9), values, below), [0.05, 0.95], atol=1e-4)
    with pytest.raises(ValueError, match=r"DeepGP.*grad"):
        gb.fit(models[0], gb.Obs(x, y, op=ops.grad))


@slow
def test_one_layer_reaches_the_bound_of_vfe():
    data = gb.Obs(*dense.wiggle(noise=0.2)[:2])
    deep, shallow = (gb.fit(m, data) for m in (nested.DeepGP(1, 8), gb.VFE(kernels.RBF(), 8)))
    assert_allclose(deep.log_evidence, shallow.log_evidence, atol=0.05)
    assert_allclose(deep.log_evidence, deep.model.last.log_evidence(deep.data), rtol=1e-9)
    assert_allclose(-deep.history[-200:].mean(), deep.log_evidence, atol=0.3)


@slow
def test_two_layers_on_kin8nm(reference_data):
    data, X, y = split(reference_data, "kin8nm")
    prediction = gb.fit(nested.DeepGP(2, 100), data).predict(X, noise=True)
    assert dense.rmse(prediction.mean, y) < 0.07
    assert prediction.log_prob(y).mean() > 1.25


def test_an_autoencoder_unrolls_a_curve_in_any_units(tmp_path):
    t = np.random.default_rng(0).uniform(0, 4, 300)
    X = np.c_[1e6 * np.cos(t), np.sin(t) + 1e3, 1e-6 * t]
    gb.save(tmp_path / "coder", nested.autoencoder(X, 1, key=KEY, steps=2000))
    coder = gb.load(tmp_path / "coder")
    errors = (coder.inverse_transform(coder.transform(X)) - X) / X.std(axis=0)
    assert coder.unexplained == pytest.approx(np.mean(errors**2))
    assert coder.unexplained < 1e-3
    assert coder.transform(X[0]).shape == (1,)


@slow
def test_an_autoencoder_separates_the_oil_flows(reference_data):
    table = reference_data("oil_flow_train.csv")
    X, labels = table[:, :12], table[:, -1]
    codes = (coder := nested.autoencoder(X, 2, key=KEY)).transform(X)
    distances = np.sum((codes[:, None] - codes[None]) ** 2, axis=-1) + np.diag(
        np.full(1000, np.inf)
    )
    assert np.mean((coder.inverse_transform(codes) - X) ** 2) < 0.04 * X.var(axis=0).mean()
    assert np.sum(labels[distances.argmin(axis=1)] != labels) < 50


def test_kernel_pca_of_collinear_points():
    X = [[1, 1], [2, 2], [3, 3]]
    analysis = nested.kernel_pca(kernels.Linear(1.0), X, 2)
    assert_allclose(np.abs(analysis.scores), [[2**0.5, 0], [0, 0], [2**0.5, 0]], atol=1e-14)
    assert_allclose(analysis.transform(X), analysis.scores, atol=1e-14)
    assert_allclose(analysis.explained_variance_ratio, [1, 0])


@pytest.mark.parametrize(("rows", "lengthscale"), [(30, 1.0), (400, 1.0), (400, 0.05), (400, 30.0)])
def test_kernel_pca_equals_scikit_learns(rows, lengthscale, tmp_path):
    X, queries = np.split(np.random.default_rng(0).normal(size=(rows + 5, 3)), [rows])
    reference = sklearn.decomposition.KernelPCA(
        4, kernel="rbf", gamma=0.5 / lengthscale**2, eigen_solver="dense"
    )
    scores = reference.fit_transform(X)
    gb.save(tmp_path / "pca", nested.kernel_pca(kernels.RBF(lengthscale, 1.0), X, 4))
    analysis = gb.load(tmp_path / "pca")
    signs = np.sign(np.sum(scores * analysis.scores, axis=0))
    assert_allclose(analysis.scores * signs, scores, atol=1e-7)
    assert_allclose(analysis.transform(queries) * signs, reference.transform(queries), atol=1e-7)
    assert_allclose(analysis.explained_variance, scores.var(axis=0))


@slow
def test_kernel_pca_maps_scores_back():
    t = np.linspace(0, 5, 80)
    X = np.c_[np.cos(t), 1e3 * np.sin(t)]
    analysis = nested.kernel_pca(kernels.RBF(), X[::2], 2)
    assert_allclose(
        analysis.inverse_transform(analysis.transform(X[1:-1:2])) / [1, 1e3],
        X[1:-1:2] / [1, 1e3],
        atol=0.01,
    )
