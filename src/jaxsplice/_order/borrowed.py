"""Copies the caller's NumPy arrays, which a program may otherwise read after its call returns."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np

from jaxsplice import _runtime
from jaxsplice._jax import traces

T = TypeVar("T")

_flatten = jax.tree_util.default_registry.flatten

_ALIGNMENT = 64  # JAX uses an array with this alignment as it is, and copies any other again.
_WORTH_ALIGNING = 1 << 16  # Bytes.


def snapshot(array: np.ndarray) -> np.ndarray:
    """A row-major array with these values, which the caller cannot change."""
    if not _runtime.any_borrowed([array]):
        return array
    if array.nbytes < _WORTH_ALIGNING or array.dtype.hasobject:
        return np.array(array, order="C")
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy


def snapshots(tree: T) -> T:
    """The same pytree, with a snapshot of each NumPy array."""
    leaves, structure = _flatten(tree)
    if not _runtime.any_borrowed(leaves):
        return tree
    return structure.unflatten([snapshot(leaf) if _is_users(leaf) else leaf for leaf in leaves])


def mapped_snapshots(tree: T) -> T:
    """The same, but also of each NumPy array that a vmap is mapping over."""

    def of(leaf: object) -> object:
        lanes = traces.all_lanes(leaf)
        return traces.with_all_lanes(leaf, snapshot(lanes)) if _is_users(lanes) else leaf

    leaves, structure = _flatten(tree)
    if not any(map(_is_users, map(traces.all_lanes, leaves))):
        return tree
    return structure.unflatten(map(of, leaves))


def _is_users(leaf: object) -> TypeGuard[np.ndarray]:
    # A copy would lose the weak type of one of JAX's own literals, and a mask, which JAX refuses.
    is_plain = isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray)
    return is_plain and not hasattr(leaf, "weak_type")


class ChosenArguments:
    """The arguments that a jit's options choose, for each of `kinds`: "static" or "donate"."""

    def __init__(
        self, function: Callable[..., object], options: Mapping[str, Any], *kinds: str
    ) -> None:
        self._numbers, self._names = set[object](), set[object]()
        for kind in kinds:
            given = options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames")
            numbers, names = map(_as_set, given)
            # Given only one of the two options, JAX works out the other.
            inferred = (given[0] is None) != (given[1] is None)
            for number, name in _passed_either_way(function) if inferred else ():
                if number in numbers or name in names:
                    numbers.add(number)
                    names.add(name)
            self._numbers |= numbers
            self._names |= names

    def __bool__(self) -> bool:
        return bool(self._numbers or self._names)

    def map_others(self, change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A call's arguments, with `change` applied to those that are not chosen."""
        numbers, names, count = self._numbers, self._names, len(args)
        args = [
            each if i in numbers or i - count in numbers else change(each)
            for i, each in enumerate(args)
        ]
        return args, {key: v if key in names else change(v) for key, v in kwargs.items()}


def _as_set(option: Iterable[object] | int | None) -> set[object]:
    if isinstance(option, Iterable) and not isinstance(option, str):
        return set(option)
    return set() if option is None else {option}


def _passed_either_way(function: Callable[..., object]) -> list[tuple[int, str]]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [(i, p.name) for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD]
