"""The effects that keep method calls and taps in program order.

Neither `has_side_effect` nor `optimization_barrier` orders calls on the CPU. Only a token does,
which JAX threads through a program for each of its ordered effects.
"""

import jax
from jax.extend.core import Effect

from jaxsplice._jax.features import ORDER

_IO_EFFECT = ORDER.find("jax._src.callback:_IOEffect")


class _Effect(Effect):
    """An effect that control flow, derivatives and checkpoint all keep."""


class _Ordered(_Effect):
    def __repr__(self) -> str:
        return "jaxsplice.ordered"


class _Write(_Effect):
    """Marks calls that must not run for lanes that are off.

    Under vmap, cond and while_loop run every lane, and refuse only if they find JAX's own IO
    effect. That effect is barred from checkpoint, so we use one that compares equal to it.
    """

    def __hash__(self) -> int:
        return hash(_IO_EFFECT)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _IO_EFFECT

    def __repr__(self) -> str:
        return "jaxsplice.write"


ORDERED: Effect = _Ordered()
WRITE: Effect = _Write()

# After 0.10, XLA aborts in HloCSE on a nested jit whose only operand is one token. A second token,
# which calls just pass on, keeps it from taking that jit for a special form.
TOKENS = frozenset([ORDERED] if jax.__version_info__ < (0, 11) else [ORDERED, _Ordered()])
"""The effects of a read."""

ALL = TOKENS | {WRITE}
"""The effects of a write or a tap."""

_REGISTRIES = {
    "ordered": _Ordered,
    "shardable_ordered": _Ordered,
    "lowerable": _Effect,
    "control_flow_allowed": _Effect,
    "custom_derivatives_allowed": _Effect,
    "remat_allowed": _Effect,
    "partial_eval_kept": _Effect,
}
for _name, _kind in _REGISTRIES.items():
    ORDER.find(f"jax._src.effects:{_name}_effects.add_type", fallback=lambda _: None)(_kind)
