"""The leading eigenpairs of a large symmetric matrix, in few passes over it."""

from collections.abc import Callable

import numpy as np


def leading_eigenpairs(
    times: Callable[[np.ndarray], np.ndarray], size: int, count: int, dtype: np.dtype, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues, falling, and their vectors, by block Lanczos.

    `times` multiplies the matrix with columns, to within `noise`. ARPACK would read the matrix once
    for each vector, where this reads it once for each block.
    """
    random, width = np.random.default_rng(0), min(size, count + 10)
    basis = images = np.zeros((size, 0), dtype)
    fresh = random.normal(size=(size, width)).astype(dtype)
    while True:
        # The second round repairs columns that the first had to make out of rounding errors.
        for _ in range(2):
            fresh = np.linalg.qr(fresh - basis @ (basis.T @ fresh))[0]
        if basis.shape[1] + 2 * width > size:
            basis, images, fresh = basis[:, :0], images[:, :0], np.eye(size, dtype=dtype)
        basis, images = np.c_[basis, fresh], np.c_[images, times(fresh)]
        values, rotation = np.linalg.eigh(basis.T @ images)
        values, rotation = values[: -count - 1 : -1], rotation[:, : -count - 1 : -1]
        vectors = basis @ rotation
        residuals = np.linalg.norm(images @ rotation - vectors * values, axis=0)
        tolerance = noise + np.finfo(dtype).eps ** 0.65 * values
        if basis.shape[1] == size or np.all(residuals <= tolerance):
            return values, vectors
        fresh = images[:, -width:] + noise * random.normal(size=(size, width)).astype(dtype) / size
