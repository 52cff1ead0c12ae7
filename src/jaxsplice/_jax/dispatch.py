"""How JAX starts a compiled program that has effects, and how it waits for one.

JAX keeps each thread's last token where no other thread can see it, and goes on raising a failed
program's error. So the programs that have our effect are handed to a queue of our own instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array

from jaxsplice._jax import effects
from jaxsplice._jax.features import ORDER

_PROGRAM = "jax._src.interpreters.pxla:ExecuteReplicated"
_Program = ORDER.find(_PROGRAM)
ORDER.expect(_PROGRAM, "__call__", "ordered_effects", "_local_devices")

_TOKENS = "jax._src.dispatch:runtime_tokens"
_tokens = ORDER.find(_TOKENS)
for _name in ("current_tokens", "output_runtime_tokens", "block_until_ready"):
    ORDER.find(f"{_TOKENS}.{_name}")
ORDER.expect("jax._src.core:Token", "block_until_ready")


class Mark(Protocol):
    """An array that is ready when a program has ended, and that carries its failure."""

    def is_ready(self) -> bool: ...
    def block_until_ready(self) -> object: ...


Launch = Callable[[], tuple[Sequence[Array], Mark]]
"""Starts a program, and gives its results and its end."""


class Run(Protocol):
    def __call__(self, devices: tuple[jax.Device, ...], launch: Launch, /) -> Sequence[Array]:
        """Launches a program in its turn, and gives its results."""


def patch_dispatch(run: Run, wait: Callable[[], None]) -> None:
    """Has `run` start each program that has our effect, and `jax.effects_barrier` call `wait`."""
    ORDER.require()
    start, barrier = _Program.__call__, type(_tokens).block_until_ready

    def start_in_turn(program: Any, *args: object) -> Sequence[Array]:
        if effects.ORDERED not in program.ordered_effects:
            return start(program, *args)

        def launch() -> tuple[Sequence[Array], Mark]:
            others = dict(_tokens.output_runtime_tokens)
            try:
                return start(program, *args), _tokens.current_tokens[effects.ORDERED]._buf
            finally:
                _tokens.output_runtime_tokens = others
                for effect in effects.TOKENS:
                    _tokens.current_tokens.pop(effect, None)

        return run(tuple(program._local_devices), launch)

    def wait_for_all(tokens: object) -> None:
        try:
            wait()
        finally:
            barrier(tokens)

    _Program.__call__ = start_in_turn
    type(_tokens).block_until_ready = wait_for_all
