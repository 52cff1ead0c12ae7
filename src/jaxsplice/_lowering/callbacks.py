"""Has JAX's own Python callbacks give a report, as our calls do.

One that raised on a single device would leave the others in a collective that we have added.
"""

import traceback
import zlib
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from jaxsplice import _runtime
from jaxsplice._jax.mlir import HostCallbacks, tensor_type
from jaxsplice._lowering import modules, reports, stored

_HANDLERS = ("xla_ffi_python_cpu_callback", "xla_ffi_python_gpu_callback")
_DTYPES = [np.dtype(each) for each in vars(jnp).values() if isinstance(each, type(jnp.float32))]


def is_callback(operation: ir.Operation) -> bool:
    return stored.handler_of(operation) in _HANDLERS


def reporting(call: ir.Operation, functions: HostCallbacks) -> tuple[list[ir.Value], ir.Value]:
    """As `reports.reporting`. The copy calls a new function, which is added to `functions`."""
    attributes, config = modules.attributes_of(call), stored.config_name(call)
    index = ir.IntegerAttr(ir.DictAttr(attributes[config])["index"])
    types = [each.type for each in call.results]
    functions.append(_caught(functions[index.value], list(map(_zeros, types))))
    attributes[config] = ir.DictAttr.get(
        {"index": ir.IntegerAttr.get(index.type, len(functions) - 1)}
    )
    layouts = [
        *ir.ArrayAttr(attributes["result_layouts"]),
        reports.row_major(reports.report_type()),
    ]
    attributes["result_layouts"] = ir.ArrayAttr.get(layouts)
    attributes.pop("sdy.sharding", None)  # It has an entry for each result, and says only "manual".
    types.append(reports.report_type())
    new = ir.Operation.create(call.name, types, list(call.operands), attributes, loc=call.location)
    *results, report = new.results
    return list(results), report


def _zeros(kind: ir.Type) -> np.ndarray | None:
    """What stands for a result that was not made. A token has nothing."""
    if not isinstance(kind, ir.RankedTensorType):
        return None
    dtype = next(each for each in _DTYPES if tensor_type(kind.shape, each) == kind)
    return np.broadcast_to(np.zeros((), dtype), kind.shape)


def _caught(
    function: Callable[..., Sequence[object]], zeros: Sequence[np.ndarray | None]
) -> Callable[..., Sequence[object]]:
    empty = np.zeros(reports.BYTES, np.uint8)

    def call(*arguments: object) -> Sequence[object]:
        try:
            return *_runtime.call_awaited(function, arguments), empty
        except BaseException:
            results = (None if each is None else each.copy() for each in zeros)
            return *results, _report(traceback.format_exc())

    return call


def _report(trace: str) -> np.ndarray:
    """It starts as JAX's own message does. A long one keeps its end, which has the exception."""
    start, room = b"CpuCallback error calling callback: ", reports.BYTES - reports.STATUS_BYTES
    whole = trace.replace("\0", " ").encode(errors="replace")
    text = start + whole[len(start) + 1 - room :].decode(errors="ignore").encode()
    status = np.int32(zlib.crc32(text) >> 1 | 1)
    return np.frombuffer(text.ljust(room, b"\0") + status.tobytes(), np.uint8)
