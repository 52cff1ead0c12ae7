"""Finds our custom calls in a StableHLO module, and changes the kernel that one names.

Users store these modules, so this reads the calls of every release.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Target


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

    # A key is "library/title/mode", and then the chosen types. The mode of GPU code is "cuda".
    @property
    def library_key(self) -> str:
        return self.attributes["key"].split("/")[0]

    @property
    def title(self) -> str:
        return self.attributes["key"].split("/")[1]

    @property
    def names_device_code(self) -> bool:
        return self.attributes["key"].split("/")[2] == "cuda"

    @property
    def type_names(self) -> list[str]:
        return self.attributes["key"].split("/")[3:]


def calls_in(operation: ir.Operation) -> Iterator[StoredCall]:
    """Every call of a kernel inside an operation, such as a module's."""
    if operation.name == "stablehlo.custom_call":
        handler = ir.StringAttr(operation.attributes["call_target_name"]).value
        if handler == handlers.SHARDED:
            yield _read_placeholder(operation)
        elif handler in (handlers.CPU, handlers.CUDA, handlers.CUDA_CAPTURABLE):
            yield _read_call(operation, handler)
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from calls_in(inner.operation)


def retarget(call: StoredCall, target: Target) -> None:
    """Makes the call name another kernel. Its statics stay."""
    stored = call.operation.attributes
    attributes = {**call.attributes, "key": target.key}
    if call.batch_rank is None:
        stored["call_target_name"] = ir.StringAttr.get(target.handler)
        texts = {name: ir.StringAttr.get(text) for name, text in attributes.items()}
        stored[_config_name(call.operation)] = ir.DictAttr.get(dict(texts))
    else:
        rank, devices, description = _placeholder_parts(call.operation)
        title, _, _, *rest = json.loads(description)
        description = json.dumps([title, target.handler, list(attributes.items()), *rest])
        stored["backend_config"] = ir.StringAttr.get(f"{rank} {devices} {description}")


def _config_name(operation: ir.Operation) -> str:
    older = "mhlo.backend_config"
    return older if older in operation.attributes else "backend_config"


def _read_call(operation: ir.Operation, handler: str) -> StoredCall:
    stored = operation.attributes
    config = ir.DictAttr(stored[_config_name(operation)])
    named = (config[index] for index in range(len(config)))
    attributes = {each.name: ir.StringAttr(each.attr).value for each in named}

    def listed(name: str) -> list[ir.Attribute]:
        return list(ir.ArrayAttr(stored[name])) if name in stored else []

    def orders(name: str) -> list[list[int]]:
        return list(map(_integers, listed(name)))

    # With symbolic sizes, the shape of each result follows the real operands.
    operands = list(operation.operands)
    if "indices_of_shape_operands" in stored:
        shapes = _integers(stored["indices_of_shape_operands"])
        operands = [each for index, each in enumerate(operands) if index not in shapes]
    arguments = _buffers(operands, orders("operand_layouts"))
    results = _buffers(list(operation.results), orders("result_layouts"))
    aliases = {
        (alias.operand_index, next(iter(alias.output_tuple_indices), 0))
        for alias in map(stablehlo.OutputOperandAlias, listed("output_operand_aliases"))
    }
    if "report" in attributes:
        arguments, results = arguments[:-1], results[:-1]
        aliases.discard((len(arguments), len(results)))
    return StoredCall(operation, handler, attributes, arguments, results, frozenset(aliases))


def _integers(attribute: ir.Attribute) -> list[int]:
    dense = ir.DenseIntElementsAttr(attribute)
    return [dense[index] for index in range(len(dense))]


def _placeholder_parts(operation: ir.Operation) -> list[str]:
    """A call on shards is text: its batch's rank, the number of devices, and the call as JSON."""
    return ir.StringAttr(operation.attributes["backend_config"]).value.split(" ", 2)


def _read_placeholder(operation: ir.Operation) -> StoredCall:
    rank, _, description = _placeholder_parts(operation)
    _, handler, attributes, aliases, operand_orders, result_orders, *_ = json.loads(description)
    return StoredCall(
        operation,
        handler,
        dict(attributes),
        _buffers(list(operation.operands), operand_orders),
        _buffers(list(operation.results), result_orders),
        frozenset(map(tuple, aliases)),
        int(rank),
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
