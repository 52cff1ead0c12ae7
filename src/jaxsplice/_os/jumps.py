"""Decides whether a failed call may jump out of a Linux library's code, as failure.h does.

A jump destroys no locals. A thread that one of them owns would go on using the call's stack and
buffers, and a lock that one holds would block other items and every later call. Code gets threads
and locks from the system's libraries, so a library's imports show whether it can have any.
"""

import re
from pathlib import Path

from jaxsplice._os import elf

# The runtimes of C, C++, Fortran, OpenMP and the sanitizers. Any other library may have threads and
# locks inside.
_RUNTIME = re.compile(
    r"(lib(c|m|mvec|dl|rt|pthread|gcc_s|unwind|stdc\+\+|c\+\+|c\+\+abi|gfortran|quadmath|g?omp"
    r"|(a|l|t|ub)san)|ld-linux[\w-]*)\.so[.\d]*"
)
# Their ways to start a thread, to wait for one, or to reach further code. The handler itself can
# tell whether it is in an OpenMP parallel region.
_HAZARD = re.compile(
    r"""pthread_(?!self|equal|key_|[gs]etspecific).* | (thrd|mtx|cnd|sem|aio|lio)_.* | call_once
    | clone | syscall | sched_yield | flock(file)? | lockf(64)? | dlv?sym
    | v?fork | _Fork | daemon | forkpty  # A child's `exit` must end the child.
    | __cxa_guard_acquire  # A static local is locked while it is initialized.
    | _Z.*(thread(?!20hardware_concurrency)|mutex|future|condition_variable|call_once|atomic_wait).*
    | GOMP_critical.* | __kmpc_critical.* | omp_(set|test)_(nest_)?lock_?""",
    re.VERBOSE,
)


def are_safe(library: Path) -> bool:
    needs_only_runtimes = all(_RUNTIME.fullmatch(Path(name).name) for name in elf.needed(library))
    return needs_only_runtimes and not any(map(_HAZARD.fullmatch, elf.imported(library)))
