"""Sums the cotangents of a batch's items, without holding them all at once."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplice._core.levels import Levels, in_axes, level_sizes
from jaxsplice._core.masks import only

Cotangents = list[Array | None]
"""None stands for zero."""

# Above this, the cotangents of a shared operand are summed a chunk of items at a time.
CHUNK_BYTES = 128 << 20


def sum_items(
    function: Callable[..., Sequence[Array | None]],
    levels: Sequence[Levels],
    operands: Sequence[Array],
    want: Sequence[Levels],
    item_bytes: Sequence[int],
) -> Cotangents:
    """Maps a function that gives cotangents, and sums each over the levels not in `want`.

    `item_bytes` is the size of each cotangent for one item; zeros forbid chunking.
    """
    if not levels or not levels[0]:
        return list(function(*operands))
    outer, inner = [own[0] for own in levels], [own[1:] for own in levels]
    summed = [not own[0] for own in want]

    def one(*operands: Array) -> Cotangents:
        return sum_items(function, inner, operands, [own[1:] for own in want], item_bytes)

    if not any(outer):
        return one(*operands)

    def chunk(*operands: Array) -> Cotangents:
        results = jax.vmap(one, in_axes(outer))(*operands)
        return [
            result.sum(0) if add and result is not None else result
            for result, add in zip(results, summed, strict=True)
        ]

    count, *inner_sizes = level_sizes(levels, operands)
    cost = sum(only(summed, item_bytes)) * math.prod(inner_sizes)
    if not isinstance(cost * count, int) or cost * count <= CHUNK_BYTES or count == 1:
        return chunk(*operands)
    # Slicing a sharded axis would gather it, so each part that a device may hold is sliced alone.
    mesh = jax.sharding.get_abstract_mesh()
    devices = mesh.size // math.prod(mesh.shape[name] for name in mesh.manual_axes)
    parts = math.gcd(count, devices or jax.device_count())
    size, length = count // parts, max(CHUNK_BYTES // (cost * parts), 1)
    in_parts = [
        x.reshape(parts, size, *x.shape[1:]) if has else x
        for x, has in zip(operands, outer, strict=True)
    ]
    results = jax.vmap(
        lambda *xs: _in_chunks(chunk, outer, xs, summed, size, length), in_axes(outer)
    )(*in_parts)
    return [
        None if result is None else result.sum(0) if add else jax.lax.collapse(result, 0, 2)
        for result, add in zip(results, summed, strict=True)
    ]


def _in_chunks(
    chunk: Callable[..., Cotangents],
    batched: Sequence[bool],
    operands: Sequence[Array],
    summed: Sequence[bool],
    size: int,
    length: int,
) -> Cotangents:
    """`chunk` over `size` items, `length` at a time. The first chunk takes the remainder."""

    def part(start: Array | int, count: int) -> tuple[Cotangents, Cotangents]:
        results = chunk(
            *(
                jax.lax.dynamic_slice_in_dim(operand, start, count) if has else operand
                for operand, has in zip(operands, batched, strict=True)
            )
        )
        pairs = list(zip(results, summed, strict=True))
        return [r if add else None for r, add in pairs], [None if add else r for r, add in pairs]

    def step(totals: Cotangents, start: Array) -> tuple[Cotangents, Cotangents]:
        sums, rows = part(start, length)
        return jax.tree.map(jnp.add, totals, sums), rows

    first = size % length or length
    totals, head = part(0, first)
    totals, tail = jax.lax.scan(step, totals, jnp.arange(first, size, length))
    rows = jax.tree.map(lambda a, b: jnp.concatenate([a, jax.lax.collapse(b, 0, 2)]), head, tail)
    return [total if add else row for total, row, add in zip(totals, rows, summed, strict=True)]
