"""Shares a report where XLA still partitions some mesh axes.

A collective of ours, a side effect or a token is allowed only in a shard_map over those axes too.
A call's arrays stay outside it, so that they are not gathered, and may have symbolic sizes.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jaxsplice._core.masks import inverted, only, replaced
from jaxsplice._jax import mlir
from jaxsplice._lowering import per_shard, reports, scopes
from jaxsplice._lowering.reports import Groups
from jaxsplice._lowering.scopes import Scope


def agreed(report: ir.Value, groups: Groups, scope: Scope, patient: bool) -> ir.Value:
    """As `reports.agreed`, in any scope."""
    if len(groups[0]) == 1:
        return report
    return _held(
        scope, [report], [report.type], lambda own: [reports.agreed(own, groups, patient)]
    )[0]


def status(report: ir.Value, sets: Sequence[Groups], scope: Scope, patient: bool) -> ir.Value:
    """As `reports.status`, in any scope."""
    if not sets:
        return reports.status(report)
    number = mlir.tensor_type((), np.int32)
    return _held(
        scope, [report], [number], lambda own: [reports.status(own, *sets, patient=patient)]
    )[0]


def raised(
    report: ir.Value, values: Sequence[ir.Value], scope: Scope, has_side_effect: bool, patient: bool
) -> list[ir.Value]:
    """Raises a report on every device. Gives `values`, which wait for that."""

    def body(own: ir.Value, *tokens: ir.Value) -> list[ir.Value]:
        passed = [reports.raised(own, scope.along(scope.held | scope.free), patient), *tokens]
        return reports.after(reports.empty(1), passed, [None] * len(passed), has_side_effect)

    is_token = [not isinstance(each.type, ir.RankedTensorType) for each in values]
    types = [mlir.tensor_type((1,), np.uint8), *(each.type for each in only(is_token, values))]
    mark, *tokens = _held(scope, [report, *only(is_token, values)], types, body)
    arrays = only(inverted(is_token), values)
    waiting = [per_shard.after(mark, each, len(scope.devices)) for each in arrays]
    return replaced(replaced(values, is_token, tokens), inverted(is_token), waiting)


def _held(
    scope: Scope,
    operands: Sequence[ir.Value],
    types: Sequence[ir.Type],
    body: Callable[..., Sequence[ir.Value]],
) -> list[ir.Value]:
    """Emits a shard_map over the free axes, if there are any."""
    if not scope.free:
        return list(body(*operands))
    assert scope.mesh is not None
    takes, gives = (
        sdy.TensorShardingPerValueAttr.get(scopes.whole(scope.mesh, each))
        for each in ([operand.type for operand in operands], types)
    )
    axes = [ir.StringAttr.get(name) for name, _ in scope.sizes if name in scope.free]
    shard_map = sdy.ManualComputationOp(types, operands, takes, gives, sdy.ManualAxesAttr.get(axes))
    block = shard_map.body.blocks.append(*(each.type for each in operands))
    with ir.InsertionPoint(block):
        sdy.return_(body(*block.arguments))
    return list(shard_map.results)
