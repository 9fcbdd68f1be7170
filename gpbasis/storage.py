"""`save` and `load`."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from gpbasis.bases.base import Basis
from gpbasis.core import archives
from gpbasis.core.encoding import Decoder, Encoder, MissingPartError, name_of
from gpbasis.core.precision import Resident
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.kernels.base import Kernel
from gpbasis.models.base import Model
from gpbasis.models.posterior import Posterior


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a model, posterior or fit, with its data, to one file. The write is atomic.

    >>> import tempfile
    >>> import gpbasis as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/model.npz", gb.GP(gb.kernels.RBF(2.0, 3.0)))
    ...     load(f"{folder}/model.npz")
    GP(kernel=RBF(lengthscale=Positive(2), amplitude=Positive(3)))
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the object, but got {path!r:.80}.")
    encoder = _survey(obj)
    encoder.forget_arrays()
    anchors = {path: name_of(type(part)) for path, part in _anchors(encoder).items()}
    archives.write(path, {"object": encoder(obj, "object"), "outline": anchors}, encoder.arrays)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote. Nothing in the file is run, and every number comes from it.

    Args:
        like: Supplies the classes and functions of your own that a file only names. It is the
            model, fitted or not, or `(model, data)` if the data hold some too, or an object like
            the saved one. If it differs in structure from the saved model, that is an error.
    """
    content, arrays = archives.read(path)
    own = Encoder() if like is None else _survey(like)
    try:
        if like is not None:
            _require_outline(content["outline"], _anchors(own))
        obj = Decoder(arrays, own.objects)(content["object"])
        if like is not None:
            _require_same_options(_anchors(_survey(obj)), _anchors(own))
        obj = _onto_device(obj)
    except MissingPartError as error:
        advice = "Pass like=model, or like=(model, data), built as the saved one was"
        raise ValueError(f"Cannot load {path}: {error}. {advice}.") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    if any(not type(part).__module__.startswith("gpbasis.") for part in own.objects.values()):
        _require_same_evidence(path, getattr(obj, "posterior", obj))
    return obj


def _model_and_data(obj: Any) -> tuple[Any, list[Obs]]:
    if isinstance(obj, tuple | list) and len(obj) == 2 and isinstance(obj[0], Model):
        return obj[0], list(Dataset.blocks_of(obj[1]))
    return getattr(obj, "_for_storage", lambda: (obj, []))()


def _survey(obj: Any) -> Encoder:
    """An encoder that has seen the model and data first, so that paths start from those."""
    encoder, (model, blocks) = Encoder(), _model_and_data(obj)
    encoder(model, "model")
    encoder(blocks, "data")
    return encoder


def _anchors(encoder: Encoder) -> dict[str, Any]:
    """The parts that give a model its structure, which a fit neither adds nor removes."""
    parts = encoder.objects.items()
    return {
        p: o for p, o in parts if p.startswith("model") and isinstance(o, Model | Kernel | Basis)
    }


def _require_outline(saved: dict[str, str], given: dict[str, Any]) -> None:
    for path in {**saved, **given}:
        theirs = name_of(type(given[path])) if path in given else "nothing"
        if (ours := saved.get(path, "nothing")) != theirs:
            raise MissingPartError(f"it has {ours} at {path}, where like= has {theirs}")


def _require_same_options(loaded: dict[str, Any], given: dict[str, Any]) -> None:
    for path, part in loaded.items():
        for field in dataclasses.fields(part):
            ours, theirs = getattr(part, field.name), getattr(given[path], field.name)
            is_option = field.metadata.get("static") and field.repr
            if is_option and isinstance(ours, int | str | tuple | None) and ours != theirs:
                raise MissingPartError(
                    f"it has {field.name}={ours!r} at {path}, where like= has {theirs!r}"
                )


def _onto_device(obj: Any) -> Any:
    def place(node: Any) -> Any:
        return jax.device_put(node) if isinstance(node, Resident) else node

    with jax.enable_x64(True):
        return jax.tree.map(place, obj, is_leaf=lambda node: isinstance(node, Resident))


def _require_same_evidence(path: Any, posterior: Any) -> None:
    """A file cannot hold a user's code, but its evidence shows whether that code has changed."""
    if not isinstance(posterior, Posterior) or np.ndim(saved := posterior.log_evidence):
        return
    if np.isfinite(saved):
        found = posterior.model.log_evidence(posterior.data)
        slack = np.finfo(posterior.dtype).eps ** 0.25 * (posterior._dataset.size + abs(saved))
        if not abs(found - saved) <= slack * (1e3 if np.any(posterior.jitter) else 1):
            raise ValueError(
                f"Cannot load {path}: the classes or functions in like= compute something other "
                f"than those it was saved with. Its log evidence was {saved:g}, and is {found:g}."
            )
