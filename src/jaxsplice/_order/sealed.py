"""Hides a function's ordered calls from JAX's dispatch, inside one primitive with no effect.

Any effect takes a jitted function off JAX's fast path, at a cost of 250 µs a call and more. The
sealed primitive makes its own token instead, which is sound only as a program's outermost call.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.typing import ArrayLike

from jaxsplice._jax import constructs, dispatch, effects, mlir, rules, traces
from jaxsplice._order import queue
from jaxsplice._order.barrier import Devices


class Placements:
    """The devices for which a function's sealed programs have been compiled.

    JAX chooses a call's devices only as it starts the program, which is too late for `Queue.admit`.
    But while a function has been compiled for only one choice, that is where its calls will run.
    """

    def __init__(self) -> None:
        self.seen: list[Devices] = []
        self.lane: jax.Device | None = None
        self._lock = threading.Lock()

    def add(self, devices: Devices) -> None:
        """Called once a program is compiled, before the first program on `devices` starts."""
        with self._lock:
            if devices not in self.seen:
                self.seen.append(devices)
            self.lane = queue.lane_of(devices) if len(self.seen) == 1 else None
        # The calls of this function that are under way were admitted before that was known.
        for each in queue.all_queues():
            if each.starting is self and (self.lane is None or self.lane is not each.lane):
                each.drain()
        queue.current.queue.admit(self.lane)


class Sealed:
    """What `js.jit` compiles. It gives the function's result, and an array that marks its end.

    That mark is None if the function was left unsealed: it has no ordered call, or other effects.
    """

    def __init__(self, get: Callable[[], Any], statics: Mapping[str, Any]) -> None:
        """`get` gives the function, and `statics` holds jit's options for static arguments."""
        self._get, self._statics = get, statics
        self.placements = Placements()
        self.__name__ = getattr(get(), "__name__", type(get()).__name__)
        with contextlib.suppress(TypeError, ValueError):
            self.__signature__ = inspect.signature(get())  # For static_argnames.

    @property
    def __wrapped__(self) -> object:  # So that JAX's messages name the user's function.
        return self._get()

    def __call__(self, /, *args: object, **kwargs: object) -> tuple[object, Array | None]:
        if traces.at_top_level():  # Under disable_jit, or as jax_debug_nans looks for the cause.
            return self._get()(*args, **kwargs), None
        # A jit of its own gives the function its arguments in the trace that it runs in, as
        # libraries that update their arguments in place require.
        function, trees = jax.jit(self._get(), inline=True, **self._statics), []

        def flat() -> list[Array]:
            leaves, tree = jax.tree.flatten(function(*args, **kwargs))
            trees.append(tree)
            return leaves

        closed = jax.make_jaxpr(flat)()
        if not _can_seal(closed):
            return trees[0].unflatten(jaxpr_as_fun(closed)()), None
        jaxpr, operands = rules.opened(closed)
        *leaves, done = _sealed_p.bind(*operands, jaxpr=jaxpr, placements=self.placements)
        return trees[0].unflatten(leaves), done


def _can_seal(closed: ClosedJaxpr) -> bool:
    types = [*map(jax.typeof, closed.consts), *closed.out_avals]
    only_ours = effects.ORDERED in closed.effects and not effects.foreign(closed.effects)
    return only_ours and all(map(rules.is_plain_array, types))


# Besides marking the end, this result keeps JAX from dropping the primitive. And XLA miscompiles a
# program that has side effects and only one result.
_DONE = ShapedArray((0,), bool)

_sealed_p = Primitive("jaxsplice_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_abstract_eval(lambda *_, jaxpr, placements: [*(v.aval for v in jaxpr.outvars), _DONE])


def _lower(
    context: mlir.Context, values: Sequence[ir.Value], *, jaxpr: Jaxpr, placements: Placements
) -> list[ir.Value]:
    def program(*operands: Array) -> list[ArrayLike]:
        return [*jax.core.eval_jaxpr(jaxpr, (), *operands), np.zeros(_DONE.shape, _DONE.dtype)]

    context.keep_alive(dispatch.WhenPlaced(placements.add))
    return context.with_new_tokens().lower(program, values)


constructs.EXEMPT.add(_sealed_p)
rules.declare_low(_sealed_p)
mlir.define_lowering(_sealed_p, _lower, cacheable=False)
