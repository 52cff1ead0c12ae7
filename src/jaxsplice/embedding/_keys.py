"""Keys of any width, carried to the table without losing a bit."""

import dataclasses
import hashlib
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

import jaxsplice as js
from jaxsplice.embedding import _namespaces
from jaxsplice.embedding._types import HostOrDeviceArray, IdsLike

_SIGN = np.uint32(2**31)  # Flipping it makes high words compare as signed numbers.
_NUMPY_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack)  # Those that take a type.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Keys:
    """An array of 64-bit keys that survives `jit` without `jax_enable_x64`; made by `keys`.

    It is a pytree of two `uint32` arrays of its own shape, so `vmap`, `scan`, `device_put` and
    `jax.tree.map` treat it as one array. It compares elementwise, as `int64`, with anything that
    `keys` takes. A conversion that would change a key is an error.

    Example:
        >>> ids = js.embedding.keys([[1, 0], [3, 2**40]])
        >>> ids.shape, np.asarray(ids[1]).tolist()
        ((2, 2), [3, 1099511627776])
        >>> (ids != 0).tolist()
        [[True, False], [True, True]]
    """

    low: HostOrDeviceArray
    high: HostOrDeviceArray

    __array_priority__ = 1000  # So that NumPy leaves `array == keys` to this class.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of keys."""
        return self.low.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.low.ndim

    @property
    def size(self) -> int:
        """The number of keys."""
        return self.low.size

    def reshape(self, *shape: Any) -> "Keys":
        """The same keys in another shape."""
        return type(self)(self.low.reshape(*shape), self.high.reshape(*shape))

    @staticmethod
    def where(condition: ArrayLike, x: IdsLike, y: IdsLike) -> "Keys":
        """The keys of `x` where `condition` holds and those of `y` elsewhere, as `jnp.where`."""
        a, b = as_keys("Keys.where", x), as_keys("Keys.where", y)
        where = _module_for(condition, a, b).where
        return _kind_of(a, b)(where(condition, a.low, b.low), where(condition, a.high, b.high))

    @staticmethod
    def concatenate(arrays: Iterable[IdsLike], axis: int = 0) -> "Keys":
        """Joins arrays of keys along an axis, as `jnp.concatenate`."""
        parts = [as_keys("Keys.concatenate", each) for each in arrays]
        join = _module_for(parts).concatenate
        lows, highs = [each.low for each in parts], [each.high for each in parts]
        return _kind_of(*parts)(join(lows, axis), join(highs, axis))

    def __eq__(self, other: object) -> HostOrDeviceArray:  # type: ignore[override]
        if other is None:
            return NotImplemented  # As for a JAX array, so that `None in (ids, weights)` works.
        that = self._comparand("==", other)
        return (self.low == that.low) & (self.high == that.high)

    def __ne__(self, other: object) -> HostOrDeviceArray:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == self._comparand("!=", other))

    def __lt__(self, other: IdsLike) -> HostOrDeviceArray:
        return _below(self, self._comparand("<", other))

    def __gt__(self, other: IdsLike) -> HostOrDeviceArray:
        return _below(self._comparand(">", other), self)

    def __le__(self, other: IdsLike) -> HostOrDeviceArray:
        return ~_below(self._comparand("<=", other), self)

    def __ge__(self, other: IdsLike) -> HostOrDeviceArray:
        return ~_below(self, self._comparand(">=", other))

    def __contains__(self, other: IdsLike) -> bool:
        return bool((self == self._comparand("in", other)).any())

    def __bool__(self) -> bool:
        return bool(self.low | self.high)

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __getitem__(self, index: Any) -> "Keys":
        if _module_for(index) is jnp:
            return type(self)(jnp.asarray(self.low)[index], jnp.asarray(self.high)[index])
        return type(self)(self.low[index], self.high[index])

    def __len__(self) -> int:
        return len(self.low)

    def __iter__(self) -> Iterator["Keys"]:
        # Stops at the length. The default waits for an IndexError, but JAX clamps the index.
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        wide = from_words(np.asarray(_join("Keys", self, "int64")))
        if dtype is None or np.dtype(dtype).kind in "bO":
            return wide
        with np.errstate(all="ignore"):
            converted = wide.astype(dtype)
            changed = converted.astype(np.int64) != wide
        if changed.any():
            raise js.SignatureError(
                f"Keys: the key {wide[changed][0]} does not fit in {converted.dtype}; "
                "np.asarray(keys) gives int64"
            )
        return converted

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> object:
        """Runs NumPy's own function, but first checks a cast that it would make unasked.

        `np.full` and `np.full_like` come here too, as they call `np.copyto`.
        """
        if function is np.copyto or function in _NUMPY_JOINS:
            out = args[0] if function is np.copyto else kwargs.get("out")
            dtype = cast(DTypeLike, getattr(out, "dtype", kwargs.get("dtype")))
            for each in jax.tree.leaves(args, lambda x: isinstance(x, Keys)):
                if isinstance(each, Keys):
                    np.asarray(each, dtype)
        others = [kind for kind in types if not issubclass(kind, Keys)]
        return np.empty(0).__array_function__(function, others, args, kwargs)

    def __jax_array__(self) -> jax.Array:
        """What `jax.numpy` makes of keys. It would otherwise cut the result of `__array__`."""
        if not jax.enable_x64.value:
            raise js.SignatureError(
                "Keys cannot become a JAX array while jax_enable_x64 is off, as that would cut "
                "them to 32 bits. Use keys == other, Keys.where(condition, x, y) or "
                "Keys.concatenate(arrays). To move keys about in another way, map over their "
                "halves: jax.tree.map(jnp.transpose, keys)"
            )
        return jax.lax.bitcast_convert_type(_join("Keys", self, "int64"), np.int64)

    def _comparand(self, operator: str, other: object) -> "Keys":
        """The other side of a comparison, as keys."""
        _check_halves(f"Keys {operator}", self)
        if isinstance(self, _Namespaced) and not isinstance(other, Keys):
            raise js.SignatureError(
                f"Keys {operator}: keys in a namespace no longer equal their ids. Compare the ids "
                "first, or compare with embedding.keys(other, namespace=...)"
            )
        return as_keys(f"Keys {operator}", cast(IdsLike, other))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Namespaced(Keys):
    """Keys that a namespace has scrambled, for which `history != 0` would find no padding."""


