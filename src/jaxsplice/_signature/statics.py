"""The static values of a call: their checks, and their use as a key."""

import math
import numbers
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxsplice._errors import SignatureError
from jaxsplice._signature import limits
from jaxsplice._signature.model import Static, StaticValue

# For each type of static, the classes whose values are converted to it.
_ACCEPTED: dict[type, type | tuple[type, ...]] = {
    int: numbers.Integral,
    float: numbers.Real,
    bool: (bool, np.bool_),
    str: str,
}


class Statics(Mapping[str, StaticValue]):
    """A call's static values, in the signature's order, usable as a cache key."""

    __slots__ = ("_key", "_values")

    def __init__(self, values: Mapping[str, StaticValue]) -> None:
        self._values = dict(values)
        self._key = ", ".join(f"{name}={_exact(value)}" for name, value in self._values.items())

    @property
    def key(self) -> str:
        """Text that is equal only for the same names, types and bits, in every process.

        Equality and the hash use it. The values would not do, as `0.0 == -0.0` and `nan != nan`,
        nor would `repr`, which writes every NaN alike.
        """
        return self._key

    def __getitem__(self, name: str) -> StaticValue:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statics) and self._key == other._key

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._values.items())


def _exact(value: StaticValue) -> str:
    if isinstance(value, float) and math.isnan(value):
        return f"nan(0x{struct.pack('>d', value).hex()})"
    return repr(value)


def convert(static: Static, value: Any) -> StaticValue:
    """`value` as the plain Python type of `static`, or a TypeError that completes a sentence."""
    kind = static.type
    if kind is tuple:
        return _integers(value)
    if type(value) is not kind:
        if not isinstance(value, _ACCEPTED[kind]) or isinstance(value, bool):
            raise TypeError(f"must be a Python {kind.__name__}, not {type(value).__name__}")
        try:
            value = str.__str__(value) if kind is str else kind(value)
        except OverflowError:
            raise TypeError("is too large for a float") from None
    if kind is int and value not in limits.INT64:
        raise TypeError("does not fit in 64 bits")
    if kind is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise TypeError("is not valid Unicode") from None
    return value


def _integers(value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"must be a tuple of Python ints, not {type(value).__name__}")
    try:
        return tuple(cast(int, convert(Static("", int), each)) for each in value)
    except TypeError as error:
        raise TypeError(f"has an entry that {error}") from None


def _advice(static: Static, value: object) -> str:
    """What to do about arrays that were given for a static, as the end of a sentence."""
    entries = value if static.type is tuple and isinstance(value, tuple | list) else [value]
    arrays = [each for each in entries if hasattr(each, "shape")]
    try:
        concrete = list(map(np.asarray, arrays))
    except TypeError:  # A tracer has no values.
        cure = "it is fixed when the call is traced, so list it in jit's static_argnames"
    else:
        cure = f"write np.asarray({static.name}).tolist()" if concrete else ""
    return cure and f"; {cure}, or declare it as an array"


def bind_statics(title: str, declared: Sequence[Static], given: Mapping[str, object]) -> Statics:
    """The `given` keywords, checked and with defaults filled in. Errors start with `title`."""
    values = {}
    for static in declared:
        if static.name in given:
            try:
                values[static.name] = convert(static, given[static.name])
            except TypeError as error:
                advice = _advice(static, given[static.name])
                raise SignatureError(f"{title}: static '{static.name}' {error}{advice}") from None
        elif static.default is not None:
            values[static.name] = static.default
    for name in given:
        if name not in values:
            known = ", ".join(static.name for static in declared) or "none"
            raise SignatureError(f"{title}: unexpected keyword '{name}' (static keywords: {known})")
    for static in declared:
        if static.name not in values:
            raise SignatureError(
                f"{title}: static '{static.name}' is missing; pass"
                f" {static.name}=<{static.type.__name__}>"
            )
    return Statics(values)
