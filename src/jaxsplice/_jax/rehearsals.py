"""Finds ordered calls in code that another library runs only to learn something about it.

Such a run may begin before the first tap is made, and so before any patch of ours is in place.
Only the stack can tell of it.
"""

import itertools
import sys
import warnings
from collections.abc import Iterator, Set
from types import CodeType, FrameType

from jax.extend.core import Effect, Primitive

from jaxsplice._errors import Error
from jaxsplice._jax import traces
from jaxsplice._jax.effects import without_results, writes_in
from jaxsplice._jax.features import ORDER

_declare_pure = ORDER.find("jax._src.core:_effect_free_abstract_eval")
# JAX's function that splits code into what is known and what is not. Its arguments say for whom.
_SPLIT = "trace_to_subjaxpr_nounits"
ORDER.find(f"jax._src.interpreters.partial_eval:{_SPLIT}")
_LINEN_INITIALIZERS = {("flax.core.scope", "param"), ("flax.core.scope", "variable")}


def pure_primitive() -> Primitive | None:
    """A primitive that declares no effects, if it is now finding its results' types.

    One that traces code for that will also run it, at times of its own choosing.
    """
    wrapper: CodeType = _declare_pure(None).__code__
    callers = itertools.dropwhile(lambda frame: frame.f_code is not wrapper, _stack())
    values = (value for frame in callers for value in frame.f_locals.values())
    return next((each for each in values if isinstance(each, Primitive)), None)


def check_linen_trial(effects: Set[Effect], program: object = None) -> None:
    """Linen's `nn.scan` first tries its body out, which runs each call that has constant operands.

    A variable that the steps share is initialized only there. So a call that may be doing that, as
    any in an initializer or with results may, is only warned of.
    `program` is JAX's record of the program that the calls are being added to, if there is one.
    """
    # A program that began during the trial is thrown away, or is checked when it is called.
    runs = any(program is None or program is traces.program_of(each) for each in linen_trials())
    if not runs or not (names := writes_in(effects)):
        return
    callers = {(each.f_globals.get("__name__"), each.f_code.co_name) for each in _stack()}
    repeated = "" if callers & _LINEN_INITIALIZERS else writes_in(without_results(effects))
    message = (
        f"{repeated or names} has only constant arguments inside Flax's nn.scan, which"
        f" {'runs' if repeated else 'may run'} it once more to check the loop. Give it a value that"
        " the loop carries or scans over, or call it outside, or pass"
        " check_constancy_invariants=False"
    )
    if repeated:
        raise Error(message)
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def linen_trials() -> list[object]:
    """The traces in which Linen's `nn.scan` is now trying a body out."""
    if "flax.core.axes_scan" not in sys.modules:
        return []
    splits = (each.f_locals for each in _stack() if each.f_code.co_name == _SPLIT)
    return [each["trace"] for each in splits if each["debug_info"].traced_for == "flax scan"]


def _stack() -> Iterator[FrameType]:
    """The running frames, innermost first. `traceback.walk_stack` would also find their lines."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
