"""Warns when a library that stores pytrees is given a handle, as it would store only the id.

To such a library the id is an ordinary array. But it asks for each leaf's path, and a handle can
see who is asking.
"""

import sys
import warnings
from types import FrameType

from jax.tree_util import GetAttrKey

_SAVERS = ("orbax.checkpoint.", "equinox._serialisation")


class _IdOfResource(str):
    """The name of a handle's leaf.

    Flax NNX turns a handle into a dict, and only this key is left to notice Orbax spelling it.
    """

    __slots__ = ()

    def __str__(self) -> str:
        _warn_if_saver(sys._getframe().f_back)
        return super().__str__()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (super().__str__(),)


_KEY = GetAttrKey(_IdOfResource("id"))


def leaf_key() -> GetAttrKey:
    """The last part of the path to an id. A handle's flattening function calls this."""
    _warn_if_saver(sys._getframe(1).f_back)
    return _KEY


def _warn_if_saver(frame: FrameType | None) -> None:
    while frame is not None and _module(frame).startswith("jax."):
        frame = frame.f_back
    if frame is not None and (module := _module(frame)).startswith(_SAVERS):
        warnings.warn(
            f"{module.partition('.')[0]} stores and restores only the id of a jaxsplice table or "
            "resource, and none of its contents. For a table, use jaxsplice.orbax.Save and "
            "Restore, or Table.save and Table.load. Leave other resources out of the state",
            RuntimeWarning,
            stacklevel=1,  # One place, so that it shows once and not for each walk of the tree.
        )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
