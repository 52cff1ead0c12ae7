"""A call's arguments as flat leaves and back, with each dict in the order that the caller gave."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax
from jax.tree_util import PyTreeDef

from jaxsplice._core.masks import Mask, inverted, replaced, scattered

_SORTED = dict, collections.defaultdict


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, less their arrays."""

    tree: PyTreeDef
    arrays: Mask
    others: tuple[object, ...]

    def taking_arrays(self, function: Callable[..., object]) -> Callable[..., object]:
        """The function as one of the arrays alone, which most are already."""
        if self.tree == jax.tree.structure(((0,) * sum(self.arrays), {})) and not self.others:
            return function
        return functools.partial(self._call, function)

    def _call(self, function: Callable[..., object], *arrays: object) -> object:
        leaves: Sequence[object] = arrays
        if self.others:
            leaves = replaced(scattered(self.arrays, arrays), inverted(self.arrays), self.others)
        args, kwargs = self.tree.unflatten(leaves)
        return function(*args, **kwargs)


def flatten(tree: object) -> tuple[list[object], PyTreeDef]:
    """As `jax.tree.flatten`, which would sort the keys of dicts."""
    return jax.tree.flatten(_in_order(tree))


@dataclass(frozen=True)
class _Keys:
    """A dict, less its values."""

    keys: tuple[Hashable, ...]
    has_default: bool
    factory: Callable[[], object] | None

    def filled(self, values: Iterable[object]) -> dict[Hashable, object]:
        items = zip(self.keys, values, strict=True)
        return collections.defaultdict(self.factory, items) if self.has_default else dict(items)


class _InOrder:
    """Stands for a dict while it is flattened. Unflattening gives the dict."""

    def __init__(self, entries: dict[Hashable, object]) -> None:
        factory = getattr(entries, "default_factory", None)
        self.keys = _Keys(tuple(entries), type(entries) is not dict, factory)
        self.values = _in_order(list(entries.values()))


jax.tree_util.register_pytree_node(_InOrder, lambda node: (node.values, node.keys), _Keys.filled)


def _is_sorted_by_jax(node: object) -> bool:
    return isinstance(node, dict) and type(node) in _SORTED and len(node) > 1


def _in_order(tree: object) -> object:
    return jax.tree.map(
        lambda node: _InOrder(node) if _is_sorted_by_jax(node) else node,
        tree,
        is_leaf=_is_sorted_by_jax,
    )
