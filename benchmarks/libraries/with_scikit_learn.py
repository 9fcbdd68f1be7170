import functools
import operator
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
from cases import Case, held_out_density, optimise, standardised
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import BayesianRidge

from libraries import Call

warnings.simplefilter("ignore")

KERNELS = {
    "RBF": kernels.RBF,
    "Matern32": functools.partial(kernels.Matern, nu=1.5),
    "Matern52": functools.partial(kernels.Matern, nu=2.5),
}


def _kernel(case: Case) -> kernels.Kernel:
    terms = [
        functools.reduce(
            operator.mul,
            (KERNELS[name](case.lengthscale(i, j)) for j, name in enumerate(term)),
            kernels.ConstantKernel(case.amplitude**2),
        )
        for i, term in enumerate(case.terms)
    ]
    return functools.reduce(operator.add, terms)


def evidence(case: Case) -> Call:
    kernel = _kernel(case) + kernels.WhiteKernel(case.noise**2)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(*case.xy)
    powers = np.hstack(
        [[1 if "length_scale" in h.name else 2] * h.n_elements for h in kernel.hyperparameters]
    )

    def call() -> tuple:
        value, gradient = model.log_marginal_likelihood(kernel.theta, eval_gradient=True)
        return value, np.sort(gradient * powers)

    return call


def _conditioned(case: Case) -> GaussianProcessRegressor:
    return GaussianProcessRegressor(_kernel(case), alpha=case.noise**2, optimizer=None).fit(
        *case.xy
    )


def condition(case: Case) -> Call:
    return lambda: (_conditioned(case).log_marginal_likelihood_value_,)


def covariance(case: Case) -> Call:
    model = _conditioned(case)
    return lambda: (model.predict(case.query_points, return_cov=True)[1][0],)


def sample(case: Case) -> Call:
    model = _conditioned(case)
    return lambda: (model.sample_y(case.query_points, 100).T.shape,)


def update(case: Case) -> Call:
    model, (x, y), new = _conditioned(case), case.xy, case.query_points

    def call() -> tuple:
        mean, sd = model.fit(np.r_[x, new], np.r_[y, new[:, 0]]).predict(new, return_std=True)
        return mean, sd**2

    return call


def point_by_point(case: Case) -> Call:
    model = _conditioned(case)

    def call() -> tuple:
        mean, sd = np.hstack([model.predict(x[None], return_std=True) for x in case.query_points])
        return mean, sd**2

    return call


def save(case: Case) -> Call:
    model, folder = _conditioned(case), tempfile.TemporaryDirectory()
    return lambda: (Path(folder.name, "fit").write_bytes(pickle.dumps(model)) > 0,)


def load(case: Case) -> Call:
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "fit").write_bytes(pickle.dumps(_conditioned(case)))
    return lambda: (
        pickle.loads(Path(folder.name, "fit").read_bytes()).log_marginal_likelihood_value_,
    )


def _default(inputs: int, **options: bool) -> GaussianProcessRegressor:
    kernel = 1.0 * KERNELS["Matern52"](np.ones(inputs)) + kernels.WhiteKernel()
    return GaussianProcessRegressor(kernel, **options)


def optimisation(case: Case) -> Call:
    def predict(x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> tuple:
        return _default(case.d, normalize_y=True).fit(x, y).predict(queries, return_std=True)

    return lambda: (optimise(case, predict),)


def batch_fit(case: Case) -> Call:
    return lambda: (np.mean([fit(x, y)()[0] for x, y in case.ragged]),)


def kernel_pca(case: Case) -> Call:
    model = KernelPCA(case.size, kernel="rbf", gamma=0.5, eigen_solver="arpack")
    return lambda: (np.abs(model.fit_transform(case.xy[0])),)


def transform(case: Case) -> Call:
    model = KernelPCA(case.size, kernel="rbf", gamma=0.5).fit(case.xy[0])
    return lambda: (np.abs(model.transform(case.query_points)),)


def ridge_fit(case: Case) -> Call:
    return lambda: (np.round(BayesianRidge().fit(*case.xy).alpha_ ** -0.5, 3),)


def predict(case: Case) -> Call:
    model = _conditioned(case)
    chunks = np.array_split(case.query_points, 50)

    def call() -> tuple:
        mean, sd = np.hstack([model.predict(chunk, return_std=True) for chunk in chunks])
        return mean, sd**2

    return call


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    x, y, shift = standardised(x, y)
    return lambda: (_default(x.shape[1]).fit(x, y).log_marginal_likelihood_value_ + shift,)


def held_out(splits: list) -> Call:
    def predict(x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> tuple:
        return _default(x.shape[1]).fit(x, y).predict(queries, return_std=True)

    return lambda: (held_out_density(splits, predict),)
