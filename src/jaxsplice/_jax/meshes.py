"""Meshes, and the mesh axes that JAX's types carry."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxsplice._jax import partitioner
from jaxsplice._jax.features import MESHES, OPS, Feature

MeshAxes = str | tuple[str, ...] | None
"""The mesh axes over which one axis of an array is sharded."""


def _outside_meshes(*values: Array) -> Sequence[Array]:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(v).sharding.mesh for v in values)]
    if any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        MESHES.refuse()
    return values


vary_together: Callable[..., Sequence[Array]] = MESHES.find(
    "jax._src.core:auto_insert_reshard", fallback=_outside_meshes
)
"""Under check_vma, casts its arguments to the union of their varying axes."""

concrete_mesh: Callable[[], Mesh] = Feature("ordered calls on several devices").find(
    "jax._src.mesh:get_concrete_mesh"
)
"""The mesh of jax.set_mesh. The public function refuses to run under a trace."""

_check_vma = MESHES.find("jax._src.config:_check_vma")

InShardMap = OPS.find("jax.interpreters.mlir:SPMDAxisContext")
"""The axis context of code that is lowered inside a shard_map."""


def tracks_varying_axes() -> bool:
    """Whether this is inside a shard_map with check_vma on."""
    return bool(_check_vma.value)


def untracked_varying_axes() -> AbstractContextManager[None]:
    return _check_vma(False)


def partitions(spec: PartitionSpec) -> tuple[MeshAxes, ...]:
    """The entries of a PartitionSpec. Iterating fails if it has reduced or unreduced axes."""
    return tuple(getattr(spec, "_partitions", spec))


def axes_that_lose_order(context: Any) -> tuple[str, ...]:
    """The axes that the shard_map being lowered leaves out, if XLA would abort on a token there.

    `context` is JAX's `ModuleContext`. JAX 0.10 has this fault, and so has the older partitioner.
    """
    axes = context.axis_context
    if not isinstance(axes, InShardMap) or axes.mesh.size == 1:
        return ()
    free = tuple(name for name in axes.mesh.axis_names if name not in axes.manual_axes)
    if not partitioner.is_shardy():
        return free
    spanned = math.prod(axes.mesh.shape[name] for name in free)
    return free if jax.__version_info__ < (0, 11) and 1 < spanned < axes.mesh.size else ()
