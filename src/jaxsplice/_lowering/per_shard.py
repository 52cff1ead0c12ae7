"""Runs a pure call on each device's shard of the batch.

The program holds a placeholder, with a rule that tells XLA which axes are independent. Once XLA has
chosen the shardings, it asks `_partition` for the code of one device. XLA's own batch partitioner
will not do: it splits operands of size 1, and shows the kernel the padding of uneven shards. Nor
will jax.custom_partitioning, which puts an address in the program and so defeats export and caches.
"""

import dataclasses
import math
from collections.abc import Sequence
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
from jaxsplice._lowering import modules, reports, stored, whole
from jaxsplice._lowering.custom_call import CustomCall
from jaxsplice._lowering.stored import Placeholder


def lower(
    context: mlir.Context, values: Sequence[ir.Value], call: CustomCall, batch: Shape
) -> list[ir.Value]:
    """Every array has the axes of `batch` first, of size 1 where it is shared."""
    if context.automatic_devices == 1:
        return call.lower(context, values)
    can_split, fails = is_splittable(context), stored.FAILS in dict(call.attributes)
    # A call that every device makes in full can also fail in one process, or on one device first.
    if not (fails or (can_split and math.prod(batch) > 1)):
        return call.lower(context, values)
    if not can_split:  # `together.py` shares the failures of any call that is in a shard_map.
        return whole.lower(context, values, lambda *operands: call(operands, context.results))
    types = [tensor_type(aval.shape, aval.dtype) for aval in context.results]
    return _emit(Placeholder(len(batch), context.total_devices, call), values, types)


def is_splittable(context: mlir.Context) -> bool:
    """Whether XLA can be given a rule by which to split the call."""
    sizes = [size for aval in (*context.operands, *context.results) for size in aval.shape]
    # A rule needs an operand. It states every size, and cannot state one that is symbolic or zero.
    stated = bool(context.operands) and all(isinstance(size, int) and size > 0 for size in sizes)
    return stated and partitioner.is_available()


def reporting(placeholder: ir.Operation) -> tuple[list[ir.Value], ir.Value]:
    """As `reports.reporting`, for a call on shards.

    XLA takes the report to be the same on all devices that share the batch. Each has its own until
    they have agreed.
    """
    old = Placeholder.of(placeholder)
    told = {name: text for name, text in old.call.attributes if name != stored.FAILS}
    new = old.with_attributes({**told, stored.REPORT: "1"})
    types = [each.type for each in placeholder.results]
    *results, report = _emit(new, list(placeholder.operands), types)
    return results, report


def after(mark: ir.Value, value: ir.Value, devices: int) -> ir.Value:
    """The same array, but none of its shards is ready before `mark` is."""
    kind = ir.RankedTensorType(value.type)
    if not kind.has_static_shape or 0 in kind.shape:
        return reports.after(mark, [value], [None])[0]
    shared = hlo.reshape(tensor_type((1,) * (kind.rank + 1), np.uint8), mark)
    fence = CustomCall("wait", handlers.FENCE, aliases=((1, 0),))
    return _emit(Placeholder(kind.rank, devices, fence), [shared, value], [kind])[0]


def _emit(
    placeholder: Placeholder, values: Sequence[ir.Value], types: Sequence[ir.Type]
) -> list[ir.Value]:
    operands = [tuple(ir.RankedTensorType(each.type).shape) for each in values]
    results = [tuple(ir.RankedTensorType(each).shape) for each in types]
    batch = np.broadcast_shapes(*(shape[: placeholder.batch_rank] for shape in operands + results))
    report = [reports.report_type()] * (stored.REPORT in dict(placeholder.call.attributes))
    operation = partitioner.custom_call(
        handlers.SHARDED,
        result_types=[*types, *report],
        operands=values,
        backend_config=placeholder.to_text(),
        extra_attributes={"sdy.sharding_rule": _rule(batch, operands, results, bool(report))},
    )
    return list(operation.results)


