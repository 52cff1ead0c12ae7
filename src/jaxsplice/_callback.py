"""`js.pure_callback`: JAX's callback, called from the runtime."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplice._core.avals import gathered
from jaxsplice._core.types import ArrayType, Shaped
from jaxsplice._errors import Error, SignatureError
from jaxsplice._jax import traces
from jaxsplice._kernels.python import HostKernel, name_of
from jaxsplice._kernels.views import convert
from jaxsplice._ops.op import Op
from jaxsplice._order.borrowed import snapshots
from jaxsplice._signature import parse
from jaxsplice._signature.types import BY_NUMPY, spell

_LOOPS = ("sequential", "sequential_unrolled")
_VMAP_METHODS = (None, *_LOOPS, "expand_dims", "broadcast_all", "legacy_vectorized")


# Code written for jax.pure_callback catches these built-in types.
class _BadValue(Error, ValueError):
    pass


class _NoVmapMethod(Error, NotImplementedError):
    pass


def pure_callback(
    callback: Callable[..., object],
    result_shape_dtypes: object,
    *args: object,
    sharding: jax.sharding.Sharding | None = None,
    vmap_method: str | None = None,
    **kwargs: object,
) -> Any:
    """`jax.pure_callback`, many times quicker. `callback` gets NumPy arrays that it owns.

    The arguments are JAX's. The callback cannot call JAX itself. `sharding` has no effect: a pure
    function gives the same result wherever it runs.

    Example:
        >>> f = jax.jit(lambda x: js.pure_callback(np.sort, x, x))
        >>> print(f(jnp.array([3, 1, 2])))
        [1 2 3]
    """
    name = re.sub(r"\W|^(?=\d)", "_", name_of(callback)) or "callback"
    if not callable(callback):
        raise SignatureError(f"js.pure_callback: needs a function, not {type(callback).__name__}")
    if vmap_method not in _VMAP_METHODS:
        raise _BadValue(f"{name}: vmap_method must be one of {_VMAP_METHODS}, not {vmap_method!r}")
    leaves, given = jax.tree.flatten((args, kwargs))
    shapes, wanted = jax.tree.flatten(result_shape_dtypes)
    results = [_result_type(name, shape) for shape in shapes]

    def flat(*values: np.ndarray) -> tuple[object, ...]:
        args, kwargs = given.unflatten(values)
        returned = callback(*args, **kwargs)
        try:
            return tuple(wanted.flatten_up_to(returned))
        except (ValueError, TypeError):
            # JAX goes by the leaves alone, so a list may stand for a tuple.
            return tuple(jax.tree.leaves(returned))

    # Unpacking pytrees costs as much as the rest of a small call.
    plain = (
        not kwargs and len(leaves) == len(args) and all(map(hasattr, args, ["dtype"] * len(args)))
    )
    direct = plain and jax.tree_util.treedef_is_leaf(wanted) and len(results) == 1
    arrays = [leaf if isinstance(leaf, Array) else jnp.asarray(leaf) for leaf in snapshots(leaves)]
    if any(each.dtype not in BY_NUMPY for each in arrays + results):
        # A type that signatures lack, such as float8.
        def owned(*values: Array) -> tuple[object, ...]:
            return flat(*map(np.array, values))

        found = jax.pure_callback(owned, tuple(results), *arrays, vmap_method=vmap_method)
        return wanted.unflatten(found)
    if traces.at_top_level():
        return wanted.unflatten(_call_now(name, flat, results, arrays))
    if not results:
        return wanted.unflatten([])
    function = callback if direct else flat
    return wanted.unflatten(_call(name, function, not direct, vmap_method, results, arrays))


def _result_type(name: str, like: object) -> jax.ShapeDtypeStruct:
    if not hasattr(like, "shape") or not hasattr(like, "dtype"):
        raise SignatureError(
            f"{name}: result_shape_dtypes must hold arrays or jax.ShapeDtypeStruct, not"
            f" {type(like).__name__}"
        )
    if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
        raise _BadValue(f"{name}: a result cannot be {like.dtype} while jax_enable_x64 is off")
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _call_now(
    name: str,
    flat: Callable[..., Sequence[object]],
    results: Sequence[ArrayType],
    arrays: Sequence[Array],
) -> list[Array]:
    returned = flat(*map(np.array, arrays))
    if len(returned) != len(results):
        raise Error(f"{name}: the function returned {len(returned)} arrays, not {len(results)}")
    try:
        pairs = zip(returned, results, strict=True)
        return [jnp.array(convert(v, like, "a result").astype(like.dtype)) for v, like in pairs]
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _call(
    name: str,
    function: Callable[..., object],
    returns_tuple: bool,
    vmap_method: str | None,
    results: Sequence[ArrayType],
    arrays: Sequence[Array],
) -> Sequence[Array]:
    """Calls a host op whose one item is the whole of each array."""

    def annotation(like: Shaped) -> str:
        if not all(isinstance(size, int) for size in like.shape):
            raise Error(f"{name} cannot be exported, because it is a Python function")
        return spell(like.dtype) + (str(list(like.shape)) if like.shape else "")

    arguments = ", ".join(f"arg{i}: {annotation(array)}" for i, array in enumerate(arrays))
    returned = ", ".join(map(annotation, results)) + ("," if returns_tuple else "")
    signature = parse(f"({arguments}) -> ({returned})", name=name)
    op = Op(HostKernel(signature, function, copy=True))
    op.defjvp(functools.partial(_refuse_derivative, name))

    def batched(size: int, in_batched: Sequence[bool], *operands: Array) -> tuple[object, bool]:
        if vmap_method is None:
            raise _NoVmapMethod(
                f"{name}: under vmap, js.pure_callback needs vmap_method=, one of"
                f" {_VMAP_METHODS[1:]}"
            )
        leading = {"expand_dims": (1,), "broadcast_all": (size,)}.get(vmap_method, ())
        pairs = zip(operands, in_batched, strict=True)
        expanded = [x if has else jax.lax.broadcast(x, leading) for x, has in pairs]
        stacked = [jax.ShapeDtypeStruct((size, *like.shape), like.dtype) for like in results]
        found = _call(name, function, returns_tuple, vmap_method, stacked, expanded)
        return (found if returns_tuple else found[0]), True

    if vmap_method not in _LOOPS:
        op.def_vmap(batched)
    found = op(*map(gathered, arrays))
    return found if returns_tuple else [found]


def _refuse_derivative(name: str, primals: object, tangents: object) -> NoReturn:
    raise _BadValue(
        f"{name}: js.pure_callback has no JVP. Call it inside jax.custom_jvp or jax.custom_vjp, or"
        " use js.host and attach a rule"
    )
