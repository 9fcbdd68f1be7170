import dense
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels

MODEL = gb.GP(kernels.RBF())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_one_input_shows_the_mean_band_and_observed_data():
    u, y, _, _ = dense.wiggle()
    posterior = MODEL.condition(gb.Obs(u, np.c_[y, 2 * y], mask=u > 1))
    ax = posterior.plot(output=1)
    x, mean = ax.lines[0].get_data()
    band, points = ax.collections
    assert_allclose(mean, posterior(x)[:, 1], atol=1e-10)
    assert_allclose(
        band.get_paths()[0].vertices[:, 1].max(), posterior.predict(x).interval()[1][:, 1].max()
    )
    assert_allclose(points.get_offsets(), np.c_[u, 2 * y][u > 1])


def test_more_inputs_give_a_map_or_a_slice():
    X = np.random.default_rng(0).uniform(size=(30, 3))
    assert len(MODEL.condition(gb.Obs(X[:, :2], X[:, 0])).plot().figure.axes) == 2
    posterior = MODEL.condition(gb.Obs(X, X[:, 1]))
    _, given = plt.subplots()
    assert posterior.plot(given, column=1, x=[0.2, 0.8]) is given
    assert_allclose(given.lines[0].get_ydata(), [0.2, 0.8], atol=0.05)
