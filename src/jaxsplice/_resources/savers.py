"""Warns when a library that stores pytrees is given a handle, as it would store only the id.

To such a library the id is an ordinary array. But it asks for each leaf's path, and a handle can
see who is asking.
"""

import functools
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
    return _NNX_KEY if asker.startswith("flax.nnx.") and _flax_packs_the_key() else _KEY


@functools.cache
def _flax_packs_the_key() -> bool:
    """Has `flax.serialization.msgpack_serialize` take our key for a string. False if it cannot.

    It packs only exact types, and has no public way to add one. So this wraps the function that it
    calls for any other type, which goes on as before for all but our key.
    """
    module = sys.modules.get("flax.serialization")
    if (pack := getattr(module, "_msgpack_ext_pack", None)) is None:
        return False

    def pack_key(value: object) -> object:
        if not isinstance(value, _IdOfResource):
            return pack(value)
        _warn("flax")
        return _KEY.name

    vars(module)["_msgpack_ext_pack"] = pack_key
    return True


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
