"""`js.host`: a Python function as an op."""

from collections.abc import Callable

from jaxsplice._errors import SignatureError
from jaxsplice._kernels.python import HostKernel, HostOptions, check_parameters, name_of
from jaxsplice._ops.op import Op, Remake
from jaxsplice._signature import Signature, TypeChoices, parse
from jaxsplice._signature.order import warn_if_python_swapped
from jaxsplice._twins import Twin


def _host_op(signature: Signature, function: Callable[..., object], options: HostOptions) -> Op:
    twin = Twin(function)

    def remake(protocol: int) -> Remake:
        return _host_op, (signature, twin.to_pickle(protocol), options)

    op = Op(HostKernel(signature, function, options), remake)
    op._twin = twin
    return op


def host(
    signature: str,
    types: TypeChoices | None = None,
    out: bool = False,
    copy: bool = False,
    *,
    calls_jax: bool = False,
    broadcast: bool = False,
    dlpack: bool = False,
) -> Callable[[Callable[..., object]], Op]:
    """Makes a Python function an op. It needs no compiler.

    The function gets read-only NumPy views of XLA's buffers, which last only for the call. With
    `...` in the signature it gets the whole batch; otherwise it is called once for each item.

    Args:
        signature: The function's signature. Its name is optional.
        types: The choices for each type variable, such as `{"T": ["f32", "i32"]}`.
        out: The function fills its keyword `out` in place, instead of returning its results.
        copy: The function gets copies of its arguments, which it may change and keep.
        calls_jax: The function may run JAX code. It gets copies, as with `copy`.
        broadcast: All arguments with `...` arrive with the same batch shape, as views.
        dlpack: The function gets objects with `__dlpack__` in place of NumPy arrays, and the
            keyword `stream`. It fills `out`. On a GPU they are device memory, and `stream` is the
            address of XLA's stream; on the CPU it is None.

    Example:
        >>> @js.host("(x: T[..., n]) -> T[...]")
        ... def median(x):
        ...     return np.median(x, axis=-1)
        >>> print(jax.jit(median)(jnp.array([[3.0, 1.0, 2.0], [9.0, 7.0, 8.0]])))
        [2. 8.]
    """
    if callable(signature):
        raise SignatureError(
            "js.host needs a signature first, as in @js.host('(x: f32[n]) -> f32[n]')"
        )
    parse(signature, types, name="host")  # A mistake is reported here, not when it is applied.

    def wrap(function: Callable[..., object]) -> Op:
        if not callable(function):
            raise SignatureError(f"js.host wraps a function, not {type(function).__name__}")
        parsed = parse(signature, types, name=name_of(function))
        if parsed.owner:
            raise SignatureError(f"{parsed.title}: declare a method with @js.method, not @js.host")
        fills = out or (dlpack and any(each.in_place is None for each in parsed.results))
        options = HostOptions(fills, copy, calls_jax, broadcast, dlpack, writable=dlpack)
        check_parameters(parsed, function, options)
        warn_if_python_swapped(parsed, function)
        op = _host_op(parsed, function, options)
        op.__doc__ = getattr(function, "__doc__", None) or op.__doc__
        return op

    return wrap
