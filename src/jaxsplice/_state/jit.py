"""`js.jit`: JAX's fast dispatch for functions with ordered calls.

Any effect takes a jitted function off the fast path, at a cost of 250 µs a call and more. So the
outermost function is sealed in one primitive with no effect, which makes its own token. `queue`
then keeps the order between programs.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from jaxsplice import _jax, _runtime
from jaxsplice._jax import stablehlo
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops.custom_call import CustomCall
from jaxsplice._state import queue

_OURS = _jax.TOKENS | {_jax.WRITE}

_sealed_p = _jax.Primitive("jaxsplice_sealed")
_sealed_p.multiple_results = True
_DONE = jax.core.ShapedArray((0,), bool)
_sealed_p.def_abstract_eval(lambda *_, jaxpr, counted: [*(v.aval for v in jaxpr.outvars), _DONE])


def _lower(ctx: Any, *values: Any, jaxpr: Any, counted: bool) -> Any:
    def program(*args: Any) -> list[Any]:
        results = jax.core.eval_jaxpr(jaxpr, (), *args)
        if counted:
            _FINISHED([], [])
        return [*results, np.zeros(_DONE.shape, _DONE.dtype)]

    tokens: Any = dict.fromkeys(_jax.TOKENS, stablehlo.create_token())
    inner = ctx.replace(tokens_in=mlir.TokenSet(tokens), tokens_out=None)
    return mlir.lower_fun(program)(inner, *values)


mlir.register_lowering(_sealed_p, _lower, cacheable=False)


_FINISHED = CustomCall("js.jit", handlers.CPU, (("key", "finished"),), ordered=True)
_registration = _runtime.add_native(
    "finished", _runtime.Layout([], [], Access.NONE), _runtime.count_finished, 0, ""
)


class _Sealed:
    """Gives a function's result, and None if it has no ordered call or has other effects too.

    If it is sealed, the second value is an empty array that is ready when the program has ended. A
    counted program reports its end to the runtime instead, as even that array costs a microsecond.
    """

    def __init__(self, function: Callable[..., Any], get: Callable[[], Any], counted: bool) -> None:
        self._get, self._counted = get, counted
        self.ordered = False  # Whether any trace so far was sealed.
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        with contextlib.suppress(TypeError, ValueError):
            self.__signature__ = inspect.signature(function)  # For static_argnames.

    @property
    def __wrapped__(self) -> Any:  # So that JAX's messages name the user's function.
        return self._get()

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        function, trees = self._get(), []
        if _jax.at_top_level():  # Under disable_jit, or as jax_debug_nans looks for the cause.
            return function(*args, **kwargs), None

        def flat() -> list[Any]:
            leaves, tree = jax.tree.flatten(function(*args, **kwargs))
            trees.append(tree)
            return leaves

        functools.update_wrapper(flat, self, updated=())
        closed = jax.make_jaxpr(flat)()
        if _jax.ORDERED not in closed.effects or not closed.effects <= _OURS:
            return trees[0].unflatten(_jax.jaxpr_as_fun(closed)()), None
        self.ordered = True
        with jax.core.eval_context():
            queue.before_call()  # Our caller did not know to, if this is the first trace.
        jaxpr, used = pe.dce_jaxpr(_jax.without_constants(closed), [True] * len(closed.out_avals))
        operands = [value for value, keep in zip(closed.consts, used, strict=True) if keep]
        *leaves, done = _sealed_p.bind(*operands, jaxpr=jaxpr, counted=self._counted)
        # With no effect, the primitive is dropped unless one of its results is used.
        return trees[0].unflatten(leaves), () if self._counted and leaves else done


# JAX caches by function, so js.jit(f) must give it the same ones each time.
_sealed_of: weakref.WeakKeyDictionary[Any, list[_Sealed]] = weakref.WeakKeyDictionary()

_Dispatcher: Any = _runtime.dispatcher_type(_jax.dispatch_settings())


class Jitted(_Dispatcher):
    """What `js.jit` returns. Its other attributes, such as `lower`, are those of `jax.jit`."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._plain: Any = jax.jit(function, **options)
        cached = isinstance(function, types.FunctionType)
        get = weakref.ref(function) if cached else lambda: function
        sealed = [_Sealed(function, get, counted) for counted in (False, True)]
        self._sealed = _sealed_of.setdefault(function, sealed) if cached else sealed
        if "out_shardings" in options:
            options = {**options, "out_shardings": (options["out_shardings"], None)}
        self._programs: list[Any] = [jax.jit(each, **options) for each in self._sealed]
        self._counted = self._programs[True]
        self._donates = any(name.startswith("donate") for name in options)
        functools.update_wrapper(self, function, updated=())

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _jax.at_top_level():
            return self._plain(*args, **kwargs)
        counted = queue.counts_programs()
        if self._sealed[counted].ordered:
            queue.before_call()
        result, done = self._programs[counted](*args, **kwargs)
        if done is not None and counted:
            _runtime.count_started()
        elif done is not None:
            _jax.set_last_call(done)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def clear_cache(self) -> None:
        for program in (self._plain, *self._programs):
            program.clear_cache()


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, but it keeps JAX's fast dispatch for functions that use resources or taps.

    It takes the same options, and plain `jax.jit` is just as correct.

    Example:
        >>> @js.jit
        ... def step(x):
        ...     js.tap(print, x)
        ...     return x + 1
        >>> _ = step(step(0)); js.sync()
        0
        1
    """
    return functools.partial(jit, **options) if fun is None else Jitted(fun, options)
