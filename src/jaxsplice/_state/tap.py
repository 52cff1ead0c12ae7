"""`js.tap`: a host function called in program order."""

import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.interpreters import ad, batching, mlir

from jaxsplice import _jax, _runtime
from jaxsplice._errors import Error, SignatureError
from jaxsplice._kernels import cuda, handlers, views
from jaxsplice._kernels.kernel import Access, Target, unique_key
from jaxsplice._kernels.python import name_of
from jaxsplice._ops import lowering, partition
from jaxsplice._ops.function import Mask, replaced
from jaxsplice._ops.items import only
from jaxsplice._state import queue, tap_shards

_tap_p = _jax.Primitive("jaxsplice_tap")
_tap_p.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class _Tap:
    """Its operands are the values, then those of `after`, then those of `through`."""

    title: str
    key: str
    function: Callable[..., Any]  # Takes the values as a flat list of NumPy arrays.
    values: int
    first_through: int

    def __call__(self, *values: Any) -> None:  # Being callable makes JAX's caches hold it weakly.
        self.function(*values)

    def __repr__(self) -> str:
        return self.title


def tap(fn: Callable[..., Any], *values: Any, after: Any = None, through: Any = None) -> Any:
    """Calls `fn(*values)` on the host, in program order with other taps and method calls.

    It fires once: in the forward pass under `grad`, never again under `checkpoint`, and with the
    whole batch under `vmap`.

    Args:
        fn: Gets NumPy copies, which it may keep. Leaves that are not arrays pass unchanged.
        *values: Pytrees.
        after: `fn` runs once all of this pytree is computed. It is not copied or transferred.
        through: The same, and it is returned; whatever uses the returned value waits for `fn`.

    Example:
        >>> @jax.jit
        ... def f(x):
        ...     y = x @ x
        ...     js.tap(print, "multiplied", y[0, 0], after=y)
        ...     return y
        >>> _ = f(jnp.eye(2)); js.sync()
        multiplied 1.0
    """
    if not callable(fn):
        raise SignatureError(f"js.tap: the first argument is a function, not {type(fn).__name__}")
    title = f"tap({name_of(fn)})"
    _jax.ORDER.require()
    _jax.HOST_GUARD.works_or_warns()
    function, sent = _flattened(fn, values)
    for value in sent:
        if jax.dtypes.itemsize_bits(value.dtype) < 8:
            raise SignatureError(f"{title}: {value.dtype} is packed; convert it to a wider type")
    waited = [_plain(leaf) for leaf in jax.tree.leaves(after) if _is_array(leaf)]
    leaves, tree = jax.tree.flatten(through)
    arrays = tuple(map(_is_array, leaves))
    passed = only(arrays, leaves)
    # Outside a trace no key is needed, and taking one would change those of later programs.
    key = "" if _jax.at_top_level() else unique_key(title)
    params = _Tap(title, key, function, len(sent), len(sent) + len(waited))
    with jax.named_scope(title):
        results = _tap_p.bind(*sent, *waited, *map(_plain, passed), tap=params)
    results = [
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(old)) if _is_key(old) else result
        for result, old in zip(results, passed, strict=True)
    ]
    return tree.unflatten(replaced(leaves, arrays, results))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.float0


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _plain(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def _flattened(fn: Callable[..., Any], values: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """`fn` as a function of the arrays in `values`, and those arrays."""
    if all(map(_is_array, values)):
        return fn, list(map(_plain, values))
    leaves, tree = jax.tree.flatten(values)
    arrays: Mask = tuple(map(_is_array, leaves))
    # A NumPy array stays on the host, where JAX cannot narrow its type.
    others = _copied(replaced(leaves, arrays, [None] * sum(arrays)))

    def function(*received: Any) -> None:
        fn(*tree.unflatten(replaced(_copied(others), arrays, received)))

    return function, list(map(_plain, only(arrays, leaves)))


def _copied(leaves: Sequence[Any]) -> list[Any]:
    return [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]


@_tap_p.def_impl
def _fire(*operands: Any, tap: _Tap) -> Sequence[Any]:
    queue.wait()
    queue.raise_failure()
    jax.block_until_ready(operands)
    tap(*(np.array(_whole(value)) for value in operands[: tap.values]))
    return operands[tap.first_through :]


def _whole(array: Any) -> Any:
    """An array that other processes hold parts of is gathered, as it is under jit."""
    if getattr(array, "is_fully_addressable", True):
        return array
    return multihost_utils.process_allgather(array, tiled=True)


@_tap_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, tap: _Tap) -> tuple[Sequence[Any], Any]:
    return avals[tap.first_through :], _jax.TOKENS | {_jax.WRITE}


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, tap: _Tap) -> Any:
    values = [
        value if dim is None else jax.numpy.moveaxis(value, dim, 0)
        for value, dim in zip(operands[: tap.values], dims, strict=False)
    ]
    return _tap_p.bind(*values, *operands[tap.values :], tap=tap), dims[tap.first_through :]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    return _tap_p.bind(*primals, tap=tap), list(tangents[tap.first_through :])


def _transpose(cotangents: Sequence[Any], *operands: Any, tap: _Tap) -> list[Any]:
    pairs = zip(cotangents, operands[tap.first_through :], strict=True)
    return [None] * tap.first_through + [c if ad.is_undefined_primal(x) else None for c, x in pairs]


def _target(tap: _Tap, avals: Sequence[Any]) -> Target:
    """The tap as a host kernel whose one item is the whole of each value."""
    ranks = hashlib.sha256(repr([(a.ndim, a.dtype.name) for a in avals]).encode()).hexdigest()
    key = f"{tap.key}/{ranks[:32]}"
    operands = [_runtime.Operand(aval.ndim, aval.dtype.itemsize, False, -1) for aval in avals]
    checker = types.SimpleNamespace(describe=views.describe)
    registration = _runtime.add_host(
        key,
        _runtime.Layout(operands, [], Access.NONE),
        False,
        True,
        False,
        [False] * len(avals),
        (tap.function, tuple(aval.dtype for aval in avals), (), (), checker),
    )
    return Target(handlers.CPU, key, registration=registration)


def _lower(platform: str | None, ctx: Any, *values: Any, tap: _Tap) -> Any:
    if platform is None:
        raise Error(f"{tap.title}: taps run only on the CPU and on CUDA. Use jax.debug.callback")
    if ctx.module_context.lowering_parameters.for_export:
        raise lowering.not_exportable(tap.title)
    # A read-only operand orders the tap after it; aliasing it to a result makes its users wait.
    aliases = {tap.first_through + index: index for index in range(len(ctx.avals_out))}
    target = _target(tap, ctx.avals_in[: tap.values])
    target = cuda.staged(target) if platform == "cuda" else target

    def emit(ctx: Any, values: Sequence[Any], aliases: Any) -> list[Any]:
        return lowering.emit(ctx, values, tap.title, target, ordered=True, aliases=aliases)

    if partition.device_count(ctx) > 1 and len(values) > tap.values:
        return tap_shards.lower(ctx, values, tap.title, tap.values, emit)
    return emit(ctx, values, aliases)


batching.fancy_primitive_batchers[_tap_p] = _batch
ad.primitive_jvps[_tap_p] = _jvp
ad.primitive_transposes[_tap_p] = _transpose
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(_tap_p, functools.partial(_lower, _platform), _platform)
