"""Parameters inside a pytree: tying them, finding what trains, and reading their values."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from gpbasis.core.component import Component, hold_static, is_held, release_for_use, replace
from gpbasis.core.parameters import Fixed, Free, Latent, Parameter, Positive, is_unset
from gpbasis.core.precision import is_traced, namespace, to_host, x64_enabled

T = TypeVar("T")


class Tied(Parameter):
    """What `partition` leaves where a named parameter stands for the second time."""

    name: str = eqx.field(static=True)

    @property
    def value(self) -> Any:
        raise ValueError(
            f"The parameter {self.name!r} is stored in another part of the partitioned tree. "
            "Call gb.tie on the whole tree after eqx.combine."
        )


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


def map_parameters(function: Callable[[Any], Any], tree: T) -> T:
    return jax.tree.map(lambda n: function(n) if is_parameter(n) else n, tree, is_leaf=is_parameter)


def parameters_of(tree: Any) -> list[tuple[KeyPath, Any]]:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_parameter)
    return [(path, node) for path, node in nodes if is_parameter(node)]


def unstated_fields(tree: Any) -> set[str]:
    """The fields, such as `.lengthscale`, that are or hold a parameter that waits for its start."""
    return {str(key) for path, node in parameters_of(tree) if is_unset(node) for key in path}


def adopt(tree: T) -> T:
    """Make a user's function or module a pytree of arrays, keeping its parameter objects."""
    return jax.tree.map(
        lambda node: node if is_parameter(node) else hold_static(node), tree, is_leaf=is_parameter
    )


def check_ties(tree: Any, label: Callable[[KeyPath], str] = keystr) -> None:
    """Refuse parameters that would drift apart, or that share a name and disagree."""
    places: dict[int, KeyPath] = {}
    named: dict[str, list[Free]] = {}
    for path, parameter in parameters_of(tree):
        if not isinstance(parameter, Free) or parameter.implicit:
            continue
        if parameter.name is not None:
            named.setdefault(parameter.name, []).append(parameter)
        # Identity does not survive jit or tree_map, so only a name can keep two places tied.
        elif (first := places.setdefault(id(parameter), path)) != path:
            raise ValueError(
                f"One unnamed {type(parameter).__name__} stands at both {label(first)} and "
                f"{label(path)}. Give it a name= to tie them, or make one for each place."
            )
    for name, copies in named.items():
        if len({type(copy) for copy in copies}) > 1:
            raise ValueError(
                f"The parameters named {name!r} must be of one type, but are {copies}."
            )
        stated = [replace(c, prior=None, stride=None) for c in copies if c.raw is not None]
        priors = [copy.prior for copy in copies if copy.prior is not None]
        for group in (stated, priors):
            if not is_traced(group) and not all(_equal(group[0], other) for other in group[1:]):
                raise ValueError(f"The parameters named {name!r} are one, but disagree: {copies}.")


def _equal(first: Any, second: Any) -> bool:
    (leaves, structure), (others, other_structure) = map(jax.tree.flatten, (first, second))
    return structure == other_structure and all(map(np.array_equal, leaves, others))


def same(first: Any, second: Any) -> bool:
    """Whether two trees are known to hold the same values: by name, identity or comparison."""

    def by_name(parameter: Any) -> Any:
        return Tied(parameter.name) if getattr(parameter, "name", None) else parameter

    if first is second:
        return True
    first, second = map_parameters(by_name, (first, second))
    return not is_traced(first, second) and _equal(first, second)


def tie(tree: T) -> T:
    """Give every place that holds a named parameter the same one."""
    leaders: dict[str, Free] = {}
    for _, parameter in parameters_of(tree):
        if isinstance(parameter, Free) and parameter.name is not None:
            leader = leaders.get(parameter.name, parameter)
            prior = parameter.prior if leader.prior is None else leader.prior
            leaders[parameter.name] = replace(
                parameter if is_unset(leader) else leader, prior=prior
            )
    if not leaders:
        return tree
    return map_parameters(lambda p: leaders.get(getattr(p, "name", ""), p), tree)


def _once(tree: T) -> T:
    """The tree with each named parameter in its first place only."""
    seen = set()

    def keep_first(parameter: Parameter) -> Parameter:
        name = getattr(parameter, "name", None) or ""
        if name in seen:
            return Tied(name)
        if name:
            seen.add(name)
        return parameter

    return map_parameters(keep_first, tie(tree))


def _what_trains(tree: Any, bare_arrays_train: bool) -> Any:
    def visit(node: Any) -> Any:
        if isinstance(node, Parameter):
            frozen = jax.tree.map(lambda _: False, node)
            return replace(frozen, raw=True) if isinstance(node, Free) else frozen
        if isinstance(node, eqx.Module):
            children, structure = eqx.tree_flatten_one_level(node)
            foreign = not isinstance(node, Component)
            return jax.tree.unflatten(structure, _what_trains(children, foreign))
        return bare_arrays_train and eqx.is_inexact_array(node)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


