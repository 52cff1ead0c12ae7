"""`js.jit`: JAX's fast dispatch for functions with ordered calls."""

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, SupportsIndex, TypeVar, overload

import jax

from jaxsplice._jax.dispatch import rerun
from jaxsplice._jax.traces import at_top_level, is_staging
from jaxsplice._order import cuda
from jaxsplice._order.borrowed import ChosenArguments, mapped_snapshots, snapshots
from jaxsplice._order.queue import current
from jaxsplice._order.sealed import Sealed
from jaxsplice._twins import Twin

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Instance = TypeVar("Instance")


class Jitted(Generic[P, R]):
    """What `js.jit` returns. Its other attributes, such as `eval_shape`, are those of `jax.jit`."""

    # `jax.grad` and other wrappers copy `__dict__`, and these parts cannot be pickled on their own.
    __slots__ = (
        *("_function", "_options", "_placements", "_plain", "_program", "_statics", "_twin"),
        *("_spared", "__dict__", "__weakref__"),
    )

    def __init__(self, function: Callable[P, R], options: Mapping[str, Any]) -> None:
        self._function, self._plain = function, jax.jit(function, **options)
        self._twin, self._options = Twin(function), options
        sealed = _sealed(function, options)
        if "out_shardings" in options:
            options = {**options, "out_shardings": (options["out_shardings"], None)}
        self._program, self._placements = jax.jit(sealed, **options), sealed.placements
        # Static arguments may be pytrees too, but must reach the function as they are.
        self._statics = ChosenArguments(function, options, "static") or None
        self._spared = ChosenArguments(function, options, "static", "donate")
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        at_top = at_top_level()
        # A trace that is being compiled keeps one constant for each array, so it gets no copies.
        if at_top or not is_staging():
            copied = snapshots if at_top else mapped_snapshots
            if self._statics is not None:
                args, kwargs = self._statics.map_others(copied, args, kwargs)
            elif kwargs:
                args, kwargs = copied((args, kwargs))
            else:
                args = copied(args)
        return self._start(*args, **kwargs) if at_top else self._plain(*args, **kwargs)

    def _start(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the program in its turn. No trace is active, and no argument can change."""
        if rerun.active:
            return self._function(*args, **kwargs)
        if cuda.homes:
            cuda.before_program()
            args, kwargs = self._spared.map_others(cuda.with_residents, args, kwargs)
        queue, placements = current.queue, self._placements
        try:
            queue.starting = placements
            if placements.seen:
                queue.admit(placements.lane)
            try:
                result, done = self._program(*args, **kwargs)
                if done is not None:
                    queue.lane = placements.lane
                    queue.running.append(done)
            except BaseException as error:
                queue.recover(error, placements.seen)
                raise
        finally:
            queue.starting = None
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Instance, Rest], R]",
        instance: Instance,
        owner: type | None = None,
    ) -> Callable[Rest, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Jitted, (self._twin.to_pickle(int(protocol)), self._options)

    # `jax.export` asks for these two on the class.
    def trace(self, /, *args: object, **kwargs: object) -> jax.stages.Traced:
        return self._plain.trace(*args, **kwargs)

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        return self._plain.lower(*args, **kwargs)

    def clear_cache(self) -> None:
        for program in (self._plain, self._program):
            program.clear_cache()  # type: ignore[attr-defined]


# JAX caches by function, so js.jit(f) must give it the same one each time.
_sealed_of: weakref.WeakKeyDictionary[object, dict[str, Sealed]] = weakref.WeakKeyDictionary()


def _sealed(function: Callable[..., object], options: Mapping[str, object]) -> Sealed:
    statics = {name: value for name, value in options.items() if name.startswith("static_")}
    if not isinstance(function, types.FunctionType):
        return Sealed(lambda: function, statics)
    known = _sealed_of.setdefault(function, {})
    return known.setdefault(repr(statics), Sealed(weakref.ref(function), statics))


@overload
def jit(fun: Callable[P, R], /, **options: object) -> Jitted[P, R]: ...
@overload
def jit(fun: None = None, /, **options: object) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fun: Callable[..., object] | None = None, /, **options: object) -> object:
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
    # An iterator among the options would be spent by the first of our jits to read it.
    options = {k: tuple(v) if isinstance(v, Iterator) else v for k, v in options.items()}
    return functools.partial(jit, **options) if fun is None else Jitted(fun, options)
