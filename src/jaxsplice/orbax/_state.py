"""A user's pytree, taken apart by what stores each leaf."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxsplice._resources import lifetime
from jaxsplice._resources.handle import Handle
from jaxsplice._resources.ids import ID_SHAPE
from jaxsplice.embedding import CheckpointError, Table

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float)


@dataclasses.dataclass(frozen=True)
class State:
    """Leaves by name. A name is the leaf's path, such as `state.model.layers.0.bias`."""

    arrays: Mapping[str, object]  # And numbers.
    texts: Mapping[str, str]
    tables: Mapping[str, Table]
    rebuild: Callable[[Mapping[str, object]], object]  # The pytree, with these leaves replaced.


def take_apart(caller: str, tree: object) -> State:
    """Sorts the leaves. Code is not stored, and any other leaf that cannot be is refused."""
    found, structure = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, Table | Handle))
    leaves: dict[str, object] = {}
    arrays: dict[str, object] = {}
    texts, tables = {}, {}
    for path, leaf in found:
        name = ".".join(["state", *(jax.tree_util.keystr((key,), simple=True) for key in path)])
        if name in leaves:
            raise CheckpointError(f"{caller}: two leaves are both called {name}; rename one")
        leaves[name] = leaf
        if isinstance(leaf, Table):
            tables[name] = leaf
        elif isinstance(leaf, str):
            texts[name] = leaf
        elif isinstance(leaf, _ARRAYS):
            _refuse_bare_id(caller, name, leaf)
            arrays[name] = np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
        elif isinstance(leaf, Handle):
            raise CheckpointError(
                f"{caller}: {name} is a resource, whose state lives outside JAX. Only that of an "
                "embedding table can be stored: leave it out, and store what its methods give"
            )
        elif not _is_code(leaf):
            raise CheckpointError(
                f"{caller}: {name} is a {type(leaf).__name__}, which cannot be stored; make it an "
                "array, a number, a string or a pytree of them"
            )

    def rebuild(new: Mapping[str, object]) -> object:
        return structure.unflatten(_like(old, new.get(name, old)) for name, old in leaves.items())

    return State(arrays, texts, tables, rebuild)


def _is_code(leaf: object) -> bool:
    """Whether it is a function or a type. An object that is merely callable may hold weights."""
    if isinstance(leaf, functools.partial):
        return not _holds_state((leaf.func, leaf.args, leaf.keywords))
    if isinstance(leaf, types.MethodType):
        return not _holds_state(leaf.__self__)
    return (callable(leaf) and hasattr(leaf, "__name__")) or isinstance(leaf, np.dtype)


def _holds_state(bound: object) -> bool:
    """Whether what a function is bound to has an array, as a table or a resource does."""
    return any(
        not _is_code(leaf)
        if isinstance(leaf, functools.partial | types.MethodType)
        else isinstance(leaf, jax.Array | np.ndarray)
        for leaf in jax.tree.leaves(bound)
    )


def _like(old: object, new: object) -> object:
    """Orbax restores no NumPy scalars, so they pass through it as arrays."""
    return new[()] if isinstance(old, np.generic) and isinstance(new, np.ndarray) else new


def _refuse_bare_id(caller: str, name: str, leaf: object) -> None:
    """Finds a handle that lost its class, and would be stored as four meaningless numbers."""
    if isinstance(leaf, jax.Array | np.ndarray) and leaf.shape == ID_SHAPE and lifetime.find(leaf):
        raise CheckpointError(
            f"{caller}: {name} is the id of a table or a resource, without the object around it. "
            "In Flax NNX, hold a table as nnx.Variable(table), not as nnx.data(table)"
        )
