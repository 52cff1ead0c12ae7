"""`js.tap`: a host function called in program order."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast, overload

import jax
import numpy as np
from jax import Array

from jaxsplice._core.masks import only, replaced
from jaxsplice._errors import SignatureError
from jaxsplice._jax import traces
from jaxsplice._jax.features import ORDER
from jaxsplice._kernels.python import function_key, name_of, prepare_for_host_calls
from jaxsplice._order import background, queue
from jaxsplice._order.install import install
from jaxsplice._order.tap_primitive import Tap

Tree = TypeVar("Tree")


@overload
def tap(
    fn: Callable[..., object], *values: object, after: object = None, wait: bool = True
) -> None: ...
@overload
def tap(
    fn: Callable[..., object],
    *values: object,
    after: object = None,
    through: Tree,
    wait: bool = True,
) -> Tree: ...
def tap(
    fn: Callable[..., object],
    *values: object,
    after: object = None,
    through: object = None,
    wait: bool = True,
) -> object:
    """Calls `fn(*values)` on the host, in program order with other taps and method calls.

    It fires once: in the forward pass under `grad`, never again under `checkpoint`, and with the
    whole batch under `vmap`.

    Args:
        fn: Gets NumPy copies, which it may keep. Leaves that are not arrays pass unchanged.
        *values: Pytrees.
        after: `fn` runs once all of this pytree is computed. It is not copied or transferred.
        through: The same, and it is returned; whatever uses the returned value waits for `fn`.
        wait: If False, `fn` is queued for another thread and the program goes on. Such taps keep
            their order among themselves, and `js.sync()` waits for them.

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
    install()
    ORDER.require()
    prepare_for_host_calls()
    if any(map(_is_traced_ref, jax.tree.leaves(values))):
        raise SignatureError(f"{title}: a jax.Ref cannot be sent to the host; pass ref[...]")
    function, sent = _flattened(fn, values)
    for value in sent:
        if jax.dtypes.itemsize_bits(value.dtype) < 8:
            raise SignatureError(f"{title}: {value.dtype} is packed; convert it to a wider type")
    waited = [_plain(leaf) for leaf in jax.tree.leaves(after) if _is_array(leaf)]
    leaves, tree = jax.tree.flatten(through)
    arrays = list(map(_is_array, leaves))
    passed = only(arrays, leaves)
    if not (wait or sent or waited or passed) and traces.is_guarded():
        # Queueing it takes no JAX code, so a host function may do that. Its caller is not known.
        background.deferred(title, function, frozenset)()
        return through
    if not wait:
        function = background.deferred(title, function, queue.possible_callers)
    # Outside a trace no key is needed, and taking one would change those of later programs.
    key = "" if traces.at_top_level() else function_key(title, fn)
    with jax.named_scope(title):
        call = Tap(title, key, function, len(sent), len(waited))
        results = call.bind(sent, waited, list(map(_plain, passed)))
    results = [
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(old)) if _is_key(old) else result
        for result, old in zip(results, passed, strict=True)
    ]
    return tree.unflatten(replaced(leaves, arrays, results))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array) and leaf.dtype != jax.dtypes.float0


def _is_traced_ref(leaf: object) -> bool:
    """Such a leaf is no array, so it would reach the function as a stale tracer."""
    return isinstance(leaf, jax.core.Tracer) and isinstance(leaf, jax.Ref)


def _is_key(array: Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _plain(array: Array) -> Array:
    return jax.random.key_data(array) if _is_key(array) else array


def _flattened(
    fn: Callable[..., object], values: tuple[object, ...]
) -> tuple[Callable[..., object], list[Array]]:
    """`fn` as a function of the arrays in `values`, and those arrays."""
    if all(map(_is_array, values)):
        return fn, [_plain(cast(Array, value)) for value in values]
    leaves, tree = jax.tree.flatten(values)
    arrays = list(map(_is_array, leaves))
    # A NumPy array stays on the host, where JAX cannot narrow its type.
    others = _copied(replaced(leaves, arrays, [None] * sum(arrays)))

    def function(*received: np.ndarray) -> None:
        fn(*tree.unflatten(replaced(_copied(others), arrays, received)))

    return function, list(map(_plain, only(arrays, leaves)))


def _copied(leaves: Sequence[object]) -> list[object]:
    return [np.array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
