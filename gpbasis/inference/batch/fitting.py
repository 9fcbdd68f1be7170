"""`fit_batch`: one model, fitted to each of many data sets."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from gpbasis.core.arrays import name_rows
from gpbasis.core.precision import boundary, is_traced
from gpbasis.core.trees import resolve
from gpbasis.data.dataset import Dataset
from gpbasis.data.fields import Field
from gpbasis.data.labels import Labels
from gpbasis.data.padding import Lengths, padded
from gpbasis.inference.batch.checkpoints import Checkpoint, Fingerprint, optimizer_signature
from gpbasis.inference.batch.fits import Fits
from gpbasis.inference.batch.mapping import AXIS, Mapper
from gpbasis.inference.batch.members import as_members, buckets
from gpbasis.inference.batch.stacks import Stack, fit_members
from gpbasis.inference.engines import as_line
from gpbasis.inference.result import ConvergenceWarning
from gpbasis.inference.search import Settings
from gpbasis.models.base import Model, as_model, prepare

_LARGEST_CPU_GROUP = 1024
_STACKS_PER_GROUP = 16


def fit_batch(
    model: Model,
    datasets: Any,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Any = None,
    optimizer: Any = None,
    steps: int | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit the model to each data set, as `fit` would. A member that fails spoils no other.

    Args:
        datasets: A sequence of data sets of any sizes and units. Or stacked arrays, whose first
            axis is the member: `(x, y)`, or a dict that may add `noise`, `mask` and `op`.
        checkpoint: A folder that receives each finished group. The same call resumes from it.
        mesh: A `jax.sharding.Mesh` over whose devices the members are split. Under
            `jax.distributed`, every process makes the same call and gets the whole result.

    The other arguments are those of `fit`.

    >>> import gpbasis as gb
    >>> x = np.linspace(0, 6, 30)
    >>> y = np.outer([1, 10, 100], np.sin(x))
    >>> fits = fit_batch(gb.GP(gb.kernels.RBF()), {"x": x, "y": y, "noise": 0.01})
    >>> fits.predict(np.pi / 2).mean.round(1).tolist()
    [1.0, 10.0, 100.0]
    """
    settings = Settings.of(as_model(model), optimizer, steps, restarts, key)
    if is_traced(model, key):
        raise TypeError(
            "fit_batch runs outside jit, grad and vmap. Inside, use jax.vmap of gb.fit."
        )
    members, mesh = as_members(datasets), None if mesh is None else as_line(mesh, AXIS)
    if not len(members):
        raise ValueError("datasets is empty.")

    orders: dict[frozenset[str], Labels] = {}

    def member(index: int) -> Dataset:
        """Its columns are in the order of the first member that had the same ones."""
        dataset = prepare(model, members[index])
        return dataset.in_order(
            orders.setdefault(frozenset(dataset.x_labels.names), dataset.x_labels)
        )

    errors: dict[int, str] = {}
    fingerprint = None if checkpoint is None else Fingerprint()
    plan = list(buckets(_valid_members(member, len(members), errors, fingerprint)))
    if not plan:
        raise ValueError(f"No member of the batch is valid. The first: {errors[0]}")
    stacks, folder = [], None
    if fingerprint is not None:
        folder = Checkpoint(checkpoint, model, member, mesh is not None and mesh.is_multi_process)
        stacks, failed = folder.resume(
            _job(model, fingerprint, member(plan[0].members[0]), settings)
        )
        errors |= failed
    done = np.concatenate([np.array(list(errors), int), *(found.members for found in stacks)])

    def fit_some(lengths: Lengths, mapper: Mapper, indices: np.ndarray) -> tuple[list[Stack], dict]:
        return fit_members(
            {i: (model, member(i)) for i in indices.tolist()}, lengths, settings, mapper
        )

    bar = tqdm(
        desc="fit_batch",
        unit=" fits",
        total=len(members),
        initial=len(np.unique(done)),
        delay=3 if progress is None else 0,
        disable=progress is False,
        leave=False,
    )
    with bar:
        for lengths, indices in plan:
            mapper = Mapper.for_rows(padded(member(indices[0]), lengths).size, mesh)
            for group in _groups(np.setdiff1d(indices, done), mapper):
                found, failed = [], {}
                for some, causes in _side_by_side(
                    functools.partial(fit_some, lengths, mapper), group, mapper, bar
                ):
                    found += some
                    failed |= causes
                if folder is not None:
                    folder.write(group, found, failed)
                stacks += found
                errors |= failed

    fits = Fits(len(members), stacks, dict(sorted(errors.items())))
    if not fits.converged.all():
        which = name_rows(~fits.converged).replace("row", "member")
        causes = f" fits.errors says why {len(errors)} have no fit." if errors else ""
        warnings.warn(f"Not converged: {which}.{causes}", ConvergenceWarning, stacklevel=2)
    return fits


