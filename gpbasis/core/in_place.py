"""SciPy's BLAS and LAPACK on the buffers of a compiled program. Each overwrites its first operand.

A row-major buffer is its transpose to Fortran, so every lower triangle here is passed as an upper.
"""

from typing import Any

import numpy as np
import scipy


def _fortran(buffer: Any) -> np.ndarray:
    return np.asarray(buffer).T


def _each(buffer: Any) -> np.ndarray:
    """The matrices of a stack, or the one, as `_fortran` gives them."""
    matrices = np.asarray(buffer)
    return matrices.reshape(-1, *matrices.shape[-2:]).mT


def _lapack(name: str, array: np.ndarray) -> Any:
    return scipy.linalg.get_lapack_funcs(name, (array,))


def _blas(name: str, array: np.ndarray) -> Any:
    return scipy.linalg.get_blas_funcs(name, (array,))


def cholesky(_context: Any, result: Any, _matrix: Any) -> None:
    potrf = _lapack("potrf", uppers := _each(result))
    for upper in uppers:
        if potrf(upper, overwrite_a=True, clean=False)[1]:
            np.fill_diagonal(upper, np.nan)


def inverse(_context: Any, result: Any, _factor: Any, _after: Any) -> None:
    potri = _lapack("potri", uppers := _each(result))
    for upper in uppers:
        potri(upper, overwrite_c=True)


def triangular_inverse(_context: Any, result: Any, _factor: Any) -> None:
    upper = _fortran(result)
    _lapack("trtri", upper)(upper, overwrite_c=True)


def whiten(_context: Any, result: Any, _matrix: Any, factor: Any) -> None:
    upper = _fortran(result)
    _lapack("sygst", upper)(upper, _fortran(factor), overwrite_a=True)


def less_gram(_context: Any, result: Any, _matrix: Any, rows: Any) -> None:
    upper = _fortran(result)
    _blas("syrk", upper)(-1.0, _fortran(rows), 1.0, upper, overwrite_c=True)


def solve(transpose: bool, _context: Any, result: Any, _right: Any, factor: Any) -> None:
    right, upper = _fortran(result), _fortran(factor)
    if right.size == len(upper):
        _blas("trsv", upper)(upper, right.reshape(-1), trans=not transpose, overwrite_x=True)
    else:
        _blas("trsm", upper)(1.0, upper, right, side=1, trans_a=transpose, overwrite_b=True)
