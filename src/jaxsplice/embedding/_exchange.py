"""One device's side of an exchange of keys and rows between shards, inside a shard_map.

A device sends each of its distinct keys to the shard that owns it, by all-to-all. Shapes are
static, so a round has room for a fixed number of keys for each shard, and there are as many rounds
as the fullest pair of devices needs. A skewed batch costs more rounds, and loses nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice.embedding._library import library

_T = TypeVar("_T")
_NOTHING = np.uint32(2**32 - 1)  # Fills a place that has no key, as kAbsent in exchange.h.
KEY_AND_FEATURE, FEATURE, LAST = slice(3), 2, 4  # Words of an entry.


@dataclasses.dataclass(frozen=True)
class Part:
    """What one device sees of a feature's ids, in a flat list."""

    words: jax.Array
    bags: jax.Array  # Each id's bag among this device's, or -1 if it is in none of them.
    weights: jax.Array
    first: jax.Array  # The position of the first id among those of all devices.
    size: int  # How many bags this device has.
    length: int  # How many ids all devices have.


def room_for(length: int, shards: int) -> int:
    """How many keys a device sends each shard in a round, if all devices have `length` ids.

    That is a little over half of an even share. Ids repeat in most batches, which then take one
    round. Ids that all differ take two.
    """
    return min(math.ceil(0.55 * length / shards**2) + 8, -(-length // shards))


class Exchange:
    """The route of some features' ids, which are joined in one list, as are their bags."""

    def __init__(self, parts: Sequence[Part], axis: str, *, weightless: bool = False) -> None:
        """Ids of weight 0 are left out, unless `weightless` ones are wanted too."""
        self._axis, self._shards = axis, jax.lax.axis_size(axis)
        self.starts = [0, *itertools.accumulate(part.size for part in parts)]  # Of the bags.
        shifted = zip(parts, self.starts, strict=False)
        self.bags = jnp.concatenate([jnp.where(p.bags < 0, -1, p.bags + at) for p, at in shifted])
        self.weights = jnp.concatenate([part.weights for part in parts])
        self._room = room_for(sum(part.length for part in parts), self._shards)
        self._entries, self._counts, self._owners, self._turns = library().route(
            jnp.concatenate([part.words for part in parts]),
            (self.bags >= 0) & (weightless | (self.weights != 0)),
            jnp.stack([part.first for part in parts]),
            lengths=tuple(len(part.words) for part in parts),
            shards=self._shards,
        )

    def rounds(self, body: Callable[[jax.Array, jax.Array, _T], _T], state: _T) -> _T:
        """Folds `body(entries, places, state)` over the rounds.

        `entries` has the keys to send, shard after shard, and `places` each id's place among them,
        or -1 if its key goes in another round.
        """
        room, counts = self._room, self._counts
        if not room:
            return state

        def one_round(number: jax.Array, state: _T) -> _T:
            turns = number * room + jax.lax.iota(np.int32, room)[None]
            at = (jnp.cumsum(counts, dtype=np.int32) - counts)[:, None] + turns
            entries = jnp.where((turns < counts[:, None])[..., None], self._entries[at], _NOTHING)
            turn = self._turns - number * room
            places = jnp.where((turn >= 0) & (turn < room), self._owners * room + turn, -1)
            return body(entries.reshape(self._shards * room, -1), places, state)

        most = _most_of_any_lane(jax.lax.pmax(counts.max(), self._axis))
        state = jax.tree.map(lambda x: jax.lax.pcast(x, self._axis, to="varying"), state)
        return jax.lax.fori_loop(np.int32(0), (most + room - 1) // room, one_round, state)

    def swap(self, array: jax.Array) -> jax.Array:
        """Sends each shard its share of the first axis, and gives what each sent here."""
        return jax.lax.all_to_all(array, self._axis, 0, 0, tiled=True) if array.size else array


@jax.custom_batching.custom_vmap
def _most_of_any_lane(count: jax.Array) -> jax.Array:
    """Under vmap all lanes make the same rounds, as a loop that writes cannot mask any."""
    return count


@_most_of_any_lane.def_vmap
def _(size: int, batched: Sequence[bool], count: jax.Array) -> tuple[jax.Array, bool]:
    return _most_of_any_lane(count.max(0, initial=0) if batched[0] else count), False
