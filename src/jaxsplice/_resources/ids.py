"""An object's id: four random words, which pass through JAX as an ordinary array."""

import math
import os
import struct
from collections.abc import Collection

import numpy as np

Id = tuple[int, ...]
ID_SHAPE, ID_DTYPE = (4,), np.dtype(np.uint32)


def new_id() -> Id:
    """Each word has its top bit set. So it is rare in data, and `words_in_proto` can find it."""
    return tuple(word | 1 << 31 for word in struct.unpack("4I", os.urandom(16)))


def could_hold_ids(shape: tuple[int, ...], dtype: object) -> bool:
    """Whether an array may be handles that were stacked, sharded or joined to other words."""
    return dtype == ID_DTYPE and math.prod(shape) >= ID_SHAPE[0]


def ids_in(words: np.ndarray, wanted: Collection[Id], *, whole: bool = True) -> set[Id]:
    """The ids whose words are all in an array, in any order; or any of them, if not `whole`."""
    words = words[tuple(slice(None if step else 1) for step in words.strides)]  # Less its repeats.
    if words.max(initial=0) < 1 << 31:  # As in most data, and this is much the quicker test.
        return set()
    table = np.array(list(wanted), ID_DTYPE).reshape(-1, *ID_SHAPE)
    present = np.isin(table, words[np.isin(words, table)])
    return set(map(tuple, table[present.all(1) if whole else present.any(1)].tolist()))


def words_in_proto(data: bytes) -> np.ndarray:
    """Every number in a protocol buffer that may be a word of an id.

    Such a number takes five bytes of seven bits each, the lowest first. All but the last have their
    top bit set.
    """
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw[4:] >> 3 == 1) + 4
    for back in range(1, 5):
        ends = ends[raw[ends - back] >= 0x80]
    digits = raw[ends[:, None] + np.arange(-4, 1)] & 0x7F
    return (digits.astype(ID_DTYPE) << np.arange(0, 35, 7, dtype=ID_DTYPE)).sum(1, dtype=ID_DTYPE)
