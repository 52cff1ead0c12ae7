"""The effects that keep method calls and taps in program order.

Neither `has_side_effect` nor `optimization_barrier` orders calls on the CPU. Only a token does,
which JAX threads through a program for each of its ordered effects.
"""

import zlib
from collections.abc import Iterable, Set
from dataclasses import dataclass

import jax
from jax.extend.core import Effect

from jaxsplice._jax.features import ORDER


class _Effect(Effect):
    """An effect that control flow, derivatives and checkpoint all keep."""


class _Ordered(_Effect):
    """An effect that has a token."""

    def __hash__(self) -> int:
        # JAX orders a program's tokens by iterating a set. With one fixed hash, ours keep the order
        # in which they entered it, in every process and whatever else the set holds.
        return 0

    def __repr__(self) -> str:
        return "jaxsplice.ordered"


@dataclass(frozen=True)
class _Named(_Effect):
    """Says which op or tap is in some code, and whether calling it changes anything."""

    title: str
    writes: bool
    has_results: bool

    def __hash__(self) -> int:
        return zlib.crc32(self.title.encode(errors="replace"))

    def __repr__(self) -> str:
        return f"jaxsplice.{'write' if self.writes else 'read'}({self.title})"


ORDERED: Effect = _Ordered()

# After 0.10, XLA aborts in HloCSE on a nested jit whose only operand is one token. A second token,
# which calls just pass on, keeps it from taking that jit for a special form.
TOKENS = frozenset([ORDERED] if jax.__version_info__ < (0, 11) else [ORDERED, _Ordered()])


def of_call(title: str, *, writes: bool, has_results: bool = False) -> frozenset[Effect]:
    """The effects of one ordered call. A tap counts as a write."""
    return TOKENS | {_Named(title, writes, has_results)}


def calls_in(effects: Iterable[Effect]) -> str:
    """The names of the ordered calls in some code, for a message."""
    return ", ".join(sorted({each.title for each in effects if isinstance(each, _Named)}))


def writes_in(effects: Iterable[Effect]) -> str:
    """The same for only its writes and taps. Empty if it has none."""
    return calls_in(each for each in effects if isinstance(each, _Named) and each.writes)


def without_results(effects: Iterable[Effect]) -> set[Effect]:
    """Those of the taps, and of the methods that return nothing."""
    return {each for each in effects if isinstance(each, _Named) and not each.has_results}


def foreign(effects: Iterable[Effect]) -> set[Effect]:
    """Those that are not ours."""
    return {each for each in effects if not isinstance(each, _Effect)}


def within(effects: Set[Effect], allowed: Set[Effect]) -> bool:
    """Whether code has only the kinds of effects that other code has, whichever calls they name."""
    unnamed = {each for each in effects if not isinstance(each, _Named)}
    return unnamed <= allowed and (not writes_in(effects) or bool(writes_in(allowed)))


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
