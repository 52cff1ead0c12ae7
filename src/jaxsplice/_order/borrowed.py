"""Copies the caller's NumPy arrays, which a program may otherwise read after its call returns."""

from typing import TypeVar

import jax
import numpy as np

from jaxsplice import _runtime

T = TypeVar("T")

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
    return jax.tree.map(lambda leaf: snapshot(leaf) if _is_users(leaf) else leaf, tree)


def _is_users(leaf: object) -> bool:
    # JAX's own literals are NumPy arrays with a weak type, which a copy would lose.
    return isinstance(leaf, np.ndarray) and not hasattr(leaf, "weak_type")
