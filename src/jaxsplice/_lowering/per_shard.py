"""Runs a pure call on each device's shard of the batch.

The program holds a placeholder, with a rule that tells XLA which axes are independent. Once XLA has
chosen the shardings, it asks `_partition` for the code of one device. XLA's own batch partitioner
will not do: it splits operands of size 1, and shows the kernel the padding of uneven shards. Nor
will jax.custom_partitioning, which puts an address in the program and so defeats export and caches.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy
from jax.extend.mlir.dialects import stablehlo as hlo

from jaxsplice._core.types import Shape, Shaped
from jaxsplice._jax import mlir, partitioner
from jaxsplice._jax.mlir import AxisOrder, padded, tensor_type
from jaxsplice._jax.partitioner import Proposal, Tiles
from jaxsplice._kernels import handlers
from jaxsplice._lowering.custom_call import CustomCall


def lower(
    context: mlir.Context, values: Sequence[ir.Value], call: CustomCall, batch: Shape
) -> list[ir.Value]:
    """Every array has the axes of `batch` first, of size 1 where it is shared."""
    sizes = [size for aval in (*context.operands, *context.results) for size in aval.shape]
    # A rule states every size, and cannot state one that is symbolic or zero.
    stated = all(isinstance(size, int) and size > 0 for size in sizes)
    splits = context.automatic_devices > 1 and stated and math.prod(batch) > 1
    if not splits or not partitioner.is_available():
        return call.lower(context, values)
    placeholder = partitioner.custom_call(
        handlers.SHARDED,
        result_types=[tensor_type(aval.shape, aval.dtype) for aval in context.results],
        operands=values,
        backend_config=f"{len(batch)} {context.total_devices} {call.to_text()}",
        extra_attributes={"sdy.sharding_rule": _rule(batch, context.operands, context.results)},
    )
    return list(placeholder.results)


def _rule(batch: Shape, operands: Sequence[Shaped], results: Sequence[Shaped]) -> ir.Attribute:
    """Arrays share a factor for each batch axis. Any other axis has its own, which stays whole."""
    sizes = list(batch)

    def factor(axis: int, size: int) -> int:
        if axis < len(batch) and size == batch[axis]:
            return axis
        sizes.append(size)
        return len(sizes) - 1

    def mapping(aval: Shaped) -> ir.Attribute:
        return sdy.TensorMappingAttr.get(
            [sdy.DimMappingAttr.get([factor(*each)]) for each in enumerate(aval.shape)]
        )

    mappings = list(map(mapping, operands)), list(map(mapping, results))
    whole = list(range(len(batch), len(sizes)))
    return sdy.OpShardingRuleAttr.get(
        sizes, *mappings, need_replication_factors=whole, is_custom=True
    )


@dataclass(frozen=True)
class _Tiling:
    """How a batch is laid over devices."""

    batch: Shape
    # Its axes are those of the batch, then the axes that shard_map holds, then the copies.
    devices: np.ndarray

    @classmethod
    def of(cls, tiles: Tiles, batch: Shape) -> "_Tiling":
        tiles = np.moveaxis(tiles, -2, len(batch))
        return cls(batch, tiles.reshape(*tiles.shape[: len(batch) + 1], -1))

    @property
    def counts(self) -> Shape:
        return self.devices.shape[: len(self.batch)]

    @property
    def shard(self) -> Shape:
        """The shape of a device's part of the batch, with any padding."""
        return tuple(-(-size // n) for size, n in zip(self.batch, self.counts, strict=True))

    def filled(self) -> list[Shape]:
        """For each device, the part of its shard that holds real items."""
        found = {}
        for place, device in np.ndenumerate(self.devices):
            left = np.subtract(self.batch, np.multiply(place[: len(self.batch)], self.shard))
            found[int(device)] = tuple(map(int, np.clip(left, 0, self.shard)))
        return [found[device] for device in sorted(found)]

    def without_padding(self) -> "_Tiling":
        """Gathers the axes that the devices do not divide."""
        rank = len(self.batch)
        uneven = [axis for axis in range(rank) if self.batch[axis] % self.counts[axis]]
        return _Tiling(self.batch, self._copied_along(uneven))

    def _copied_along(self, axes: Sequence[int]) -> np.ndarray:
        counts = [1 if axis in axes else count for axis, count in enumerate(self.counts)]
        tiles = np.moveaxis(self.devices, axes, range(-len(axes), 0))
        return tiles.reshape(*counts, self.devices.shape[len(counts)], -1)

    def local(self, shape: Shape, part: Shape) -> Shape:
        """The shape of an array where the batch has the shape `part`."""
        leading = (1 if size == 1 else own for size, own in zip(shape, part, strict=False))
        return (*leading, *shape[len(part) :])

    def tiles(self, array: Shaped) -> Tiles:
        """The sharding of an operand or a result."""
        rank, shape = len(self.batch), array.shape
        shared = [axis for axis in range(rank) if shape[axis] != self.batch[axis]]
        return np.expand_dims(self._copied_along(shared), tuple(range(rank, len(shape))))


def _partition(
    text: bytes, operands: Sequence[Proposal], results: Sequence[Proposal]
) -> tuple[bytes, list[Tiles], list[Tiles]]:
    """Gives one device's program, and the shardings that it takes and gives."""
    rank, total, description = text.split(b" ", 2)
    batch = np.broadcast_shapes(*(array.shape[: int(rank)] for array, _ in [*results, *operands]))
    tilings = [
        _Tiling.of(tiles, batch)
        for array, tiles in [*results, *operands]
        if array.shape[: len(batch)] == batch
    ]
    tiling = max(tilings, key=lambda each: (math.prod(each.counts), each.devices.size))
    # Inside a shard_map over other axes, XLA numbers the devices of each group from 0. A device
    # then cannot look up which of its items are real.
    if tiling.devices.size != int(total):
        tiling = tiling.without_padding()
    takes, gives = [array for array, _ in operands], [array for array, _ in results]
    with partitioner.new_ir_context():
        program = _program(CustomCall.from_text(description), tiling, takes, gives)
    return program, list(map(tiling.tiles, takes)), list(map(tiling.tiles, gives))


def _program(
    call: CustomCall, tiling: _Tiling, operands: Sequence[Shaped], results: Sequence[Shaped]
) -> bytes:
    """The code of one device. If its shard is padded, the kernel sees only the real items."""

    def types(arrays: Sequence[Shaped], part: Shape) -> list[ir.RankedTensorType]:
        return [tensor_type(tiling.local(array.shape, part), array.dtype) for array in arrays]

    def on_part(values: Sequence[ir.Value], part: Shape) -> list[ir.Value]:
        if part == tiling.shard:
            return _call(call, values, types(results, part))
        zeros = [mlir.constant(np.zeros((), array.dtype)) for array in results]
        padded_types = types(results, tiling.shard)
        if 0 in part:
            return [hlo.broadcast(z, t.shape) for z, t in zip(zeros, padded_types, strict=True)]
        real = [
            hlo.slice(value, [0] * like.rank, like.shape, [1] * like.rank)
            for value, like in zip(values, types(operands, part), strict=True)
        ]
        return list(map(_pad, _call(call, real, types(results, part)), zeros, padded_types))

    with ir.Location.name(call.title, ir.Location.unknown()):
        module = ir.Module.create()
        signature = types(operands, tiling.shard), types(results, tiling.shard)
        block = func.FuncOp("main", signature, ip=ir.InsertionPoint(module.body)).add_entry_block()
        filled = tiling.filled()
        parts = sorted(set(filled))
        with ir.InsertionPoint(block):
            if len(parts) == 1:
                func.return_(on_part(block.arguments, parts[0]))
            else:
                case = hlo.CaseOp(signature[1], _by_device(map(parts.index, filled)), len(parts))
                for region, part in zip(case.regions, parts, strict=True):
                    with ir.InsertionPoint(region.blocks.append()):
                        hlo.return_(on_part(block.arguments, part))
                func.return_(case.results)
        return bytes(partitioner.to_bytecode(module))


def _call(
    call: CustomCall, values: Sequence[ir.Value], types: Sequence[ir.RankedTensorType]
) -> list[ir.Value]:
    def layouts(
        orders: Sequence[AxisOrder], arrays: Sequence[ir.RankedTensorType]
    ) -> list[tuple[int, ...]]:
        pairs = zip(padded(orders, len(arrays)), arrays, strict=True)
        return [order or tuple(reversed(range(array.rank))) for order, array in pairs]

    attributes = {"op": call.title, **dict(call.attributes)}
    operation = partitioner.custom_call(
        call.handler,
        result_types=types,
        operands=list(values),
        api_version=4,
        backend_config={name: ir.StringAttr.get(value) for name, value in attributes.items()},
        operand_output_aliases=dict(call.aliases),
        operand_layouts=layouts(call.operand_orders, [value.type for value in values]),
        result_layouts=layouts(call.result_orders, types),
    )
    return list(operation.results)


def _by_device(values: Iterable[int]) -> ir.Value:
    """The entry of `values` for the device that runs the code."""
    table = mlir.constant(np.fromiter(values, np.int32))
    return hlo.reshape(
        tensor_type((), np.int32), hlo.dynamic_slice(table, [hlo.partition_id()], [1])
    )


def _pad(value: ir.Value, zero: ir.Value, like: ir.RankedTensorType) -> ir.Value:
    missing = [full - own for full, own in zip(like.shape, value.type.shape, strict=True)]
    return hlo.pad(value, zero, [0] * like.rank, missing, [0] * like.rank)


partitioner.register(handlers.SHARDED, _partition)
