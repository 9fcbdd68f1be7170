"""Textbook formulas in NumPy and SciPy, which share no code with gpbasis."""

import numpy as np
import scipy.linalg
import scipy.special

MATERN_NU = {"Matern12": 0.5, "Matern32": 1.5, "Matern52": 2.5, "Matern72": 3.5}


def kernel_matrix(name, X, X2, amplitude=1.0, lengthscale=1.0, **other):
    difference = X[:, None] - X2[None]
    r = np.linalg.norm(difference / lengthscale, axis=-1)
    if name in MATERN_NU:
        nu = MATERN_NU[name]
        s = np.sqrt(2 * nu) * np.where(r == 0, 1, r)
        bessel = 2 ** (1 - nu) / scipy.special.gamma(nu) * s**nu * scipy.special.kv(nu, s)
        shape = np.where(r == 0, 1, bessel)
    elif name == "RBF":
        shape = np.exp(-(r**2) / 2)
    elif name == "RationalQuadratic":
        shape = (1 + r**2 / (2 * other["alpha"])) ** -other["alpha"]
    elif name == "Periodic":
        sines = np.sin(np.pi * difference / other["period"]) / lengthscale
        shape = np.exp(-2 * np.sum(sines**2, axis=-1))
    elif name == "Linear":
        shape = (X / lengthscale) @ (X2 / lengthscale).T
    elif name == "Polynomial":
        shape = (other["offset"] + (X / lengthscale) @ (X2 / lengthscale).T) ** 2
    else:
        assert name == "Constant"
        shape = np.ones_like(r)
    return amplitude**2 * shape


def log_evidence(covariance, residual):
    factor = scipy.linalg.cholesky(covariance, lower=True)
    whitened = scipy.linalg.solve_triangular(factor, residual, lower=True)
    return (
        -np.log(np.diag(factor)).sum()
        - (whitened @ whitened + len(residual) * np.log(2 * np.pi)) / 2
    )


def posterior(covariance, cross, prior, residual):
    """The mean and covariance at queries whose covariance with the data is `cross`."""
    gain = np.linalg.solve(covariance, cross.T).T
    return gain @ residual, prior - gain @ cross.T


def gradient(function, point, step=1e-3):
    """Fourth-order central differences."""

    def along(direction):
        f = {k: function(point + k * step * direction) for k in (-2, -1, 1, 2)}
        return (8 * (f[1] - f[-1]) - (f[2] - f[-2])) / (12 * step)

    return np.array([along(direction) for direction in np.eye(len(point))])


def wiggle(n=60, noise=0.05, seed=0):
    """Noisy points of sin 2u + ½ cos u on [0, 5], a test grid, and the truth on it."""
    random = np.random.default_rng(seed)
    u, grid = np.sort(random.uniform(0, 5, n)), np.linspace(0.1, 4.9, 50)
    y, truth = (np.sin(2 * v) + np.cos(v) / 2 for v in (u, grid))
    return u, y + noise * random.normal(size=n), grid, truth


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))
