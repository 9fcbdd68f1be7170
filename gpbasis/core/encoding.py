"""Objects as JSON and arrays, and back. Decoding imports nothing and calls no constructor."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from gpbasis.core.component import Component, hold_static, is_held, release
from gpbasis.core.precision import Resident, is_traced
from gpbasis.core.storable import STORABLE

_PLAIN = (type(None), bool, int, float, str)


def _subclasses(cls: type) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("gpbasis.")


def name_of(cls: type) -> str:
    """`kernels.RBF` for ours, so that a class can move within its folder. Else the bare name."""
    return f"{cls.__module__.split('.')[1]}.{cls.__name__}" if is_ours(cls) else cls.__name__


@functools.cache
def built_in_classes() -> dict[str, type]:
    found = (*_subclasses(Component), *_subclasses(Resident), *STORABLE)
    return {name_of(cls): cls for cls in found if is_ours(cls)}


def field_names(cls: Any) -> list[str]:
    return (
        list(cls._fields) if hasattr(cls, "_fields") else [f.name for f in dataclasses.fields(cls)]
    )


class Encoder:
    """Turns objects into JSON. It collects their arrays, and every other object by its path."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.objects: dict[str, Any] = {}
        self._built_in = set(built_in_classes().values())
        # A solution repeats the model's own classes and functions, and refers back to them.
        self._first_paths: dict[Any, str] = {}
        self._stored: dict[int, tuple[Any, str]] = {}

    def __call__(self, node: Any, path: str) -> Any:
        kind = type(node)
        if kind in _PLAIN:
            return node if kind is not float or np.isfinite(node) else {"float": repr(node)}
        if is_held(node):
            return {"held": self(release(node), path)}
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            return self._array(node)
        if isinstance(node, np.dtype):
            return {"dtype": node.name}
        if kind in (list, tuple):
            return {kind.__name__: [self(item, f"{path}[{i}]") for i, item in enumerate(node)]}
        if kind is dict:
            return {"dict": [[self(k, path), self(v, f"{path}[{k!r}]")] for k, v in node.items()]}
        self.objects[path] = node
        if kind in self._built_in:
            return {"class": name_of(kind), "fields": self._fields(node, path)}
        if is_ours(kind):
            raise TypeError(f"A {kind.__name__} cannot be saved.")
        return self._foreign(node, path)

    def _fields(self, node: Any, path: str) -> dict[str, Any]:
        names = field_names(type(node))
        return {name: self(getattr(node, name), f"{path}.{name}") for name in names}

    def _array(self, array: Any) -> dict[str, Any]:
        if is_traced(array):
            raise TypeError("save needs concrete values: call it outside jit, grad and vmap.")
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            kind = str(jax.random.key_impl(array))
            return {"key": self._array(jax.random.key_data(array)), "generator": kind}
        return self._plain_array(array)

    def forget_arrays(self) -> None:
        self.arrays, self._stored = {}, {}

    def _plain_array(self, array: Any) -> Any:
        if id(array) not in self._stored:
            self._stored[id(array)] = array, str(len(self.arrays))
            self.arrays[str(len(self.arrays))] = np.asarray(array)
        kind = "scalar" if isinstance(array, np.generic) else "array"
        return {kind: self._stored[id(array)][1]}

    def _foreign(self, node: Any, path: str) -> dict[str, Any]:
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        is_opaque = jax.tree_util.treedef_is_leaf(structure)
        is_record = isinstance(node, eqx.Module)
        identity = type(node) if is_record else id(node) if is_opaque else structure
        label = getattr(node, "__name__", type(node).__name__) if is_opaque else type(node).__name__
        entry = {"own": label, "at": self._first_paths.setdefault(identity, path)}
        if is_record:
            return entry | {"fields": self._fields(node, path)}
        if is_opaque:
            return entry
        return entry | {"children": [self(c, f"{path}[{i}]") for i, c in enumerate(children)]}


class MissingPartError(ValueError):
    """The file refers to something of the user's own that `like` does not supply."""


class Decoder:
    def __init__(self, arrays: Mapping[str, np.ndarray], own: dict[str, Any]) -> None:
        self._arrays, self._own, self._built_in = arrays, own, built_in_classes()

    def __call__(self, entry: Any) -> Any:
        match entry:
            case None | bool() | int() | float() | str():
                return entry
            case {"float": text}:
                return float(text)
            case {"held": inner}:
                return hold_static(self(inner))
            case {"array": name}:
                return self._arrays[name]
            case {"scalar": name}:
                return self._arrays[name][()]
            case {"key": inner, "generator": kind}:
                return jax.random.wrap_key_data(self(inner), impl=kind)
            case {"dtype": "float32" | "float64" as name}:
                return np.dtype(name)
            case {"list": items}:
                return list(map(self, items))
            case {"tuple": items}:
                return tuple(map(self, items))
            case {"dict": pairs}:
                return {self(key): self(value) for key, value in pairs}
            case {"class": name, "fields": fields} if name in self._built_in:
                return self._record(self._built_in[name], fields)
            case {"own": label, "at": path}:
                return self._foreign(entry, label, path)
        raise ValueError(f"it has an entry that gpbasis does not know: {entry!r:.80}")

    def _record(self, cls: Any, fields: dict[str, Any]) -> Any:
        if sorted(fields) != sorted(names := field_names(cls)):
            fault = ValueError if is_ours(cls) else MissingPartError
            raise fault(f"its {cls.__name__} has the fields {list(fields)}, not {names}")
        values = {name: self(fields[name]) for name in names}
        if issubclass(cls, tuple):
            return tuple.__new__(cls, values.values())
        record = object.__new__(cls)
        vars(record).update(values)
        return record

    def _foreign(self, entry: dict[str, Any], label: str, path: str) -> Any:
        if path not in self._own:
            raise MissingPartError(f"it has your own {label} at {path}")
        template = self._own[path]
        if len(entry) == 2:
            return template
        if type(template).__name__ != label:
            raise MissingPartError(f"it has a {label} at {path}, not a {type(template).__name__}")
        if "fields" in entry:
            return self._record(type(template), entry["fields"])
        structure = jax.tree.structure(template, is_leaf=lambda child: child is not template)
        return jax.tree.unflatten(structure, map(self, entry["children"]))
