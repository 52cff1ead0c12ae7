"""Finds ordered calls in code that another library runs only to learn something about it.

Such a run may begin before the first tap is made, and so before any patch of ours is in place.
Only the stack can tell of it.
"""

import sys
import traceback
import warnings
from collections.abc import Iterator, Set
from types import CodeType, FrameType

from jax.extend.core import Effect

from jaxsplice._errors import Error
from jaxsplice._jax import traces
from jaxsplice._jax.effects import without_results, writes_in
from jaxsplice._jax.features import ORDER

_declare_pure = ORDER.find("jax._src.core:_effect_free_abstract_eval")
ORDER.find("jax._src.interpreters.partial_eval:trace_to_jaxpr_nounits")


def pure_primitive() -> str:
    """The module of a primitive that declares no effects, if it is now finding its results' types.

    One that traces code for that will also run it, at times of its own choosing.
    """
    wrapper: CodeType = _declare_pure(None).__code__
    rules = (frame.f_locals["abstract_eval"] for frame in _stack() if frame.f_code is wrapper)
    return next((getattr(rule, "__module__", None) or repr(rule) for rule in rules), "")


def check_linen_trial(effects: Set[Effect], program: object = None) -> None:
    """Linen's `nn.scan` first tries its body out, which runs each call that has constant operands.

    A write that has results may be initializing a parameter there, so it is only warned of.
    `program` is JAX's record of the program that the calls are being added to, if there is one.
    """
    if "flax.core.axes_scan" not in sys.modules or not writes_in(effects) or not _in_trial(program):
        return
    needless = writes_in(without_results(effects))
    message = (
        f"{needless or writes_in(effects)} has only constant arguments inside Flax's nn.scan, which"
        " runs it once more to check the loop. Give it a value that the loop carries or scans over,"
        " or call it outside, or pass check_constancy_invariants=False"
    )
    if needless:
        raise Error(message)
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _in_trial(program: object) -> bool:
    splits = (each.f_locals for each in _stack() if each.f_code.co_name == "trace_to_jaxpr_nounits")
    return any(
        split["fun"].debug_info.traced_for == "flax scan"
        # A program that began during the trial is thrown away, or is checked when it is called.
        and (program is None or program is traces.program_of(split["parent_trace"]))
        for split in splits
    )


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))
