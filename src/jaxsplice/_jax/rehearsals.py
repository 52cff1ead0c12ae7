"""Finds ordered calls in code that another library runs only to learn something about it.

Such a run may begin before the first tap is made, and so before any patch of ours is in place.
Only the stack can tell of it.
"""

import functools
import itertools
import sys
import warnings
from collections.abc import Iterator, Set
from types import CodeType, FrameType

import jax
from jax import Array
from jax.extend import linear_util, source_info_util
from jax.extend.core import Effect, Jaxpr, Primitive, Var

from jaxsplice._errors import Error
from jaxsplice._jax import rules, traces
from jaxsplice._jax.effects import ORDERED, without_results, writes_in
from jaxsplice._jax.features import ORDER

_declare_pure = ORDER.find("jax._src.core:_effect_free_abstract_eval")
# JAX's function that splits code into what is known and what is not. Its arguments say for whom.
_SPLIT = "trace_to_subjaxpr_nounits"
ORDER.find(f"jax._src.interpreters.partial_eval:{_SPLIT}")
_split = ORDER.find("jax._src.interpreters.partial_eval:trace_to_jaxpr_nounits")
_Partial = ORDER.find("jax._src.interpreters.partial_eval:PartialVal")
_partial_eval = ORDER.find("jax.interpreters.partial_eval:")
_prune = ORDER.find("jax.interpreters.partial_eval:dce_jaxpr")

_TRIAL = "flax scan"
_INITIALIZERS = {"Scope.param", "Scope.variable"}


def patch_linen_trial() -> None:
    """Has a trial that prunes its body split it first, which is how earlier Flax tries one out.

    Pruning keeps every ordered call. So Flax would run it once more, or fail if its operands vary.
    """

    def prune(body: Jaxpr, *args: object, **kwargs: object) -> object:
        if ORDERED in body.effects and body.debug_info.traced_for == _TRIAL:
            body = _constant_part(body)
        return _prune(body, *args, **kwargs)

    _partial_eval.dce_jaxpr = prune


def _constant_part(body: Jaxpr) -> Jaxpr:
    """A trial's body without what varies in the loop, unless one of its results does."""
    if (names := body.debug_info.arg_names) is None:
        return body
    count = names.count("")  # Constants are the first arguments, and have no names.
    constants, varying = body.invars[:count], body.invars[count:]

    def evaluate(*known: Array) -> list[Array | None]:
        function = linear_util.wrap_init(
            functools.partial(jax.core.eval_jaxpr, body, ()), debug_info=body.debug_info
        )
        values = [*map(_Partial.known, known), *(_Partial.unknown(var.aval) for var in varying)]
        return [each.get_known() for each in _split(function, values)[1]]

    part = jax.make_jaxpr(evaluate)(*(var.aval for var in constants))
    if len(part.out_avals) < len(body.outvars):
        return body
    results = [Var(aval) for aval in part.out_avals]
    call = rules.call_eqn(body.eqns[0], part, constants, results)
    return body.replace(eqns=[call], outvars=results, effects=part.effects)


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
    origin = source_info_util.current().traceback  # Where the call was made, if it is replayed.
    initializes = origin and any(c.co_qualname in _INITIALIZERS for c in origin.raw_frames()[0])
    repeated = "" if initializes else writes_in(without_results(effects))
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
    return [each["trace"] for each in splits if each["debug_info"].traced_for == _TRIAL]


def _stack() -> Iterator[FrameType]:
    """The running frames, innermost first. `traceback.walk_stack` would also find their lines."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
