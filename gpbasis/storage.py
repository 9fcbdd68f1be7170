"""`save` and `load`."""

import dataclasses
import inspect
import operator
import os
from typing import Any

import equinox as eqx
import jax
import numpy as np

from gpbasis.bases.base import Basis
from gpbasis.bases.functions import as_basis
from gpbasis.core import archives
from gpbasis.core.encoding import (
    Decoder,
    Encoder,
    MissingPartError,
    built_in_classes,
    field_names,
    is_ours,
    name_of,
)
from gpbasis.core.precision import Resident
from gpbasis.data.dataset import Dataset
from gpbasis.data.observations import Obs
from gpbasis.inference.batch.fits import FailedFit, Fits
from gpbasis.inference.error_bars import Laplace
from gpbasis.kernels.base import Kernel
from gpbasis.models.base import Model
from gpbasis.models.posterior import Posterior
from gpbasis.nested.principal_components import KernelPCA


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
    _require_savable(obj)
    encoder = _survey(obj)
    encoder.forget_arrays()
    anchors = {path: name_of(type(part)) for path, part in _anchors(encoder).items()}
    content = {"object": encoder(obj, "object"), "outline": anchors}
    if not all(is_ours(type(part)) for part in encoder.objects.values()):
        content["answers"] = encoder(_answers(obj), "answers")
    archives.write(path, content, encoder.arrays)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote. Nothing in the file is run, and every number comes from it.

    Args:
        like: Supplies the classes and functions of your own that a file only names. It is the
            model or basis, fitted or not, or `(model, data)` if the data hold some too, or an
            object like the saved one. If it differs from the saved model, that is an error.
    """
    content, arrays = archives.read(path)
    try:
        own = Encoder() if like is None else _survey(_as_like(like, content["outline"]))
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
    if "answers" in content:
        _require_same_answers(path, Decoder(arrays, {})(content["answers"]), _answers(obj))
    return obj


def _require_savable(obj: Any) -> None:
    """A file would only name anything else, and its contents would be lost."""
    for part in jax.tree.leaves(obj, is_leaf=lambda node: type(node) not in (list, tuple, dict)):
        is_plain = part is None or isinstance(part, bool | int | float | str) or eqx.is_array(part)
        if not (is_plain or isinstance(part, eqx.Module) or is_ours(type(part))):
            raise TypeError(
                f"A {type(part).__name__} cannot be saved. save takes gpbasis's objects, equinox "
                "modules, arrays, numbers and text, alone or in lists and dicts."
            )


def _survey(obj: Any) -> Encoder:
    """An encoder that has seen the model and data first, so that paths start from those."""
    model, blocks = getattr(obj, "_for_storage", lambda: (obj, []))()
    if isinstance(obj, tuple | list) and len(obj) == 2 and _is_data(obj[1]):
        model, blocks = obj[0], list(Dataset.blocks_of(obj[1]))
    encoder = Encoder()
    encoder(model, "model")
    encoder(blocks, "data")
    return encoder


def _is_data(obj: Any) -> bool:
    return isinstance(obj[0] if isinstance(obj, list | tuple) and obj else obj, Obs)


def _as_like(like: Any, outline: dict[str, str]) -> Any:
    """`like`, with a bare basis put in the model that a direct method would have built."""
    first, *rest = like if isinstance(like, tuple | list) and like else (like,)
    is_basis = isinstance(first, Basis) or inspect.isfunction(first)
    if not is_basis or "model.basis" not in outline:
        return like
    model = object.__new__(built_in_classes()[outline["model"]])
    vars(model).update(dict.fromkeys(field_names(type(model))), basis=as_basis(first))
    return (model, *rest) if rest else model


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


def _answers(obj: Any) -> list[Any]:
    """A file cannot hold a user's code, but these few results show whether it has changed."""
    if isinstance(obj, KernelPCA):
        return [obj.transform(obj._points[:8])]
    if isinstance(obj, Fits):
        obj = next((fit for fit in obj if not isinstance(fit, FailedFit)), None)
    posterior = obj.fit.posterior if isinstance(obj, Laplace) else getattr(obj, "posterior", obj)
    if not isinstance(posterior, Posterior) or np.ndim(posterior.log_evidence):
        return []
    answers = []
    for block in posterior._dataset.blocks:
        seen = block._observed_points()
        sites = block._map_rows(operator.itemgetter(seen[:: -(-len(seen) // 8)]))._sites()
        is_alone = len(posterior._dataset.blocks) == 1 and sites.kind != "set"
        stated = callable(block.noise) and is_alone
        prediction = posterior.predict(sites.x, op=sites.op, noise=stated)
        answers.append(np.stack([prediction.mean - prediction.mean.mean(), prediction.std]))
        answers.append(prediction.mean)
    return answers


def _require_same_answers(path: Any, saved: list[Any], found: list[Any]) -> None:
    for before, now in zip(saved, found, strict=True):
        slack = np.finfo(before.dtype).eps ** (1 / 3) * np.abs(before).max()
        if before.shape != now.shape or not np.all(np.abs(now - before) <= slack):
            raise ValueError(
                f"Cannot load {path}: the classes or functions in like= compute something other "
                "than those it was saved with, so its predictions would change."
            )
