"""What a split table must know about each C++ method in order to route a call to it.

`_library.py` has the methods' signatures. One that goes through `read`, `write` or `each` of
`_shards.py` also has a row in the matching table here.
"""

import dataclasses
import enum


@dataclasses.dataclass(frozen=True)
class Read:
    """A method that answers for the ids in its first argument. The shards' answers are summed."""

    takes_bags: bool = False  # The last axis of the ids is a bag, and so is not a batch axis.
    reduces_bags: bool = False  # The result lacks that axis.


class Room(enum.Enum):
    """What a write may need memory for. All shards reserve it before any of them writes."""

    NOTHING = enum.auto()
    ROWS = enum.auto()  # A row for each id.
    GRADIENTS = enum.auto()  # A pending gradient for each id.
    PENDING_ROWS = enum.auto()  # A row for each key that has a pending gradient.


@dataclasses.dataclass(frozen=True)
class Write:
    """A method that changes the table. Each shard applies it to the keys that it owns."""

    room: Room
    takes_ids: bool = True  # As its first argument.
    adds_keys: bool = False  # So a table with a capacity may have to evict afterwards.


@dataclasses.dataclass(frozen=True)
class Each:
    """A method that each shard runs by itself, with a result of its own or none."""

    traced: bool = False  # A user's program may compute with the result, on any device.


READS = {
    "lookup": Read(),
    "contains": Read(),
    "pool": Read(takes_bags=True, reduces_bags=True),
    "pool_transpose": Read(takes_bags=True),
}

WRITES = {
    "insert": Write(Room.ROWS, adds_keys=True),
    "apply_gradients": Write(Room.ROWS, adds_keys=True),
    "step": Write(Room.PENDING_ROWS, takes_ids=False, adds_keys=True),
    "accumulate": Write(Room.GRADIENTS),
    "accumulate_pooled": Write(Room.GRADIENTS),
    "erase": Write(Room.NOTHING),
}

EACH = {
    "size": Each(traced=True),
    "version": Each(traced=True),
    "every_lane": Each(traced=True),
    "counts": Each(),
    "describe": Each(),
    "contents": Each(),
    "restore_counters": Each(),
    "restore_rows": Each(),
    "restore_waiting": Each(),
    "restore_pending": Each(),
}
