"""Eager reads of a whole table."""

import dataclasses
import json

import jax
import numpy as np

import jaxsplice as js
from jaxsplice.embedding._keys import as_words, from_words
from jaxsplice.embedding._settings import Settings
from jaxsplice.embedding._shards import Shards


@dataclasses.dataclass(frozen=True)
class Counts:
    """The totals of a table or a shard, in the order that `counts` in report.h writes them."""

    size: int
    bytes: int
    evictions: int
    waiting: int  # Keys that were seen too seldom to be admitted.
    pending: int  # Keys with a gradient for the next step.
    non_finite: int  # Rows with a NaN or an infinity, in them or in their optimizer state.
    steps: int  # The same on every shard.


def counts_by_shard(caller: str, shards: Shards) -> list[Counts]:
    return [Counts(*from_words(words).tolist()) for words in _now(caller, shards, "counts")]


def counts(caller: str, shards: Shards) -> Counts:
    parts = counts_by_shard(caller, shards)
    columns = zip(*map(dataclasses.astuple, parts), strict=True)
    return dataclasses.replace(Counts(*map(sum, columns)), steps=parts[0].steps)


def settings(caller: str, shards: Shards) -> Settings:
    """Reads the settings back from the C++ object.

    They are kept there, not in the pytree, so that tables that differ only in them share traces.
    """
    return Settings.from_json(json.loads(_now(caller, shards, "describe")[0].tobytes()))


def export(shards: Shards, since: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The keys of all shards in ascending order, and their rows."""
    by_shard = counts_by_shard("Table.export", shards)
    if since is not None and since > by_shard[0].steps:
        raise js.Error(
            f"Table.export: since={since}, but the table has made only {by_shard[0].steps} steps; "
            "pass an earlier result of its steps()"
        )
    after = as_words(np.array(-1 if since is None else since, np.int64))
    most, room = max(part.size for part in by_shard) if since is None else 0, -1
    while most > room:  # Again once the count is known, or if another thread made the table grow.
        room = _round_up(most)
        parts = [jax.device_get(part) for part in shards.each("contents", after, room=room)]
        most = max(int(size) for size, _, _ in parts)
    keys = np.concatenate([from_words(words[:size]) for size, words, _ in parts])
    blocks = [rows[:size] for size, _, rows in parts]
    order = np.argsort(keys)
    return keys[order], (blocks[0] if len(blocks) == 1 else np.concatenate(blocks))[order]


def _round_up(count: int) -> int:
    """A buffer size above `count`. Each compiles anew, so there are only four to a doubling."""
    unit = max(256, 1 << max(count.bit_length() - 3, 0))
    return (count // unit + 1) * unit


def _now(caller: str, shards: Shards, method: str) -> list[np.ndarray]:
    """Each shard's result of a method, on the host. It is an error under a transformation."""
    results = shards.each(method)
    if isinstance(results[0], jax.core.Tracer):
        raise js.Error(f"{caller} is eager only: call it outside jit and other transformations")
    return [np.asarray(result) for result in results]
