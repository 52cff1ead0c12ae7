"""Reports and fences, by which all devices fail together.

A device that failed by itself would leave the others waiting in a collective, until XLA aborts the
process. So a call writes its error in a report, the devices agree on one, and a fence raises it on
each. `runtime/cpu/fence.h` describes a report's bytes.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from jaxsplice._jax import mlir
from jaxsplice._jax.mlir import AxisOrder, tensor_type
from jaxsplice._kernels import handlers
from jaxsplice._lowering import modules, stored

BYTES = 8192
STATUS_BYTES = 4

Groups = tuple[tuple[int, ...], ...]
"""The program's devices by number, in the sets that take part in one collective."""


def report_type() -> ir.RankedTensorType:
    return tensor_type((BYTES,), np.uint8)


def empty(size: int = BYTES) -> ir.Value:
    """The report of no failure. One of a single byte is a mark, which only orders."""
    return hlo.broadcast(mlir.constant(np.uint8(0)), [size])


def is_empty(report: ir.Value) -> bool:
    """Whether `report` comes straight from `empty`."""
    owner = report.owner
    return not isinstance(owner, ir.Block) and owner.operation.name == "stablehlo.broadcast"


def status(report: ir.Value, *sets: Groups, patient: bool = False) -> ir.Value:
    """Zero, or a positive hash of the message; the largest among the devices of each set.

    If `patient`, a device waits for the others for any time. XLA must then have no mesh axis left
    to partition, unless all devices are in one group.
    """
    last = hlo.slice(report, [BYTES - STATUS_BYTES], [BYTES], [1])
    found = hlo.bitcast_convert(tensor_type((), np.int32), last)
    for groups in sets:
        share = _largest_once_met if patient and len(groups[0]) > 1 else _largest
        found = share(found, groups)
    return found


