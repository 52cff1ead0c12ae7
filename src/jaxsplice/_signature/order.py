"""Warns when a function has its signature's parameter names in another order.

Parameters are matched by position, so such a function runs and gives wrong numbers.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from jaxsplice._signature.model import Signature

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_swapped(wanted: Sequence[str], found: Sequence[str]) -> bool:
    """Whether the names that both have stand in different orders."""
    places = [wanted.index(name) for name in found if name in wanted]
    return places != sorted(places)


def warn_of_swap(
    title: str, text: str, wanted: Sequence[str], found: Sequence[str], lead: str, stacklevel: int
) -> None:
    """`lead` says whose names were `found`. `stacklevel` is as the caller would give it to warn."""
    warnings.warn(
        f"{title}: {lead} ({', '.join(found)}), but the signature has ({', '.join(wanted)}). They"
        f" are matched by position, so put both in one order ({text})",
        RuntimeWarning,
        stacklevel=stacklevel + 1,
    )


def warn_if_python_swapped(signature: Signature, function: Callable[..., object]) -> None:
    """For a decorator to call, with a function, a method that takes `self`, or a value's class."""
    wanted = [each.name for each in signature.parameters]  # Statics are passed by name.
    if len(wanted) < 2:
        return
    found = _positional_names(function, skipped=bool(signature.owner))[: len(wanted)]
    if is_swapped(wanted, found):
        kind = "constructor" if isinstance(function, type) else "function"
        lead = f"the Python {kind} names its parameters"
        warn_of_swap(signature.title, signature.text, wanted, found, lead, stacklevel=3)


def _positional_names(function: Callable[..., object], skipped: int) -> list[str]:
    """A wrapper that names its own parameters may reorder them, so those count first."""
    if isinstance(function, np.vectorize):  # It does not say what it wraps.
        function = function.pyfunc
    for follow in (False, True):
        try:
            parameters = inspect.signature(function, follow_wrapped=follow).parameters
        except Exception:  # A builtin may have no signature, and a proxy may raise anything.
            continue
        if names := [name for name, p in parameters.items() if p.kind in _POSITIONAL][skipped:]:
            return names
    return []
