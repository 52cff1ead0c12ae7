"""Which devices run a block of a shard_map, and whether all of them are sure to."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jaxsplice._lowering import modules, stored
from jaxsplice._lowering.modules import Module
from jaxsplice._lowering.reports import Groups


@dataclass(frozen=True)
class Scope:
    """A mesh, and the axes of it that the enclosing shard_maps hold."""

    sizes: tuple[tuple[str, int], ...] = ()
    devices: tuple[int, ...] = ()  # Their numbers in the program, in the mesh's order.
    held: frozenset[str] = frozenset()
    mesh: ir.Attribute | None = None  # As the program names it.

    @classmethod
    def holding_all(cls, devices: int) -> "Scope":
        return cls((("", devices),), tuple(range(devices)), frozenset([""]))

    @classmethod
    def holding_none(cls, module: Module) -> "Scope":
        """That of the code outside all shard_maps."""
        line = sdy.MeshAttr.get([sdy.MeshAxisAttr.get("jaxsplice", module.devices)])
        return cls._on(module, next(_meshes(module), line), frozenset())

    def inside(self, module: Module, shard_map: ir.Operation) -> "Scope":
        axes = sdy.ManualAxesAttr(shard_map.attributes["manual_axes"])
        held = self.held | {axes[index] for index in range(len(axes))}
        return self._on(module, mesh_of(module, shard_map), held)

    @classmethod
    def _on(cls, module: Module, named: ir.Attribute, held: frozenset[str]) -> "Scope":
        found = named
        if isinstance(named, ir.FlatSymbolRefAttr):
            found = module.symbols[named.value].attributes["mesh"]
        mesh = sdy.MeshAttr(found)
        sizes = tuple((axis.name, axis.size) for axis in map(sdy.MeshAxisAttr, mesh.axes))
        devices = tuple(mesh.device_ids or range(math.prod(size for _, size in sizes)))
        return cls(sizes, devices, held, named)

    def along(self, axes: frozenset[str]) -> Groups:
        """The sets of devices that differ only on these axes."""
        grid = np.reshape(self.devices, [size for _, size in self.sizes])
        moved = [place for place, (name, _) in enumerate(self.sizes) if name in axes]
        rows = np.moveaxis(grid, moved, range(-len(moved), 0))
        size = math.prod(grid.shape[place] for place in moved)
        return tuple(map(tuple, rows.reshape(-1, size).tolist()))

    @property
    def peers(self) -> Groups:
        """The devices that run this code on different values."""
        return self.along(self.held)

    @property
    def copies(self) -> Groups:
        """The devices over which XLA partitions this code. They always take the same branch."""
        return self.along(self.free)

    @property
    def free(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.sizes) - self.held

    def groups_of(self, operation: ir.Operation) -> Groups | None:
        """The devices that a collective joins, if it says."""
        if "replica_groups" not in operation.attributes:
            return None
        listed = operation.attributes["replica_groups"]
        if isinstance(listed, ir.DenseIntElementsAttr):
            rows = np.reshape(modules.integers(listed), ir.RankedTensorType(listed.type).shape)
            return tuple(map(tuple, rows.tolist()))
        # Newer versions of JAX name mesh axes, in an attribute that Python can read only as text.
        _, _, axes = str(listed).rpartition("axes = ")
        names = frozenset(re.findall(r'name = "([^"]*)">', axes))
        known = names and names <= dict(self.sizes).keys() and "sub_axis" not in axes
        return self.along(names) if known else None

    def joins_peers(self, collective: ir.Operation) -> bool:
        """Whether a collective may make devices wait that could take different branches."""
        groups, copies = self.groups_of(collective), list(map(set, self.copies))
        return groups is None or not all(any(set(g) <= c for c in copies) for g in groups)

    def runs_together(self, module: Module, construct: ir.Operation, block: ir.Block) -> bool:
        """Whether all devices run a block of a cond or loop equally often, if all reach it."""
        if construct.name == modules.LOOP and _is_counted(construct):
            return True
        # A collective of all the peers would never end otherwise.
        found = (self.groups_of(each) for each in module.within(block, regions=False))
        return any(groups and len(groups[0]) >= len(self.peers[0]) for groups in found)


def shardings_of(shard_map: ir.Operation, name: str) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(shard_map.attributes[name]).shardings)


def mesh_of(module: Module, shard_map: ir.Operation) -> ir.Attribute:
    """The mesh, or its name. A shard_map that takes and gives nothing leaves that to the module."""
    for sharding in shardings_of(shard_map, "in_shardings") + shardings_of(
        shard_map, "out_shardings"
    ):
        return sdy.TensorShardingAttr(sharding).mesh_or_ref
    return next(_meshes(module), sdy.MeshAttr.get([]))


def _meshes(module: Module) -> Iterator[ir.Attribute]:
    """The module's meshes that have axes."""
    (body,) = modules.blocks_of(module.operation)
    for each in modules.operations_of(body):
        if each.name == "sdy.mesh" and sdy.MeshAttr(each.attributes["mesh"]).axes:
            yield each.attributes["mesh"]


def whole(mesh: ir.Attribute, types: Sequence[ir.Type]) -> list[ir.Attribute]:
    """The shardings of arrays or tokens that every device has all of."""
    axis = sdy.DimensionShardingAttr.get([], is_closed=True)
    return [sdy.TensorShardingAttr.get(mesh, [axis] * getattr(x, "rank", 0)) for x in types]


def is_collective(operation: ir.Operation) -> bool:
    return operation.name in _COLLECTIVES or stored.handler_of(operation) == "ragged_all_to_all"


_COLLECTIVES = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("all_gather", "all_reduce", "all_to_all", "reduce_scatter"),
        *("collective_broadcast", "collective_permute", "send", "recv"),
    )
)


def may_differ(operation: ir.Operation) -> bool:
    """Whether it is a cond or a loop that two devices might run differently."""
    is_open_loop = operation.name == modules.LOOP and not _is_counted(operation)
    return is_open_loop or operation.name in modules.CONDS


def _is_counted(loop: ir.Operation) -> bool:
    """Whether constants alone decide how long a loop runs, as they do for a scan."""
    test, body = modules.blocks_of(loop)
    carried = [*test.arguments, *body.arguments]
    todo, seen = list(modules.last_of(test).operands), set()
    while todo:
        if (value := todo.pop()) in seen:
            continue
        seen.add(value)
        if value in carried:
            place = ir.BlockArgument(value).arg_number
            todo += [loop.operands[place], modules.last_of(body).operands[place]]
        elif isinstance(value.owner, ir.Block) or not _is_arithmetic(value.owner.operation):
            return False
        else:
            todo += value.owner.operands
    return True


def _is_arithmetic(operation: ir.Operation) -> bool:
    """For XLA's older partitioner, JAX also marks a loop's counter with its sharding."""
    return operation.name in _ARITHMETIC or stored.handler_of(operation) == "Sharding"


_ARITHMETIC = frozenset(
    f"stablehlo.{name}" for name in ("constant", "add", "subtract", "compare", "convert")
)
