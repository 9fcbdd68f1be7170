"""The jobs that are timed, and their data. Every library's environment imports this file."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

# Set by run.py.
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
DTYPE = np.dtype(os.environ.get("BENCHMARK_DTYPE", "float64"))

DEEP_STEPS = 500
FIT_STEPS = 20

# A kernel is a sum of products of ARD kernels. The first factor of a term carries its amplitude.
MATERN = (("Matern52",),)
RBF = (("RBF",),)
SUM_OF_PRODUCTS = (("RBF", "Matern52"), ("RBF", "Matern32"))


@dataclass(frozen=True)
class Case:
    """`job` names the function, in each file of `libraries/`, that sets this case up."""

    job: str
    label: str
    # The ratio to reach. Without one, the peers are not run.
    target: float | None
    n: int = 0
    d: int = 8
    terms: tuple[tuple[str, ...], ...] = MATERN
    queries: int = 0
    # The number of terms of a basis, or of pseudo-inputs.
    size: int = 0
    # A UCI set to read, in place of synthetic data.
    source: str | None = None
    # The ratio to reach on the first call of a process, if there is one.
    first_call_target: float | None = None

    model: str = "GP"
    members: int = 0
    # The mode that is compared with the peers. A job that has both is timed in the other too.
    under_jit: bool = False
    # Where no peer does the job: the least arithmetic, or the least bytes to move.
    flops: float = 0
    bytes: float = 0

    amplitude = 1.2
    noise = 0.15

    def lengthscale(self, term: int, factor: int) -> np.ndarray:
        return np.linspace(0.3, 0.5, self.d) * np.sqrt(self.d) * (1 + term + factor / 2)

    @cached_property
    def xy(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(self.n + self.d)
        x = random.uniform(size=(self.n, self.d))
        y = np.sin(4 * x.sum(axis=1) / np.sqrt(self.d)) + 0.1 * random.normal(size=self.n)
        return x.astype(DTYPE), y.astype(DTYPE)

    @cached_property
    def stacked(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(4)
        x = random.uniform(size=(self.members, self.n, self.d))
        phases = 4 * x.sum(axis=2) / np.sqrt(self.d) + np.arange(self.members)[:, None]
        return x.astype(DTYPE), (np.sin(phases) + 0.1 * random.normal(size=phases.shape)).astype(
            DTYPE
        )

    @cached_property
    def ragged(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Members of 30 to n points."""
        sizes = np.random.default_rng(5).integers(30, self.n + 1, self.members)
        return [(x[:n], y[:n]) for x, y, n in zip(*self.stacked, sizes, strict=True)]

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """One input, sorted as SciPy's splines need it."""
        x, y = self.xy
        order = np.argsort(x[:, 0])
        return x[order, 0], y[order]

    @cached_property
    def with_gradients(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, y = self.xy
        slope = 4 / np.sqrt(self.d) * np.cos(4 * x.sum(axis=1) / np.sqrt(self.d))
        errors = 0.1 * np.random.default_rng(2).normal(size=x.shape)
        return x, y, (slope[:, None] + errors).astype(DTYPE)

    @cached_property
    def inducing(self) -> np.ndarray:
        return np.random.default_rng(3).uniform(size=(self.size, self.d)).astype(DTYPE)

    @cached_property
    def query_points(self) -> np.ndarray:
        return np.random.default_rng(1).uniform(size=(self.queries, self.d)).astype(DTYPE)

    def read(self, folder: Path) -> tuple:
        """The training rows of split 0, or for `held_out` a list of all splits with their tests."""
        table = np.loadtxt(folder / f"uci_{self.source}.csv", DTYPE, delimiter=",", skiprows=1)
        tests = np.load(folder / "uci_test_indices.npz")[self.source]
        parts = ((np.delete(table, test, axis=0), table[test]) for test in tests)
        splits = [(a[:, :-1], a[:, -1], b[:, :-1], b[:, -1]) for a, b in parts]
        return (splits,) if self.job == "held_out" else splits[0][:2]


def held_out_density(splits: list, predict: Callable) -> float:
    """A peer's mean test log density. `predict(x, y, queries)` sees standardised data."""
    densities = []
    for x, y, queries, targets in splits:
        mean, sd = predict(*standardised(x, y)[:2], (queries - x.mean(0)) / x.std(0))
        errors = ((targets - y.mean()) / y.std() - mean) / sd
        densities.append(np.mean(-(errors**2) / 2 - np.log(sd * y.std() * np.sqrt(2 * np.pi))))
    return float(np.mean(densities))


def standardised(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """What peers need in order to fit, and the term that returns their evidence to y's units."""
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std(), -len(y) * np.log(y.std())


def branin(x: np.ndarray) -> np.ndarray:
    """What the Bayesian optimisation minimises, on the unit square."""
    u, v = 15 * x[:, 0] - 5, 15 * x[:, 1]
    return (v - 0.1292 * u**2 + 1.5915 * u - 6) ** 2 + 9.6021 * np.cos(u) + 10


def optimise(case: Case, predict: Callable) -> float:
    """100 steps of a lower confidence bound. `predict(x, y, queries)` gives mean and sd."""
    x, noise = case.xy[0], np.random.default_rng(6).normal(size=case.n + 100)
    for _ in range(100):
        mean, sd = predict(x, (branin(x) + noise[: len(x)]).astype(DTYPE), case.query_points)
        x = np.r_[x, case.query_points[[np.argmin(mean - 2 * sd)]]]
    return branin(x).min()


def _operations(n: int, d: int) -> list[Case]:
    """The exact posterior's verbs."""
    rows = [
        ("condition", "Condition", 0),
        ("covariance", "Covariance of 600 points", 600),
        ("sample", "100 draws at 600 points", 600),
        ("loo", "Leave-one-out", 0),
        ("update", "Update by one point, and predict", 1),
        ("point_by_point", "Predict 1,000 points, one at a time", 1000),
        ("save", "Save", 0),
        ("load", "Load", 0),
    ]
    return [Case(job, f"{what}, n = {n:,}, d = {d}", 2, n, d, queries=m) for job, what, m in rows]


def _other_model(model: str, n: int, size: int, width: int, copies: int = 1) -> list[Case]:
    """The verbs of a model that amounts to `width` features of each of `copies` of a row."""
    common = {"n": n, "d": 4, "size": size, "model": model}
    each, data = copies * width**2, 8 * (5 * n + width**2)
    rows = [
        ("condition", "condition", {"flops": n * each}),
        ("fit_steps", f"fit, up to {FIT_STEPS} steps", {"flops": 3 * n * each}),
        ("hessian", "laplace", {"flops": 3 * n * each}),
        ("predict", "predict 10⁴ points", {"queries": 10**4, "flops": 1e4 * each}),
        (
            "covariance",
            "covariance of 100 points",
            {"queries": 100, "flops": 100 * each + 1e4 * width},
        ),
        ("sample", "100 draws at 100 points", {"queries": 100, "flops": 100 * each + 2e4 * width}),
        ("loo", "leave-one-out", {"flops": n * each}),
        ("update", "update by one point", {"queries": 1, "flops": each, "bytes": data}),
        ("save", "save", {"bytes": data}),
        ("load", "load", {"bytes": data}),
    ]
    return [
        Case(job, f"{model}, n = {n:,}, size {size}: {what}", None, **common, **own)
        for job, what, own in rows
    ]


def _evidence(n: int, d: int, target: float | None, terms: tuple = MATERN) -> Case:
    kernel = ", sum of products" if terms is SUM_OF_PRODUCTS else ""
    label = f"Evidence + gradient, n = {n:,}, d = {d}{kernel}"
    flops = n**3 if n >= 2000 else 0
    return Case("evidence", label, target, n, d, terms, flops=flops, under_jit=True)


def _predict(n: int, d: int, terms: tuple = MATERN) -> Case:
    kernel = ", sum of products" if terms is SUM_OF_PRODUCTS else ""
    label = f"Predict 10⁵ points, n = {n:,}, d = {d}{kernel}"
    return Case("predict", label, 2, n, d, terms, queries=100_000)


def _gradients(terms: tuple, n: int, d: int, target: float | None) -> Case:
    label = f"Values + gradients, {terms[0][0]}, n = {n}, d = {d}"
    flops = 0 if target else (n * (1 + d)) ** 3
    return Case("gradients", label, target, n, d, terms, flops=flops, under_jit=True)


def _sparse(name: str, n: int, m: int, target: float | None) -> Case:
    label = f"{name} evidence + gradient, n = {n:,}, m = {m}"
    flops = 0 if target else 6 * n * m**2
    return Case(name.lower(), label, target, n, size=m, flops=flops, under_jit=True)


def _batch_evidence(count: int, n: int) -> Case:
    label = f"Evidence + gradient under `vmap`, {count:,} × {n} points"
    return Case("batch_evidence", label, 3, n, 3, members=count, under_jit=True)


SECTIONS = {
    "Exact GPs": [
        _evidence(200, 8, 2),
        _evidence(173, 1, 2),
        _evidence(211, 30, 2),
        _evidence(2000, 8, 3),
        _evidence(2111, 1, 3),
        _evidence(1873, 30, 3),
        _evidence(1951, 8, 3, SUM_OF_PRODUCTS),
        _evidence(4000, 8, 3),
        _evidence(8000, 8, None),
        Case("fit", "Whole fit, concrete (927 × 8)", 4, source="concrete", first_call_target=1.5),
        Case("fit", "Whole fit, yacht (277 × 6)", 2, source="yacht"),
        *(_gradients(RBF, n, d, 4) for n, d in [(500, 3), (200, 10)]),
        *(_gradients(MATERN, n, d, None) for n, d in [(500, 3), (200, 10)]),
        Case("optimisation", "Bayesian optimisation, 100 steps", 2, 5, 2, queries=1000),
        Case("hessian", "Laplace, n = 1,000, 10 parameters", 6, 1000),
        Case("hessian", "Laplace, n = 90, 4 parameters", 2, 90, 2),
    ],
    "Exact posteriors": [
        _predict(200, 8),
        _predict(1013, 1),
        _predict(1000, 8),
        _predict(777, 30),
        _predict(777, 8, SUM_OF_PRODUCTS),
        _predict(2000, 8),
        *_operations(87, 3),
        *_operations(1931, 5),
    ],
    "Sparse GPs": [
        *(
            _sparse(name, n, m, target)
            for name in ("FITC", "VFE")
            for n, m, target in [(500, 20, 2), (10_000, 200, 4), (40_000, 500, 4)]
        ),
        *(_sparse("FITC", n, 500, None) for n in (10**5, 10**6)),
        Case(
            "sparse_predict", "VFE, m = 300: predict 10⁵ points", 2, 3000, size=300, queries=10**5
        ),
    ],
    "Bases": [
        Case("series_fit", "Legendre least squares, n = 10⁶, 64 terms", 8, 10**6, 1, size=64),
        Case("series_fit", "Legendre least squares, n = 50, 6 terms", 2, 50, 1, size=6),
        Case("spline_fit", "Spline least squares, n = 10⁶, 1,003 terms", 2, 10**6, 1, size=1003),
        Case("spline_fit", "Spline least squares, n = 50, 7 terms", 2, 50, 1, size=7),
        Case("series_mean", "Legendre series at 10⁶ points, 64 terms", 2, 10**6, 1, size=64),
        Case("spline_mean", "Spline at 10⁶ sorted points, 1,003 terms", 2, 10**6, 1, size=1003),
        Case("spline_mean", "Spline at 10⁶ unsorted points", 2, 10**6, 1, size=1003, queries=10**6),
        Case("ridge_fit", "LinearModel fit, n = 20,000, d = 60", 2, 20_000, 60),
        Case("ridge_fit", "LinearModel fit, n = 300,000, d = 37", 2, 300_000, 37),
        Case("projection", "Project onto 200 Legendre terms", 2, 400, 1, size=200),
    ],
    "Batches": [
        *(_batch_evidence(count, n) for count, n in [(1000, 32), (256, 128), (517, 71)]),
        Case(
            "batch_fit",
            "1,000 whole fits of 30 to 100 points",
            10,
            100,
            3,
            members=1000,
            first_call_target=10,
        ),
    ],
    "Nested models": [
        Case("kernel_pca", "Kernel PCA, n = 5,000, 10 components", 2, 5000, size=10),
        Case("kernel_pca", "Kernel PCA, n = 310, 3 components", 2, 310, 5, size=3),
        Case(
            "transform",
            "Kernel PCA, n = 2,000: transform 10⁴ points",
            2,
            2000,
            size=10,
            queries=10**4,
        ),
        Case(
            "encode",
            "Autoencoder: transform 10⁵ points",
            None,
            500,
            size=2,
            queries=10**5,
            flops=5e8,
        ),
        Case(
            "deep_step",
            f"{DEEP_STEPS} deep GP steps, 2 layers, m = 100, 256 rows",
            2,
            7000,
            size=100,
        ),
    ],
    "The other models": [
        *_other_model("FITC", 230, 17, 17),
        *_other_model("FITC", 20_000, 150, 150),
        *_other_model("VFE", 230, 17, 17),
        *_other_model("VFE", 20_000, 150, 150),
        *_other_model("LinearModel", 230, 2, 15),
        *_other_model("LinearModel", 30_000, 6, 210),
        *_other_model("Network", 230, 5, 31),
        *_other_model("Network", 3000, 30, 181),
        *_other_model("DeepGP", 230, 12, 12, copies=32),
        *_other_model("DeepGP", 3000, 50, 50, copies=32),
    ],
    "Held-out density": [
        Case("held_out", f"All 20 splits of {name}", 2, source=name)
        for name in ("yacht", "energy", "concrete")
    ],
}
CASES = [case for section in SECTIONS.values() for case in section]
