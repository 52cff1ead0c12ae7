"""Batches of items.

Each vmap, and each implicit batch axis, is one level. An operand has a leading axis for each level
that batches it, outermost first, and none for the others. So a shared operand is never copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplice._core.masks import inverted, only
from jaxsplice._core.types import Shape, Shaped
from jaxsplice._jax import traces
from jaxsplice._jax.mlir import AxisOrder
from jaxsplice._signature import ArraySpec, Signature

Levels = tuple[bool, ...]
"""For each level of a call, whether one array has it."""

ItemFunction = Callable[..., Sequence[Array]]
"""Takes the operands of one item, and gives its results."""


def union(levels: Sequence[Levels], depth: int = 0) -> Levels:
    """The levels that any of the arrays has. `depth` is their number, should there be no array."""
    return tuple(map(any, zip(*levels, strict=True))) if levels else (False,) * depth


def level_sizes(levels: Sequence[Levels], operands: Sequence[Shaped]) -> Shape:
    """The size of each level; 1 where no operand has it."""
    sizes = [1] * len(union(levels))
    for own, operand in zip(levels, operands, strict=True):
        for axis, level in enumerate(only(own, range(len(own)))):
            sizes[level] = operand.shape[axis]
    return tuple(sizes)


def with_levels(value: Array, have: Levels, want: Levels, sizes: Shape) -> Array:
    """Broadcasts `value` to the levels that it lacks. It must be constant along those it loses."""
    kept = tuple(a and b for a, b in zip(have, want, strict=True))
    if kept != have:
        value = value[tuple(slice(None) if keep else 0 for keep in only(have, kept))]
    if kept == want:
        return value
    core = jnp.shape(value)[sum(kept) :]
    present = [axis for axis, keep in enumerate(only(want, kept)) if keep]
    present += range(sum(want), sum(want) + len(core))
    return jax.lax.broadcast_in_dim(value, only(want, sizes) + core, present)


def all_with_levels(
    values: Sequence[Array], have: Sequence[Levels], want: Sequence[Levels], sizes: Shape
) -> list[Array]:
    return [with_levels(*each, sizes) for each in zip(values, have, want, strict=True)]


def map_items(
    function: ItemFunction, levels: Sequence[Levels], operands: Sequence[Array]
) -> tuple[list[Array], list[Levels]]:
    """Applies a function of one item to a batch. Each result has only the levels that it needs."""
    if not levels or not levels[0]:
        results = list(function(*operands))
        return results, [()] * len(results)
    outer, inner = [own[0] for own in levels], [own[1:] for own in levels]
    if not any(outer):
        results, found = map_items(function, inner, operands)
        return results, [(False, *own) for own in found]
    found = []

    def level(*operands: Array) -> tuple[list[Array], list[Array]]:
        results, inner_found = map_items(function, inner, operands)
        mapped = [traces.is_mapped(result, operands[outer.index(True)]) for result in results]
        found[:] = [(has, *own) for has, own in zip(mapped, inner_found, strict=True)]
        return list(only(mapped, results)), list(only(inverted(mapped), results))

    batched, shared = jax.vmap(level, in_axes(outer), out_axes=(0, None))(*operands)
    return [(batched if own[0] else shared).pop(0) for own in found], found


def map_items_to(
    function: ItemFunction,
    levels: Sequence[Levels],
    operands: Sequence[Array],
    want: Sequence[Levels],
) -> list[Array]:
    """`map_items`, with the levels of each result given."""
    results, have = map_items(function, levels, operands)
    return all_with_levels(results, have, want, level_sizes(levels, operands))


def in_axes(batched: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if has else None for has in batched)


@dataclass(frozen=True)
class BatchLayout:
    """A batch as the runtime takes it: every array has an axis for every level, perhaps of size 1.

    The function is called once for each index of the `looped` levels, whose axes come first.
    Without `...` that is all of them. With it, they are those of the arguments that lack `...`.
    """

    signature: Signature
    levels: tuple[Levels, ...]  # Those of each argument.
    sizes: Shape
    looped: Levels
    # Those of each result, if the runtime adds some up over the levels that they lack.
    result_levels: tuple[Levels, ...] = ()

    @classmethod
    def of(
        cls, signature: Signature, levels: Sequence[Levels], arguments: Sequence[Shaped]
    ) -> "BatchLayout":
        sizes = level_sizes(levels, arguments)
        single = only([not argument.takes_batch for argument in signature.arguments], levels)
        looped = union(single, len(sizes)) if signature.takes_batch else (True,) * len(sizes)
        return cls(signature, tuple(levels), sizes, looped)

    @property
    def order(self) -> list[int]:
        """The level that each batch axis stands for."""
        return sorted(range(len(self.sizes)), key=lambda level: not self.looped[level])

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[level] for level in self.order)

    def argument_shape(self, index: int, contiguous: bool) -> Shape:
        """The batch axes of one argument. A `contiguous` kernel sees `...` as one flat axis."""
        in_place = any(result.in_place == index for result in self.signature.results)
        flat = contiguous and self.signature.arguments[index].takes_batch
        return tuple(
            self.sizes[level]
            if self.levels[index][level] or in_place or (flat and not self.looped[level])
            else 1
            for level in self.order
        )

    def result_shape(self, index: int) -> Shape:
        """The batch axes of one result."""
        summed = self._summed(index)
        return tuple(1 if level in summed else self.sizes[level] for level in self.order)

    def _summed(self, index: int) -> tuple[int, ...]:
        own = self.result_levels[index] if self.result_levels else ()
        return only(inverted(own), range(len(own)))

    def arranged(
        self, index: int, argument: Array, shape: Shape, sharding: jax.NamedSharding | None = None
    ) -> Array:
        """An argument with its levels in order, and broadcast to the batch axes `shape`."""
        own = self.levels[index]
        places = [self.order.index(level) for level in only(own, range(len(own)))]
        core = range(len(places), argument.ndim)
        if places != sorted(places):
            argument = argument.transpose(
                *sorted(range(len(places)), key=places.__getitem__), *core
            )
        if len(shape) == len(places):
            return argument
        return jax.lax.broadcast_in_dim(
            argument,
            (*shape, *(argument.shape[axis] for axis in core)),
            [*sorted(places), *range(len(shape), len(shape) + len(core))],
            out_sharding=sharding,
        )

    def restored(self, index: int, result: Array) -> Array:
        """A result with its levels outermost first again."""
        back = [self.order.index(level) for level in range(len(self.sizes))]
        if back != sorted(back):
            result = result.transpose(*back, *range(len(back), result.ndim))
        return jax.lax.squeeze(result, summed) if (summed := self._summed(index)) else result

    def memory_order(self, array: ArraySpec) -> AxisOrder:
        """With `.F` the core axes are column-major. The batch axes are still the slowest."""
        batch = range(len(self.sizes))
        core = range(len(batch), len(batch) + array.rank)
        return (*core, *reversed(batch)) if array.fortran else None
