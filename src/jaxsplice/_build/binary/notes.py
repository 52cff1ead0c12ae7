"""Reads what the compiler found out about a library's kernels.

`JS_NOTE` leaves its text in the file only if the code around it survives optimisation. So a note on
the path that a failure takes is missing exactly when the compiler proved that none can happen.
"""

import re
from collections.abc import Iterable

_NOTE = re.compile(rb"<jaxsplice (\w+) (\w+)>")


def infallible(builds: Iterable[bytes]) -> frozenset[str]:
    """The entry points that can fail in none of the builds, each the contents of a library file.

    Processes that run one program must agree on this, whichever build their CPU takes.
    """
    return frozenset.intersection(*map(_infallible, builds))


def _infallible(code: bytes) -> frozenset[str]:
    notes = {(kind.decode(), name.decode()) for kind, name in _NOTE.findall(code)}
    # Even a noexcept kernel fails if it is refused scratch.
    doubts = ["fails", "context"] if ("takes", "scratch") in notes else ["fails"]
    if ("may", "exit") in notes:  # It is not known which kernels reach that call.
        doubts.append("unmarked")
    return frozenset(
        name
        for kind, name in notes
        if kind == "entry" and not any((doubt, name) in notes for doubt in doubts)
    )
