"""A folder that holds a batch's finished groups, and knows which job they belong to."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.tree_util import Partial

from gpbasis.core import archives
from gpbasis.core.encoding import Decoder, Encoder
from gpbasis.data.dataset import Dataset
from gpbasis.inference.batch.stacks import Stack
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.lbfgs import LBFGS
from gpbasis.inference.search import Settings
from gpbasis.models.base import Model


class Fingerprint(Encoder):
    """A hash of everything that `add` has seen, but for the code of a user's functions."""

    def __init__(self) -> None:
        super().__init__()
        self._hash, self.has_own_code = hashlib.sha256(), False
        # The first member to hold each set of a user's functions.
        self.with_own_code: dict[Any, Dataset] = {}

    def add(self, obj: Any) -> "Fingerprint":
        self._hash.update(json.dumps(self(obj, "")).encode())
        return self

    def add_member(self, index: int, count: int, dataset: Dataset) -> None:
        self.has_own_code = False
        if self.add((index, count, dataset.blocks)).has_own_code:
            functions = jax.tree.structure([(b.noise, b.op) for b in dataset.blocks])
            self.with_own_code.setdefault(functions, dataset)

    def text(self) -> str:
        return self._hash.hexdigest()

    def _plain_array(self, array: Any) -> Any:
        self._hash.update(np.asarray(array).tobytes())
        return [array.dtype.name, array.shape]

    def _foreign(self, node: Any, path: str) -> dict[str, Any]:
        self.has_own_code = True
        return super()._foreign(node, path) | {"at": None}


def _rosenbrock(z: Any, _key: Any) -> Any:
    return 100 * (z[1] - z[0] ** 2) ** 2 + (1 - z[0]) ** 2


def optimizer_signature(settings: Settings) -> list[float]:
    """An optax optimiser is a pair of closures, so it is known by its steps on a small problem."""
    if settings.optimizer is LBFGS:
        return []
    with jax.enable_x64(True):
        descent = Descent.at(jnp.array([-1.0, 2.0]), settings.optimizer, None, 1)
        end = advance(Partial(_rosenbrock), descent, min(settings.steps, 200), settings.optimizer)
        return np.nan_to_num(np.append(end.z, end.step)).tolist()


class Checkpoint:
    def __init__(
        self, folder: Any, model: Model, member: Callable[[int], Dataset], together: bool
    ) -> None:
        self._folder, self._model, self._member = Path(folder).expanduser(), model, member
        # Processes that work together all hold every result, and the first one writes.
        self._together, self._writes = together, not together or jax.process_index() == 0

    def resume(self, job: dict[str, Any]) -> tuple[list[Stack], dict[int, str]]:
        """What is finished. `job` has a hash, or some numbers, for each thing that defines it."""
        description, groups = self._folder / "job.npz", sorted(self._folder.glob("group-*.npz"))
        if is_started := description.exists():
            self._require_same(archives.read(description)[0], job)
        elif groups:
            raise ValueError(f"{self._folder} has groups but no job.npz, so their job is unknown.")
        if self._together:
            multihost_utils.assert_equal(
                np.array([is_started, len(groups)]), "All processes must see one checkpoint folder."
            )
        if self._writes and not is_started:
            self._folder.mkdir(parents=True, exist_ok=True)
            archives.write(description, job, {})
        stacks, errors = [], {}
        for path in groups:
            try:
                content, arrays = archives.read(path)
            except ValueError as error:
                raise ValueError(f"{error}. Delete it to fit its members again.") from error
            found, failed = Decoder(arrays, self._encoder(content["first"]).objects)(
                content["object"]
            )
            stacks += found
            errors |= failed
        return stacks, errors

    def write(self, members: np.ndarray, stacks: list[Stack], errors: dict[int, str]) -> None:
        if self._writes:
            first = [int(stack.members[0]) for stack in stacks]
            encoder = self._encoder(first)
            content = {"first": first, "object": encoder((stacks, errors), "object")}
            archives.write(self._folder / f"group-{members[0]:09}.npz", content, encoder.arrays)

    def _encoder(self, members: list[int]) -> Encoder:
        """One that has seen the user's own classes and functions, which a file can only name."""
        encoder = Encoder()
        encoder((self._model, [self._member(index).blocks for index in members]), "given")
        encoder.forget_arrays()
        return encoder

    def _require_same(self, saved: dict[str, Any], job: dict[str, Any]) -> None:
        for name, ours in job.items():
            theirs: Any = saved.get(name)
            is_numbers = isinstance(ours, list) and np.shape(ours) == np.shape(theirs)
            if not (
                np.allclose(ours, np.array(theirs), rtol=1e-6, atol=0)
                if is_numbers
                else ours == theirs
            ):
                raise ValueError(
                    f"The checkpoint in {self._folder} is from a job with {name}. Use another "
                    "folder, or delete this one to start again."
                )
