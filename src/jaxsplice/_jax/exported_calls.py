"""Shows us the code that JAX copies into a program which calls an exported one.

No lowering rule of ours runs for that code, so we wrap JAX's rule for such a call.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from jax.export import Exported
from jax.extend.mlir import ir

from jaxsplice._jax.features import Feature
from jaxsplice._jax.mlir import Context

_SEEN = Feature("errors, in place of crashes, for the ops of an exported program")
_call_exported_p = _SEEN.find("jax._src.export._export:call_exported_p")
_lowerings = _SEEN.find("jax._src.interpreters.mlir:_lowerings", fallback={})
_SEEN.expect("jax._src.interpreters.mlir:LoweringRuleEntry", "rule")

Reader = Callable[[Context, Exported, Sequence[ir.Operation]], None]
"""Takes the call's context, the program, and the functions that were copied from it."""


_lock = threading.Lock()
_is_patched = False


def patch(read: Reader) -> None:
    """Has `read` see each call of an exported program as it is lowered. This acts once."""
    global _is_patched
    with _lock:
        if _is_patched:
            return
        _is_patched = True
        with _SEEN.setting_up("a known rule for calling an exported program"):
            own = _lowerings[_call_exported_p]
            _lowerings[_call_exported_p] = dataclasses.replace(own, rule=_followed(own.rule, read))
    _SEEN.works_or_warns()


def _followed(own: Callable[..., object], read: Reader) -> Callable[..., object]:
    def lower(jax_context: Any, *values: ir.Value, exported: Exported) -> object:
        context = Context(jax_context, None)
        before = len(context.module.body.operations)
        results = own(jax_context, *values, exported=exported)
        added = list(context.module.body.operations)[before:]
        read(context, exported, [each.operation for each in added])
        return results

    return lower
