"""The base of gpbasis's pytrees, and how they carry what is not an array through `jax.jit`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

from gpbasis.core.captured import Identity, captured_state

T = TypeVar("T")


class Module(eqx.Module):
    """An equinox module whose methods are plain ones. equinox makes each a pytree whenever it is
    looked up, which would take half the time of a small call."""

    __getattribute__ = object.__getattribute__


class Component(Module):
    """A part of a model or of its data. A bare array in one is knowledge, and never trains."""

    def __repr__(self) -> str:
        values = ((f.name, getattr(self, f.name)) for f in dataclasses.fields(self) if f.repr)
        shown = ", ".join(f"{name}={describe(v)}" for name, v in values if v is not None)
        return f"{type(self).__name__}({shown})"


def describe(value: Any) -> str:
    """A one-line text for a field: a few numbers in full, more by their shape."""
    if not eqx.is_array(value) or isinstance(value, Tracer):
        return repr(value)
    if value.size > 32 or value.ndim > 1:
        return f"array{value.shape}"
    numbers = ", ".join(f"{number:.5g}" for number in np.asarray(value).ravel())
    return f"[{numbers}]" if value.ndim else numbers


def replace(module: T, **fields: Any) -> T:
    """A copy with some fields changed, which skips the constructor's conversions and checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy


def stack(trees: Sequence[Any]) -> Any:
    """Trees of one structure as one, whose arrays have a new leading axis."""
    structure = jax.tree.structure(trees[0])
    columns = zip(*map(jax.tree.leaves, trees), strict=True)
    return structure.unflatten(map(np.stack, columns))


def take(stacked: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], stacked)


@jax.tree_util.register_static
class _StaticInt(int):
    pass


@jax.tree_util.register_static
class _StaticFloat(float):
    pass


@jax.tree_util.register_static
class _StaticStr(str):
    pass


@jax.tree_util.register_static
class _StaticObject:
    """A function or other object as a pytree with no leaves, still usable as itself."""

    def __init__(self, held: Any) -> None:
        self.held = held
        try:
            hash(held)
        except TypeError:
            held = Identity(held)
        # Compiled code is reused for an equal key, so a global that has changed must change it.
        self._key = held, captured_state(self.held)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, _StaticObject) else self.held == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StaticObject, (self.held,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.held(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.held)

    def __repr__(self) -> str:
        return repr(self.held)


_HOLDERS = {int: _StaticInt, float: _StaticFloat, str: _StaticStr}
_PLAIN = {holder: plain for plain, holder in _HOLDERS.items()}


def hold_static(leaf: Any) -> Any:
    """Hide a leaf that is no array from JAX, which would trace a number and refuse a function."""
    return leaf if eqx.is_array(leaf) else _HOLDERS.get(type(leaf), _StaticObject)(leaf)


def is_held(node: Any) -> bool:
    return isinstance(node, _StaticObject) or type(node) in _PLAIN


def release(node: Any) -> Any:
    """Undo `hold_static`."""
    return node.held if isinstance(node, _StaticObject) else _PLAIN[type(node)](node)


def release_for_use(node: Any) -> Any:
    """`release`, for code that is about to be compiled and kept under the holder's key."""
    if isinstance(node, _StaticObject) and captured_state(node.held) != node._key[1]:
        raise ValueError(
            f"A value that {node.held!r} reads from outside its arguments has changed since its "
            "model or data were made. Make them again, or give the function a copy of its own."
        )
    return release(node)


def moving_leaves(tree: T, tangent: Any) -> tuple[list[Any], Callable[[list[Any]], T]]:
    """The leaves whose tangent is not None, and a function that puts others in their place."""
    changes = jax.tree.leaves(tangent, is_leaf=lambda leaf: leaf is None)
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: leaf is None)
    moving = [k for k, change in enumerate(changes) if change is not None]

    def rebuild(moved: list[Any]) -> T:
        new = dict(zip(moving, moved, strict=True))
        return jax.tree.unflatten(structure, [new.get(k, leaf) for k, leaf in enumerate(leaves)])

    return [leaves[k] for k in moving], rebuild
