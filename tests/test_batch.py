"""A batch gives what single fits give, whatever its members are and however it is run."""

import signal
import subprocess
import sys

import dense
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpbasis as gb
from gpbasis import bases, kernels, ops
from gpbasis.inference.batch import fitting, mapping

GP = gb.GP(kernels.RBF())
slow = pytest.mark.slow
CHAOTIC = "with few pseudo-inputs, rounding decides which of FITC's many optima a fit reaches"


def ragged(count, low=34, high=60, dtype=np.float64):
    """Data sets of many sizes, whose units span twelve decades."""
    random, members = np.random.default_rng(0), []
    for seed in range(count):
        u, y, _, _ = dense.wiggle(high if seed == 0 else random.integers(low, high), 0.1, seed)
        x_unit, y_unit = 10 ** random.uniform(-6, 6, 2)
        members.append(gb.Obs((x_unit * (u + 3)).astype(dtype), (y_unit * y).astype(dtype)))
    return members


@pytest.fixture(scope="module")
def fits():
    return gb.fit_batch(GP, ragged(70))


@pytest.mark.parametrize(
    "model",
    [
        GP,
        pytest.param(gb.LinearModel(bases.Legendre(8)), marks=slow),
        pytest.param(gb.VFE(kernels.RBF(), 12), marks=slow),
        gb.FITC(kernels.RBF(), 24),
        pytest.param(gb.FITC(kernels.RBF(), 12), marks=[slow, pytest.mark.xfail(reason=CHAOTIC)]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_members_reach_their_single_fits(model):
    members = ragged(12)
    found = gb.fit_batch(model, members)
    assert found.converged.all()
    assert_allclose(found.log_evidence, [gb.fit(model, d).log_evidence for d in members], atol=0.01)


def test_a_member_is_a_whole_fit(fits):
    data = ragged(70)[-3]
    member, single = fits[-3], gb.fit(GP, data)
    assert_array_equal(member.data.y, data.y)
    assert_allclose(member.history, single.history, rtol=1e-6)
    assert_allclose(member.posterior.loo().std, single.posterior.loo().std, rtol=1e-5)
    assert_allclose(fits.params["noise"][-3], single.params["noise"], rtol=1e-5)
    errors = gb.laplace(fits)
    assert errors.is_minimum.all()
    assert_allclose(errors.cov[-3], gb.laplace(single).cov, rtol=1e-4)
    for key, expected in gb.laplace(single).std.items():
        assert_allclose(errors.std[key][-3], expected, rtol=1e-4)


def test_predictions_take_shared_or_own_points(fits, tmp_path):
    gb.save(tmp_path / "fits", fits)
    loaded, own = gb.load(tmp_path / "fits"), np.array([d.x[:4] for d in ragged(70)])
    assert_array_equal(loaded.log_evidence, fits.log_evidence)
    for x, options in [(own, {"noise": True}), (own[5], {}), (own, {"op": ops.grad})]:
        found, expected = loaded.predict(x, **options), fits[5].predict(own[5], **options)
        assert found.mean.shape == (70, *expected.mean.shape)
        assert_allclose([found.mean[5], found.std[5]], [expected.mean, expected.std], rtol=1e-8)


def test_failed_and_invalid_members_spoil_no_other():
    members = [gb.Obs(*dense.wiggle(n, seed=n)[:2]) for n in (10, 15, 20)]
    batch = [members[0], gb.Obs(members[1].x, 1e300 * members[1].y), members[2], None]
    with pytest.warns(gb.ConvergenceWarning, match="members 1, 3"):
        found = gb.fit_batch(GP, batch)
    assert [member.converged for member in found] == [True, False, True, False]
    assert list(found.errors) == [1, 3]
    for index in (0, 2):
        single = gb.fit(GP, members[index])
        assert_allclose(found.log_evidence[index], single.log_evidence, atol=1e-6)
        assert_allclose(found.predict(1.0).mean[index], single.predict(1.0).mean, rtol=1e-4)
    assert np.isnan(found.predict(1.0).mean[[1, 3]]).all()
    with pytest.raises(ValueError, match=r"Member 3.*gb\.Obs"):
        found[3].predict(1.0)


def test_stacked_arrays_are_members_too():
    x, y = np.array([dense.wiggle(seed=seed)[:2] for seed in range(5)]).swapaxes(0, 1)
    expected = gb.fit_batch(GP, list(map(gb.Obs, x, y))).log_evidence
    assert_array_equal(gb.fit_batch(GP, (x, y)).log_evidence, expected)
    mapped = jax.tree.map(lambda *arrays: np.stack(arrays), *map(gb.Obs, x, y))
    assert_array_equal(gb.fit_batch(GP, mapped).log_evidence, expected)
    y[2, 7] = np.nan
    with pytest.warns(gb.ConvergenceWarning):
        assert "row 7" in gb.fit_batch(GP, (x, y)).errors[2]
    assert gb.fit_batch(GP, {"x": x, "y": y, "mask": np.isfinite(y)}).converged.all()


@slow
def test_members_with_operators_masks_outputs_and_exact_rows():
    def member(n, keep):
        u, y, _, _ = dense.wiggle(n, seed=n)
        values, slopes = np.c_[y, 50 * np.cos(u)], np.c_[2 * np.cos(2 * u), -50 * np.sin(u)]
        values[:, 1] += np.random.default_rng(n).normal(size=n)
        return [
            gb.Obs(u, values, mask=np.arange(n) % keep == 0),
            gb.Obs(u[::4], slopes[::4], op=ops.partial(0), noise=0.5 + u[::4, None] / 9),
            gb.Obs([0.0, 0.0], [[0.5, 50.0]] * 2, noise=0.0),
        ]

    members = [member(30, 1), member(44, 2), member(25, 1)]
    found = gb.fit_batch(GP, members, restarts=1)
    for index, data in enumerate(members):
        single = gb.fit(GP, data, restarts=1)
        assert_allclose(found[index].log_evidence, single.log_evidence, atol=1e-3)
        assert_array_equal(found[index].data[1].noise, data[1].noise)
        assert_allclose(
            gb.laplace(found).std["noise[0]"][index], gb.laplace(single).std["noise[0]"], rtol=0.01
        )


def test_compilations_do_not_grow_with_the_batch(fits, compilations):
    with compilations() as names:
        gb.fit_batch(GP, ragged(3))
        gb.fit_batch(GP, ragged(400))
    assert names == []


@slow
def test_members_that_run_at_once_regroup_to_the_same_results(fits, monkeypatch):
    monkeypatch.setattr(mapping, "runs_in_turn", lambda: False)
    assert_allclose(gb.fit_batch(GP, ragged(70)).log_evidence, fits.log_evidence, atol=1e-4)


def test_float32_agrees_with_float64():
    narrow = ragged(300, dtype=np.float32)
    wide = [gb.Obs(d.x.astype(float), d.y.astype(float)) for d in narrow]
    points = np.array([np.linspace(d.x[0], d.x[-1], 20) for d in narrow])
    found, expected = gb.fit_batch(GP, narrow), gb.fit_batch(GP, wide).predict(points)
    prediction = found.predict(points)
    assert prediction.mean.dtype == np.float32
    close = np.abs(prediction.mean - expected.mean) < 0.05 * expected.std
    assert np.mean(found.converged & close.all(axis=1)) >= 0.99


def test_a_checkpoint_of_another_job_is_refused(fits, tmp_path):
    members = ragged(70)
    assert_array_equal(gb.fit_batch(GP, members, checkpoint=tmp_path).steps, fits.steps)
    changed = gb.Obs(members[9].x, members[9].y + (np.arange(len(members[9].y)) == 3))
    for message, model, data, options in [
        ("other data", GP, [*members[:9], changed, *members[10:]], {}),
        ("other data", GP, members[:-1], {}),
        ("another model", gb.GP(kernels.RBF(amplitude=1.0)), members, {}),
        ("other settings", GP, members, {"steps": 99}),
        ("another optimizer", GP, members, {"optimizer": optax.adam(0.1)}),
    ]:
        with pytest.raises(ValueError, match=message):
            gb.fit_batch(model, data, checkpoint=tmp_path, **options)


JOB = """if True:
    import os, signal, sys
    sys.path.insert(0, sys.argv[3])
    import test_batch as tests
    from gpbasis.inference.batch import fitting
    fitting._STACKS_PER_GROUP, calls = 1, []
    owner, name, last = eval(sys.argv[2])
    original = getattr(owner, name)
    def killing(*args):
        calls.append(1)
        if len(calls) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)
    setattr(owner, name, killing)
    tests.gb.fit_batch(tests.GP, tests.ragged(200), checkpoint=sys.argv[1])
"""


@pytest.mark.parametrize(
    ("moment", "finished"),
    [
        ("os, 'fsync', 4", 2),
        pytest.param("os, 'fsync', 1", 0, marks=slow),
        pytest.param("fitting, '_side_by_side', 2", 1, marks=slow),
    ],
)
def test_a_killed_job_resumes_and_repeats_only_one_group(moment, finished, tmp_path, monkeypatch):

    command = [sys.executable, "-c", JOB, tmp_path, moment, dense.__file__.removesuffix("dense.py")]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("group-*"))) == finished

    fitted, original = [], fitting.fit_members
    monkeypatch.setattr(fitting, "fit_members", lambda p, *a: fitted.extend(p) or original(p, *a))
    resumed = gb.fit_batch(GP, ragged(200), checkpoint=tmp_path)
    assert sorted(fitted) == list(range(64 * finished, 200))
    assert_allclose(resumed.log_evidence, gb.fit_batch(GP, ragged(200)).log_evidence, rtol=1e-12)
    assert_array_equal(resumed[0].data.y, ragged(1)[0].y)