def unless_failed(
    status: ir.Value,
    types: Sequence[ir.Type],
    usual: Callable[[], Sequence[ir.Value]],
    failed: Callable[[], Sequence[ir.Value]],
) -> list[ir.Value]:
    case = hlo.CaseOp(types, status, 2)  # Any index past the last chooses the last.
    for region, branch in zip(case.regions, (usual, failed), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            hlo.return_(branch())
    return list(case.results)


def agreed(report: ir.Value, groups: Groups, patient: bool) -> ir.Value:
    """The report of a device of the group that failed, if any did."""
    worst = status(report, groups, patient=patient)
    (found,) = unless_failed(
        worst, [report.type], lambda: [empty()], lambda: [_chosen(report, worst, groups)]
    )
    return found


def raised(report: ir.Value, groups: Groups, patient: bool) -> ir.Value:
    """Raises on every device if any failed, and otherwise gives a mark.

    The fence shares a branch with a collective, because XLA keeps collectives in one order on all
    devices. A fence by itself might stop one device before an unrelated collective that another
    had already entered.

    All of the program's devices must reach this.
    """
    worst, mark = status(report, groups, patient=patient), tensor_type((1,), np.uint8)

    def failed() -> list[ir.Value]:
        (passed,) = _fence([_chosen(report, worst, groups)], 0, [None])
        return [hlo.slice(passed, [0], [1], [1])]

    return unless_failed(worst, [mark], lambda: [empty(1)], failed)[0]


def can_be_patient(handler: str) -> bool:
    """Whether the devices that make a call can meet in the runtime: see `runtime/cpu/meeting.h`."""
    return handler == handlers.CPU


def after(
    mark: ir.Value,
    values: Sequence[ir.Value],
    layouts: Sequence[ir.Attribute | None],
    has_side_effect: bool = False,
) -> list[ir.Value]:
    """The same arrays or tokens, but none is ready before `mark` is."""
    if not values:  # Only a side effect keeps such a fence, and XLA wants it to have a result.
        _fence([mark], 0, [None], has_side_effect)
        return []
    return _fence([mark, *values], 1, [None, *layouts], has_side_effect)


def reporting(call: ir.Operation) -> tuple[list[ir.Value], ir.Value]:
    """Emits a copy of a call that raises nothing. Gives its results, and its report."""
    attributes, operands = modules.attributes_of(call), list(call.operands)
    types = [each.type for each in call.results]
    shapes = shape_operands(call)
    del operands[len(operands) - len(shapes) :]
    # The report follows the arrays, and comes before the token of an ordered call.
    taken = sum(isinstance(each.type, ir.RankedTensorType) for each in operands)
    given = sum(isinstance(each, ir.RankedTensorType) for each in types)
    operands.insert(taken, empty())
    types.insert(given, report_type())
    takes, gives = (list(ir.ArrayAttr(attributes[f"{x}_layouts"])) for x in ("operand", "result"))
    takes.insert(taken, _layout([0]))
    gives.insert(given, _layout([0]))
    if shapes:
        shapes.insert(given, mlir.constant(np.array([BYTES], np.int32)))
        takes.append(_layout([0]))
        attributes[stored.SHAPE_OPERANDS] = _indices(len(operands), len(shapes))
    attributes["operand_layouts"] = ir.ArrayAttr.get(takes)
    attributes["result_layouts"] = ir.ArrayAttr.get(gives)
    attributes["output_operand_aliases"] = _aliases([*aliases_of(call), (taken, given)], types)
    new = ir.Operation.create(call.name, types, operands + shapes, attributes, loc=call.location)
    told = {name: text for name, text in stored.attributes(call).items() if name != stored.FAILS}
    stored.rewrite(new.operation, {**told, stored.REPORT: "1"})
    results: list[ir.Value] = list(new.results)
    report = results.pop(given)
    return results, report


def shape_operands(call: ir.Operation) -> list[ir.Value]:
    if stored.SHAPE_OPERANDS not in call.attributes:
        return []
    return [call.operands[i] for i in modules.integers(call.attributes[stored.SHAPE_OPERANDS])]


def aliases_of(call: ir.Operation) -> list[tuple[int, int]]:
    """Pairs of an operand and the result that reuses it."""
    if "output_operand_aliases" not in call.attributes:
        return []
    listed = map(hlo.OutputOperandAlias, ir.ArrayAttr(call.attributes["output_operand_aliases"]))
    return [(each.operand_index, next(iter(each.output_tuple_indices), 0)) for each in listed]


def layouts_of(operation: ir.Operation) -> Sequence[ir.Attribute | None]:
    """The layout of each result, if the operation states them."""
    if "result_layouts" in operation.attributes:
        return list(ir.ArrayAttr(operation.attributes["result_layouts"]))
    return []


def by_device(values: Iterable[int]) -> ir.Value:
    """The entry of `values` for the device that runs the code."""
    table = mlir.constant(np.fromiter(values, np.int32))
    return hlo.reshape(
        tensor_type((), np.int32), hlo.dynamic_slice(table, [hlo.partition_id()], [1])
    )


def _largest_once_met(own: ir.Value, groups: Groups) -> ir.Value:
    """The group's status, after a meeting of its devices.

    The two share a branch, which gives the meeting the collective's place in XLA's order. No status
    is negative, but XLA cannot know that and so keeps the branch.
    """

    def met() -> list[ir.Value]:
        operands = [empty(1), _name_of_group(groups), own]
        (passed,) = _fence(operands, 2, [None] * 3, meet=str(len(groups[0])))
        return [_largest(passed, groups)]

    never = hlo.minimum(own, mlir.constant(np.int32(0)))
    return unless_failed(never, [own.type], met, lambda: [own])[0]


def _name_of_group(groups: Groups) -> ir.Value:
    """A number for the set of devices that this one is in."""
    names = [zlib.crc32(repr(sorted(group)).encode()) >> 1 for group in groups]
    if len(groups) == 1:
        return mlir.constant(np.int32(names[0]))
    found = {device: name for group, name in zip(groups, names, strict=True) for device in group}
    return by_device(found[device] for device in sorted(found))


def _chosen(report: ir.Value, worst: ir.Value, groups: Groups) -> ir.Value:
    """The report whose status is `worst`. Devices that have the same status have the same text."""
    mine = hlo.compare(status(report), worst, hlo.ComparisonDirectionAttr.get("EQ"))
    return _largest(hlo.select(mine, report, empty()), groups)


def _largest(value: ir.Value, groups: Groups) -> ir.Value:
    if len(groups[0]) == 1:
        return value
    reduction = hlo.AllReduceOp(
        [value.type],
        [value],
        replica_groups=ir.DenseIntElementsAttr.get(np.array(groups, np.int64)),
        channel_handle=hlo.ChannelHandle.get(1, 1),  # Between devices, as in JAX's own.
        use_global_device_ids=True,
    )
    scalar = ir.RankedTensorType.get([], ir.RankedTensorType(value.type).element_type)
    block = reduction.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        hlo.return_([hlo.maximum(*block.arguments)])
    return reduction.results[0]


def _fence(
    operands: Sequence[ir.Value],
    first_given: int,
    layouts: Sequence[ir.Attribute | None],
    has_side_effect: bool = False,
    **told: str,
) -> list[ir.Value]:
    """Raises the first operand if it reports a failure. Gives back those from `first_given` on.

    `told` has the handler's attributes.
    """
    given = operands[first_given:]
    types = [each.type for each in given]
    arrays = [i for i, each in enumerate(types) if isinstance(each, ir.RankedTensorType)]
    pairs = zip(layouts, operands, strict=True)
    orders = [row_major(each.type) if layout is None else layout for layout, each in pairs]
    attributes = {
        "call_target_name": ir.StringAttr.get(handlers.FENCE),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        "backend_config": ir.DictAttr.get({k: ir.StringAttr.get(v) for k, v in told.items()}),
        "has_side_effect": ir.BoolAttr.get(has_side_effect),
        "operand_layouts": ir.ArrayAttr.get(orders),
        "result_layouts": ir.ArrayAttr.get(orders[first_given:]),
        "output_operand_aliases": _aliases([(first_given + i, i) for i in arrays], types),
    }
    shapes = []
    if not all(ir.RankedTensorType(types[i]).has_static_shape for i in arrays):
        shapes = list(map(_shape, given))
        attributes["operand_layouts"] = ir.ArrayAttr.get(orders + [_layout([0])] * len(shapes))
        attributes[stored.SHAPE_OPERANDS] = _indices(len(operands), len(shapes))
    with ir.Location.name("fence:", ir.Location.name("fence")):
        call = ir.Operation.create("stablehlo.custom_call", types, [*operands, *shapes], attributes)
    return list(call.results)


def _shape(array: ir.Value) -> ir.Value:
    one = tensor_type((1,), np.int32)
    axes = range(ir.RankedTensorType(array.type).rank)
    sizes = [hlo.reshape(one, hlo.get_dimension_size(array, axis)) for axis in axes]
    return hlo.concatenate(sizes, 0) if sizes else mlir.constant(np.zeros(0, np.int32))


def layout(order: AxisOrder) -> ir.Attribute | None:
    return None if order is None else _layout(order)


def row_major(kind: ir.Type) -> ir.Attribute:
    return _layout(range(kind.rank if isinstance(kind, ir.RankedTensorType) else 0)[::-1])


def _layout(order: Sequence[int]) -> ir.Attribute:
    return ir.DenseIntElementsAttr.get(np.array(order, np.int64), type=ir.IndexType.get())


def _aliases(pairs: Sequence[tuple[int, int]], results: Sequence[ir.Type]) -> ir.Attribute:
    several = len(results) > 1
    return ir.ArrayAttr.get(
        [hlo.OutputOperandAlias.get([result] * several, operand, []) for operand, result in pairs]
    )


def _indices(start: int, count: int) -> ir.Attribute:
    return ir.DenseIntElementsAttr.get(np.arange(start, start + count, dtype=np.int64))
