"""Our custom calls, as they stand in a lowered program.

Users store such programs, so this reads the calls of every release.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from jax.extend.mlir import ir

from jaxsplice._kernels import handlers
from jaxsplice._lowering.custom_call import CustomCall

# Attributes of a call.
FAILS = "fails"  # It may fail on only some devices, and must be made to fail on all.
SAFE = "safe"  # In an exported program: it cannot fail. Release 0.1.0 never says so.
REPORT = "report"  # It raises nothing, and gives a report as its last array.
AWAITED = "awaited"  # It cannot fail, but devices may wait for it to share a later failure.
SHARD = "shard"  # It sees only a part of the batch, so the index of an item is one into that part.
FOLDED = "folded"  # The memory orders of its arrays, if XLA is not told them. See `folded.py`.
SIZES = "sizes"  # The runtime prefers the kernel's build for these core sizes, if it has that.
ONE_STREAM = "one_stream"  # Its GPU program has no other, so XLA's allocator can give it scratch.
ID = "id"  # For a method on a GPU: its handle, if that is a constant.
ARGUMENT = "argument"  # Or which of the program's arguments its handle is, if it is always one.

SHAPE_OPERANDS = "indices_of_shape_operands"
"""With symbolic sizes, the shape of each result follows the real operands."""


@dataclass(frozen=True)
class Placeholder:
    """What stands for a call on shards, until XLA asks for the code of one device."""

    batch_rank: int
    devices: int  # Those of the whole program.
    call: CustomCall

    def to_text(self) -> str:
        return f"{self.batch_rank} {self.devices} {self.call.to_text()}"

    @classmethod
    def from_text(cls, text: str) -> "Placeholder":
        rank, devices, call = text.split(" ", 2)
        return cls(int(rank), int(devices), CustomCall.from_text(call))

    @classmethod
    def of(cls, operation: ir.Operation) -> "Placeholder":
        return cls.from_text(ir.StringAttr(operation.attributes["backend_config"]).value)

    def with_attributes(self, attributes: Mapping[str, str]) -> "Placeholder":
        call = dataclasses.replace(self.call, attributes=tuple(attributes.items()))
        return dataclasses.replace(self, call=call)


def handler_of(operation: ir.Operation) -> str:
    """The handler that a custom call names. Any other operation has none."""
    if operation.name != "stablehlo.custom_call":
        return ""
    return ir.StringAttr(operation.attributes["call_target_name"]).value


def calls_kernel(operation: ir.Operation) -> bool:
    handler = handler_of(operation)
    if handler == handlers.SHARDED:
        handler = Placeholder.of(operation).call.handler
    return handler in (handlers.CPU, handlers.CUDA, handlers.CUDA_CAPTURABLE)


def attributes(operation: ir.Operation) -> dict[str, str]:
    """What the call tells the runtime."""
    if handler_of(operation) == handlers.SHARDED:
        call = Placeholder.of(operation).call
        return {"op": call.title, **dict(call.attributes)}
    config = ir.DictAttr(operation.attributes[config_name(operation)])
    named = (config[index] for index in range(len(config)))
    return {each.name: ir.StringAttr(each.attr).value for each in named}


def rewrite(operation: ir.Operation, given: Mapping[str, str], handler: str = "") -> None:
    """Replaces the call's attributes, and its handler if one is given."""
    if handler_of(operation) == handlers.SHARDED:
        own = {name: text for name, text in given.items() if name != "op"}
        old = Placeholder.of(operation).with_attributes(own)
        call = dataclasses.replace(old.call, handler=handler or old.call.handler)
        text = dataclasses.replace(old, call=call).to_text()
        operation.attributes["backend_config"] = ir.StringAttr.get(text)
        return
    operation.attributes["call_target_name"] = ir.StringAttr.get(handler or handler_of(operation))
    texts = {name: ir.StringAttr.get(text) for name, text in given.items()}
    operation.attributes[config_name(operation)] = ir.DictAttr.get(dict(texts))


def config_name(operation: ir.Operation) -> str:
    older = "mhlo.backend_config"
    return older if older in operation.attributes else "backend_config"
