"""Reads and edits a lowered program. Nothing here knows what the operations mean."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition"}
"""The operations that call a function, each with the attribute that names it."""
CUSTOM_CALL = "stablehlo.custom_call"
CONDS = ("stablehlo.case", "stablehlo.if")
LOOP = "stablehlo.while"
SHARD_MAP = "sdy.manual_computation"


class Module:
    """A module's functions, custom calls and shard_maps, as they were before any edit."""

    def __init__(self, module: ir.Module) -> None:
        self.operation = module.operation
        self.symbols = ir.SymbolTable(module.operation)
        self.custom_calls: list[ir.Operation] = []
        self.shard_maps: list[ir.Operation] = []
        self._callers = defaultdict[ir.Operation, list[ir.Operation]](list)

        def note(operation: ir.Operation) -> ir.WalkResult:
            name = operation.name
            if name == CUSTOM_CALL:
                self.custom_calls.append(operation)
            elif name == SHARD_MAP:
                self.shard_maps.append(operation)
            elif name in CALLS:
                self._callers[self.callee(operation)].append(operation)
            return ir.WalkResult.ADVANCE

        self.operation.walk(note)

    def callee(self, call: ir.Operation) -> ir.Operation:
        return self.symbols[ir.FlatSymbolRefAttr(call.attributes[CALLS[call.name]]).value].operation

    def callers(self, function: ir.Operation) -> Sequence[ir.Operation]:
        return self._callers[function]

    @property
    def devices(self) -> int:
        return int(ir.IntegerAttr(self.operation.attributes["mhlo.num_partitions"]).value)

    @property
    def calls(self) -> list[ir.Operation]:
        """Its calls of functions, and its custom calls."""
        return [*(each for own in self._callers.values() for each in own), *self.custom_calls]

    def around(self, operations: Iterable[ir.Operation]) -> dict[ir.Operation, ir.Operation]:
        """All that holds or calls any of these operations, at any depth, each with one of them."""
        found: dict[ir.Operation, ir.Operation] = {}
        todo = [(each, each) for each in operations]
        while todo:
            inner, origin = todo.pop()
            for outer in self._callers[inner] if inner.name == "func.func" else [inner.parent]:
                if outer is not None and outer.operation not in found:
                    found[outer.operation] = origin
                    todo.append((outer.operation, origin))
        return found

    def within(self, block: ir.Block, regions: bool = True) -> Iterator[ir.Operation]:
        """The operations of a block and of the functions that it calls, and those in `regions`."""
        todo, seen = [block], set()
        while todo:
            for operation in operations_of(todo.pop()):
                yield operation
                if operation.name in CALLS and self.callee(operation) not in seen:
                    seen.add(self.callee(operation))
                    todo += blocks_of(self.callee(operation))
                elif regions:
                    todo += blocks_of(operation)

    def inline(self, call: ir.Operation) -> list[ir.Operation]:
        """Replaces a call with a copy of its function's operations, and gives those."""
        copy = self.callee(call).clone(ir.InsertionPoint(call)).operation
        (block,) = blocks_of(copy)
        body, end = _bound(block, list(call.operands))
        for operation in body:
            operation.move_before(call)
        replace(call, list(end.operands))
        copy.erase()
        return body

    def outline(self, block: ir.Block) -> None:
        """Moves the work of a block that uses nothing from outside to a function that it calls."""
        end, takes = last_of(block), list(block.arguments)
        gives, (top,) = [each.type for each in end.operands], blocks_of(self.operation)
        kind = [each.type for each in takes], gives
        function = func.FuncOp("outlined", kind, ip=ir.InsertionPoint(top))
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        name = ir.StringAttr(self.symbols.insert(function)).value  # This makes it unique.
        inner = function.add_entry_block()
        with ir.InsertionPoint(inner):
            func.return_(moved(block, list(inner.arguments), inner))
        with ir.InsertionPoint(end):
            rebuilt(end, list(func.CallOp(gives, name, takes).results))


def moved(block: ir.Block, values: Sequence[ir.Value], to: ir.Block) -> list[ir.Value]:
    """Moves a block's work on `values` to the end of another block, and gives its results."""
    body, end = _bound(block, values)
    for operation in body:
        to.append(operation)
    return list(end.operands)


def _bound(block: ir.Block, values: Sequence[ir.Value]) -> tuple[list[ir.Operation], ir.Operation]:
    """A block's operations and its last, with `values` in place of its parameters."""
    for parameter, value in zip(block.arguments, values, strict=True):
        parameter.replace_all_uses_with(value)
    *body, end = operations_of(block)
    return body, end


def blocks_of(operation: ir.Operation) -> list[ir.Block]:
    return [block for region in operation.regions for block in region.blocks]


def custom_calls_in(operation: ir.Operation) -> list[ir.Operation]:
    """Those that it holds at any depth, without those of the functions that it calls."""
    found = []

    def note(inner: ir.Operation) -> ir.WalkResult:
        if inner.name == CUSTOM_CALL:
            found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(note)
    return found


def operations_of(block: ir.Block) -> list[ir.Operation]:
    return [each.operation for each in block.operations]


def last_of(block: ir.Block) -> ir.Operation:
    """The operation that gives a block's results."""
    return block.operations[len(block.operations) - 1].operation


def attributes_of(operation: ir.Operation) -> dict[str, ir.Attribute]:
    named = (operation.attributes[index] for index in range(len(operation.attributes)))
    return {each.name: each.attr for each in named}


def annotation(operation: ir.Operation, name: str) -> str:
    """One of the notes that JAX leaves for XLA on an operation, or nothing if it has none."""
    if "mhlo.frontend_attributes" not in operation.attributes:
        return ""
    notes = ir.DictAttr(operation.attributes["mhlo.frontend_attributes"])
    return str(notes[name]).strip('"') if name in notes else ""


def has_side_effect(operation: ir.Operation) -> bool:
    attributes = operation.attributes
    return "has_side_effect" in attributes and ir.BoolAttr(attributes["has_side_effect"]).value


def integers(attribute: ir.Attribute) -> list[int]:
    dense = ir.DenseIntElementsAttr(attribute)
    return [dense[index] for index in range(len(dense))]


def replace(operation: ir.Operation, values: Sequence[ir.Value]) -> None:
    """Erases an operation. What used its results uses `values` instead."""
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value)
    operation.erase()


def widened(
    operation: ir.Operation,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    attributes: Mapping[str, ir.Attribute] | None = None,
) -> ir.Operation:
    """Replaces an operation with one that has these further operands and results."""
    return rebuilt(operation, [*operation.operands, *operands], results, attributes)


def rebuilt(
    operation: ir.Operation,
    operands: Sequence[ir.Value],
    results: Sequence[ir.Type] = (),
    attributes: Mapping[str, ir.Attribute] | None = None,
) -> ir.Operation:
    """Replaces an operation with one that takes `operands` instead, and has further `results`."""
    new = ir.Operation.create(
        operation.name,
        results=[*(each.type for each in operation.results), *results],
        operands=list(operands),
        attributes={**attributes_of(operation), **(attributes or {})},
        regions=len(operation.regions),
        loc=operation.location,
        ip=ir.InsertionPoint(operation),
    ).operation
    for block, region in zip(blocks_of(operation), new.regions, strict=True):
        block.append_to(region)
    replace(operation, list(new.results)[: len(operation.results)])
    return new
