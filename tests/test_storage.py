"""Saved objects open whole, and nothing else opens."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved.make import answer

import gpbasis as gb
from gpbasis import bases, kernels, ops

U, Y, GRID, _ = dense.wiggle()


@pytest.fixture(scope="module")
def fit():
    return gb.fit(gb.GP(kernels.RBF()), gb.Obs(1.7e9 + U, Y))


@pytest.fixture
def saved(fit, tmp_path):
    gb.save(tmp_path / "fit", fit)
    return tmp_path / "fit"


def rewrite(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    text = change(arrays["manifest"].tobytes().decode())
    with path.open("wb") as file:
        np.savez(file, **arrays | {"manifest": np.frombuffer(text.encode(), np.uint8)})


def test_a_fit_opens_whole(fit, saved):
    loaded = gb.load(saved)
    assert eqx.tree_equal(jax.tree.structure(loaded), jax.tree.structure(fit))
    jax.tree.map(assert_array_equal, loaded, fit)
    assert repr(loaded) == repr(fit)
    assert_array_equal(loaded.posterior.loo().std, fit.posterior.loo().std)
    gb.save(saved, gb.laplace(loaded))
    assert repr(gb.load(saved)) == repr(gb.laplace(fit))


def test_a_new_process_predicts_the_same_under_either_flag(fit, saved):
    program = """if True:
        import json, sys, jax, gpbasis as gb
        for flag in (False, True):
            jax.config.update("jax_enable_x64", flag)
            prediction = gb.load(sys.argv[1]).predict([1.7e9 + 0.25, 1.7e9 + 3])
            print(json.dumps([prediction.mean.tolist(), prediction.std.tolist()]))
    """
    lines = subprocess.check_output([sys.executable, "-c", program, saved], text=True).splitlines()
    expected = fit.predict([1.7e9 + 0.25, 1.7e9 + 3])
    assert list(map(json.loads, lines)) == [[expected.mean.tolist(), expected.std.tolist()]] * 2


def test_a_killed_write_leaves_the_old_file(saved):
    program = """if True:
        import os, signal, sys, numpy, gpbasis as gb
        def die(file, array, **options):
            file.write(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        numpy.lib.format.write_array = die
        gb.save(sys.argv[1], gb.GP(gb.kernels.RBF()))
    """
    before = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", program, saved]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_saving_again_keeps_a_file_private(fit, saved):
    saved.chmod(0o600)
    gb.save(saved, fit)
    assert saved.stat().st_mode & 0o777 == 0o600
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (gb.GP(kernels.Matern52()), "RBF.*Matern52"),
        (gb.VFE(kernels.RBF(), 5), "GP.*VFE"),
        (gb.GP(kernels.RBF(), mean=bases.Linear()), "nothing at model.mean"),
        (gb.GP(kernels.RBF(dims=0)), "dims"),
    ],
)
def test_another_model_as_like_is_an_error(saved, like, message):
    gb.load(saved, like=gb.GP(kernels.RBF()))
    with pytest.raises(ValueError, match=message):
        gb.load(saved, like=like)


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(fit, saved):
    with pytest.raises(TypeError, match="set cannot be saved"):
        gb.save(saved, {"fit": fit, "notes": {"a", "b"}})
    gb.save(saved, {"fit": gb.load(saved), "notes": ["a", 2]})
    assert gb.load(saved)["notes"] == ["a", 2]


def test_a_newer_format_is_refused_by_name(saved):
    rewrite(saved, lambda text: text.replace('"version": 1', '"version": 7'))
    with pytest.raises(ValueError, match="format version 7"):
        gb.load(saved)


def test_a_file_cannot_choose_what_is_imported(saved):
    rewrite(saved, lambda text: text.replace('"class": "kernels.RBF"', '"class": "this.s"'))
    with pytest.raises(ValueError, match=r"this\.s"):
        gb.load(saved)
    assert "this" not in sys.modules


def test_a_damaged_file_is_an_error_or_the_same_fit(fit, saved):
    whole, random, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for cut in (0, 3, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match="truncated"):
            gb.load(saved)
    for place in random.integers(len(whole), size=200):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            jax.tree.map(assert_array_equal, gb.load(saved), fit)
        except ValueError:
            refused += 1
    assert refused > 150


class Warped(kernels.Kernel):
    network: eqx.nn.MLP
    amplitude: gb.Positive

    def __call__(self, x, x2):
        return self.amplitude**2 * jnp.exp(-jnp.sum((self.network(x) - self.network(x2)) ** 2))


def own_parts(seed, slope=0.1):
    network = eqx.nn.MLP(1, 2, 4, 1, jnp.tanh, key=jax.random.key(seed))
    model = gb.GP(Warped(network, gb.Positive(1.0 + seed)), mean=lambda x: slope * x[0])
    return model, gb.Obs(U, Y, op=(lambda x: 1 + x[0]) * ops.identity, noise=0.3)


def test_own_classes_and_functions_come_from_like_and_numbers_from_the_file(tmp_path):
    (model, data), path = own_parts(0), tmp_path / "posterior"
    posterior = model.condition(data)
    gb.save(path, posterior)
    assert_array_equal(gb.load(path, like=own_parts(1))(GRID), posterior(GRID))
    with pytest.raises(ValueError, match=r"Warped at model\.kernel.*like="):
        gb.load(path)
    with pytest.raises(ValueError, match=r"data\[0\]\.op.*\(model, data\)"):
        gb.load(path, like=model)
    with pytest.raises(ValueError, match="compute something other"):
        gb.load(path, like=own_parts(0, slope=3.0))


SAMPLES = Path(__file__).parent / "saved"


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.npz")), ids=lambda path: path.stem)
def test_files_of_every_released_format_still_open(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    assert_allclose(answer(gb.load(path)), expected, rtol=1e-6)


@pytest.mark.parametrize("method", [gb.least_squares, gb.collocate])
def test_a_direct_method_loads_with_its_basis_and_no_other(method, tmp_path):
    data = gb.Obs(U, Y, noise=0.1)
    posterior = method(lambda x: [1, x[0]], data)
    gb.save(tmp_path / "line", posterior)
    assert_array_equal(
        gb.load(tmp_path / "line", like=(lambda x: [1, x[0]], data))(GRID), posterior(GRID)
    )
    with pytest.raises(ValueError, match="compute something other"):
        gb.load(tmp_path / "line", like=bases.Function(lambda x: [x[0], 1]))


@pytest.mark.slow
def test_changed_code_is_refused_for_batches_and_error_bars(tmp_path):
    model, other = (gb.GP(kernels.RBF(), mean=lambda x, k=k: k * x[0]) for k in (0.1, 5))
    fits = gb.fit_batch(model, [gb.Obs(U, Y)], checkpoint=tmp_path / "job")
    with pytest.raises(ValueError, match="function of your own"):
        gb.fit_batch(other, [gb.Obs(U, Y)], checkpoint=tmp_path / "job")
    for obj in (fits, gb.laplace(fits[0])):
        gb.save(tmp_path / "file", obj)
        assert_array_equal(
            gb.load(tmp_path / "file", like=model).predict(7).std, obj.predict(7).std
        )
        with pytest.raises(ValueError, match="compute something other"):
            gb.load(tmp_path / "file", like=other)
