"""Checks of the numbers that configure a table, or that its methods take."""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice.embedding._types import FloatsLike, HostOrDeviceArray

FLOAT32_MAX = float(np.finfo(np.float32).max)
_ARRAYS = (np.generic, np.ndarray, jax.Array)


class OptionError(js.Error, ValueError):
    """An option of a table, an optimizer or an initializer is out of range."""


def integer(owner: str, name: str, value: object, low: int, high: int) -> int:
    value = _scalar(value)
    if type(value) is int and low <= value <= high:
        return value
    raise OptionError(f"{owner}: '{name}' must be an integer from {low} to {high}, not {value!r}")


def choice(owner: str, name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise OptionError(f"{owner}: '{name}' must be {' or '.join(map(repr, choices))}, not {value!r}")


def set_real(options: object, name: str, low: float = 0, below: float = math.inf) -> None:
    """Checks a field of a frozen dataclass, and makes it a plain float."""
    value = _scalar(getattr(options, name))
    if (
        (type(value) is int or type(value) is float)
        and abs(value) <= FLOAT32_MAX
        and low <= value < below
    ):
        object.__setattr__(options, name, float(value))
        return
    bounds = f" of at least {low:g}" if low > -math.inf else ""
    bounds += f" and below {below:g}" if below < math.inf else ""
    cure = ""
    if callable(value):
        cure = "; for a schedule, call table.step(learning_rate=schedule(count))"
    raise OptionError(
        f"{type(options).__name__}: '{name}' must be a finite number{bounds}, not {value!r}{cure}"
    )


def floats(
    caller: str, name: str, values: FloatsLike, shape: tuple[int, ...] | None = None
) -> HostOrDeviceArray:
    """`values` as float32, which must have `shape` if one is given."""
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (np.floating, np.integer, np.bool_)):
        raise js.SignatureError(f"{caller}: '{name}' must be real numbers, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise js.SignatureError(f"{caller}: '{name}' has shape {array.shape}, but needs {shape}")
    return array if array.dtype == np.float32 else array.astype(np.float32)


def _scalar(value: object) -> object:
    """The Python number in a concrete array of rank 0. Any other value is returned as it is."""
    if not isinstance(value, _ARRAYS) or isinstance(value, jax.core.Tracer):
        return value
    number = value.ndim == 0 and isinstance(value.dtype, np.dtype)  # Not a PRNG key.
    return value.item() if number else value
