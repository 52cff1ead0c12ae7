"""What one call on several tables takes, whether they are sharded or not."""

import dataclasses
import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice.embedding._feature import Reader
from jaxsplice.embedding._library import Handle
from jaxsplice.embedding._shards import Shards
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


@jax.custom_batching.custom_vmap
def _zero_after(arrays: Sequence[jax.Array]) -> jax.Array:
    """A zero that JAX cannot take for a constant of a loop. It compiles to one all the same."""
    return jnp.zeros((), np.uint32)


_zero_after.def_vmap(lambda size, batched, arrays: (_zero_after(arrays), False))


class Together(Reader):
    """Tables that one call serves. It is a method of the first, which reaches the others."""

    tables: Sequence[Shards]

    def every_lane(self, after: Sequence[object], method: str = "every_lane") -> jax.Array:
        """A zero that every enclosing vmap batches. Where none can, the error names `method`.

        It varies in a loop if any array of `after` does. Those must not be floats.
        """
        traced = [each for each in after if isinstance(each, jax.core.Tracer)]
        zero = _zero_after(traced) if traced else np.zeros((), np.uint32)
        return self.tables[0].each(method, zero)[0]

    @property
    def _first(self) -> Handle:
        return self.tables[0].handle

    @property
    def _handles(self) -> HostOrDeviceArray:
        """The argument by which a method of the first table reaches them all."""
        if len(self.tables) == 1:
            return np.zeros((0, 4), np.uint32)
        leaves = jax.tree.leaves([table.handle for table in self.tables])
        return np.stack(leaves) if all(type(x) is np.ndarray for x in leaves) else jnp.stack(leaves)
