"""Write a small file of each kind in the present format, with what it should answer.

Run it once for each new format version. Files of earlier versions stay as they are.
"""

import json
from pathlib import Path

import jax
import numpy as np

import gpbasis as gb
from gpbasis import bases, kernels, nested, ops, priors
from gpbasis.core.archives import VERSION

X = np.linspace(0, 3, 12)
Y = np.sin(2 * X) + 0.1 * np.cos(37 * X)


def answer(obj):
    if isinstance(obj, gb.Model):
        return [float(obj.log_evidence(gb.Obs(X, Y, noise=0.1)))]
    if hasattr(obj, "transform"):
        return obj.transform([0.5, 0.2]).tolist()
    if isinstance(obj, gb.Laplace):
        return obj.cov.tolist()
    prediction = obj.predict([0.4, 2.0])
    return [prediction.mean.tolist(), prediction.std.tolist()]


def samples():
    data, key = gb.Obs(X, Y), jax.random.key(0)
    slopes = gb.Obs(
        X[:3], np.cos(X[:3]), op=ops.identity - 0.5 * ops.partial(0), noise=gb.Noise(0.2, 2.0)
    )
    lengthscale = gb.Bounded(1.0, 0.1, 9.0, priors.Gamma(2.0), name="reach")
    kernel = (
        kernels.Matern52(lengthscale) * kernels.Periodic(period=gb.Fixed(3.0)) + kernels.Linear()
    )
    fit = gb.fit(gb.GP(kernels.RBF()), data)
    return {
        "model": gb.GP(kernel, mean=bases.Legendre(1)),
        "posterior": gb.GP(kernel, mean=bases.Legendre(1)).condition([data, slopes]),
        "fit": fit,
        "laplace": gb.laplace(fit),
        "batch": gb.fit_batch(fit.model, [data, gb.Obs(X[2:], Y[2:])]),
        "sparse": gb.fit(gb.FITC(kernels.RBF(), 5), data),
        "least-squares": gb.least_squares(bases.BSpline(4), data),
        "projection": gb.project(bases.Fourier(2), lambda x: np.exp(np.sin(x[0])), noise=0.1),
        "network": nested.Network([3], key=key).condition(data),
        "neural-basis": gb.LinearModel(nested.NeuralBasis([3], rank=1, key=key)).condition(data),
        "fields": gb.GP(kernels.Gibbs(nested.LatentField(inducing=4))).condition(data),
        "deep": nested.DeepGP(2, 4).condition(data),
        "autoencoder": nested.autoencoder(np.c_[X, Y], 1, key=key, widths=[3], steps=50),
        "kernel-pca": nested.kernel_pca(kernels.RBF(), np.c_[X, Y], 2),
    }


if __name__ == "__main__":
    for name, obj in samples().items():
        path = Path(__file__).with_name(f"v{VERSION}-{name}.npz")
        if not path.exists():
            gb.save(path, obj)
            path.with_suffix(".json").write_text(json.dumps(answer(obj)) + "\n")