def partition(tree: T) -> tuple[T, T]:
    """Split a pytree into what trains, in unconstrained coordinates, and the rest.

    `eqx.combine` joins the halves. `Positive`, `Real` and `Bounded` train, once for each name,
    and so do the arrays of modules from outside gpbasis, such as a network's weights.
    """
    check_ties(tree)
    tree = _once(tree)
    if unset := [keystr(path) for path, node in parameters_of(tree) if is_unset(node)]:
        raise ValueError(f"{', '.join(unset)} has no value yet. Call gb.initialize first.")
    return eqx.partition(tree, _what_trains(tree, bare_arrays_train=True))


def trains(tree: Any) -> bool:
    """Whether a fit would change anything in the tree."""
    is_free = any(isinstance(parameter, Free) for _, parameter in parameters_of(tree))
    return is_free or any(jax.tree.leaves(_what_trains(tree, bare_arrays_train=False)))


def with_raw_values(tree: T, raw: Any) -> T:
    """The tree with everything that trains taken in turn from the vector `raw`."""
    trainable, rest = partition(tree)
    leaves, structure = jax.tree.flatten(trainable)
    ends = np.cumsum([leaf.size for leaf in leaves])
    pieces = [raw[e - a.size : e].reshape(a.shape) for e, a in zip(ends, leaves, strict=True)]
    return tie(eqx.combine(jax.tree.unflatten(structure, pieces), rest))


def free_parameters(tree: Any) -> list[tuple[KeyPath, Free]]:
    """The parameters that train, once for each name, in the order of `partition`."""
    return [(path, node) for path, node in parameters_of(_once(tree)) if isinstance(node, Free)]


def weight_count(tree: Any) -> int:
    """How many of the numbers that train are weights, rather than hyperparameters."""
    weights = map_parameters(lambda p: p if isinstance(p, Latent) else None, tree)
    return sum(leaf.size for leaf in jax.tree.leaves(partition(weights)[0]))


def freeze(tree: T, spare: Callable[[Parameter], bool] = lambda _: False) -> T:
    """The tree with everything that would train made `Fixed`, but for the parameters to `spare`."""

    def fix(node: Any, trains: Any) -> Any:
        if is_parameter(node):
            return node if spare(node) else Fixed(node.value)
        return Fixed(node) if trains else node

    tree = tie(tree)
    return jax.tree.map(fix, tree, _what_trains(tree, bare_arrays_train=True), is_leaf=is_parameter)


def resolve(tree: T, dtype: np.dtype) -> T:
    """The tree as computations see it: each parameter a plain array, all in one precision."""

    def plain(node: Any) -> Any:
        if is_held(node):
            return release_for_use(node)
        if is_unset(node):
            node = np.float64(isinstance(node, Positive))
        elif is_parameter(node):
            node = _cast(node, dtype).value
        if eqx.is_array(node) and jnp.iscomplexobj(node):
            return jnp.asarray(node, jnp.result_type(dtype, 1j))
        return jnp.asarray(node, dtype) if _is_real_array(node) else node

    return jax.tree.map(plain, tie(tree), is_leaf=lambda n: is_parameter(n) or is_held(n))


def _is_real_array(node: Any) -> bool:
    return eqx.is_array(node) and jnp.issubdtype(node.dtype, jnp.floating)


def _cast(tree: T, dtype: np.dtype) -> T:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if _is_real_array(leaf) else leaf, tree)


def log_prior(tree: Any) -> Any:
    """The log density of the tree's priors, over the unconstrained coordinates.

    Each parameter with a prior adds log p(value) + log |d value / d raw|, once for each name.
    A latent field adds its Occam factor.
    """
    check_ties(tree)
    with jax.enable_x64(x64_enabled() or not is_traced(tree)):
        total = namespace(tree).zeros((), np.float32)
        for path, parameter in free_parameters(tree):
            if parameter.prior is not None:
                if is_unset(parameter):
                    raise ValueError(f"{keystr(path)} has no value yet. Call gb.initialize first.")
                raw = jnp.asarray(parameter.raw)
                density = resolve(parameter.prior, raw.dtype).log_prob(parameter.value)
                term = jnp.sum(density) + jnp.sum(parameter._log_jacobian(raw))
                total += term.astype(raw.dtype)
        for part in jax.tree.leaves(tree, is_leaf=_has_volume):
            if _has_volume(part):
                total += resolve(part, jnp.asarray(part.rows).dtype)._log_volume()
        return to_host(total)


def _has_volume(node: Any) -> bool:
    return isinstance(node, Component) and hasattr(node, "_log_volume")


def keep_originals(computed: T, original: Any) -> T:
    """`computed`, with the very arrays of `original` wherever both have one.

    A trip through `jax.jit` rounds float64 values when the data are float32.
    """
    known = dict(jax.tree.leaves_with_path(original))
    return jax.tree.map_with_path(lambda path, leaf: known.get(path, leaf), computed)
