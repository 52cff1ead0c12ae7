"""What is tracing now, and what a tracer holds."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import jax

from jaxsplice._errors import Error
from jaxsplice._jax.features import BATCHED_RULES, HOST_GUARD, ORDER, TOP_LEVEL

at_top_level: Callable[[], bool] = TOP_LEVEL.find(
    "jax._src.core:trace_ctx.is_top_level", fallback=lambda: False
)
"""Whether no transformation is tracing. If JAX cannot say, ops take the path that suits a trace."""
_context = TOP_LEVEL.find("jax._src.core:trace_ctx", fallback=object())
_Staging = TOP_LEVEL.find("jax._src.interpreters.partial_eval:DynamicJaxprTrace", fallback=())
ORDER.lacks += TOP_LEVEL.lacks


def is_staging() -> bool:
    """Whether code is being traced into a program, and not run as it goes, as under eager vmap."""
    return program_of(getattr(_context, "trace", None)) is not None


def program_of(trace: object) -> object:
    """JAX's record of the program in which a trace's work ends up. None if that runs at once."""
    while trace is not None and not isinstance(trace, _Staging):
        trace = getattr(trace, "parent_trace", None)
    return getattr(trace, "frame", trace)


def is_concrete(value: object) -> TypeGuard[jax.Array]:
    """Whether `value` is a JAX array with contents, and not a tracer."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


_BATCH_TRACER = "jax._src.interpreters.batching:BatchTracer"
_BatchTracer = BATCHED_RULES.find(_BATCH_TRACER)
BATCHED_RULES.expect(_BATCH_TRACER, "_trace", "batch_dim", "val", "source_info")


def all_lanes(value: object) -> object:
    """What the vmaps around `value` were given for it. That is itself if it is in none."""
    while not BATCHED_RULES.lacks and isinstance(value, _BatchTracer):
        value = value.val
    return value


def with_all_lanes(value: Any, lanes: object) -> object:
    """`value`, had its vmaps been given `lanes` in place of its `all_lanes`."""
    if not isinstance(value, _BatchTracer):
        return lanes
    inner = with_all_lanes(value.val, lanes)
    return _BatchTracer(value._trace, inner, value.batch_dim, value.source_info)


def is_mapped(value: object, like: object) -> bool:
    """Whether `value` is batched by the same vmap as the tracer `like`."""
    BATCHED_RULES.require()
    return (
        isinstance(value, _BatchTracer)
        and isinstance(like, _BatchTracer)
        and value._trace.tag is like._trace.tag
        and value.batch_dim is not None
    )


_Trace = HOST_GUARD.find("jax._src.core:Trace", fallback=object)
_swap_trace_key = HOST_GUARD.find("jax._src.core:trace_state.swap_local")
_swap_trace = HOST_GUARD.find("jax._src.core:trace_state_strong_ref.swap_local")


class _Refusal(_Trace):  # type: ignore[misc, valid-type]
    """The trace in force inside a host function."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            "JAX cannot run inside a host function or tap, because it would wait for the program"
            " that is waiting for this call. Use NumPy here, or move the JAX code outside. A host"
            " op or method may instead be declared with calls_jax=True"
        )

    process_primitive = process_call = stage_value = _refuse
    process_custom_jvp_call = process_custom_vjp_call = _refuse


def is_guarded() -> bool:
    """Whether this thread is in a host function or tap that may not run JAX code."""
    return isinstance(getattr(_context, "trace", None), _Refusal)


@functools.cache
def host_guard() -> tuple[tuple[Callable[[object], object], object], ...]:
    """The thread-local settings that make JAX refuse work, as pairs (swap function, value).

    The first is part of jit's cache key, so that compiled functions meet the second too.
    """
    with HOST_GUARD.setting_up("a known way to make a trace"):
        HOST_GUARD.require()
        refusal = _Refusal()
        return ((_swap_trace_key, refusal._weakref), (_swap_trace, refusal))
    return ()
