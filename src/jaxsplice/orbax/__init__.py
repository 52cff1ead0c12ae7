"""Orbax checkpoints of a whole state, with the rows of its tables. It needs `orbax-checkpoint`."""

from jaxsplice.orbax._handler import Restore, Save

__all__ = ["Restore", "Save"]
