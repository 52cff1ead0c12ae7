"""How JAX starts a compiled program that has effects, and how it waits for one.

JAX keeps each thread's last token where no other thread can see it, and goes on raising a failed
program's error. So the programs that have our effect are handed to a queue of our own instead.
"""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import Effect
from jax.extend.core.primitives import jit_p

from jaxsplice import _runtime
from jaxsplice._jax import effects, rehearsals
from jaxsplice._jax.features import ORDER, Feature

_PROGRAM = "jax._src.interpreters.pxla:ExecuteReplicated"
_Program = ORDER.find(_PROGRAM)
ORDER.expect(_PROGRAM, "__call__", "ordered_effects", "keepalive", "_local_devices")

_api = ORDER.find("jax._src.api_util:")
_find_nan = ORDER.find("jax._src.api_util:maybe_recursive_nan_check")
_FoundNan = ORDER.find("jax._src.api_util:InternalFloatingPointError")

_TOKENS = "jax._src.dispatch:runtime_tokens"
_tokens = ORDER.find(_TOKENS)
for _name in ("current_tokens", "output_runtime_tokens", "get_token_input", "block_until_ready"):
    ORDER.find(f"{_TOKENS}.{_name}")
ORDER.expect("jax._src.core:Token", "block_until_ready")


class Mark(Protocol):
    """An array that is ready when a program has ended, and that carries its failure."""

    def is_ready(self) -> bool: ...
    def block_until_ready(self) -> object: ...


Launch = Callable[[Sequence[object]], tuple[Sequence[Array], Mark]]
"""Starts a program on its arguments, and gives its results and its end."""


class Run(Protocol):
    def __call__(
        self,
        devices: tuple[jax.Device, ...],
        launch: Launch,
        args: Sequence[object],
        kept: Iterable[object],
        /,
    ) -> Sequence[Array]:
        """Launches a program in its turn, and gives its results. `kept` is what it keeps alive."""


@dataclass(frozen=True)
class WhenPlaced:
    """A program that keeps this alive tells it its devices, before it first starts on them.

    A lowering rule could ask for them, but JAX would then refuse a program that has two meshes.
    """

    tell: Callable[[tuple[jax.Device, ...]], None]


def patch_dispatch(run: Run, wait: Callable[[], None]) -> None:
    """Has `run` start each program that has our effect, and `jax.effects_barrier` call `wait`."""
    ORDER.require()
    start, barrier = _Program.__call__, type(_tokens).block_until_ready
    construct = _Program.__init__

    def make(program: Any, *args: object, **kwargs: object) -> None:
        construct(program, *args, **kwargs)
        for each in program.keepalive or ():
            if isinstance(each, WhenPlaced):
                each.tell(tuple(program._local_devices))

    def start_in_turn(program: Any, *args: object) -> Sequence[Array]:
        if effects.ORDERED not in program.ordered_effects:
            return start(program, *args)

        calls = _calls.get(program, frozenset())
        if rerun.active and (names := effects.writes_in(calls)):
            raise cannot_rerun(names)
        rehearsals.check_linen_trial(calls)

        def launch(args: Sequence[object]) -> tuple[Sequence[Array], Mark]:
            others = dict(_tokens.output_runtime_tokens)
            try:
                if jax.transfer_guard_host_to_device.value not in (None, "allow"):
                    _make_tokens(program)
                return start(program, *args), _tokens.current_tokens[effects.ORDERED]._buf
            finally:
                _tokens.output_runtime_tokens = others
                for effect in effects.TOKENS:
                    _tokens.current_tokens.pop(effect, None)

        return run(tuple(program._local_devices), launch, args, program.keepalive or ())

    def wait_for_all(tokens: object) -> None:
        try:
            wait()
        finally:
            barrier(tokens)

    _Program.__init__, _Program.__call__ = make, start_in_turn
    type(_tokens).block_until_ready = wait_for_all


def _make_tokens(program: Any) -> None:
    """Makes a program's tokens ahead of it. That is a transfer, but not one to guard against."""
    with jax.transfer_guard_host_to_device("allow"):
        for effect in effects.TOKENS.intersection(program.ordered_effects):
            _tokens.get_token_input(effect, program._local_devices)


class _Rerun(threading.local):
    active = False

    @contextlib.contextmanager
    def set(self, active: bool) -> Iterator[None]:
        outer, self.active = self.active, active
        try:
            yield
        finally:
            self.active = outer


# The effects that name the calls of each compiled program, which keeps no such list itself.
_calls: weakref.WeakKeyDictionary[object, frozenset[Effect]] = weakref.WeakKeyDictionary()

rerun = _Rerun()
"""Whether `jax_debug_nans` is running a function of this thread again, to find a NaN's cause."""


def patch_nan_search() -> None:
    """Lets ordered calls know of `rerun`, so that no write or tap is repeated."""

    def find_nan(*args: object) -> object:
        with rerun.set(True):
            return _find_nan(*args)

    def run_jit(*args: Array, **params: Any) -> object:
        """JAX 0.10 leaves a backward pass to look for its NaN in a way of its own."""
        try:
            return own_jit(*args, **params)
        except _FoundNan as error:
            closed = params["jaxpr"]
            if effects.ORDERED not in closed.effects:
                raise
            return find_nan(error, jax.core.eval_jaxpr, (closed.jaxpr, closed.consts, *args), {})

    def make(program: object, *args: object, **kwargs: object) -> None:
        construct(program, *args, **kwargs)
        given = signature.bind(program, *args, **kwargs).arguments
        if effects.ORDERED in given["ordered_effects"]:
            _calls[program] = frozenset(given["unordered_effects"])

    construct, signature = _Program.__init__, inspect.signature(_Program.__init__)
    if not {"ordered_effects", "unordered_effects"} <= set(signature.parameters):
        raise TypeError("a program is made in an unknown way")
    _Program.__init__, _api.maybe_recursive_nan_check = make, find_nan
    own_jit = jit_p.impl
    jit_p.def_impl(run_jit)


def cannot_rerun(names: str) -> FloatingPointError:
    return FloatingPointError(
        "invalid value (nan or inf) encountered in a jitted function. Running it again to find the"
        f" cause stopped at {names}, which must not be repeated. To find it, run the function under"
        " jax.disable_jit()"
    )


_as_thread = Feature("").find("jax._src.lib:xla_client.execution_stream_id", fallback=False)


def as_thread(thread: threading.Thread) -> list[AbstractContextManager[None]]:
    """Blocks, one of whose programs queue behind those of another thread on the CPU.

    jaxlib names a thread's queue by its id, or in 0.10 by the hash of that. It may offer no block.
    """
    if not _as_thread or thread.ident is None:
        return []
    return [_as_thread(each) for each in (thread.ident, _runtime.hash_of_thread(thread.ident))]
