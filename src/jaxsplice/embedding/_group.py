"""What one call on several tables takes, whether they are sharded or not."""

import dataclasses
import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice.embedding._library import Handle
from jaxsplice.embedding._types import HostOrDeviceArray


class Change(enum.IntEnum):
    """The writes that take ids, numbered as Change in exchange.h."""

    ACCUMULATE = 0
    APPLY_GRADIENTS = 1
    INSERT = 2
    ERASE = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rate:
    """A step's learning rate. Unless it is `scheduled`, each optimizer uses its own."""

    value: HostOrDeviceArray | np.generic = np.float32(0)  # noqa: RUF009 - immutable
    scheduled: HostOrDeviceArray | np.generic = np.False_


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """The arguments of `step`."""

    rate: Rate
    scale: HostOrDeviceArray
    skip: HostOrDeviceArray


def stacked(handles: Sequence[Handle]) -> HostOrDeviceArray:
    """The argument by which a method of the first table reaches them all."""
    if len(handles) == 1:
        return np.zeros((0, 4), np.uint32)
    leaves = jax.tree.leaves(handles)
    return np.stack(leaves) if all(type(x) is np.ndarray for x in leaves) else jnp.stack(leaves)
