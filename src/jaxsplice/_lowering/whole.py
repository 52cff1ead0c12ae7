"""Runs code on every device with the whole of its arguments, in a shard_map of our own."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxsplice._jax import meshes, mlir, partitioner


def lower(
    context: mlir.Context, values: Sequence[ir.Value], body: Callable[..., list[Array]]
) -> list[ir.Value]:
    """Emits `body` where a shard_map holds every axis of `mesh_of(context)`."""
    mesh = mesh_of(context)
    if free := set(mesh.auto_axes):
        body = functools.partial(_gathered, body, mesh, free)
        values = list(map(_set_apart, values))
    with jax.sharding.use_abstract_mesh(mesh), meshes.untracked_varying_axes():
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.operands]
        return context.with_types(plain, context.results).lower(body, values)


def _gathered(
    body: Callable[..., list[Array]], mesh: AbstractMesh, axes: set[str], *operands: Array
) -> list[Array]:
    """Empty arrays do not cross the shard_map, since XLA's older partitioner may abort on them."""

    def inside(*given: Array | None) -> list[Array]:
        pairs = zip(given, operands, strict=True)
        return body(*(jnp.zeros(like.shape, like.dtype) if x is None else x for x, like in pairs))

    whole = PartitionSpec()
    return jax.shard_map(
        inside, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=axes, check_vma=False
    )(*(None if 0 in x.shape else x for x in operands))


def _set_apart(value: ir.Value) -> ir.Value:
    """The same array, for a shard_map to gather.

    Given the array itself, XLA would compute it whole on each device, and all that follows from it.
    """
    if not partitioner.is_shardy():
        return value
    neither = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return sdy.propagation_barrier(value, neither)


def mesh_of(context: mlir.Context) -> AbstractMesh:
    """The program's devices. The axes that no shard_map holds are automatic."""
    mesh, held = context.shard_map_mesh, frozenset[str]()
    if mesh is not None:
        # JAX leaves a shard_map out of the program if all of its axes have size 1.
        held = context.manual_axes if context.automatic_devices < mesh.size else held
    elif not meshes.concrete_mesh().empty:
        mesh = meshes.concrete_mesh().abstract_mesh  # shard_map is lowered with it in any case.
    else:
        mesh = AbstractMesh((context.total_devices,), ("jaxsplice",))
    kinds = tuple(AxisType.Manual if name in held else AxisType.Auto for name in mesh.axis_names)
    return mesh.update(axis_types=kinds)