def keys(values: IdsLike, *, namespace: str | None = None) -> Keys:
    """Wraps integers of up to 64 bits, or strings, so that they pass through `jit` whole.

    An unsigned key is the `int64` with the same bits. A string's key is the 8-byte BLAKE2b digest
    of its UTF-8, read as a little-endian `int64`; it is the same in every process and release.

    Args:
        namespace: Keeps one feature's ids apart from another's in a shared table. Each name
            shuffles all 64-bit keys in its own way, which is the same in every process and release.

    Example:
        >>> table = js.embedding.Table(4)
        >>> jax.jit(table.lookup)(js.embedding.keys(np.array([2**40, -1]))).shape
        (2, 4)
        >>> np.asarray(js.embedding.keys(["cat"]))
        array([3429664268601861939])
        >>> bool(js.embedding.keys(7, namespace="site") == js.embedding.keys(7, namespace="app"))
        False
    """
    plain = as_keys("keys", values)
    if namespace is None:
        return plain
    if not isinstance(namespace, str):
        raise js.SignatureError(f"keys: 'namespace' must be a string or None, not {namespace!r}")
    return _Namespaced(*_namespaces.shuffle(namespace, plain.low, plain.high))


def as_keys(caller: str, ids: IdsLike) -> Keys:
    """Any ids that a table takes, as `Keys`."""
    ids = _stacked(ids)
    if isinstance(ids, Keys):
        _check_halves(caller, ids)
        return ids
    words = to_words(caller, ids, "int64")
    return Keys(words[..., 0].copy(), words[..., 1].copy())


def to_words(caller: str, ids: IdsLike, key_dtype: str) -> HostOrDeviceArray:
    """Keys as `uint32[..., 2]`, the low word first."""
    ids = _stacked(ids)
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
    _check_halves(caller, ids)
    return _module_for(ids).stack([ids.low, ids.high], axis=-1)


def _stacked(ids: IdsLike) -> IdsLike:
    """A list of `Keys` as one, and any other ids as they are."""
    if isinstance(ids, (list, tuple)) and ids and all(isinstance(each, Keys) for each in ids):
        return Keys.concatenate(cast(Keys, each)[None] for each in ids)
    return ids


def _check_halves(caller: str, ids: Keys) -> None:
    if any(getattr(half, "dtype", None) != np.uint32 for half in (ids.low, ids.high)):
        raise js.SignatureError(
            f"{caller}: the two halves of a Keys must stay uint32; make it with embedding.keys"
        )


def _below(a: Keys, b: Keys) -> HostOrDeviceArray:
    return ((a.high ^ _SIGN) < (b.high ^ _SIGN)) | ((a.high == b.high) & (a.low < b.low))


def _module_for(*trees: object) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array, and otherwise NumPy, so keys stay on the host."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def _kind_of(*parts: Keys) -> type[Keys]:
    """The class of keys that are picked from these."""
    return _Namespaced if any(isinstance(each, _Namespaced) for each in parts) else Keys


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
