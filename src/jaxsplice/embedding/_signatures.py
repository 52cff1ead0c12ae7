"""How the C++ table is built. It imports nothing of jaxsplice, as the installer reads it too."""

import hashlib
import platform
from pathlib import Path
from typing import Literal

SOURCE = Path(__file__).parent / "native" / "embedding.h"
# Initial rows are a stored format, so they keep the C library's functions. Without fused
# multiply-adds, rows have the same bits whichever machine built the library.
# The rest shortens the install, with a lighter optimiser and no separate build for AVX-512.
FLAGS = ("-ffp-contract=off", "-O2", "-ftree-vectorize") + ("-mno-avx512f",) * (
    platform.machine() == "x86_64"
)
MATH: Literal["strict"] = "strict"

# A signature has a fixed number of arrays, so there are methods with these numbers of places for
# features, and a spare place gets empty arrays. Joining the rows in one array would copy them.
PLACES = (1, 8, 32, 128)

# The size in 32-bit words of an offer: the keys that one shard would evict first, which it shows
# to the others. It must equal kOfferWords in shards.h.
_OFFER_WORDS = 6150

_HANDLES = "handles: u32[t, 4]"
_NUMBERS = "tuple[int, ...]"
_FEATURE = (
    "ids{0}: u32[..., n{0}, 2], narrow{0}: i32[..., m{0}], offsets{0}: i32[..., o{0}],"
    " weights{0}: f32[..., w{0}]"
)
_ROWS = "f32[..., bags{0}, dim{0}]"


def _for_features(places: int) -> tuple[str, str]:
    def each(text: str) -> str:
        return ", ".join(map(text.format, range(places)))

    return (
        f"Table.read_{places}({_HANDLES}, defaults: f32[d], lanes: u32[...], {each(_FEATURE)}, *,"
        f" owners: {_NUMBERS}, defaulted: {_NUMBERS}, {each('bags{0}: int, dim{0}: int')})"
        f" -> ({each(_ROWS)},)",
        f"Table.accumulate_{places}({_HANDLES}, {each(f'{_FEATURE}, rows{{0}}: {_ROWS}')}, *,"
        f" owners: {_NUMBERS})",
    )


SIGNATURES = (
    "class Table(dim: int, state_dim: int, optimizer: int, learning_rate: float, b1: float,"
    " b2: float, eps: float, initial_state: float, weight_decay: float, initializer: int,"
    " offset: float, scale: float, seed: int, capacity: int, by_frequency: bool, admit_after: int,"
    " settings: str)",
    # reads.h and writes.h
    *(signature for places in PLACES for signature in _for_features(places)),
    "Table.weigh(fallback: f32[d], ids: u32[..., n, 2], offsets: i32[..., o],"
    " cotangents: f32[..., bags, dim]) -> f32[..., n]",
    "Table.version() -> u32",
    "Table.require_version(version: u32)",
    "Table.contains(ids: u32[..., 2]) -> bool[...]",
    f"Table.gradient_norm({_HANDLES}) -> f32",
    "Table.insert(ids: u32[..., 2], rows: f32[..., dim])",
    "Table.erase(ids: u32[..., 2])",
    "Table.apply_gradients(ids: u32[..., 2], gradients: f32[..., dim], rate: f32, scheduled: bool)",
    "Table.every_lane(zero: u32[...]) -> u32[...]",
    "Table.embed(zero: u32[...]) -> u32[...]",
    f"Table.zero_grad({_HANDLES})",
    f"Table.prepare_step({_HANDLES}, skip: bool)",
    f"Table.step({_HANDLES}, rate: f32, scheduled: bool, scale: f32, skip: bool)",
    # table.h
    "Table.expire(older_than: u32[2])",
    "Table.mark()",
    # report.h
    "Table.size() -> i32",
    "Table.step_count() -> i32",
    "Table.counts() -> u32[7, 2]",
    "Table.describe() -> u8[1024]",
    "Table.contents(since: u32[2], *, room: int) -> (i32, u32[room, 2], f32[room, dim])",
    # exchange.h
    "bags_of(offsets: i32[o], first_bag: i32, start: i32, *, length: int, count: int)"
    " -> i32[count]",
    f"route(ids: u32[n, 2], wanted: bool[n], *, lengths: {_NUMBERS}, shards: int)"
    " -> (u32[n, 5], i32[shards], i32[n], i32[n])",
    "add_rows(sums: f32[m, d], to: i32[n], rows: f32[k, d], source: i32[n], weights: f32[n])"
    " -> sums",
    f"Table.serve({_HANDLES}, requests: u32[..., n, 3], *, owners: {_NUMBERS}, width: int)"
    " -> (f32[..., n, width], bool[..., n])",
    f"Table.open_inbox({_HANDLES}, lanes: u32[...], *, owners: {_NUMBERS}, lengths: {_NUMBERS},"
    " change: int)",
    f"Table.receive({_HANDLES}, entries: u32[..., n, 5], rows: f32[..., n, width], *,"
    f" owners: {_NUMBERS}, lengths: {_NUMBERS})",
    f"Table.prepare_commit({_HANDLES}, lanes: u32[...], *, change: int)",
    f"Table.commit({_HANDLES}, lanes: u32[...], rate: f32, scheduled: bool, *, change: int)",
    # shards.h
    "Table.become_shard(index: i32, count: i32)",
    "Table.reserve(count: u32[2])",
    "Table.is_over(sizes: i32[n]) -> bool",
    "Table.choose_offer(lanes: u32[...])",
    f"Table.offer() -> u32[{_OFFER_WORDS}]",
    f"Table.evict(offers: u32[n, {_OFFER_WORDS}], lanes: u32[...])",
    # checkpoint.h
    "Table.save(paths: u8[shards, n], wanted: bool) -> (i32, u32)",
    "Table.restore_counters(counters: u32[5, 2])",
    "Table.restore_rows(ids: u32[n, 2], written: u32[n, 2], ranks: u32[n, r, 2], rows: f32[n, dim],"
    " state: f32[n, state_dim])",
    "Table.restore_waiting(ids: u32[n, 2], counts: u32[n])",
    "Table.restore_pending(ids: u32[n, 2], counts: u32[n, 2], gradients: f32[n, dim])",
)


def file_name() -> str:
    """That of the saved library. It changes with the source, so a stale build is never loaded."""
    digest = hashlib.sha256(repr((SIGNATURES, FLAGS, MATH)).encode())
    for folder in (SOURCE.parent, SOURCE.parents[2] / "include"):
        for path in sorted(folder.rglob("*.h")):
            digest.update(path.read_bytes())
    return f"embedding-{digest.hexdigest()[:16]}.jsl"
