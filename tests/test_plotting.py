import dense
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops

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
    maps = MODEL.condition(gb.Obs(X[:, :2], X[:, 0])).plot().figure.axes
    assert [ax.get_ylabel() for ax in maps] == ["x[1]", "x[1]", "mean of y", "sd of y"]
    posterior = MODEL.condition(gb.Obs(X, X[:, 1]))
    _, given = plt.subplots()
    assert posterior.plot(given, column=1, x=[0.2, 0.8]) is given
    assert_allclose(given.lines[0].get_ydata(), [0.2, 0.8], atol=0.05)
    assert len(posterior.plot().figure.axes) == 3


def test_dates_and_names_reach_axes_and_summaries():
    u, y, _, _ = dense.wiggle()
    days = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(u, unit="D"), name="day")
    fit = gb.fit(MODEL, gb.Obs(days, pd.Series(y, name="$ per $1^")))
    ax = fit.plot()
    ax.figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", r"\$ per \$1^")
    assert ax.lines[0].get_xdata()[200].astype("datetime64[D]") == np.datetime64("2024-03-03")
    assert "kernel.lengthscale[day]" in repr(fit)
    assert "kernel.lengthscale[day]" in gb.laplace(fit)._repr_html_()


def test_slopes_are_drawn_through_the_mean():
    data = [
        gb.Obs([0.0], [1.0], noise=0.1),
        gb.Obs([1.0, 2.0], [3.0, -2.0], op=ops.grad, noise=0.1),
    ]
    x, y = MODEL.condition(data).plot().lines[1].get_data()
    assert_allclose((np.diff(y) / np.diff(x))[::3], [3, -2])


def test_diagnostics_draw_what_they_say():
    u, y, _, _ = dense.wiggle()
    fit = gb.fit(MODEL, gb.Obs(u, y))
    assert_allclose(fit.plot_history().lines[0].get_ydata(), fit.history)
    left_out = fit.posterior.loo()
    assert_allclose(
        fit.plot_loo().collections[0].get_offsets()[:, 1], (y - left_out.mean) / left_out.std
    )

    errors = gb.laplace(fit)
    outline = (
        errors.plot(plt.subplots()[1], names=["noise", "kernel.amplitude"]).patches[0].get_xy()
    )
    offsets = np.log(outline / [fit.params["noise"], fit.params["kernel.amplitude"]])
    precision = np.linalg.inv(errors.cov[:0:-1, :0:-1])
    assert_allclose(np.einsum("ni,ij,nj->n", offsets, precision, offsets), 5.99146, rtol=1e-5)
    assert len(errors.plot().figure.axes) == 3

    x, values = bases.Legendre(2, (0, 4)).plot().lines[1].get_data()
    assert_allclose(values, 3**0.5 * (x / 2 - 1), atol=1e-12)