def _valid_members(
    member: Any, count: int, errors: dict[int, str], fingerprint: Fingerprint | None
) -> Iterator[tuple[int, Dataset]]:
    """Each member that the model can take. The others go into `errors`."""
    for index in range(count):
        try:
            dataset = member(index)
            if any(callable(b.noise) and not isinstance(b.noise, Field) for b in dataset.blocks):
                _try_noise(dataset)
        except (ValueError, TypeError, MemoryError) as error:
            errors[index] = str(error)
            continue
        if fingerprint is not None:
            fingerprint.add_member(index, count, dataset)
        yield index, dataset


@boundary
def _try_noise(dataset: Dataset) -> None:
    """A function that fails once it is compiled would take the whole stack with it."""
    blocks = [block for block in dataset.blocks if callable(block.noise)]
    own = Dataset([block for block in blocks if not isinstance(block.noise, Field)])
    jax.eval_shape(lambda own: resolve(own, own.dtype).noise_variance(), own)


def _job(model: Model, data: Fingerprint, first: Dataset, settings: Settings) -> dict[str, Any]:
    """What makes a job this one, keyed by how a refusal names a difference."""
    of_model, evidence = Fingerprint().add(model), []
    for dataset in data.with_own_code.values() or [first] * of_model.has_own_code:
        with contextlib.suppress(ValueError):
            evidence.append(float(model.log_evidence(dataset.as_given(dataset.blocks))))
    return {
        "other data": data.text(),
        "another model": of_model.text(),
        "other settings": Fingerprint()
        .add((settings.steps, settings.restarts, settings.key))
        .text(),
        "other settings: another optimizer": optimizer_signature(settings),
        "another model or other data: a function of your own differs": evidence,
    }


def _pieces(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def _groups(indices: np.ndarray, mapper: Mapper) -> list[np.ndarray]:
    """The members that are saved together."""
    on_cpu = min(_STACKS_PER_GROUP * mapper.width, _LARGEST_CPU_GROUP)
    return _pieces(indices, on_cpu if mapper.in_turn else mapper.width)


def _side_by_side(function: Any, group: np.ndarray, mapper: Mapper, bar: Any) -> list[Any]:
    """`function` on each stack's worth of members. Small problems each take one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares_cores = mapper.in_turn and mapper.mesh is None and mapper.width > 1
    workers = min(cores or 1, len(group)) if shares_cores else 1

    def counted(indices: np.ndarray) -> Any:
        result = function(indices)
        bar.update(len(indices))
        return result

    pieces = _pieces(group, min(mapper.width, -(-len(group) // workers)))
    if workers == 1:
        return list(map(counted, pieces))
    # SciPy loads its BLAS on first use, and the limit reaches only what is loaded.
    importlib.import_module("scipy.linalg")
    with threadpoolctl.threadpool_limits(1, "blas"), ThreadPoolExecutor(workers) as pool:
        return list(pool.map(counted, pieces))
