"""Finds our custom calls in a StableHLO module, and changes the kernel that one names.

Users store these modules, so this reads the calls of every release.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir

from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Target
from jaxsplice._lowering import modules, reports, stored


@dataclass(frozen=True)
class Buffer:
    """An array that a call takes or gives."""

    value: ir.Value
    element: str  # As MLIR spells it, such as "ui8".
    shape: tuple[int | None, ...]  # None for a symbolic size.
    order: tuple[int, ...]  # Its axes in memory, from minor to major.


@dataclass(frozen=True)
class StoredCall:
    """One call of a kernel, without the token, report and shapes that only JAX and XLA use."""

    operation: ir.Operation
    handler: str
    attributes: dict[str, str]
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    aliases: frozenset[tuple[int, int]]  # Pairs of an argument and the result that reuses it.
    batch_rank: int | None = None  # Only a call on shards states it.

    # A key is "library/name/mode", and then the chosen types. The mode of GPU code is "cuda". The
    # name is the op's title, and for a generated derivative more follows after a colon.
    @property
    def library_key(self) -> str:
        return self.attributes["key"].split("/")[0]

    @property
    def name(self) -> str:
        return self.attributes["key"].split("/")[1]

    @property
    def title(self) -> str:
        return self.name.partition(":")[0]

    @property
    def names_device_code(self) -> bool:
        return self.attributes["key"].split("/")[2] == "cuda"

    @property
    def type_names(self) -> list[str]:
        return self.attributes["key"].split("/")[3:]


def calls_in(operation: ir.Operation) -> Iterator[StoredCall]:
    """Every call of a kernel inside an operation, such as a module's."""
    for call in filter(stored.calls_kernel, modules.custom_calls_in(operation)):
        on_shards = stored.handler_of(call) == handlers.SHARDED
        yield _read_placeholder(call) if on_shards else _read_call(call)


def retarget(call: StoredCall, target: Target, can_fail: bool, devices: int) -> None:
    """Makes the call name another kernel. Its statics stay, and so does a report that it gives."""
    attributes = {**call.attributes, "key": target.key}
    attributes.pop(stored.FAILS, None)
    attributes.pop(stored.SAFE, None)
    if not can_fail:
        attributes[stored.SAFE] = "1"
    elif devices > 1 and stored.REPORT not in attributes:
        attributes[stored.FAILS] = "1"
    stored.rewrite(call.operation, attributes, target.handler)


def _read_call(operation: ir.Operation) -> StoredCall:
    def orders(name: str) -> list[list[int]]:
        if name not in operation.attributes:
            return []
        return list(map(modules.integers, ir.ArrayAttr(operation.attributes[name])))

    attributes, operands = stored.attributes(operation), list(operation.operands)
    del operands[len(operands) - len(reports.shape_operands(operation)) :]
    takes, gives = orders("operand_layouts"), orders("result_layouts")
    if stored.FOLDED in attributes:
        takes, gives = json.loads(attributes[stored.FOLDED])
    arguments, results = _buffers(operands, takes), _buffers(list(operation.results), gives)
    aliases = frozenset(reports.aliases_of(operation))
    if stored.REPORT in attributes:
        arguments, results = arguments[:-1], results[:-1]
        aliases -= {(len(arguments), len(results))}
    handler = stored.handler_of(operation)
    return StoredCall(operation, handler, attributes, arguments, results, aliases)


def _read_placeholder(operation: ir.Operation) -> StoredCall:
    placeholder, attributes = stored.Placeholder.of(operation), stored.attributes(operation)
    call = placeholder.call
    results = _buffers(list(operation.results), call.result_orders)
    return StoredCall(
        operation,
        call.handler,
        attributes,
        _buffers(list(operation.operands), call.operand_orders),
        results[:-1] if stored.REPORT in attributes else results,
        frozenset(call.aliases),
        placeholder.batch_rank,
    )


def _buffers(
    values: Sequence[ir.Value], orders: Sequence[Sequence[int] | None]
) -> tuple[Buffer, ...]:
    """The arrays among the values. One with no stated order is row-major."""
    buffers = []
    for index, value in enumerate(values):
        if isinstance(kind := value.type, ir.RankedTensorType):
            shape = tuple(None if kind.is_dynamic_size(size) else size for size in kind.shape)
            stated = orders[index] if index < len(orders) else None
            order = tuple(stated or reversed(range(kind.rank)))
            buffers.append(Buffer(value, str(kind.element_type), shape, order))
    return tuple(buffers)
