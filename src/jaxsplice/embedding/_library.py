"""The C++ table, built on first use."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

from jax.sharding import Mesh

import jaxsplice as js

# The size in 32-bit words of an offer: the keys that one shard would evict first, which it shows
# to the others. It must equal kOfferWords in shards.h.
_OFFER_WORDS = 6150

_SIGNATURES = (
    "class Table(dim: int, state_dim: int, optimizer: int, learning_rate: float, b1: float,"
    " b2: float, eps: float, initial_state: float, initializer: int, offset: float, scale: float,"
    " seed: int, capacity: int, by_frequency: bool, admit_after: int, settings: str)",
    # table.h
    "Table.lookup(ids: u32[..., 2]) -> f32[..., dim]",
    "Table.pool(ids: u32[..., k, 2], weights: f32[..., k]) -> f32[..., dim]",
    "Table.pool_transpose(ids: u32[..., k, 2], cotangents: f32[..., dim], when: u32[...])"
    " -> f32[..., k]",
    "Table.contains(ids: u32[..., 2]) -> bool[...]",
    "Table.insert(ids: u32[..., 2], rows: f32[..., dim])",
    "Table.erase(ids: u32[..., 2])",
    "Table.apply_gradients(ids: u32[..., 2], gradients: f32[..., dim], rate: f32, scheduled: bool)",
    "Table.accumulate(ids: u32[..., 2], gradients: f32[..., dim])",
    "Table.accumulate_pooled(ids: u32[..., k, 2], weights: f32[..., k], gradients: f32[..., dim])",
    "Table.every_lane(zero: u32[...]) -> u32[...]",
    "Table.step(rate: f32, scheduled: bool)",
    # report.h
    "Table.size() -> i32",
    "Table.version() -> u32",
    "Table.counts() -> u32[5, 2]",
    "Table.describe() -> u8[1024]",
    "Table.contents(*, room: int) -> (i32, u32[room, 2], f32[room, dim])",
    # shards.h
    "Table.become_shard(index: i32, count: i32)",
    "Table.prepare(ids: u32[..., 2], *, backward: bool)",
    "Table.prepare_step()",
    "Table.prepare_total(count: u32[2])",
    "Table.shortage() -> i32",
    "Table.require_room(shortages: i32)",
    "Table.is_over(sizes: i32[n]) -> bool",
    "Table.choose_offer(lanes: u32[...])",
    f"Table.offer() -> u32[{_OFFER_WORDS}]",
    f"Table.evict(offers: u32[n, {_OFFER_WORDS}], lanes: u32[...])",
    # checkpoint.h
    "Table.save(paths: u8[shards, n], wanted: bool) -> (i32, u32)",
    "Table.restore_counters(counters: u32[5, 2])",
    "Table.restore_rows(ids: u32[n, 2], ranks: u32[n, r, 2], rows: f32[n, dim],"
    " state: f32[n, state_dim])",
    "Table.restore_waiting(ids: u32[n, 2], counts: u32[n])",
    "Table.restore_pending(ids: u32[n, 2], counts: u32[n, 2], gradients: f32[n, dim])",
)


class Handle(Protocol):
    """A C++ table, or one for each shard. Its methods are those of `_SIGNATURES`, and `close`."""

    def __getattr__(self, method: str) -> Callable[..., Any]: ...


class TableClass(Protocol):
    """The class that `js.native` makes for the C++ table."""

    def __call__(self, **statics: float | str) -> Handle: ...

    def per_device(self, mesh: Mesh, axis: str, /, **statics: float | str) -> Handle: ...


@functools.cache
def native_table() -> TableClass:
    folder = Path(__file__).parent / "native"
    # Initial rows are a stored format, so they keep the C library's functions. Without fused
    # multiply-adds, rows have the same bits whichever machine built the library.
    flags = ["-ffp-contract=off"]
    library = js.native(folder / "embedding.h", *_SIGNATURES, flags=flags, math="strict")
    return cast(TableClass, library.Table)
