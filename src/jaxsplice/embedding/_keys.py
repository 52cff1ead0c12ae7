"""Keys of any width, carried to the table without losing a bit."""

import dataclasses
import hashlib
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

import jaxsplice as js
from jaxsplice.embedding._types import HostOrDeviceArray, IdsLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """An array of 64-bit keys that survives `jit` without `jax_enable_x64`; made by `keys`.

    It is a pytree of two `uint32` arrays of its own shape, so `vmap`, `scan`, `device_put` and
    `jax.tree.map` treat it as one array.

    Example:
        >>> ids = js.embedding.keys([[1, 2], [3, 2**40]])
        >>> ids.shape, np.asarray(ids[1]).tolist()
        ((2, 2), [3, 1099511627776])
    """

    low: HostOrDeviceArray
    high: HostOrDeviceArray

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of keys."""
        return self.low.shape

    def reshape(self, *shape: Any) -> "Keys":
        """The same keys in another shape."""
        return Keys(self.low.reshape(*shape), self.high.reshape(*shape))

    def __getitem__(self, index: Any) -> "Keys":
        if any(isinstance(part, jax.Array) for part in jax.tree.leaves(index)):
            return Keys(jnp.asarray(self.low)[index], jnp.asarray(self.high)[index])
        return Keys(self.low[index], self.high[index])

    def __len__(self) -> int:
        return len(self.low)

    def __iter__(self) -> Iterator["Keys"]:
        # Stops at the length. The default waits for an IndexError, but JAX clamps the index.
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return from_words(np.stack([np.asarray(self.low), np.asarray(self.high)], axis=-1))


def keys(values: IdsLike) -> Keys:
    """Wraps integers of up to 64 bits, or strings, so that they pass through `jit` whole.

    An unsigned key is the `int64` with the same bits. A string's key is the 8-byte BLAKE2b digest
    of its UTF-8, read as a little-endian `int64`; it is the same in every process and release.

    Example:
        >>> table = js.embedding.Table(4)
        >>> jax.jit(table.lookup)(js.embedding.keys(np.array([2**40, -1]))).shape
        (2, 4)
        >>> np.asarray(js.embedding.keys(["cat"]))
        array([3429664268601861939])
    """
    if isinstance(values, Keys):
        return values
    words = to_words("keys", values, "int64")
    return Keys(words[..., 0].copy(), words[..., 1].copy())


def to_words(caller: str, ids: IdsLike, key_dtype: str) -> HostOrDeviceArray:
    """Keys as `uint32[..., 2]`, the low word first."""
    if isinstance(ids, Keys):
        return _join(caller, ids, key_dtype)
    if isinstance(ids, jax.Array):
        _check_jax_array(caller, ids, key_dtype)
        return _split(ids)
    wide = _on_host(caller, ids, key_dtype)
    if key_dtype == "int32" and (outside := wide[wide.astype(np.int32) != wide]).size:
        raise js.SignatureError(
            f'{caller}: the key {outside[0]} does not fit this table\'s key_dtype="int32"; '
            'make the table with key_dtype="int64"'
            " and pass embedding.keys(numpy_array)"
        )
    return as_words(wide)


def as_words(values: np.ndarray) -> np.ndarray:
    """A view of `int64[...]` as `uint32[..., 2]`, which JAX does not truncate."""
    return np.ascontiguousarray(values[..., None]).view(np.uint32)


def from_words(words: np.ndarray) -> np.ndarray:
    """The inverse of `as_words`."""
    return np.ascontiguousarray(words).view(np.int64)[..., 0]


@jax.jit
def _split(ids: jax.Array) -> jax.Array:
    """The words of a JAX array of integers. Narrow ones are sign-extended."""
    if ids.dtype.itemsize == 8:
        return jax.lax.bitcast_convert_type(ids, np.uint32)
    high = jnp.where(ids < 0, np.uint32(2**32 - 1), np.uint32(0))
    return jnp.stack([ids.astype(np.uint32), high], axis=-1)


def _join(caller: str, ids: Keys, key_dtype: str) -> HostOrDeviceArray:
    """The words of a `Keys`."""
    if key_dtype == "int32":
        raise js.SignatureError(
            f'{caller}: embedding.keys holds 64-bit keys, but this table has key_dtype="int32"; '
            'pass an int32 array, or make the table with key_dtype="int64"'
            " and pass embedding.keys(numpy_array)"
        )
    halves = [ids.low, ids.high]
    if any(getattr(half, "dtype", None) != np.uint32 for half in halves):
        raise js.SignatureError(
            f"{caller}: the two halves of a Keys must stay uint32; make it with embedding.keys"
        )
    on_device = any(isinstance(half, jax.Array) for half in halves)
    return jnp.stack(halves, axis=-1) if on_device else np.stack(halves, axis=-1)


def _check_jax_array(caller: str, ids: jax.Array, key_dtype: str) -> None:
    """Refuses an array whose keys may not fit the table, or may have been truncated already."""
    if not jnp.issubdtype(ids.dtype, np.integer):
        raise _not_keys(caller, ids.dtype)
    if key_dtype == "int32" and not np.can_cast(ids.dtype, np.int32):
        raise js.SignatureError(
            f"{caller}: 'ids' is {ids.dtype}, which may not fit this table's key_dtype=\"int32\"; "
            'pass ids.astype("int32") if it does, or make the table with key_dtype="int64"'
            " and pass embedding.keys(numpy_array)"
        )
    if key_dtype == "int64" and ids.dtype.itemsize == 4 and not jax.enable_x64.value:
        raise js.SignatureError(
            f"{caller}: 'ids' is a JAX array of {ids.dtype}, but keys are 64-bit, and JAX silently "
            "truncates 64-bit arrays while jax_enable_x64 is off. If the keys fit in 32 bits, make "
            'the table with key_dtype="int32". Otherwise wrap them before JAX sees them: '
            "embedding.keys(numpy_array)"
        )


def _on_host(caller: str, ids: IdsLike, key_dtype: str) -> np.ndarray:
    """Keys that are not in a JAX array, as `int64`."""
    if isinstance(ids, (list, tuple)):
        for leaf in jax.tree.leaves(ids):
            if isinstance(leaf, jax.Array):
                _check_jax_array(caller, leaf, key_dtype)
    # A list is read as objects, or NumPy would make floats of [2**63, -1] and text of [1, "a"].
    array = np.asarray(ids, dtype=None if hasattr(ids, "__array__") else object)
    if array.dtype.kind == "u" and key_dtype == "int32":
        array = np.minimum(array.astype(np.uint64), np.uint64(2**63 - 1))  # Must not wrap to -1.
    if array.dtype.kind in "iu" or not array.size:
        return array.astype(np.int64, copy=False)
    if array.dtype.kind not in "OSUT":
        raise _not_keys(caller, array.dtype)
    bits = [_bits(caller, value, key_dtype) for value in array.ravel().tolist()]
    return np.array(bits, np.uint64).view(np.int64).reshape(array.shape)


def _bits(caller: str, value: object, key_dtype: str) -> int:
    """One integer or string as an unsigned 64-bit key."""
    if isinstance(value, (str, bytes)):
        if key_dtype == "int32":
            raise js.SignatureError(f'{caller}: strings need a table with key_dtype="int64"')
        text = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    if isinstance(value, (jax.Array, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise _not_keys(caller, type(value).__name__)
    if not -(2**63) <= int(value) < (2**64 if key_dtype == "int64" else 2**63):
        raise js.SignatureError(
            f"{caller}: the key {value} does not fit in {key_dtype}; pass it as a string to hash it"
        )
    return int(value) % 2**64


def _not_keys(caller: str, found: object) -> js.SignatureError:
    return js.SignatureError(
        f"{caller}: keys must be a rectangular array of integers or strings, but got {found}"
    )
