"""Makes a call that fails on some devices of a shard_map fail on all. It edits a finished program.

Where every device makes the call, they share its report at once. In a cond or a loop that devices
may run differently, a collective would hang. There a device carries its report along, skips its
later calls and leaves its loops, and all share the report where they meet again.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.extend.mlir.dialects import stablehlo as hlo

from jaxsplice._jax import mlir, partitioner
from jaxsplice._kernels import handlers
from jaxsplice._lowering import (
    callbacks,
    free_axes,
    modules,
    per_shard,
    reports,
    scopes,
    stored,
    without_shardy,
)
from jaxsplice._lowering.modules import (
    CALLS,
    LOOP,
    SHARD_MAP,
    Module,
    blocks_of,
    last_of,
    operations_of,
)
from jaxsplice._lowering.scopes import Scope

_CONSTRUCTS = (LOOP, *modules.CONDS, SHARD_MAP)


def share_failures(
    module: Module, patient: bool, shards: int, functions: mlir.HostCallbacks
) -> None:
    """`patient` is as in `reports.status`. With `shards`, the program is one shard's code.

    JAX's callbacks, which call `functions`, are included if the program has a call of ours that can
    fail. Without one it has no collective of ours either.
    """
    if all(map(callbacks.is_callback, filter(_fails, module.custom_calls))):
        return
    if patient:
        for call in filter(stored.calls_kernel, itertools.filterfalse(_fails, module.custom_calls)):
            stored.rewrite(call, {**stored.attributes(call), stored.AWAITED: "1"})
    editor = _Editor(module, patient, functions)
    if shards:
        (main,) = blocks_of(module.symbols["main"].operation)
        return editor.together(main, Scope.holding_all(shards))
    around = module.around(filter(_fails, module.custom_calls))
    found = [(each, Scope().inside(module, each)) for each in around if each.name == SHARD_MAP]
    inside = {x for outer, _ in found for x in module.within(blocks_of(outer)[0])}
    outside = [x for x in module.custom_calls if x not in inside and _is_whole(x) and _fails(x)]
    found = found or _without_shardy(module, list(around))
    # All are chosen first: an edit erases inner ones, and to touch an erased operation crashes.
    editor.chosen = {each: scope for each, scope in found if each not in inside and scope.sizes}
    for outermost, scope in editor.chosen.items():
        editor.outermost(outermost, scope)
    if outside and module.devices > 1 and partitioner.is_shardy():
        scope = Scope.holding_none(module)
        for call in outside:
            editor.raise_after(call, scope)


def _without_shardy(
    module: Module, around: Sequence[ir.Operation]
) -> list[tuple[ir.Operation, Scope]]:
    """The shard_maps of XLA's older partitioner. Only full ones, or nested ones, have calls.

    That partitioner aborts on a report that leaves an inner one, so none is shared if it must.
    """
    bodies = without_shardy.shard_maps_among(around)
    left_out = set[ir.Operation]()
    for inner in bodies:
        apart = filter(scopes.may_differ, module.around([inner]))
        if outer := without_shardy.shard_maps_among(module.around(apart)):
            left_out.update([inner, *outer])
    return [(each, Scope.holding_all(module.devices)) for each in bodies if each not in left_out]


def _fails(operation: ir.Operation) -> bool:
    if stored.calls_kernel(operation):
        return stored.FAILS in stored.attributes(operation)
    return callbacks.is_callback(operation)


def _is_call(operation: ir.Operation) -> bool:
    return stored.calls_kernel(operation) or callbacks.is_callback(operation)


def _is_whole(operation: ir.Operation) -> bool:
    """Whether XLA has no rule to split a call. Beside a free axis, only an exported one is so."""
    return stored.calls_kernel(operation) and stored.handler_of(operation) != handlers.SHARDED


def _has_symbolic_size(operation: ir.Operation) -> bool:
    types = (each.type for each in (*operation.operands, *operation.results))
    return any(isinstance(x, ir.RankedTensorType) and not x.has_static_shape for x in types)


class _Editor:
    def __init__(self, module: Module, patient: bool, functions: mlir.HostCallbacks) -> None:
        self.module, self.patient, self.functions = module, patient, functions
        self.chosen: dict[ir.Operation, Scope] = {}  # The shard_maps that get an edit each.

    def contents(self, operation: ir.Operation) -> list[ir.Operation]:
        """The operation, and all that it holds or calls."""
        owner = self.module.callee(operation) if operation.name in CALLS else operation
        return [operation, *(x for block in blocks_of(owner) for x in self.module.within(block))]

    def can_fail(self, operation: ir.Operation) -> bool:
        return any(map(_fails, self.contents(operation)))

    def fails_with_symbolic_size(self, block: ir.Block) -> bool:
        """Whether a call that can fail, or anything that holds one, has an array of such a size."""
        failing = filter(self.can_fail, operations_of(block))
        return any(_has_symbolic_size(inner) for each in failing for inner in self.contents(each))

    def outermost(self, shard_map: ir.Operation, scope: Scope) -> None:
        (body,) = blocks_of(shard_map)
        if mlir.FILLS_SIZES_IN_SHARD_MAP or not self.fails_with_symbolic_size(body):
            self.together(body, scope)
        elif not _has_symbolic_size(shard_map):
            self.together(body, scope)
            self.module.outline(body)  # JAX does fill in the sizes of a function that it calls.

    def together(self, block: ir.Block, scope: Scope) -> None:
        """Edits a block that every device runs."""
        todo = operations_of(block)[::-1]
        while todo:
            operation = todo.pop()
            # A call on shards shares its report among all devices when XLA partitions it.
            if stored.handler_of(operation) == handlers.SHARDED or not self.can_fail(operation):
                continue
            if operation.name in CALLS:
                # The function may have callers that devices run apart. But it may be an inner
                # shard_map of the older partitioner, which aborts if that is inlined.
                if self.module.callee(operation) not in self.chosen:
                    todo += self.module.inline(operation)[::-1]
            elif operation.name == SHARD_MAP:
                self.together(blocks_of(operation)[0], scope.inside(self.module, operation))
            elif blocks := self.blocks_run_together(operation, scope):
                for inner in blocks:
                    self.together(inner, scope)
            else:
                self.raise_after(operation, scope)

    def blocks_run_together(self, operation: ir.Operation, scope: Scope) -> list[ir.Block]:
        """The blocks of a construct, if all devices run those that can fail together."""
        blocks = blocks_of(operation)
        sure = [scope.runs_together(self.module, operation, block) for block in blocks]
        if operation.name == LOOP or len(blocks) == 2:  # One block's turn decides the other's.
            return blocks if any(sure) else []
        unsure = [block for block, known in zip(blocks, sure, strict=True) if not known]
        return [] if any(any(map(_fails, self.module.within(b))) for b in unsure) else blocks

    def raise_after(self, operation: ir.Operation, scope: Scope) -> None:
        """Has all devices raise what fails in `operation`, before anything uses its results."""
        lasting = any(map(modules.has_side_effect, self.contents(operation)))
        layouts = reports.layouts_of(operation)
        results, report = self.step(operation, None, scope)
        assert report is not None
        used = [
            (x, layout) for x, layout in itertools.zip_longest(results, layouts) if list(x.uses)
        ]
        uses = [[(use.owner, use.operand_number) for use in x.uses] for x, _ in used]
        with ir.InsertionPoint.after(ir.OpResult(report).owner):
            if len(scope.copies[0]) == 1:
                mark = reports.raised(report, scope.peers, self.patient)
                found = reports.after(mark, [x for x, _ in used], [o for _, o in used], lasting)
            else:
                values = [x for x, _ in used]
                found = free_axes.raised(report, values, scope, lasting, self.patient)
        for value, places in zip(found, uses, strict=True):
            for user, place in places:
                user.operands[place] = value

    def apart(self, block: ir.Block, report: ir.Value | None, scope: Scope) -> ir.Value:
        """Edits a block that only some devices may run, and gives the report at its end."""
        todo = operations_of(block)[::-1]
        while todo:
            operation = todo.pop()
            if operation.name in CALLS:
                todo += self.module.inline(operation)[::-1]
            else:
                _, report = self.step(operation, report, scope)
        with ir.InsertionPoint(last_of(block)):
            return reports.empty() if report is None else report

    def step(
        self, operation: ir.Operation, report: ir.Value | None, scope: Scope
    ) -> tuple[list[ir.Value], ir.Value | None]:
        """Gives an operation's results and the report after it. None means nothing has failed."""
        if _is_call(operation) and (report is not None or _fails(operation)):
            return self.call(operation, report, scope)
        if operation.name in _CONSTRUCTS and (report is not None or self.can_fail(operation)):
            if report is None:
                with ir.InsertionPoint(operation):
                    report = reports.empty()
            edit = {LOOP: self.loop, SHARD_MAP: self.shard_map}.get(operation.name, self.cond)
            found: list[ir.Value] = list(edit(operation, report, scope).results)
            *results, report = found
            return results, report
        if report is not None and (groups := scope.groups_of(operation)):
            with ir.InsertionPoint(operation):  # Whoever gets a failed device's values fails too.
                report = free_axes.agreed(report, groups, scope, self.patient)
        return list(operation.results), report

    def call(
        self, operation: ir.Operation, before: ir.Value | None, scope: Scope
    ) -> tuple[list[ir.Value], ir.Value]:
        def made() -> list[ir.Value]:
            if not _fails(operation):
                return [*operation.clone().results, reports.empty()]
            if callbacks.is_callback(operation):
                results, report = callbacks.reporting(operation, self.functions)
                return [*results, report]
            reporting = reports.reporting if _is_whole(operation) else per_shard.reporting
            results, report = reporting(operation)
            return [*results, free_axes.agreed(report, scope.copies, scope, self.patient)]

        with ir.InsertionPoint(operation):
            if before is None:
                *results, report = made()
            else:
                types = [*(each.type for each in operation.results), before.type]
                *results, report = reports.unless_failed(
                    reports.status(before), types, made, lambda: [*_skipped(operation), before]
                )
        modules.replace(operation, results)
        return results, report

    def cond(self, operation: ir.Operation, report: ir.Value, scope: Scope) -> ir.Operation:
        for block in blocks_of(operation):
            # With no failure before it, the first call of a branch need not look for one.
            before = None if reports.is_empty(report) else report
            found = self.apart(block, before, scope)
            modules.widened(last_of(block), [found])
        return modules.widened(operation, results=[report.type])

    def loop(self, operation: ir.Operation, report: ir.Value, scope: Scope) -> ir.Operation:
        test, body = blocks_of(operation)
        if any(map(_is_call, self.module.within(test))):
            return self.loop(self.with_test_in_body(operation), report, scope)
        # A failed device leaves the loop, which might never end on its arbitrary values. It must
        # take along all that would wait for it there, and stays if it is not known who they are.
        waits = [x for x in self.contents(operation) if scopes.is_collective(x)]
        always = [x for b in (test, body) for x in self.module.within(b, regions=False)]
        sure = dict.fromkeys(filter(None, map(scope.groups_of, always)))
        leaves = all(scope.groups_of(x) in sure for x in waits if scope.joins_peers(x))
        tested, carried = (b.add_argument(report.type, operation.location) for b in (test, body))
        found = self.apart(body, carried, scope)
        modules.widened(last_of(body), [found])
        if leaves:
            end = last_of(test)
            with ir.InsertionPoint(end):
                equal = hlo.ComparisonDirectionAttr.get("EQ")
                worst = free_axes.status(tested, list(sure), scope, self.patient)
                fine = hlo.compare(worst, mlir.constant(np.int32(0)), equal)
                end.operands[0] = hlo.and_(end.operands[0], fine)
        return modules.widened(operation, [report], [report.type])

    def with_test_in_body(self, loop: ir.Operation) -> ir.Operation:
        """The same loop, carrying its test's outcome, since a test can give nothing else.

        An extra first round only makes the test.
        """
        test, body = blocks_of(loop)
        types, number = [each.type for each in loop.results], mlir.tensor_type((), np.int32)
        with ir.InsertionPoint(loop):
            # What the next round does: -1 for nothing, 0 for only the test, 1 for all.
            stop, first, go = (mlir.constant(np.int32(each)) for each in (-1, 0, 1))
            new = hlo.WhileOp([*types, number], [*loop.operands, first]).operation
        new_test, new_body = (region.blocks.append(*types, number) for region in new.regions)
        with ir.InsertionPoint(new_test):
            *_, state = new_test.arguments
            hlo.return_([hlo.compare(state, stop, hlo.ComparisonDirectionAttr.get("NE"))])
        with ir.InsertionPoint(new_body):
            *values, state = new_body.arguments
            case = hlo.CaseOp(types, state, 2)
            skipping, running = (region.blocks.append() for region in case.regions)
            with ir.InsertionPoint(skipping):
                hlo.return_(values)
            with ir.InsertionPoint(running):
                hlo.return_(modules.moved(body, values, running))
            (again,) = modules.moved(test, list(case.results), new_body)
            hlo.return_([*case.results, hlo.select(again, go, stop)])
        *results, _ = new.results
        modules.replace(loop, results)
        return new

    def shard_map(self, operation: ir.Operation, report: ir.Value, scope: Scope) -> ir.Operation:
        inner, (block,) = scope.inside(self.module, operation), blocks_of(operation)
        found = self.apart(block, block.add_argument(report.type, operation.location), inner)
        with ir.InsertionPoint(last_of(block)):
            groups = inner.along(inner.held - scope.held)
            found = free_axes.agreed(found, groups, inner, self.patient)
        modules.widened(last_of(block), [found])
        whole = scopes.whole(scopes.mesh_of(self.module, operation), [report.type])
        shardings = {
            name: sdy.TensorShardingPerValueAttr.get(scopes.shardings_of(operation, name) + whole)
            for name in ("in_shardings", "out_shardings")
        }
        return modules.widened(operation, [report], [report.type], shardings)


def _skipped(call: ir.Operation) -> list[ir.Value]:
    """What stands for the results of a call that is not made: zeros, and the token as it was."""
    shapes, found = reports.shape_operands(call), []
    for index, result in enumerate(call.results):
        if not isinstance(kind := result.type, ir.RankedTensorType):
            found.append(next(each for each in call.operands if each.type == kind))
            continue
        scalar = ir.RankedTensorType.get([], kind.element_type)
        zero = hlo.convert(scalar, mlir.constant(np.int32(0)))
        if kind.has_static_shape:
            found.append(hlo.broadcast(zero, kind.shape))
        else:
            found.append(hlo.dynamic_broadcast_in_dim(kind, zero, shapes[index], []))
    return found
