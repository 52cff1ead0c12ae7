"""Warns when a library that stores pytrees is given a handle, as it would store only the id.

To such a library the id is an ordinary array. But it asks for each leaf's path, and a handle can
see who is asking.
"""

import sys
import warnings
from types import FrameType

from jax.tree_util import GetAttrKey

_SAVERS = ("orbax.checkpoint.", "equinox._serialisation", "flax.serialization")


class _IdOfResource(str):
    """The name of a handle's leaf in Flax NNX.

    NNX turns a handle into a dict, and only this key is left to notice a saver spelling it.
    """

    __slots__ = ()

    def __str__(self) -> str:
        if (asker := _asker(sys._getframe().f_back)).startswith(_SAVERS):
            _warn(asker)
        return super().__str__()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (super().__str__(),)


_KEY, _NNX_KEY = GetAttrKey("id"), GetAttrKey(_IdOfResource("id"))


def leaf_key() -> GetAttrKey:
    """The last part of the path to an id. A handle's flattening function calls this."""
    asker = _asker(sys._getframe(1).f_back)
    if asker.startswith(_SAVERS):
        _warn(asker)
    # msgpack takes no subclass of `str`, so that key is only for a program that may use Orbax.
    is_watched = asker.startswith("flax.nnx.") and "orbax.checkpoint" in sys.modules
    return _NNX_KEY if is_watched else _KEY


def _asker(frame: FrameType | None) -> str:
    """The name of the nearest module outside JAX, from this frame up."""
    while frame is not None:
        if not (module := str(frame.f_globals.get("__name__"))).startswith("jax."):
            return module
        frame = frame.f_back
    return ""


def _warn(module: str) -> None:
    warnings.warn(
        f"{module.partition('.')[0]} stores and restores only the id of a jaxsplice table or "
        "resource, and none of its contents. For a table, use jaxsplice.orbax.Save and "
        "Restore, or Table.save and Table.load. Leave other resources out of the state",
        RuntimeWarning,
        stacklevel=1,  # One place, so that it shows once and not for each walk of the tree.
    )