def _rule(
    batch: Shape, operands: Sequence[Shape], results: Sequence[Shape], has_report: bool
) -> ir.Attribute:
    """Arrays share a factor for each batch axis. Any other axis has its own, which stays whole."""
    sizes = list(batch)

    def factor(axis: int, size: int) -> int:
        if axis < len(batch) and size == batch[axis]:
            return axis
        sizes.append(size)
        return len(sizes) - 1

    def mapping(shape: Shape, first_axis: int = 0) -> ir.Attribute:
        return sdy.TensorMappingAttr.get(
            [sdy.DimMappingAttr.get([factor(*each)]) for each in enumerate(shape, first_axis)]
        )

    mappings = list(map(mapping, operands)), list(map(mapping, results))
    if has_report:
        mappings[1].append(mapping((reports.BYTES,), first_axis=len(batch)))
    core = list(range(len(batch), len(sizes)))
    return sdy.OpShardingRuleAttr.get(
        sizes, *mappings, need_replication_factors=core, is_custom=True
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

    def whole(self) -> Tiles:
        """The sharding of a vector that every device has all of."""
        copied = self._copied_along(range(len(self.batch)))
        return copied.reshape(1, *copied.shape[len(self.batch) :])

    def tiles(self, array: Shaped) -> Tiles:
        """The sharding of an operand or a result."""
        rank, shape = len(self.batch), array.shape
        shared = [axis for axis in range(rank) if shape[axis] != self.batch[axis]]
        return np.expand_dims(self._copied_along(shared), tuple(range(rank, len(shape))))


def _partition(
    text: bytes, operands: Sequence[Proposal], results: Sequence[Proposal]
) -> tuple[bytes, list[Tiles], list[Tiles]]:
    """Gives one device's program, and the shardings that it takes and gives."""
    placeholder = Placeholder.from_text(text.decode())
    rank, has_report = placeholder.batch_rank, stored.REPORT in dict(placeholder.call.attributes)
    if has_report:
        *results, _ = results
    batch = np.broadcast_shapes(*(array.shape[:rank] for array, _ in [*results, *operands]))
    tilings = [
        _Tiling.of(tiles, batch)
        for array, tiles in [*results, *operands]
        if array.shape[: len(batch)] == batch
    ]
    tiling = max(tilings, key=lambda each: (math.prod(each.counts), each.devices.size))
    # Inside a shard_map over other axes, XLA numbers the devices of each group from 0. A device
    # then cannot look up which of its items are real.
    if tiling.devices.size != placeholder.devices:
        tiling = tiling.without_padding()
    takes, gives = [array for array, _ in operands], [array for array, _ in results]
    with partitioner.new_ir_context():
        program = _program(placeholder, tiling, takes, gives)
    shardings = list(map(tiling.tiles, gives)) + [tiling.whole()] * has_report
    return program, list(map(tiling.tiles, takes)), shardings


def _program(
    placeholder: Placeholder, tiling: _Tiling, operands: Sequence[Shaped], results: Sequence[Shaped]
) -> bytes:
    """The code of one device. If its shard is padded, the kernel sees only the real items."""
    told = dict(placeholder.call.attributes)
    gives_report = stored.REPORT in told
    fails = gives_report or stored.FAILS in told
    if tiling.shard != tiling.batch:
        told[stored.SHARD] = "1"
    call = dataclasses.replace(placeholder.call, attributes=tuple(told.items()))

    def types(arrays: Sequence[Shaped], part: Shape) -> list[ir.RankedTensorType]:
        return [tensor_type(tiling.local(array.shape, part), array.dtype) for array in arrays]

    def made(values: Sequence[ir.Value], part: Shape) -> tuple[list[ir.Value], list[ir.Value]]:
        """The results, and a report if the call can fail."""
        plain = _call(call, values, types(results, part))
        if not fails:
            return list(plain.results), []
        found, report = reports.reporting(plain)
        modules.replace(plain, found)
        return found, [report]

    def on_part(values: Sequence[ir.Value], part: Shape) -> list[ir.Value]:
        if part == tiling.shard:
            found, report = made(values, part)
            return found + report
        zeros = [mlir.constant(np.zeros((), array.dtype)) for array in results]
        full = types(results, tiling.shard)
        if 0 in part:
            found = [hlo.broadcast(z, t.shape) for z, t in zip(zeros, full, strict=True)]
            return [*found, reports.empty()] if fails else found
        real = [
            hlo.slice(value, [0] * like.rank, like.shape, [1] * like.rank)
            for value, like in zip(values, types(operands, part), strict=True)
        ]
        found, report = made(real, part)
        return [*map(_pad, found, zeros, full), *report]

    def on_own_part(values: Sequence[ir.Value]) -> list[ir.Value]:
        filled = tiling.filled()
        parts = sorted(set(filled))
        if len(parts) == 1:
            return on_part(values, parts[0])
        given = types(results, tiling.shard) + [reports.report_type()] * fails
        case = hlo.CaseOp(given, reports.by_device(map(parts.index, filled)), len(parts))
        for region, part in zip(case.regions, parts, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                hlo.return_(on_part(values, part))
        return list(case.results)

    def raised(found: Sequence[ir.Value]) -> list[ir.Value]:
        *arrays, report = found
        everyone = (tuple(range(placeholder.devices)),)
        mark = reports.raised(report, everyone, reports.can_be_patient(call.handler))
        return reports.after(mark, arrays, list(map(reports.layout, call.result_orders)))

    with ir.Location.name(call.title, ir.Location.unknown()):
        module = ir.Module.create()
        gives = types(results, tiling.shard) + [reports.report_type()] * gives_report
        signature = types(operands, tiling.shard), gives
        block = func.FuncOp("main", signature, ip=ir.InsertionPoint(module.body)).add_entry_block()
        with ir.InsertionPoint(block):
            found = on_own_part(block.arguments)
            func.return_(raised(found) if fails and not gives_report else found)
        return bytes(partitioner.to_bytecode(module))


def _call(
    call: CustomCall, values: Sequence[ir.Value], types: Sequence[ir.RankedTensorType]
) -> ir.Operation:
    def layouts(
        orders: Sequence[AxisOrder], arrays: Sequence[ir.RankedTensorType]
    ) -> list[tuple[int, ...]]:
        pairs = zip(padded(orders, len(arrays)), arrays, strict=True)
        return [order or tuple(reversed(range(array.rank))) for order, array in pairs]

    attributes = {"op": call.title, **dict(call.attributes)}
    return partitioner.custom_call(
        call.handler,
        result_types=types,
        operands=list(values),
        api_version=4,
        backend_config={name: ir.StringAttr.get(value) for name, value in attributes.items()},
        operand_output_aliases=dict(call.aliases),
        operand_layouts=layouts(call.operand_orders, [value.type for value in values]),
        result_layouts=layouts(call.result_orders, types),
    ).operation


def _pad(value: ir.Value, zero: ir.Value, like: ir.RankedTensorType) -> ir.Value:
    missing = [full - own for full, own in zip(like.shape, value.type.shape, strict=True)]
    return hlo.pad(value, zero, [0] * like.rank, missing, [0] * like.rank)


partitioner.register(handlers.SHARDED, _partition)
